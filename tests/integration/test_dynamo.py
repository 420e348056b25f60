"""Our workers under Dynamo's real frontend. It all runs in a network namespace of its own."""

import contextlib
import json
import sys
from types import SimpleNamespace

import httpx
import openai
import pytest

from splitserve.common.base.errors import StartupError
from splitserve.dynamo.run import run_under_dynamo
from splitserve.dynamo.settings import DynamoSettings
from tests.support.private_network import private_network
from tests.support.processes import COMMAND, Process, eventually, patiently
from tests.support.programs import require_extra

FRONTEND, ROUTER = 8000, 8001
WORKERS = [
    ("whole", "aggregated"),
    ("whole", "aggregated"),
    ("split", "prefill"),
    ("split", "decode"),
]
MODELS = ["whole", "split"]
FIELDS = {"extra_fields": ["engine_data", "timing"]}
QUESTION = [{"role": "user", "content": "Name three planets, and say which is the largest."}]


@pytest.fixture(scope="module")
def fleet(smollm, tmp_path_factory):
    """Our own router has the same workers. It is the reference, and shows what they hold."""
    require_extra("dynamo")
    home = tmp_path_factory.mktemp("dynamo")
    env = {"HOME": str(home), "DYN_FILE_KV": str(home / "discovery"), "HF_HUB_OFFLINE": "1"}
    env |= {"DYN_GRACEFUL_SHUTDOWN_GRACE_PERIOD_SECS": "0", "DYN_LOG": "warn"}
    with contextlib.ExitStack() as stack:
        network = stack.enter_context(private_network(FRONTEND, ROUTER))

        def start(*arguments, command=COMMAND):
            process = Process(*arguments, command=[*network.enter, *command], env=env)
            return stack.enter_context(process)

        def client(port):
            transport = httpx.HTTPTransport(uds=network.socket_for(port))
            http = httpx.Client(transport=transport, base_url="http://localhost", timeout=180)
            url = "http://localhost/v1"
            api = openai.OpenAI(base_url=url, api_key="-", http_client=http, max_retries=0)
            return api, stack.enter_context(http)

        discovery = "--discovery-backend=file"
        frontend = [sys.executable, "-P", "-m", "dynamo.frontend"]
        start(discovery, "--router-mode=kv", f"--http-port={FRONTEND}", command=frontend)
        flags = [smollm, discovery, "--kv-cache-gb=0.2", "--threads=1"]
        workers = [
            start(
                "dynamo", *flags, f"--role={role}", f"--namespace={m}", f"--served-model-name={m}"
            )
            for m, role in WORKERS
        ]
        one, other, prefill, decode = (worker.worker_address() for worker in workers)
        pools = [f"--prefill-workers={prefill}", f"--decode-workers={one},{other},{decode}"]
        router = start(
            "router", smollm, f"--http-port={ROUTER}", "--served-model-name=ours", *pools
        )
        router.wait_for("Serving HTTP")
        (dynamo, http), (ours, admin) = client(FRONTEND), client(ROUTER)

        def is_whole():
            """Dynamo admits its workers one by one."""
            with contextlib.suppress(httpx.HTTPError):
                routes = [complete(http, m, [100]) for m in ["split", *["whole"] * 4]]
                return (
                    routes[0]["prefill_worker"] and len({r["decode_worker"] for r in routes}) == 3
                )
            return False

        patiently(is_whole)
        yield SimpleNamespace(
            dynamo=dynamo,
            http=http,
            ours=ours,
            workers=workers,
            states=lambda: admin.get("/v1/workers").json(),
        )


def complete(http, model, prompt, **extension):
    """Returns how the request was served."""
    body = {"model": model, "prompt": prompt, "max_tokens": 1, "nvext": FIELDS | extension}
    reply = http.post("/v1/completions", json=body).raise_for_status().json()
    facts = reply["nvext"]
    return facts["engine_data"] | facts["timing"] | reply["usage"]["prompt_tokens_details"]


def chat(client, model, **options):
    options = {"messages": QUESTION, "temperature": 0, "max_tokens": 16} | options
    return client.chat.completions.create(model=model, **options)


def is_idle(fleet):
    return not any(w[n] for w in fleet.states() for n in ("running", "blocks_held", "leases"))


@pytest.fixture(scope="module")
def expected(fleet):
    """Under a salt, so that nothing cached is shared with Dynamo's requests."""
    [choice] = chat(fleet.ours, "ours", logprobs=True, extra_body={"cache_salt": "ours"}).choices
    return choice


@pytest.mark.parametrize("model", MODELS)
def test_greedy_text_is_our_routers(fleet, expected, model):
    reply = chat(fleet.dynamo, model, logprobs=True, extra_body={"nvext": FIELDS})
    [choice], route = reply.choices, reply.nvext["engine_data"]
    assert choice.message.content == expected.message.content
    assert (choice.finish_reason, reply.usage.completion_tokens) == ("length", 16)
    ours = [entry.logprob for entry in expected.logprobs.content]
    assert [entry.logprob for entry in choice.logprobs.content] == pytest.approx(ours, rel=1e-6)
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    if model == "split":
        assert route["prefill_worker"].startswith("prefill-")
        assert route["transport"] == "nixl"
        assert route["transferred_bytes"] > 0
    else:
        assert route["prefill_worker"] is None
    pieces = [part.choices[0].delta.content for part in chat(fleet.dynamo, model, stream=True)]
    assert "".join(filter(None, pieces)) == expected.message.content
    assert len(pieces) > 2


@pytest.mark.parametrize("salt", [None, "a tenant"])
def test_a_repeated_prefix_goes_to_the_worker_that_has_it(fleet, salt):
    """Dynamo knows of the blocks only through our KV events, and else picks at random."""
    homes, first = [], 1000 if salt is None else 20_000
    for start in range(first, first + 6000, 100):
        prefix = list(range(start, start + 48))
        home = complete(fleet.http, "whole", [*prefix, 7], cache_salt=salt)["decode_worker"]
        eventually(lambda: is_idle(fleet))
        again = complete(fleet.http, "whole", [*prefix, 8], cache_salt=salt)
        if again["kv_hit_rate"]:  # or this request has overtaken the event
            assert (again["decode_worker"], again["cached_tokens"]) == (home, 48)
            assert again["kv_hit_rate"] >= 3 / 4
            homes.append(home)
        if len(homes) >= 8 and len(set(homes)) == 2:
            break
    else:
        pytest.fail(f"too few prefixes were found again: {homes}")
    other = complete(fleet.http, "whole", [*prefix, 8], cache_salt="another tenant")
    assert (other["kv_hit_rate"], other["cached_tokens"]) == (0, 0)


@pytest.mark.parametrize("model", MODELS)
def test_a_client_that_leaves_stops_its_request(fleet, model):
    """Left alone, it would go on for minutes."""
    with chat(fleet.dynamo, model, max_tokens=8000, stream=True, extra_body={"ignore_eos": True}):
        eventually(lambda: any(w["running"] and w["role"] == "decode" for w in fleet.states()))
    eventually(lambda: is_idle(fleet), timeout=30)


def test_seeds_stops_and_schemas_work_as_with_our_router(fleet):
    schema = {"properties": {"big": {"type": "boolean"}}, "required": ["big"], "type": "object"}
    form = {"name": "a", "schema": schema | {"additionalProperties": False}}
    for options in [
        {"seed": 5, "temperature": 1.2, "top_p": 0.9, "frequency_penalty": 1, "max_tokens": 8},
        {"stop": [" planet"]},
        {"response_format": {"type": "json_schema", "json_schema": form}},
    ]:
        [theirs] = chat(fleet.dynamo, "split", **options).choices
        [ours] = chat(fleet.ours, "ours", **options).choices
        assert theirs.message.content == ours.message.content
        assert theirs.finish_reason == ours.finish_reason
    assert list(json.loads(theirs.message.content)) == ["big"]


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("options", [{"n": 2}, {"max_tokens": 10**5}])
def test_what_cannot_be_served_is_refused_by_name(fleet, model, options):
    with pytest.raises(openai.BadRequestError, match=f"{next(iter(options))}: "):
        chat(fleet.dynamo, model, **options)


def test_the_command_drains_on_sigterm_and_fails_with_its_worker(fleet):
    """Last, as it ends some of the fleet."""
    one, *_, decode = fleet.workers
    [child], [doomed] = decode.descendants(), one.descendants()
    options = {"max_tokens": 150, "stream": True, "extra_body": {"ignore_eos": True}}
    stream = chat(fleet.dynamo, "split", **options)
    next(stream)
    decode.popen.terminate()
    assert list(stream)[-1].choices[0].finish_reason == "length"
    assert decode.popen.wait(90) == 0
    assert not child.is_running()

    doomed.kill()
    assert one.popen.wait(60) == 1
    assert f"error: the decode process {doomed.pid} was ended by signal 9" in one.output


@pytest.mark.anyio
async def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "dynamo", None)
    with pytest.raises(StartupError, match=r"pip install 'splitserve\[dynamo\] @ URL'"):
        await run_under_dynamo(DynamoSettings(model="any"))
