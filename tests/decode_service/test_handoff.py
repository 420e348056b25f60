"""The reader's side, against a real prefill process, with the test deciding when reads happen."""

import asyncio
import contextlib
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from splitserve.common.base.errors import HandoffError, StartupError, UnavailableError
from splitserve.common.base.tasks import to_the_end
from splitserve.common.rpc.channels import connect
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.transfer import selector
from splitserve.common.wire.messages import sampling_to_proto
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse
from splitserve.router.fleet.token_feed import DecodeClient
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.owners import NIXL_OVER_TCP
from tests.support.processes import Process
from tests.support.services import blocks_held, local_worker, soon

pytestmark = pytest.mark.anyio
PARAMS = SamplingParams(max_tokens=20, seed=4)


@pytest.fixture(scope="module")
def owner(tiny):
    flags = ["--grpc-port=0", "--kv-cache-gb=0.01", "--peer-timeout=2"]
    with Process("prefill", tiny, *flags, env=NIXL_OVER_TCP) as process:
        process.worker_address()
        yield process


@pytest.fixture
def over_tcp(monkeypatch):
    for name, value in NIXL_OVER_TCP.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def prompt(request):
    """New to the owner, which therefore announces it in one piece."""
    return random_prompt(request.node.name, 100)


@pytest.fixture
def expected(tiny, prompt):
    return generate(make_engine(tiny), [(prompt, PARAMS)])[0].tokens[len(prompt) :]


class Decoder:
    def __init__(self, worker, channel, owner, prompt):
        self.worker, self.channel, self._owner, self._prompt = worker, channel, owner, prompt
        self.transport = worker.rank.transports[0]

    def around_reads(self, wrapper):
        read = self.transport.read

        async def wrapped(*arguments):
            async with contextlib.asynccontextmanager(wrapper)():
                await read(*arguments)

        self.transport.read = wrapped

    def call(self, prompt=None, handoff=True):
        request = DecodeRequest(
            prompt_token_ids=prompt or self._prompt, sampling=sampling_to_proto(PARAMS)
        )
        if handoff:
            request.prefill.address, request.prefill.always = self._owner.worker_address(), True
        return DecodeClient(self.channel).decode(request)

    async def transport_of_a_handoff(self):
        return (await collect(self.call(random_prompt(os.urandom(8).hex(), 20)))).route.transport

    async def hand_off_until_it_is_over(self, transport):
        async with asyncio.timeout(60):
            while (used := await self.transport_of_a_handoff()) != transport:
                assert used == "grpc"


async def stop(owner):
    owner.popen.send_signal(signal.SIGSTOP)
    threads = Path(f"/proc/{owner.popen.pid}/task")
    await soon(lambda: all(") T " in stat.read_text() for stat in threads.glob("*/stat")))


async def collect(call):
    whole = DecodeResponse()
    while not whole.finish_reason:
        part = await call.read()
        if part.HasField("route"):
            whole.ClearField("route")
        whole.MergeFrom(part)
    return whole


@pytest.fixture(params=["nixl", "grpc"])
async def decoder(request, tiny, owner, prompt, over_tcp):
    async with (
        local_worker("decode", tiny, transport=request.param) as (worker, address),
        connect(address) as channel,
    ):
        yield Decoder(worker, channel, owner, prompt)
        owner.popen.send_signal(signal.SIGCONT)
        await soon(lambda: blocks_held(worker) == 0)


async def test_the_first_token_does_not_wait_for_the_reads(decoder, expected):
    allowed = asyncio.Event()

    async def held_back():
        await allowed.wait()
        yield

    decoder.around_reads(held_back)
    call = decoder.call()
    assert (await call.read()).token_ids == expected[:1]
    allowed.set()
    rest = await collect(call)
    assert (rest.token_ids, rest.route.transport) == (expected[1:], decoder.transport.name)


async def test_the_output_really_comes_from_the_transferred_bytes(decoder, expected):
    async def then_erase():
        yield
        decoder.worker.engine.storage.memory.zero_()

    decoder.around_reads(then_erase)
    assert (await collect(decoder.call())).token_ids != expected


@pytest.mark.parametrize("block_size", [16, 24], ids=["in place", "staged"])
async def test_with_verification_one_wrong_bit_discards_the_blocks_and_is_counted(
    tiny, owner, prompt, expected, over_tcp, block_size
):
    async with (
        local_worker("decode", tiny, verify_transfers=True, block_size=block_size) as (worker, at),
        connect(at) as channel,
    ):
        decoder = Decoder(worker, channel, owner, prompt)
        assert (await collect(decoder.call([5, 6]))).route.transport == "nixl"
        assert worker.puller.checksum_mismatches == 0
        read = decoder.transport.read

        async def read_and_flip_a_bit(source, ranges):
            await read(source, ranges)
            worker.engine.storage.memory[ranges.target[0] + 3] ^= 64

        decoder.transport.read = read_and_flip_a_bit
        reply = await collect(decoder.call())
        assert (reply.token_ids, reply.route.HasField("prefill_worker")) == (expected, False)
        assert worker.puller.checksum_mismatches == 1
        await soon(lambda: blocks_held(worker) == 0)


async def test_what_was_read_is_discarded_without_the_owners_confirmation(decoder, owner, expected):
    async def then_erase_and_stop_the_owner():
        yield
        decoder.worker.engine.storage.memory.zero_()
        await stop(owner)

    decoder.around_reads(then_erase_and_stop_the_owner)
    reply = await collect(decoder.call())
    assert (reply.token_ids, reply.route.HasField("prefill_worker")) == (expected, False)


@pytest.mark.parametrize("cancel", [False, True])
async def test_blocks_stay_in_quarantine_while_a_read_can_still_land(
    decoder, owner, expected, cancel
):
    reading = asyncio.Event()

    async def with_the_owner_stopped():
        await stop(owner)
        reading.set()
        yield

    assert (await collect(decoder.call([5, 6]))).route.transport  # connects while the owner runs
    decoder.around_reads(with_the_owner_stopped)
    scheduler, call = decoder.worker.engine.scheduler, decoder.call()
    if cancel:
        await reading.wait()
        call.close()
    else:
        assert (await collect(call)).token_ids == expected
    await soon(lambda: not scheduler.running)
    assert (await collect(decoder.call(handoff=False))).token_ids == expected

    # A gRPC read is written by the reader itself, so cancelling it is enough.
    assert blocks_held(decoder.worker) == (7 if decoder.transport.name == "nixl" else 0)
    owner.popen.send_signal(signal.SIGCONT)
    await soon(lambda: blocks_held(decoder.worker) == 0)
    assert (await collect(decoder.call(handoff=False))).token_ids == expected


@pytest.mark.parametrize("decoder", ["nixl"], indirect=True)
async def test_a_quarantine_that_fills_the_pool_fails_one_request_and_not_the_queue(decoder, owner):
    async def with_the_owner_stopped():
        await stop(owner)
        yield

    await collect(decoder.call([5, 6]))
    decoder.around_reads(with_the_owner_stopped)
    pool = decoder.worker.engine.scheduler.cache.pools[0]
    taken = pool.allocate(pool.total - 10)  # leaves room for the prompt once, and not twice
    with pytest.raises(UnavailableError, match="stalled worker"):
        await collect(decoder.call())
    assert len((await collect(decoder.call([7], handoff=False))).token_ids) == 20
    pool.release(taken)


@pytest.mark.parametrize("decoder", ["nixl"], indirect=True)
async def test_where_nixl_reads_fail_grpc_takes_over_until_a_probe_works(
    decoder, expected, monkeypatch
):
    now, reads, probes = 0, [], []
    monkeypatch.setattr(selector, "time", SimpleNamespace(monotonic=lambda: now))

    def failing(attempts):
        async def fail(*arguments):
            attempts.append(now)
            raise HandoffError("no route")

        return fail

    with mock.patch.multiple(decoder.transport, read=failing(reads), probe=failing(probes)):
        reply = await collect(decoder.call())
        assert (reply.token_ids, reply.route.transport) == (expected, "grpc")
        for now in [0.5, 1, 2, 3, 6, 7]:  # noqa: B007
            assert await decoder.transport_of_a_handoff() == "grpc"
    assert (reads, probes) == ([0], [1, 3, 7])
    now = 15
    await decoder.hand_off_until_it_is_over("nixl")


@pytest.mark.parametrize("decoder", ["nixl"], indirect=True)
async def test_a_probe_that_hangs_holds_up_no_request_and_pins_no_block(decoder, monkeypatch):
    monkeypatch.setattr(selector, "_FIRST_BACKOFF_SECONDS", 0)
    landed, probes = asyncio.Event(), []

    async def hanging(*arguments):
        probes.append(arguments)
        await landed.wait()

    with mock.patch.multiple(
        decoder.transport, read=mock.AsyncMock(side_effect=HandoffError("no route")), probe=hanging
    ):
        assert [await decoder.transport_of_a_handoff() for _ in range(4)] == ["grpc"] * 4
        await soon(lambda: blocks_held(decoder.worker) == 0)
    assert len(probes) == 1
    landed.set()
    await decoder.hand_off_until_it_is_over("nixl")


@pytest.mark.parametrize("block_size", [16, 24], ids=["in place", "staged"])
async def test_where_a_nixl_read_hangs_the_owner_ties_up_no_more_than_it_has(
    tiny, owner, prompt, expected, block_size
):
    landed, attempts = asyncio.Event(), []

    async def hanging(*arguments):
        attempts.append(arguments)
        await to_the_end(landed.wait())

    async with (
        local_worker("decode", tiny, block_size=block_size) as (worker, at),
        connect(at) as channel,
    ):
        decoder = Decoder(worker, channel, owner, prompt)
        decoder.transport.read = hanging
        replies = [await collect(decoder.call()) for _ in range(3)]
        assert [reply.token_ids for reply in replies] == [expected] * 3
        assert [reply.route.transport for reply in replies] == ["", "grpc", "grpc"]
        assert len(attempts) == 1
        assert worker.rank.reader._staging.qsize() == (8 if block_size == 16 else 7)
        landed.set()
        await soon(lambda: blocks_held(worker) == 0)


@pytest.mark.parametrize("decoder", ["nixl"], indirect=True)
async def test_nixl_is_used_again_once_its_stall_is_over_though_it_never_worked(decoder):
    landed = asyncio.Event()

    async def late():
        await to_the_end(landed.wait())
        yield

    decoder.around_reads(late)
    assert [await decoder.transport_of_a_handoff() for _ in range(2)] == ["", "grpc"]
    landed.set()
    await soon(lambda: blocks_held(decoder.worker) == 0)
    await decoder.hand_off_until_it_is_over("nixl")


@pytest.mark.parametrize("decoder", ["grpc"], indirect=True)
async def test_a_lender_that_has_nothing_costs_no_connection(decoder, owner, prompt, expected):
    request = DecodeRequest(prompt_token_ids=prompt, sampling=sampling_to_proto(PARAMS))
    request.lender.address, request.lender.tokens = owner.worker_address(), 64
    async with decoder.worker.rank.peers.use(request.lender.address) as peer:
        channel = peer.channel
        reply = await collect(DecodeClient(decoder.channel).decode(request))
        assert peer.channel is channel
    assert (reply.token_ids, reply.route.computed_prompt_tokens) == (expected, len(prompt))


async def test_nothing_is_kept_about_an_owner_that_has_died(tiny, prompt):
    async with local_worker("decode", tiny) as (worker, at), connect(at) as channel:
        with Process("prefill", tiny, "--grpc-port=0", "--kv-cache-gb=0.01") as doomed:
            await asyncio.to_thread(doomed.worker_address)
            await collect(Decoder(worker, channel, doomed, prompt).call())
            kept = worker.rank.peers, worker.rank.transports[0]._remote_names
            assert list(map(len, kept)) == [1, 1]
            doomed.popen.kill()
        await soon(lambda: not any(map(len, kept)))


async def test_without_nixl_the_default_is_grpc_and_asking_for_it_is_refused(
    tiny, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, "nixl", None)
    async with local_worker("decode", tiny) as (worker, _):
        assert [transport.name for transport in worker.rank.transports] == ["grpc"]
    assert "will move over gRPC" in caplog.text
    with pytest.raises(StartupError, match="--transport grpc"):
        async with local_worker("decode", tiny, transport="nixl"):
            pass
