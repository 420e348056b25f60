"""Carries the messages of many calls on one stream, so that a step costs a router one read."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

from splitserve.common.base.errors import UnavailableError
from splitserve.common.rpc.status import Context
from splitserve.common.wire.messages import FEED_WINDOW
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse, FeedRequest, FeedResponse

Write = Callable[[DecodeResponse], Awaitable[None]]

_MOST_PENDING_BYTES = 1 << 20
_OPENING_SECONDS = 30


class _Feed:
    def __init__(self) -> None:
        self.users = 0
        self.has_opened = asyncio.Event()
        self._calls: list[int] = []
        self._messages: list[bytes] = []
        self._size = 0
        self._has_messages = asyncio.Event()
        self._has_room = asyncio.Event()

    async def post(self, call: int, response: DecodeResponse) -> None:
        while self._size >= _MOST_PENDING_BYTES:
            self._has_room.clear()
            await self._has_room.wait()
        self.add(call, response.SerializeToString())

    def add(self, call: int, message: bytes) -> None:
        self._calls.append(call)
        self._messages.append(message)
        self._size += len(message)
        self._has_messages.set()

    async def take(self) -> FeedResponse:
        """A step wakes all its calls before the first of them wakes this, so it gets them all."""
        await self._has_messages.wait()
        self._has_messages.clear()
        batch = FeedResponse(calls=self._calls, messages=self._messages)
        self._calls, self._messages, self._size = [], [], 0
        self._has_room.set()
        return batch


class Feeds:
    """A feed exists while any call names it, as its own call may not be the first to arrive."""

    def __init__(self) -> None:
        self._feeds: dict[str, _Feed] = {}

    async def serve(self, context: Context) -> None:
        if not isinstance(opening := await context.read(), FeedRequest):
            return
        sent = received = 0
        with self._using(opening.feed_id) as feed:
            feed.has_opened.set()
            while True:
                batch = await feed.take()
                await context.write(batch)
                sent += len(batch.calls)
                while sent - received >= FEED_WINDOW:
                    if not isinstance(receipt := await context.read(), FeedRequest):
                        return
                    received = receipt.received

    @asynccontextmanager
    async def outlet(self, request: DecodeRequest, own_stream: Write) -> AsyncIterator[Write]:
        """Where the request wants its messages."""
        if not request.feed_id:
            yield own_stream
            return
        with self._using(request.feed_id) as feed:
            yield partial(feed.post, request.number_in_feed)
            feed.add(request.number_in_feed, b"")
            # A short reply can be complete before its feed opens, and would vanish with this call.
            try:
                async with asyncio.timeout(_OPENING_SECONDS):
                    await feed.has_opened.wait()
            except TimeoutError:
                raise UnavailableError("the feed that feed_id names was never opened") from None

    @contextmanager
    def _using(self, feed_id: str) -> Iterator[_Feed]:
        feed = self._feeds.get(feed_id) or self._feeds.setdefault(feed_id, _Feed())
        feed.users += 1
        try:
            yield feed
        finally:
            feed.users -= 1
            if not feed.users:
                del self._feeds[feed_id]
