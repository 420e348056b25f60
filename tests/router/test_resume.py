"""A stream that is cut after any event goes on, at another router, as the same stream."""

import json
from base64 import b64decode, b64encode

import grpc
import pytest

from splitserve.common.base.errors import UnavailableError
from splitserve.protos.v1.inference_pb2 import GenerateRequest
from splitserve.router.pipeline.router import Router
from splitserve.router.text import prompts
from tests.router.test_request_path import grpc_stub
from tests.support.asgi import client_of
from tests.support.scripted import ScriptedBackend, family_model

pytestmark = pytest.mark.anyio

CALL = '<tool_call>\n{"name": "get", "arguments": {"a": "é"}}\n</tool_call>'
REPLY = f"<think>Hm.</think>\n\nSo é.{CALL}\n{CALL}"
TURNS = [{"role": "user", "content": "hello"}]
CHAT = {"messages": TURNS, "tools": [{"function": {"name": "get"}}]}
USAGE = {"stream_options": {"include_usage": True}}
CASES = {
    "chat": ("/v1/chat/completions", CHAT | USAGE | {"logprobs": True}),
    "choices": ("/v1/chat/completions", CHAT | USAGE | {"n": 2, "stop": ["xy"]}),
    "echo": ("/v1/completions", {"prompt": "ab" * 70, "echo": True, "logprobs": 0, "stop": "So"}),
    "batch": ("/v1/completions", USAGE | {"prompt": ["a", "b"], "n": 2, "stop": "é"}),
    "responses": ("/v1/responses", {"input": "hi", "tools": [{"type": "function", "name": "get"}]}),
    "anthropic": (
        "/v1/messages",
        {"messages": TURNS, "max_tokens": 999, "tools": [{"name": "get", "input_schema": {}}]},
    ),
}
COMPLETION = {"prompt": "a", "stream": True}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return family_model(tiny, tmp_path_factory.mktemp("hermes") / "m", "hermes")


def router(model, step=1, texts=(REPLY, "one xy two"), **settings):
    backend = ScriptedBackend(model, *texts, tokens_per_message=step)
    return client_of(Router([backend], 8), **{"service_token": "s"} | settings), backend


async def post(client, path, body, point="", **headers):
    return await client.post(path, json=body, headers={"Last-Event-ID": point} | headers)


def events_of(response):
    """Pairs of an id and the data, without what differs between any two runs."""
    assert response.status_code == 200, response.text
    events = []
    for block in filter(None, response.text.split("\n\n")):
        fields = dict(line.split(": ", 1) for line in block.split("\n"))
        if fields["data"] != "[DONE]":
            data = json.loads(fields["data"], object_hook=_untimed)
            events.append((fields.get("id") or data.pop("resume_point"), data))
    return events


def _untimed(fields):
    return {key: value for key, value in fields.items() if key not in ("timings", "completed_at")}


def by_choice(events):
    """Choices take turns as they will, and the last to end brings the route."""
    data = [{k: v for k, v in event.items() if k != "splitserve"} for _, event in events]
    return sorted(data, key=lambda e: e["choices"][0]["index"] if e.get("choices") else 99)


@pytest.mark.parametrize("step", [1, 7])
@pytest.mark.parametrize("case", CASES)
async def test_the_rest_follows_every_event(model, case, step):
    (path, body), (other, backend) = CASES[case], router(model, step)
    first, original = router(model, step)
    events = events_of(await post(first, path, body := body | {"stream": True}))
    for count, (point, _) in enumerate(events, 1):
        rest = events_of(await post(other, path, body, point))
        assert by_choice(events[:count] + rest) == by_choice(events)
    assert {d.params.seed for d in backend.dispatches} == {
        d.params.seed for d in original.dispatches
    }


@pytest.mark.parametrize("step", [3, 1000])
async def test_tokens_may_arrive_in_other_groups_and_a_resume_may_be_resumed(model, step):
    path, body = CASES["responses"]
    events = events_of(await post(router(model)[0], path, body := body | {"stream": True}))
    other, _ = router(model, step)
    for count in range(1, len(events), 3):
        seen = events[:count] + events_of(await post(other, path, body, events[count - 1][0]))[:1]
        seen += events_of(await post(router(model, 2)[0], path, body, seen[-1][0]))
        assert [event["sequence_number"] for _, event in seen] == list(range(len(seen)))
        text = ["".join(event.get("delta", "") for _, event in run) for run in (seen, events)]
        assert text[0] == text[1]
        assert seen[-1][1]["response"] == events[-1][1]["response"]


async def test_a_point_is_for_one_request_of_one_tenant_of_one_fleet(model, tmp_path):
    (path := tmp_path / "t.toml").write_text(
        'tenants = [{name = "a", keys = ["a1", "a2"]}, {name = "b", keys = ["b"]}]'
    )
    client, _ = router(model, tenants=path, service_token="s")

    async def status(point, key="a2", body=COMPLETION, client=client):
        response = await post(client, "/v1/completions", body, point, Authorization=f"Bearer {key}")
        assert response.status_code == 200 or response.json()["error"]["param"] == "Last-Event-ID"
        return response.status_code

    first = await post(client, "/v1/completions", COMPLETION, Authorization="Bearer a1")
    raw = b64decode(point := events_of(first)[3][0])
    assert await status(point) == 200
    forged = [b64encode(raw[:n] + bytes([raw[n] ^ 1]) + raw[n + 1 :]) for n in range(len(raw))]
    refused = [await status(other) for other in [*forged, point[:-4], "?", "A" * 9000]]
    refused += [await status(point, "b"), await status(point, body=COMPLETION | {"prompt": "b"})]
    refused += [await status(point, body={"prompt": "a"})]
    refused += [await status(point, client=router(model, tenants=path, service_token="t")[0])]
    assert set(refused) == {400}


@pytest.mark.parametrize("text", ["abXdefgh", "ab"])
async def test_a_reply_that_no_longer_begins_the_same_is_refused(model, text):
    events = events_of(await post(router(model, 1, ["abcdefgh"])[0], "/v1/completions", COMPLETION))
    response = await post(router(model, 1, [text])[0], "/v1/completions", COMPLETION, events[4][0])
    assert (response.status_code, "differently" in response.text) == (400, True)


async def test_so_is_one_whose_last_event_or_whose_prompt_has_changed(model, monkeypatch):
    body = {"input": "a", "stream": True}
    events = events_of(await post(router(model, 99, ["abc"])[0], "/v1/responses", body))
    point = next(point for point, event in events if "delta" in event)
    assert (
        await post(router(model, 99, ["abX"])[0], "/v1/responses", body, point)
    ).status_code == 400
    same, _ = router(model, 99, ["abc"])
    assert (await post(same, "/v1/responses", body, point)).status_code == 200
    monkeypatch.setattr(prompts, "encode_within", lambda *_: [5, 6])
    assert (await post(same, "/v1/responses", body, point)).status_code == 400


async def test_only_a_client_that_asks_for_events_gets_id_lines_and_an_error_has_none(model):
    client, backend = router(model)
    plain = await post(client, "/v1/completions", COMPLETION)
    assert all(line.startswith("data: ") for line in plain.text.split("\n") if line)
    backend.failures[backend.sent + 2] = UnavailableError("lost")
    broken = await post(client, "/v1/completions", COMPLETION, Accept="text/event-stream")
    assert (broken.text.count("\nid: "), "resume_point" in broken.text) == (2, False)


async def test_call_ids_follow_from_the_seed_and_the_prompt(model):
    async def ids(**fields):
        reply = await post(router(model)[0], "/v1/chat/completions", CHAT | fields)
        return [call["id"] for call in reply.json()["choices"][0]["message"]["tool_calls"]]

    seeded = await ids(seed=1)
    assert await ids(seed=1) == seeded
    others = await ids(seed=2) + await ids(seed=1, messages=TURNS * 2) + await ids() + await ids()
    assert len({*seeded, *others}) == 10


async def test_over_grpc_it_is_a_field(model):
    async with grpc_stub(ScriptedBackend(model, REPLY, "short")) as stub:
        request = GenerateRequest(prompt="a", n=2)
        whole = [response async for response in stub.Generate(request)]
        for count in 1, 9, len(whole) - 1, len(whole):
            request.resume_point = whole[count - 1].resume_point
            seen = whole[:count] + [response async for response in stub.Generate(request)]
            for choice in 0, 1:
                texts = [[r.text for r in run if r.index == choice] for run in (seen, whole)]
                assert texts[0] == texts[1]
            assert (seen[-1].usage, seen[-1].request_id) == (whole[-1].usage, whole[0].request_id)
        request.n = 1
        with pytest.raises(grpc.RpcError, match="resume_point: is not"):
            await stub.Generate(request).read()
