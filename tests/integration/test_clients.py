"""Other people's tools, pointed at the server."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest

from tests.support.checkpoints import SMOLLM
from tests.support.processes import assert_handed_off, up


def record(**properties):
    required = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **required}


TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
SCHEMAS = {
    "a person": record(name=TEXT, age=INTEGER | {"minimum": 0, "maximum": 120}),
    "the mood of 'I loved it'": record(mood={"enum": ["good", "bad"]}, sure={"type": "boolean"}),
    "three fruits": {"type": "array", "items": TEXT, "minItems": 1, "maxItems": 5},
    "a place": record(city=TEXT, position=record(lat={"type": "number"}, lon={"type": "number"})),
    "a meeting": record(title=TEXT, day=TEXT | {"format": "date"}),
    "a product": record(code=TEXT | {"pattern": r"^[A-Z]{3}-\d{4}$"}, stock=INTEGER),
    "a book": record(title=TEXT, sequel={"anyOf": [TEXT, {"type": "null"}]}),
    "a short order": record(items={"type": "array", "items": record(name=TEXT, count=INTEGER)}),
    "a line": record(start={"$ref": "#/$defs/p"}, end={"$ref": "#/$defs/p"})
    | {"$defs": {"p": record(x=INTEGER, y=INTEGER)}},
    "a colour": {"type": "object", "properties": {"name": TEXT}, "required": ["name"]},
}
QUESTIONS = [
    {"question": "The capital of France is", "options": ["Paris", "a lazy dog", "Köln"]},
    {"question": "Two and two make", "options": ["four", "twenty-two 🙂", "nothing at all"]},
    {"question": "The quick brown fox jumps over", "options": ["the lazy dog", "it", "7"]},
    {"question": "The river bends. " * 12 + "It flows to", "options": ["the sea", "Mars", "me"]},
]


@pytest.fixture(scope="module")
def smollm_stack():
    with up(SMOLLM, "--dtype", "float32", "--disagg", "always", "--kv-cache-gb", "0.5") as server:
        yield server


@pytest.mark.slow
def test_sampled_replies_finish_and_follow_their_schemas(smollm_stack):
    def sample(subject):
        body = {
            "messages": [{"role": "user", "content": f"Describe {subject} in JSON."}],
            "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMAS[subject]}},
        }
        options = {"n": 10, "seed": 1, "temperature": 1, "max_tokens": 256}
        return smollm_stack.http.post("/v1/chat/completions", json=body | options, timeout=500)

    with ThreadPoolExecutor(len(SCHEMAS)) as pool:
        replies = [response.json() for response in pool.map(sample, SCHEMAS)]
    finished = 0
    for schema, reply in zip(SCHEMAS.values(), replies, strict=True):
        assert_handed_off(reply)
        for choice in reply["choices"]:
            if choice["finish_reason"] == "stop":
                value = json.loads(choice["message"]["content"])
                jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
                finished += 1
    print(f"{finished} of 100 finished")
    assert finished >= 90


@pytest.mark.parametrize(
    ("server", "checkpoint"),
    [("stack", "tiny"), pytest.param("smollm_stack", "smollm", marks=pytest.mark.slow)],
)
def test_lm_eval_gets_the_log_likelihoods_of_its_own_back_end(request, server, checkpoint):
    # Imported late: it takes seconds, which collecting other tests should not cost.
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    server, folder = request.getfixturevalue(server), str(request.getfixturevalue(checkpoint))

    def scores(model):
        task = {
            "task": "local",
            "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(QUESTIONS)},
            "test_split": "test",
            "output_type": "multiple_choice",
            "doc_to_text": "{{question}}",
            "doc_to_choice": "options",
            "doc_to_target": 0,
            "metric_list": [{"metric": "acc"}],
        }
        manager = TaskManager(include_defaults=False)
        results = lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager)
        return [score for s in results["samples"]["local"] for score, _ in s["filtered_resps"]]

    served = LocalCompletionsAPI(
        base_url=f"{server.url}/v1/completions",
        model=server.http.get("/v1/models").json()["data"][0]["id"],
        tokenizer=folder,
        tokenizer_backend="huggingface",
        batch_size=5,
        add_bos_token=False,
    )
    ours = scores(served)
    theirs = scores(HFLM(folder, device="cpu", dtype="float32", add_bos_token=False))
    print("worst difference", max(abs(a - b) for a, b in zip(ours, theirs, strict=True)))
    assert len(ours) == 12
    assert ours == pytest.approx(theirs, abs=1e-2)


@pytest.mark.parametrize(
    ("phases", "examples"),
    [
        ("examples,fuzzing", 10),
        pytest.param("examples,coverage,fuzzing", 300, marks=pytest.mark.slow),
    ],
)
def test_schemathesis_finds_no_server_error(stack, tmp_path, phases, examples):
    before = [(worker["id"], "ready") for worker in stack.workers()]
    checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
    command = [
        Path(sys.executable).with_name("schemathesis"), "run", f"{stack.url}/openapi.json",
        "--seed", "1", "--checks", checks, "--phases", phases, "--max-examples", str(examples),
        "--suppress-health-check", "all", "--request-timeout", "120", "--no-color",
    ]  # fmt: skip
    try:
        for choice in "--exclude-path-regex", "--include-path-regex":  # those hold every request
            part = [*command, choice, "/(pause|sleep)$"]
            run = subprocess.run(part, cwd=tmp_path, capture_output=True, text=True)
            print(run.stdout, run.stderr)
            assert run.returncode == 0
    finally:
        for route in "/wake_up", "/resume":
            assert stack.http.post(route).is_success
    assert [(worker["id"], worker["state"]) for worker in stack.workers()] == before
    stack.wait_until_nothing_is_held()


def test_the_api_page_shows_every_route_and_links_to_no_other_host(stack):
    page, spec = stack.http.get("/docs").text, stack.http.get("/openapi.json").json()
    assert all(path in page for path in spec["paths"])
    assert "<code>min_p</code>" in page
    anchors = {f"#{name}" for name in re.findall(r'id="(\w+)"', page)}
    assert set(re.findall(r'(?:href|src)="([^"]*)"', page)) - anchors == {"openapi.json"}
