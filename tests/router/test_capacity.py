"""The router refuses for itself what the decode workers are known to have no room for."""

import asyncio
import contextlib
import threading
from math import inf

import grpc
import pytest

from splitserve.common.base.errors import OverloadedError
from splitserve.router.core.request import Request
from splitserve.router.core.settings import FleetSettings
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.pipeline import parse_queues
from splitserve.router.pipeline.router import Router
from splitserve.router.routing import dispatcher
from splitserve.router.routing.dispatcher import Dispatcher, decode_capacity
from splitserve.router.routing.types import Load, ReplicaProfile, RoutingRules
from splitserve.router.text.served_model import ServedModel
from tests.support.asgi import client_of
from tests.support.fake_workers import fake_worker

pytestmark = pytest.mark.anyio


def replica(role, places, held=0):
    joined = Dispatcher(RoutingRules()).join("worker", ReplicaProfile(role, 16, 100, places, ()))
    joined.charge(Load(requests=held))
    return joined


def test_capacity_is_the_ready_decode_workers_places_and_whatever_is_held_beyond_them():
    ready = [replica("decode", 4, held=1), replica("decode", 4, held=6), replica("prefill", 50)]
    leaving = replica("decode", 100, held=2)
    assert decode_capacity([*ready, leaving], ready, now=0) == 4 + 6 + 2
    assert decode_capacity([ready[2], leaving], ready[2:], now=0) == inf


def test_a_worker_that_has_refused_counts_as_full_for_a_moment():
    workers = [replica("decode", 10, held=3), replica("decode", 10)]
    workers[0].report_full(now=0)
    assert [decode_capacity(workers, workers, now) for now in (0.1, 1)] == [13, 20]


@pytest.fixture
async def small(tiny):
    """A router, and its one worker, which has two places."""
    async with fake_worker("decode", "d") as worker:
        worker.info.max_requests = 2
        settings = FleetSettings(model=str(tiny), decode_workers=[worker.address])
        with contextlib.closing(Fleet(settings, ServedModel.load(settings), timeout=30)) as fleet:
            await fleet.discover()
            await fleet.workers[0].refresh()
            yield Router([fleet], 100), worker


async def test_a_burst_is_refused_while_its_first_requests_still_wait_to_be_tokenised(small):
    (router, worker), release = small, threading.Event()
    busy = [asyncio.ensure_future(parse_queues.off_the_loop(0, release.wait)) for _ in range(4)]
    async with client_of(router) as client:
        burst = [client.post("/v1/completions", json={"prompt": "a"}) for _ in range(6)]
        replies = asyncio.as_completed(burst, timeout=60)
        try:
            refused = [await next(replies) for _ in range(4)]
        finally:
            release.set()
        assert [(await reply).status_code for reply in replies] == [200, 200]
        assert (await client.post("/v1/completions", json={"prompt": "a"})).status_code == 200
    await asyncio.gather(*busy)
    assert {(r.status_code, r.json()["error"]["type"]) for r in refused} == {
        (429, "rate_limit_error")
    }
    assert len(worker.requests) == 3


async def test_clients_that_lag_take_no_place_from_others(small):
    router, _ = small
    async with contextlib.AsyncExitStack() as streams:
        for _ in range(3):
            stream = router.generate(Request(None, [5]))
            await streams.enter_async_context(contextlib.aclosing(stream))
            assert (await anext(stream)).token_ids == [5]


async def test_a_worker_that_other_routers_have_filled_is_not_asked_again_at_once(
    small, monkeypatch
):
    monkeypatch.setattr(dispatcher, "_REFUSAL_SECONDS", 600)
    router, worker = small
    worker.refusal = grpc.StatusCode.RESOURCE_EXHAUSTED
    for _ in range(3):
        with pytest.raises(OverloadedError):
            await anext(router.generate(Request(None, [5])))
    assert len(worker.requests) == 1
