import asyncio
import contextlib

import msgspec
import pytest

from splitserve.common.errors import HandoffError, RankError
from splitserve.common.parallel.channel import Channel, Dismissed
from splitserve.common.tasks import to_the_end

pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def leader_of(handler):
    """Yields rank 0's channel, and the task in which rank 1 answers with the handler."""
    leader, follower = channels = [Channel(rank, "127.0.0.1") for rank in range(2)]
    addresses = [channel.address for channel in channels]
    follower.handler = lambda message: handler(msgspec.msgpack.decode(message))

    async def follow():
        async with follower.open("worker", addresses, silence=60):
            await asyncio.Event().wait()

    following = asyncio.create_task(follow())
    try:
        async with asyncio.timeout(60), leader.open("worker", addresses, silence=60):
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
            leader.tell([1], number)
        with pytest.raises(HandoffError, match="rank 1: no"):
            await leader.call(1, "refuse", None)
        assert await leader.call(1, "report", list[int]) == list(range(5000))
    assert isinstance(following.exception(), Dismissed)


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
        leader.tell([1], "read")
        await started.wait()
    assert isinstance(following.exception(), Dismissed)
    never.set()


async def test_a_bug_in_an_answer_fails_both_ranks():
    async def broken(_):
        raise ZeroDivisionError("a bug")

    with pytest.raises(RankError, match="rank 1 has stopped: a bug"):  # noqa: PT012
        async with leader_of(broken) as (leader, following):
            leader.tell([1], "work")
            await asyncio.Event().wait()
    assert isinstance(following.exception(), ZeroDivisionError)
