"""Carries the messages of many calls on one stream, so that a step costs a router one read.

The feed pulls each message when it may send it. So a token wakes no task of its own, and what a
busy router or a slow client is not ready for stays in the engine.
"""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from splitserve.common.base.errors import UnavailableError
from splitserve.common.base.tasks import alongside
from splitserve.common.rpc.status import Context
from splitserve.common.wire.messages import END_OF_CALL, FEED_WINDOW
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse, FeedRequest, FeedResponse

# None means that there is no more until the outlet is woken.
Messages = Iterator[DecodeResponse | None]

BATCH_BYTES = 1 << 20
_OPENING_SECONDS = 30
_CLOSED = "the feed that feed_id names has closed"


class Outlet:
    """One call's place in a feed."""

    def __init__(self, feed: "_Feed", request: DecodeRequest) -> None:
        self.number = request.number_in_feed
        self.read_bytes = 0
        self.done = asyncio.Future[Exception | None]()
        self._feed = feed
        self._window = request.window_bytes or math.inf
        self._messages: Messages | None = None
        self._record: Callable[[bytes], None] | None = None
        self._sent_bytes = 0
        self._is_ready = False

    async def send(self, messages: Messages, record: Callable[[bytes], None] | None = None) -> None:
        """Returns once the feed has taken them all. Raises what they raise."""
        self._messages, self._record = messages, record
        self.wake()
        try:
            async with asyncio.timeout(_OPENING_SECONDS):
                await self._feed.has_opened.wait()
        except TimeoutError:
            raise UnavailableError("the feed that feed_id names was never opened") from None
        if error := await self.done:
            raise error

    def wake(self) -> None:
        if not self._is_ready:
            self._is_ready = True
            (self._feed.ready if self._sent_bytes else self._feed.starting).append(self)
            self._feed.has_work.set()

    def take(self) -> list[bytes]:
        self._is_ready, taken = False, list[bytes]()
        try:
            while self._messages and self._sent_bytes - self.read_bytes < self._window:
                if self.done.done() or (response := next(self._messages)) is None:
                    break
                taken.append(message := response.SerializeToString())
                self._sent_bytes += len(message)
                if self._record is not None:
                    self._record(message)
        except StopIteration:
            taken.append(END_OF_CALL)
            self.end()
        except Exception as error:  # it ends this call alone
            self.end(error)
        return taken

    def end(self, error: Exception | None = None) -> None:
        if not self.done.done():
            self.done.set_result(error)


class _Feed:
    def __init__(self) -> None:
        self.users = 0
        self.outlets: dict[int, Outlet] = {}
        self.ready = deque[Outlet]()
        self.starting = deque[Outlet]()  # ready with their first message, which nothing holds back
        self.has_opened = asyncio.Event()
        self.has_closed = False
        self.has_work = asyncio.Event()
        self._sent = self._received = 0

    async def serve(self, context: Context) -> None:
        self.has_opened.set()
        try:
            async with alongside(self._send_batches(context)):
                while isinstance(receipt := await context.read(), FeedRequest):
                    self._acknowledge(receipt)
        finally:
            self.has_closed = True
            for outlet in self.outlets.values():
                outlet.end(UnavailableError(_CLOSED))

    @property
    def _has_room(self) -> bool:
        return self._sent - self._received < FEED_WINDOW

    def _acknowledge(self, receipt: FeedRequest) -> None:
        self._received = receipt.received
        self.has_work.set()
        for number, read_bytes in receipt.read_bytes.items():
            if outlet := self.outlets.get(number):
                outlet.read_bytes = read_bytes
                outlet.wake()

    async def _send_batches(self, context: Context) -> None:
        """A step wakes all its outlets before this runs, so one batch has them all."""
        while True:
            while not (self.starting or (self.ready and self._has_room)):
                self.has_work.clear()
                await self.has_work.wait()
            calls, messages, size = list[int](), list[bytes](), 0
            while size < BATCH_BYTES and (due := self.starting or (self._has_room and self.ready)):
                outlet = due.popleft()
                for message in outlet.take():
                    calls.append(outlet.number)
                    messages.append(message)
                    size += len(message)
            if calls:
                self._sent += len(calls)
                await context.write(FeedResponse(calls=calls, messages=messages))


class Feeds:
    """A feed exists while any call names it, as its own call may not be the first to arrive."""

    def __init__(self) -> None:
        self._feeds: dict[str, _Feed] = {}

    async def serve(self, context: Context) -> None:
        if isinstance(opening := await context.read(), FeedRequest):
            with self._using(opening.feed_id) as feed:
                await feed.serve(context)

    @contextmanager
    def outlet(self, request: DecodeRequest) -> Iterator[Outlet]:
        if not request.feed_id:
            raise UnavailableError("the call names no feed for its tokens. Upgrade the router")
        with self._using(request.feed_id) as feed:
            if feed.has_closed:
                raise UnavailableError(_CLOSED)
            feed.outlets[request.number_in_feed] = outlet = Outlet(feed, request)
            try:
                yield outlet
            finally:
                outlet.end()
                feed.outlets.pop(outlet.number, None)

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
