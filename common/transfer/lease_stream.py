"""One end of a lease's stream: messages in order, heartbeats, and a limit on silence."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any, Generic, Protocol, TypeVar

import grpc

from splitserve.common.base.errors import HandoffError, PeerLostError
from splitserve.common.base.tasks import alongside
from splitserve.protos.v1.prefill_pb2 import Heartbeat, PrefillRequest, PrefillResponse

HEARTBEAT_SECONDS = 1
_INBOX_SIZE = 64

Outgoing = TypeVar("Outgoing", PrefillRequest, PrefillResponse)


class Stream(Protocol):
    """A client's call or a server's context."""

    async def read(self) -> Any: ...

    async def write(self, message: Any, /) -> None: ...


class LeaseStream(Generic[Outgoing]):
    def __init__(self, stream: Stream, outgoing: type[Outgoing], silence_limit: float) -> None:
        self._stream = stream
        self._heartbeat: Outgoing = outgoing(heartbeat=Heartbeat())
        self._silence_limit = silence_limit
        self._inbox: asyncio.Queue[tuple[str, Any]] = asyncio.Queue(_INBOX_SIZE)
        self._writing = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def alive(self) -> AsyncIterator[None]:
        """Interrupts the block with `HandoffError` if the stream breaks or falls silent."""
        async with alongside(self._listen(), self._beat()):
            yield
            await self._writing.acquire()  # cancelling a heartbeat's write would fail the stream

    async def send(self, message: Outgoing) -> None:
        # A write fails when the stream has ended, and the listener reports why it did.
        with contextlib.suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            async with self._writing:
                await self._stream.write(message)

    async def receive(self, *expected: str) -> Any:
        """The next message, which must be one of those members of the oneof."""
        kind, message = await self._inbox.get()
        if kind not in expected:
            raise HandoffError(f"the peer sent {kind} in place of {expected[0]}")
        return message

    async def _listen(self) -> None:
        try:
            while True:
                async with asyncio.timeout(self._silence_limit):
                    message = await self._stream.read()
                if message is grpc.aio.EOF:
                    return await self._inbox.put(("the end of its stream", None))
                if (kind := message.WhichOneof("message")) not in (None, "heartbeat"):
                    await self._inbox.put((kind, getattr(message, kind)))
        except TimeoutError:
            raise PeerLostError(f"the peer was silent for {self._silence_limit:g} s") from None
        except grpc.aio.AioRpcError as error:
            failure = PeerLostError if error.code() == grpc.StatusCode.UNAVAILABLE else HandoffError
            raise failure(f"{error.code().name}: {error.details()}") from None

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self.send(self._heartbeat)
