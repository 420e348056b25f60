"""Stored responses, in a router's memory and in a real Valkey server."""

import asyncio
import contextlib
import signal

import pytest
import redis

from splitserve.common.base.errors import StartupError
from splitserve.router.api.responses import store
from splitserve.router.pipeline.router import Router
from tests.support.asgi import app_of, client_for
from tests.support.named_events import streamed
from tests.support.processes import Process, free_port
from tests.support.programs import require_program
from tests.support.scripted import ScriptedBackend, family_model

pytestmark = pytest.mark.anyio

PASSWORD = "open-sesame"
ROUTE = "/v1/responses"
FIRST_TURN = "user: One</s>assistant: <think>Hm.</think>Yes.</s>"


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return family_model(tiny, tmp_path_factory.mktemp("hermes") / "m", "hermes")


@pytest.fixture
def backend(model):
    return ScriptedBackend(model, "<think>Hm.</think>Yes.", tokens_per_message=1000)


@contextlib.contextmanager
def valkey_on(port):
    flags = ["--bind", "127.0.0.1", "--port", port, "--save", "", "--requirepass", PASSWORD]
    with Process(*flags, command=[require_program("valkey-server")]) as server:
        server.wait_for("Ready to accept")
        server.url = url_of(port)
        yield server


def url_of(port):
    return f"valkey://:{PASSWORD}@127.0.0.1:{port}/1"


@pytest.fixture(scope="module")
def valkey():
    with valkey_on(free_port()) as server:
        yield server


@pytest.fixture(params=["memory", "valkey"])
def place(request):
    in_valkey = request.param == "valkey"
    return {"response_store": request.getfixturevalue("valkey").url} if in_valkey else {}


@contextlib.asynccontextmanager
async def router(backend, **settings):
    app = app_of(Router([backend], 8), **settings)
    async with app.running(), client_for(app) as client:
        yield client


async def create(client, text="One", headers=None, **body):
    return (await client.post(ROUTE, json={"input": text} | body, headers=headers)).json()


async def status_of(client, response, method="GET", **options):
    return (await client.request(method, f"{ROUTE}/{response['id']}", **options)).status_code


def last_prompt(backend):
    return backend.model.tokenizer.decode(backend.dispatches[-1].prompt)


async def test_a_response_can_be_read_continued_and_deleted(backend, place):
    async with router(backend, **place) as client:
        body = {"input": "One", "instructions": "Be brief.", "stream": True}
        first = streamed(await client.post(ROUTE, json=body))[-1]["response"]
        assert (await client.get(f"{ROUTE}/{first['id']}")).json() == first
        second = await create(client, "Two", previous_response_id=first["id"])
        assert [await status_of(client, first, m) for m in ("DELETE", "DELETE", "GET")] == [
            200, 404, 404,
        ]  # fmt: skip
        await create(client, "Three", previous_response_id=second["id"])
        second_turn = FIRST_TURN.replace("One", "Two")
        assert last_prompt(backend) == f"{FIRST_TURN}{second_turn}user: Three</s>assistant:"
        error = (await create(client, previous_response_id=first["id"]))["error"]
        assert error["code"] == "previous_response_not_found"
        assert await status_of(client, await create(client, store=False)) == 404
        assert (await client.put(f"{ROUTE}/a")).headers["allow"] == "DELETE, GET, HEAD"


async def test_references_stand_for_the_items_of_stored_responses(backend, place, monkeypatch):
    async with router(backend, **place) as client:
        references = [{"id": item["id"]} for item in (await create(client))["output"]]
        await create(client, [{"role": "user", "content": "One"}, *references])
        assert last_prompt(backend) == FIRST_TURN + "assistant:"
        monkeypatch.setattr(store, "_MOST_BYTES", 10_000)
        assert (await create(client, references * 100))["error"]["code"] == "request_too_large"


async def test_a_response_belongs_to_the_key_that_made_it(backend, place):
    mine, theirs = ({"Authorization": f"Bearer {key}"} for key in ("a", "b"))
    async with router(backend, **place) as client:
        response = await create(client, headers=mine)
        for other in theirs, None:
            assert await status_of(client, response, headers=other) == 404
            assert await status_of(client, response, "DELETE", headers=other) == 404
            assert "error" in await create(
                client, "Two", other, previous_response_id=response["id"]
            )
            assert "error" in await create(client, [{"id": response["output"][1]["id"]}], other)
        assert await status_of(client, response, headers=mine) == 200


async def test_a_response_expires(backend, place):
    async with router(backend, response_store_seconds=1, **place) as client:
        response = await create(client)
        assert response["store"]
        await asyncio.sleep(1.05)
        assert await status_of(client, response) == 404


async def test_a_full_memory_drops_the_oldest_and_says_what_it_cannot_hold(backend):
    async with router(backend, response_store_gb=20_000 / 2**30) as client:
        responses = [await create(client, "x" * 5_000) for _ in range(4)]
        too_large = await create(client, "x" * 20_000)
        assert (too_large["status"], too_large["store"]) == ("completed", False)
        assert [await status_of(client, r) for r in responses] == [404, 404, 200, 200]


async def test_routers_share_a_server_which_learns_no_key(backend, valkey):
    settings, key = {"response_store": valkey.url}, {"Authorization": "Bearer my-secret"}
    async with router(backend, **settings) as one, router(backend, **settings) as other:
        first = await create(one, headers=key)
        await create(other, "Two", key, previous_response_id=first["id"])
    assert last_prompt(backend).startswith(FIRST_TURN)
    with redis.Redis.from_url(valkey.url.replace("valkey", "redis")) as server:
        for name in server.scan_iter():
            assert name.startswith(b"splitserve:response:1:")
            assert server.ttl(name) >= 0
            assert "my-secret" not in str([name, server.hgetall(name)])


async def test_replies_go_on_while_the_server_is_down_or_hangs(backend, caplog, monkeypatch):
    monkeypatch.setattr("splitserve.router.api.responses.redis_storage._CALL_SECONDS", 0.5)
    port = free_port()
    async with router(backend, response_store=url_of(port)) as client:
        assert "The response store is unavailable" in caplog.text
        for _ in range(2):  # the second server finds connections to the first in the pool
            with valkey_on(port):
                stored = await create(client)
                assert await status_of(client, stored) == 200
            await asyncio.sleep(0.05)  # for the loop to notice
        with valkey_on(port) as server:
            server.popen.send_signal(signal.SIGSTOP)
            unstored = await create(client)
        assert (unstored["status"], unstored["store"]) == ("completed", False)
        assert await status_of(client, stored) == 503
    assert PASSWORD not in caplog.text


@pytest.mark.parametrize(
    "spoil",
    [
        lambda url: url.replace(PASSWORD, f"{PASSWORD}-not"),
        lambda url: url.replace(PASSWORD, f"{PASSWORD}#"),
        lambda url: url.replace("valkey", "http"),
        lambda url: url + "?colour=red",
    ],
)
async def test_a_wrong_url_stops_the_start_and_is_not_shown(backend, valkey, spoil):
    with pytest.raises(StartupError, match="--response-store") as refusal:
        async with router(backend, response_store=spoil(valkey.url)):
            pass
    assert PASSWORD not in str(refusal.value)
