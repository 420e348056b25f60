"""The request path and the fleet, over workers whose answers are dictated."""

import asyncio
import contextlib
import socket

import grpc
import pytest

from splitserve.common.base.errors import InvalidRequestError, OverloadedError, UnavailableError
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.spec.retention import FULL as FULL_ATTENTION
from splitserve.common.spec.retention import RECURRENT, sliding_window
from splitserve.protos.v1.decode_pb2 import DecodeResponse
from splitserve.protos.v1.worker_pb2 import ControlRequest
from splitserve.router.core.request import PromptBatch, Request
from splitserve.router.core.settings import FleetSettings
from splitserve.router.fleet.discovery import AddressSource
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.fleet.status import describe_worker
from splitserve.router.pipeline.dispatch_request import DispatchRequest
from splitserve.router.pipeline.router import Router
from splitserve.router.routing.types import Load
from splitserve.router.text.served_model import ServedModel
from tests.support.fake_workers import fake_worker
from tests.support.services import soon

pytestmark = pytest.mark.anyio

FULL, LOST = grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE


class Scene:
    def __init__(self, folder, stack):
        self._folder, self._stack = str(folder), stack

    async def worker(self, name, **options):
        role = "prefill" if name.startswith("p") else "decode"
        return await self._stack.enter_async_context(fake_worker(role, name, **options))

    async def route_to(self, decode, prefill=()):
        settings = FleetSettings(
            model=self._folder,
            failover_timeout=0,
            decode_workers=[worker.address for worker in decode],
            prefill_workers=[worker.address for worker in prefill],
        )
        self.fleet = Fleet(settings, ServedModel.load(settings), timeout=30)
        self._stack.callback(self.fleet.close)
        await self.fleet.discover()
        await self.refresh()

    async def refresh(self):
        for worker in self.fleet.workers:
            await worker.refresh()

    async def generate(self, **fields):
        """Returns the decode worker's name."""
        stream = Router([self.fleet], 1).generate(Request(None, [5] * 10, **fields))
        return [response async for response in stream][-1].route.decode_worker

    def status(self, field):
        return [describe_worker(worker, self.fleet)[field] for worker in self.fleet.workers]


@pytest.fixture
async def scene(tiny):
    async with contextlib.AsyncExitStack() as stack:
        yield Scene(tiny, stack)


@pytest.mark.parametrize("load", [Load(1, queued_tokens=1), Load(500)])
async def test_work_for_idle_workers_is_refused_by_busy_ones_and_leaves_no_load(scene, load):
    await scene.route_to([worker := await scene.worker("d0")])
    dispatch = DispatchRequest("r", [5] * 10, SamplingParams(1), only_if_idle=True)
    assert [response async for response in scene.fleet.generate(dispatch).responses()]
    [replica] = scene.fleet.available().ready
    replica.others = load
    with pytest.raises(OverloadedError):
        await anext(scene.fleet.generate(dispatch).responses())
    assert (len(worker.requests), replica.ours) == (1, Load())


async def test_an_option_goes_only_to_a_worker_that_knows_it(scene):
    old, new = await scene.worker("d0"), await scene.worker("d1")
    new.info.features.append("bad_words")
    await scene.route_to([old, new])
    assert {await scene.generate(bad_words=["dog"]) for _ in range(4)} == {"d1"}
    with pytest.raises(UnavailableError, match="allowed_token_ids: the decode workers are too old"):
        await scene.generate(bad_words=["dog"], allowed_token_ids=[5])
    new.breaks_off = True
    with pytest.raises(UnavailableError, match="lost d1"):
        await scene.generate(bad_words=["dog"])
    assert not old.requests


@pytest.mark.parametrize(
    ("refusal", "error", "attempts"), [(FULL, OverloadedError, 4), (LOST, UnavailableError, 6)]
)
async def test_a_refused_request_goes_to_another_worker(scene, refusal, error, attempts):
    workers = [await scene.worker(f"d{number}") for number in range(6)]
    await scene.route_to(workers)
    workers[0].refusal = refusal
    assert await scene.generate() == "d1"
    for worker in workers:
        worker.refusal, worker.requests = refusal, []
    with pytest.raises(error):
        await scene.generate()
    assert (
        sorted(len(worker.requests) for worker in workers) == [0] * (6 - attempts) + [1] * attempts
    )
    assert {replica.ours for replica in scene.fleet.registry.replicas} == {Load()}


async def test_a_worker_that_was_full_comes_last_until_it_reports_again(scene):
    small, busy = await scene.worker("d1"), await scene.worker("d2")
    small.info.max_requests, small.refusal, busy.info.running = 1, FULL, 50
    await scene.route_to([small, busy])
    assert [await scene.generate() for _ in range(3)] == ["d2"] * 3
    assert len(small.requests) == 1
    small.refusal = None
    await scene.refresh()
    assert await scene.generate() == "d1"


async def test_a_broken_stream_goes_on_from_the_tokens_already_sent(scene):
    first, other_class, same_class = [await scene.worker(name) for name in ("d1", "d2", "d3")]
    first.info.numerics = same_class.info.numerics = "ours"
    await scene.route_to([first, other_class, same_class])
    first.breaks_off = True
    assert await scene.generate() == "d3"
    [request] = same_class.requests
    assert (request.resumed, request.choices[0].output_token_ids) == (True, [5])
    assert request.sampling == first.requests[0].sampling


async def test_a_request_that_kills_workers_stops_short_of_the_whole_fleet(scene):
    workers = [await scene.worker(f"d{number}") for number in range(6)]
    await scene.route_to(workers)
    for worker in workers:
        worker.breaks_off = True
    with pytest.raises(UnavailableError, match="--max-failovers"):
        await scene.generate()
    assert sum(len(worker.requests) for worker in workers) == 4
    assert {replica.ours for replica in scene.fleet.registry.replicas} == {Load()}


async def test_a_stream_does_not_go_on_with_other_weights(scene):
    first, other = await scene.worker("d1"), await scene.worker("d2", weights=b"other")
    await scene.route_to([first, other])
    first.breaks_off = True
    with pytest.raises(UnavailableError, match="lost d1"):
        await scene.generate()
    assert not other.requests


async def test_nor_do_a_prompts_scores(scene):
    first, other = await scene.worker("d1"), await scene.worker("d2", weights=b"other")
    await scene.route_to([first, other])
    first.breaks_off, first.opening = True, [DecodeResponse(prompt_logprobs=[{"logprob": -1}])]
    dispatch = DispatchRequest("id", [5] * 10, SamplingParams(1, prompt_logprobs=0))
    stream = scene.fleet.generate(dispatch).responses()
    await anext(stream)
    first.is_down = True
    await scene.refresh()
    with pytest.raises(UnavailableError):
        await anext(stream)
    assert not other.requests


async def test_a_worker_that_was_full_is_asked_again_after_a_failover(scene):
    full, doomed = await scene.worker("d1"), await scene.worker("d2")
    await scene.route_to([full, doomed])
    full.refusal, doomed.breaks_off = FULL, True
    stream = Router([scene.fleet], 1).generate(Request(None, [5] * 10))
    await anext(stream)
    full.refusal = None
    assert [response async for response in stream][-1].route.decode_worker == "d1"


async def test_a_client_that_lags_gets_the_reply_of_a_worker_that_has_since_left(scene):
    worker = await scene.worker("d1")
    await scene.route_to([worker])
    worker.opening *= 50
    stream = Router([scene.fleet], 1).generate(Request(None, [5] * 10))
    await anext(stream)
    worker.is_down = True
    await scene.refresh()
    last = [response async for response in stream][-1]
    assert (scene.status("state"), last.usage.completion_tokens) == (["dead"], 50)


async def test_a_default_length_does_not_shrink_in_a_failover(scene):
    lengths = {"d1": 1000, "d2": 40, "d3": 1000}
    first, small, roomy = [await scene.worker(name, length=n) for name, n in lengths.items()]
    await scene.route_to([first, small, roomy])
    first.breaks_off = True
    assert (await scene.generate(), small.requests) == ("d3", [])

    small.info.running, roomy.is_down = 9, True
    await scene.refresh()
    with pytest.raises(UnavailableError):
        await scene.generate()
    assert small.requests[0].sampling.max_tokens == 30


async def test_a_control_call_to_a_worker_ends_when_that_is_found_dead(scene):
    worker = await scene.worker("d1")
    await scene.route_to([worker])
    control = asyncio.create_task(scene.fleet.workers[0].control(ControlRequest(suspend=True)))
    worker.is_down = True
    await scene.refresh()
    with pytest.raises(UnavailableError, match="does not answer"):
        await asyncio.wait_for(control, 60)


async def test_an_echo_that_the_router_could_not_hold_is_refused(scene):
    await scene.route_to([await scene.worker("d1")])
    request = Request(None, PromptBatch([[5] * 900] * 4), {"logprobs": 20}, n=128, echo=True)
    with pytest.raises(InvalidRequestError, match="echo: would give 9676800"):
        await anext(Router([scene.fleet], 1).generate(request))


async def test_load_from_other_routers_steers_requests(scene):
    workers = [await scene.worker(name) for name in ("d1", "d2")]
    await scene.route_to(workers)
    for busy, expected in [(0, "d2"), (1, "d1")]:
        workers[busy].info.running, workers[1 - busy].info.running = 3, 0
        await scene.refresh()
        assert [await scene.generate() for _ in range(3)] == [expected] * 3


async def test_a_request_goes_where_it_fits_and_a_default_length_fits_anywhere(scene):
    small, large = await scene.worker("d1", length=50), await scene.worker("d2", length=500)
    await scene.route_to([small, large])
    assert await scene.generate() == "d1"
    assert small.requests[0].sampling.max_tokens == 40
    assert await scene.generate(sampling={"max_tokens": 41}) == "d2"


async def test_of_two_sets_of_weights_that_of_the_most_decode_workers_serves(scene, caplog):
    odd, second, third = [await scene.worker(name) for name in ("d1", "d2", "d3")]
    odd.info.model.fingerprint = b"odd"
    prefill = await scene.worker("p", weights=b"odd")
    await scene.route_to([odd, second, third], [prefill])
    assert {await scene.generate() for _ in range(4)} == {"d2", "d3"}
    assert not any(request.prefill.address for request in second.requests + third.requests)
    assert [bool(problem) for problem in scene.status("problem")] == [True, True, False, False]
    assert caplog.text.count(f"d1 at {odd.address} is not used") == 1

    # One against one: the prefill worker decides.
    await scene.route_to([second, odd], [prefill])
    assert await scene.generate() == "d1"
    assert odd.requests[0].prefill.address == prefill.address


async def test_workers_without_a_protocol_version_in_common_are_not_paired(scene):
    decode, prefill = await scene.worker("d"), await scene.worker("p")
    prefill.info.versions.oldest = prefill.info.versions.newest = 7
    await scene.route_to([decode], [prefill])
    await scene.generate()
    assert not decode.requests[0].prefill.address
    assert "protocol versions" in scene.status("problem")[0]


async def test_one_process_at_two_addresses_is_one_worker(scene):
    await scene.route_to([await scene.worker("d"), await scene.worker("d")])
    assert len(scene.fleet.available().ready) == 1
    assert "is the same process" in scene.status("problem")[1]


async def test_a_replica_dies_alone_but_all_go_with_their_process(scene):
    first, second, later = [await scene.worker(name) for name in ("d1", "d1", "d2")]
    first.info.replica_addresses.append(second.address)
    await scene.route_to([first])

    async def routed_to():
        await scene.refresh()
        return [replica.name for replica in scene.fleet.available().ready]

    assert await routed_to() == [first.address, second.address]
    second.is_down = True
    assert (await routed_to(), scene.status("state")) == ([first.address], ["ready"])
    first.is_down, second.is_down = True, False
    assert (await routed_to(), scene.fleet.registry.replicas) == ([], {})
    first.is_down, first.info.id, first.info.replica_addresses[0] = False, "d2", later.address
    assert await routed_to() == [first.address, later.address]


async def test_snapshots_follow_a_worker_whose_events_never_arrive_and_then_its_successor(scene):
    worker = await scene.worker("d1")
    await scene.route_to([worker])
    for name, next_event, blocks in [("d1", 5, [1, 2, 3]), ("d1", 6, [1, 2]), ("d2", 1, [9])]:
        worker.info.id, worker.info.next_event, worker.blocks = name, next_event, blocks
        await scene.refresh()
        await soon(lambda: scene.status("index")[0]["in_sync"])
        assert (
            scene.status("index")[0]["blocks"] == len(scene.fleet.dispatcher.index) == len(blocks)
        )


async def test_a_workers_groups_are_taken_from_its_report_and_without_any_it_still_serves(scene):
    windowed, bare = await scene.worker("d1"), await scene.worker("d2")
    windowed.info.groups[0].blocks_held, windowed.info.running = 5, 1
    windowed.info.groups.add(kind="sliding_window", lookback=63, paged=True, block_bytes=160)
    windowed.info.groups.add(kind="mamba", lookback=1, block_bytes=7, blocks_held=1)
    bare.info.ClearField("groups")
    await scene.route_to([windowed, bare])
    first, second = scene.fleet.available().ready
    groups = [(group.retention, group.entry_bytes) for group in first.profile.groups]
    assert groups == [(FULL_ATTENTION, 0), (sliding_window(64), 10), (RECURRENT, 7)]
    assert (first.others, second.profile.groups) == (Load(1, 0, 80), ())
    await soon(lambda: all(index["in_sync"] for index in scene.status("index")))
    stream = Router([scene.fleet], 1).generate(Request(None, [5] * 100))
    assert [update async for update in stream][-1].route.decode_worker == "d2"


async def test_a_failing_resolver_keeps_the_workers_and_a_vanished_name_does_not(monkeypatch):
    async def look_up(host, port, **_):
        if isinstance(answer, OSError):
            raise answer
        return [(0, 0, 0, "", (address, port)) for address in answer]

    monkeypatch.setattr(asyncio.get_running_loop(), "getaddrinfo", look_up)
    source, both = AddressSource("dns:///name:7"), ["127.0.0.2:7", "[::1]:7"]
    for answer, expected in [  # noqa: B007
        (["::1", "127.0.0.2", "::1"], both),
        (socket.gaierror(socket.EAI_AGAIN, "try again"), both),
        (socket.gaierror(socket.EAI_NONAME, "no such name"), []),
    ]:
        await source.refresh()
        assert source.addresses == expected
