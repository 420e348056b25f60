"""What every HTTP API has: request ids, and CORS."""

import pytest
from pydantic import ValidationError

from splitserve.router.core.settings import FrontendSettings, ServingSettings
from splitserve.router.pipeline.router import Router
from splitserve.router.text.served_model import ServedModel
from tests.support.asgi import client_of
from tests.support.scripted import ScriptedBackend

pytestmark = pytest.mark.anyio

PAGE = "https://chat.example"
PREFLIGHT = {
    "Origin": PAGE,
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization, x-api-key",
}


@pytest.fixture
def router(tiny):
    return Router([ScriptedBackend(ServedModel.load(ServingSettings(model=str(tiny))), "a")], 8)


@pytest.mark.parametrize("label", [None, "x" * 257, b"\xff"])
async def test_without_a_usable_label_the_header_has_the_replys_id(router, label):
    async with client_of(router) as client:
        headers = {"X-Request-Id": label} if label else {}
        reply = await client.post("/v1/completions", json={"prompt": "a"}, headers=headers)
    assert reply.json()["id"] == f"cmpl-{reply.headers['X-Request-Id']}"


async def test_a_label_comes_back_on_any_response_and_finds_its_requests(router):
    async with client_of(router, api_key="k") as client:
        client.headers.update({"X-Request-Id": "mine", "Authorization": "Bearer k"})
        bodies = [{"prompt": "a"}, {"prompt": "a", "stream": True}, {"prompt": 1}]
        replies = [await client.post("/v1/completions", json=body) for body in bodies]
        replies += [await client.get(path) for path in ("/version", "/nowhere")]
        replies.append(await client.get("/v1/models", headers={"Authorization": ""}))
        await client.post("/v1/completions", json=bodies[0], headers={"X-Request-Id": "other"})
    assert [reply.status_code for reply in replies] == [200, 200, 400, 200, 404, 401]
    assert {reply.headers["X-Request-Id"] for reply in replies} == {"mine"}
    assert len({request.id for request in router.monitor.activity("mine").requests}) == 3


@pytest.mark.parametrize(
    ("origins", "path", "allowed"),
    [
        ("", "/v1/chat/completions", None),
        ("http://other.example", "/v1/chat/completions", None),
        ("http://other.example, HTTPS://Chat.example:443/", "/v1/chat/completions", PAGE),
        ('["*"]', "/v1/chat/completions", "*"),
        ("*", "/v1/workers/one/drain", None),
    ],
)
async def test_only_allowed_pages_may_call_and_never_an_admin_route(router, origins, path, allowed):
    async with client_of(router, api_key="k", allowed_origins=origins) as client:
        preflight = await client.options(path, headers=PREFLIGHT)
        keyless = await client.post(path, headers={"Origin": PAGE})
    assert (preflight.status_code == 200, keyless.status_code) == (bool(allowed), 401)
    for reply in (preflight, keyless):
        assert reply.headers.get("Access-Control-Allow-Origin") == allowed


@pytest.mark.parametrize(
    "origin", ["chat.example", f"{PAGE}/app", "https://*.example", "null", "["]
)
async def test_an_origin_that_could_never_match_is_refused(origin):
    with pytest.raises(ValidationError, match="allowed_origins"):
        FrontendSettings(model="m", allowed_origins=origin)
