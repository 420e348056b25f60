import asyncio
import contextlib

import msgspec
import pytest
import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from splitserve.common.base.errors import HandoffError, RankError
from splitserve.common.base.tasks import to_the_end
from splitserve.common.parallel.channel import Channel, Inbox, LeaderStopped

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def leader_of(handler):
    """Yields rank 0's channel, and the task in which rank 1 answers with the handler."""
    leader, follower = channels = [Channel(rank, "127.0.0.1") for rank in range(2)]
    addresses = [channel.address for channel in channels]
    follower.handler = lambda message: handler(msgspec.msgpack.decode(message))

    async def follow():
        async with follower.open(addresses, silence=60):
            await asyncio.Event().wait()

    following = asyncio.create_task(follow())
    try:
        async with asyncio.timeout(60), leader.open(addresses, silence=60):
            yield leader, following
    finally:
        await asyncio.wait([following], timeout=60)


async def test_messages_arrive_in_order_and_a_refusal_fails_only_its_call():
    heard = []

    async def answer(message):
        if message == "refuse":
            raise HandoffError("no")
        return heard

    def handle(message):
        return answer(message) if isinstance(message, str) else heard.append(message)

    async with leader_of(handle) as (leader, following):
        for number in range(5000):
            leader.send([1], number)
        with pytest.raises(HandoffError, match="rank 1: no"):
            await leader.call(1, "refuse", None)
        assert await leader.call(1, "report", list[int]) == list(range(5000))
    assert isinstance(following.exception(), LeaderStopped)


async def test_a_cancelled_call_lasts_as_long_as_its_work_but_a_rank_can_leave_meanwhile():
    started, never = asyncio.Event(), asyncio.Event()

    async def stall(_):
        started.set()
        await to_the_end(never.wait())

    async with leader_of(stall) as (leader, following):
        call = asyncio.create_task(leader.call(1, "read", None))
        await started.wait()
        call.cancel()
        assert (await asyncio.wait([call], timeout=0.3))[1] == {call}
        never.set()
        await asyncio.wait([call])

        started.clear()
        never.clear()
        leader.send([1], "read")
        await started.wait()
    assert isinstance(following.exception(), LeaderStopped)
    never.set()


async def test_a_bug_in_an_answer_fails_both_ranks():
    async def broken(message):
        if message == "work":
            raise ZeroDivisionError("a bug")

    with pytest.raises(RankError, match="rank 1 has stopped: a bug"):  # noqa: PT012
        async with leader_of(broken) as (leader, following):
            # The ranks share this loop, so one that is leaving could not be admitted by the other.
            await leader.call(1, "connect", None)
            leader.send([1], "work")
            await asyncio.Event().wait()
    assert isinstance(following.exception(), ZeroDivisionError)


@pytest.mark.parametrize("knows_the_public_key", [False, True])
async def test_an_inbox_admits_only_the_ranks_of_its_worker(knows_the_public_key):
    async def echo(message):
        return message

    async with leader_of(echo) as (leader, _):
        with zmq.asyncio.Context() as context, context.socket(zmq.PUSH) as stranger:
            stranger.linger = 0
            if knows_the_public_key:
                stranger.curve_serverkey = leader.address.public_key
                stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
            endings = (
                zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_HANDSHAKE_FAILED_AUTH
            ) | zmq.EVENT_DISCONNECTED
            with stranger.get_monitor_socket(endings) as monitor:
                stranger.connect(leader.address.endpoint)
                ending = parse_monitor_message(await monitor.recv_multipart())["event"]
                stranger.disable_monitor()
        assert ending != zmq.EVENT_HANDSHAKE_SUCCEEDED
        assert await leader.call(1, "still there", str) == "still there"


async def test_a_message_is_unreadable_on_the_wire():
    seen, heard = bytearray(), asyncio.Event()
    leader, follower = (Channel(rank, "127.0.0.1") for rank in range(2))
    follower.handler = lambda message: heard.set()

    async def copy(source, target):
        with contextlib.closing(target), contextlib.suppress(ConnectionError):
            while data := await source.read(65536):
                seen.extend(data)
                target.write(data)

    async def relay(reader, writer):
        port = int(follower.address.endpoint.rpartition(":")[2])
        back, onward = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(copy(reader, onward), copy(back, writer))

    async with await asyncio.start_server(relay, "127.0.0.1", 0) as wire:
        endpoint = f"tcp://127.0.0.1:{wire.sockets[0].getsockname()[1]}"
        addresses = [leader.address, Inbox(endpoint, follower.address.public_key)]
        async with (
            asyncio.timeout(60),
            leader.open(addresses, silence=60),
            follower.open(addresses, silence=60),
        ):
            leader.send([1], "a private prompt" * 100)
            await heard.wait()
    assert len(seen) > 1600
    assert b"private" not in seen
