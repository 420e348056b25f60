"""Calls a decode worker, and gets the messages of all the calls on one stream, the feed.

A gRPC read costs more than all else that the router does for a token. The feed is never held up
by a client: what one has yet to read waits in its call, and beyond `CALL_WINDOW` on the worker.
It is held up by the `Pacer`, as a batch is acknowledged only once its calls have had their turn.
"""

import asyncio
import contextlib
import itertools
import secrets
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial

import grpc

from splitserve.common.base.errors import RequestError, UnavailableError
from splitserve.common.rpc.status import ACCEPTED, error_from_status
from splitserve.common.wire.messages import END_OF_CALL, FEED_WINDOW
from splitserve.protos.v1.decode_pb2 import (
    DecodeRequest,
    DecodeResponse,
    FeedRequest,
    SteerRequest,
    TranscriptRequest,
)
from splitserve.protos.v1.decode_pb2_grpc import DecodeStub
from splitserve.router.core.errors import DeadlineError
from splitserve.router.fleet.pacer import Pacer

CALL_WINDOW = 256 * 1024  # bytes of one call that its client has yet to read
_STEER_SECONDS = 2
_TRANSCRIPT_SECONDS = 5
_READS_IN_A_TURN = 32
_MOST_MERGED_TOKENS = 1024


class DecodeClient:
    def __init__(
        self,
        channel: grpc.aio.Channel,
        pacer: Pacer | None = None,
        on_heard: Callable[[], None] = lambda: None,
    ) -> None:
        self.stub = DecodeStub(channel)
        self.on_heard = on_heard
        self.pacer = pacer or Pacer()
        self.calls: set[DecodeCall] = set()  # that have not been closed
        self._feed: _TokenFeed | None = None

    def decode(
        self, request: DecodeRequest, seconds: float | None = None, worker_id: str = "the worker"
    ) -> "DecodeCall":
        if self._feed is None or not self._feed.is_open:
            self._feed = _TokenFeed(self)
        return DecodeCall(self._feed, request, seconds, worker_id)

    async def transcript(self, key: bytes) -> list[DecodeResponse]:
        """Empty if the worker has none, or is slow to give it."""
        call = self.stub.Transcript(TranscriptRequest(reply_key=key), timeout=_TRANSCRIPT_SECONDS)
        try:
            return [DecodeResponse.FromString(m) async for part in call for m in part.messages]
        except grpc.aio.AioRpcError:
            return []
        finally:
            call.cancel()


class _TokenFeed:
    """It closes once its calls' last messages have come, and a worker's drain waits for that."""

    def __init__(self, client: DecodeClient) -> None:
        self.client = client
        self.is_open = True
        self.id = secrets.token_hex(12)
        self._numbers = itertools.count()
        self._calls: dict[int, DecodeCall] = {}
        self._received = self._receipted = 0
        self._read_bytes: dict[int, int] = {}  # for the next receipt
        self._receipt_is_due = asyncio.Event()
        self._stream = client.stub.Feed(self._requests())
        self._task = asyncio.create_task(self._deliver())

    def join(self, call: "DecodeCall") -> int:
        self._calls[number := next(self._numbers)] = call
        return number

    def report_read(self, number: int, read_bytes: int) -> None:
        self._read_bytes[number] = read_bytes
        self._receipt_is_due.set()

    def leave(self, number: int) -> None:
        self._calls.pop(number, None)
        if not self._calls:
            self.is_open = False
            self._stream.cancel()

    async def _requests(self) -> AsyncIterator[FeedRequest]:
        yield FeedRequest(feed_id=self.id)
        while await self._receipt_is_due.wait() and self.is_open:
            self._receipt_is_due.clear()
            read_bytes, self._read_bytes = self._read_bytes, {}
            yield FeedRequest(received=self._received, read_bytes=read_bytes)

    async def _deliver(self) -> None:
        try:
            with contextlib.suppress(grpc.aio.AioRpcError):  # the calls say what went wrong
                async for batch in self._stream:
                    self.client.on_heard()
                    wakes = []
                    for number, message in zip(batch.calls, batch.messages, strict=False):
                        if call := self._calls.get(number):
                            call.put(message)
                            wakes.append(call.wake)
                    self.client.pacer.schedule([*wakes, partial(self._count, len(batch.calls))])
        finally:
            self.is_open = False
            self._receipt_is_due.set()
            for call in self._calls.values():
                call.wake()

    def _count(self, messages: int) -> None:
        self._received += messages
        if self._received - self._receipted >= FEED_WINDOW // 2:
            self._receipted = self._received
            self._receipt_is_due.set()


class DecodeCall:
    """One request on one worker. Closing it cancels the work, and so does the end of `seconds`."""

    def __init__(
        self, feed: _TokenFeed, request: DecodeRequest, seconds: float | None, worker_id: str
    ) -> None:
        self._feed = feed
        self._worker_id = worker_id
        self._id = request.call_id = secrets.token_hex(12)
        request.feed_id, request.window_bytes = feed.id, CALL_WINDOW
        self._number = request.number_in_feed = feed.join(self)
        self._call = feed.client.stub.Decode(request, timeout=seconds)
        self._call.add_done_callback(lambda _: self.wake())
        self._messages = deque[bytes]()
        self._is_complete = False
        self._problem: str | None = None  # once it has been closed
        self._read_bytes = self._reported_bytes = 0
        self._reads_without_waiting = 0
        self._reader: asyncio.Future[None] | None = None
        feed.client.calls.add(self)

    @property
    def is_open(self) -> bool:
        return not self._call.done()

    async def __aiter__(self) -> AsyncIterator[DecodeResponse]:
        while await self._has_more():
            yield await self.read()

    async def read(self) -> DecodeResponse:
        """For a caller that knows when to stop. One that lags gets larger messages."""
        messages = self._messages
        self._reads_without_waiting = self._reads_without_waiting + 1 if messages else 0
        if not (messages or await self._has_more()):
            raise self._ended_early()
        if self._reads_without_waiting % _READS_IN_A_TURN == _READS_IN_A_TURN - 1:
            await asyncio.sleep(0)  # a long backlog must not hold up the other streams
        self._read_bytes += len(messages[0])
        response = DecodeResponse.FromString(messages.popleft())
        while messages and _can_grow(response):
            following = DecodeResponse.FromString(messages[0])
            if following.choice != response.choice or not following.token_ids:
                break
            if following.HasField("route"):
                response.ClearField("route")
            response.MergeFrom(following)
            self._read_bytes += len(messages.popleft())
        if self._read_bytes - self._reported_bytes >= CALL_WINDOW // 2:
            self._reported_bytes = self._read_bytes
            self._feed.report_read(self._number, self._read_bytes)
        return response

    async def was_accepted(self) -> bool:
        """Whether the worker began on it. Only for a call that has failed."""
        return bool(self._read_bytes or (await self._call.initial_metadata()).get(ACCEPTED[0]))

    async def steer(self, dismissed: Iterable[int] = (), pause: bool = False) -> None:
        """If the worker does not hear it, the stream shows why."""
        request = SteerRequest(call_id=self._id, dismissed=dismissed, pause=pause)
        with contextlib.suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):
            await self._feed.client.stub.Steer(request, timeout=_STEER_SECONDS)

    def close(self, problem: str = "was asked to stop") -> None:
        """A reader that lags still gets what has arrived, which may be the rest of its reply."""
        self._problem = self._problem or problem
        self._feed.client.calls.discard(self)
        self._call.cancel()
        self._feed.leave(self._number)
        self.wake()

    def put(self, message: bytes) -> None:
        if message != END_OF_CALL:
            self._messages.append(message)
        else:
            self._is_complete = True
            self._feed.leave(self._number)
        if not self._read_bytes:
            self.wake()  # a first token does not wait for its turn

    def wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)

    async def _has_more(self) -> bool:
        while not (self._messages or self._is_complete):
            if self._problem:
                raise UnavailableError(f"{self._worker_id} {self._problem}")
            # A call that has ended well may have overtaken its last messages.
            if self._call.done() and (code := await self._call.code()) != grpc.StatusCode.OK:
                # The worker's own timer may be the first to end the call, with another status.
                if code == grpc.StatusCode.DEADLINE_EXCEEDED or self._call.time_remaining() == 0:
                    raise DeadlineError
                status = grpc.aio.AioRpcError(code, details=await self._call.details())
                raise error_from_status(status, self._worker_id)
            if not self._feed.is_open:
                raise self._ended_early()
            self._reader = asyncio.Future()
            await self._reader
        return bool(self._messages)

    def _ended_early(self) -> RequestError:
        return UnavailableError(f"lost {self._worker_id}: its stream ended early")


def _can_grow(response: DecodeResponse) -> bool:
    return 0 < len(response.token_ids) < _MOST_MERGED_TOKENS and not response.finish_reason
