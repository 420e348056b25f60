"""Messages between the ranks of one worker: lossless, numbered, and with a limit on silence.

Each rank has one ZMQ inbox. A rank that falls silent, leaves, or misses a message fails the others.
Messages are encrypted with CURVE, under keys that each rank makes at its start, and an inbox admits
only the keys that came through the rendezvous.
"""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from enum import IntEnum
from typing import Any, NoReturn

import msgspec
import zmq
import zmq.asyncio
from zmq.auth.asyncio import AsyncioAuthenticator

from splitserve.common.base.addresses import join_address
from splitserve.common.base.errors import HandoffError, RankError
from splitserve.common.base.tasks import alongside, to_the_end

logger = logging.getLogger(__name__)

# Takes an encoded message. For a call, it returns the work that gives the answer.
Handler = Callable[[msgspec.Raw], Coroutine[Any, Any, object] | None]

_BEATS_PER_SECOND = 4
_MOST_QUEUED = 100_000
_MAX_MESSAGE_BYTES = 256 << 20
_GOODBYE_MILLISECONDS = 200


class LeaderStopped(Exception):  # noqa: N818
    """The leader was asked to stop, so this rank's work is over."""


class Inbox(msgspec.Struct, frozen=True):
    endpoint: str
    public_key: bytes


class _Members:
    """Tells ZMQ whose connections to admit."""

    def __init__(self) -> None:
        self.keys: asyncio.Future[set[bytes]] = asyncio.get_running_loop().create_future()

    async def callback(self, domain: str, key: bytes) -> bool:
        return key in await self.keys  # a quicker rank may call before this one knows of it


class _Kind(IntEnum):
    BEAT, MESSAGE, CANCEL, ANSWER, REFUSAL, GOODBYE = range(6)


class _Frame(msgspec.Struct, array_like=True):
    sender: int
    number: int
    kind: _Kind
    call: int
    body: msgspec.Raw


class Channel:
    def __init__(self, rank: int, host: str) -> None:
        self._rank = rank
        self._context = zmq.asyncio.Context()
        self._context.setsockopt(zmq.IPV6, ":" in host)
        self._members = _Members()
        self._authenticator = AsyncioAuthenticator(self._context)
        self._authenticator.configure_curve_callback(credentials_provider=self._members)
        self._authenticator.start()
        public_key, self._secret_key = zmq.curve_keypair()
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.setsockopt(zmq.CURVE_SERVER, True)
        self._inbox.setsockopt(zmq.CURVE_SECRETKEY, self._secret_key)
        self._inbox.setsockopt(zmq.MAXMSGSIZE, _MAX_MESSAGE_BYTES)
        self._inbox.bind(f"tcp://{join_address(host, 0)}")
        self.address = Inbox(self._inbox.getsockopt_string(zmq.LAST_ENDPOINT), public_key)
        self.handler: Handler | None = None
        self._addresses: list[Inbox] = []
        self._outboxes: dict[int, zmq.Socket[bytes]] = {}
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._missed_beats: dict[int, int] = {}
        self._fault: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._call_ids = itertools.count(1)
        self._calls: dict[int, asyncio.Future[msgspec.Raw]] = {}
        self._answering: dict[tuple[int, int], asyncio.Task[object]] = {}

    @asynccontextmanager
    async def open(self, addresses: list[Inbox], silence: float) -> AsyncIterator[None]:
        """Interrupts the block with `RankError` when the worker cannot go on."""
        self._addresses = addresses
        self._members.keys.set_result({address.public_key for address in addresses})
        self._missed_beats = dict.fromkeys([0] if self._rank else range(1, len(addresses)), 0)
        reason = "it was asked to stop." if self._rank else ""
        try:
            async with alongside(self._listen(), self._beat(silence), self._raise_faults()):
                yield
        except Exception as error:
            reason = str(error) or repr(error)
            raise
        finally:
            for rank in self._missed_beats:
                self._outbox(rank).setsockopt(zmq.LINGER, _GOODBYE_MILLISECONDS)
                self._send_frame(rank, _Kind.GOODBYE, body=reason)
            for outbox in self._outboxes.values():
                outbox.close()
            self._inbox.close(linger=0)
            self._authenticator.stop()
            self._context.term()

    def send(self, ranks: Sequence[int], message: object) -> None:
        if not ranks:
            return
        encoded = msgspec.Raw(msgspec.msgpack.encode(message))
        for rank in ranks:
            self._send_frame(rank, _Kind.MESSAGE, body=encoded)

    async def call(self, rank: int, message: object, answer: Any) -> Any:
        """Even cancelled, it ends only when the other rank has stopped working on it."""
        call = next(self._call_ids)
        self._calls[call] = answered = asyncio.get_running_loop().create_future()
        try:
            self._send_frame(rank, _Kind.MESSAGE, call, message)
            body = await to_the_end(answered, lambda: self._send_frame(rank, _Kind.CANCEL, call))
        finally:
            del self._calls[call]
        return msgspec.msgpack.decode(body, type=answer)

    def _send_frame(self, rank: int, kind: _Kind, call: int = 0, body: Any = None) -> None:
        if self._inbox.closed:
            return
        frame = _Frame(self._rank, self._sent[rank], kind, call, body)
        self._sent[rank] += 1
        try:
            self._outbox(rank).send(msgspec.msgpack.encode(frame), zmq.DONTWAIT)
        except zmq.Again:
            # It will miss a number, or its silence will be noticed.
            logger.warning("Rank %d is not taking messages", rank)

    def _outbox(self, rank: int) -> zmq.Socket[bytes]:
        if rank not in self._outboxes:
            outbox = self._outboxes[rank] = zmq.Socket(self._context, zmq.PUSH)
            theirs = self._addresses[rank]
            outbox.setsockopt(zmq.CURVE_SERVERKEY, theirs.public_key)
            outbox.setsockopt(zmq.CURVE_PUBLICKEY, self.address.public_key)
            outbox.setsockopt(zmq.CURVE_SECRETKEY, self._secret_key)
            outbox.setsockopt(zmq.IPV6, "[" in theirs.endpoint)
            outbox.setsockopt(zmq.SNDHWM, _MOST_QUEUED)
            outbox.setsockopt(zmq.LINGER, 0)
            outbox.connect(theirs.endpoint)
        return self._outboxes[rank]

    async def _beat(self, silence: float) -> NoReturn:
        # Beats are counted, not timed, so that a pause of our own is not blamed on the others.
        while True:
            for rank, missed in self._missed_beats.items():
                if missed > silence * _BEATS_PER_SECOND:
                    raise RankError(f"rank {rank} was silent for {silence:g} s (--peer-timeout).")
                self._missed_beats[rank] += 1
                self._send_frame(rank, _Kind.BEAT)
            await asyncio.sleep(1 / _BEATS_PER_SECOND)

    async def _listen(self) -> None:
        decoder = msgspec.msgpack.Decoder(_Frame)
        while True:
            self._take(decoder.decode(await self._inbox.recv()))

    async def _raise_faults(self) -> None:
        """Of the answers. Nothing waits for those at the end, as a read may never be over."""
        await self._fault

    def _take(self, frame: _Frame) -> None:
        sender, key = frame.sender, (frame.sender, frame.call)
        if frame.number != self._received[sender]:
            raise RankError(f"a message from rank {sender} was lost.")
        self._received[sender] += 1
        if sender in self._missed_beats:
            self._missed_beats[sender] = 0
        match frame.kind:
            case _Kind.MESSAGE:
                assert self.handler is not None
                if (work := self.handler(frame.body)) is not None:
                    self._answering[key] = task = asyncio.create_task(work)
                    task.add_done_callback(lambda done: self._answer(key, done))
            case _Kind.CANCEL if key in self._answering:
                self._answering[key].cancel()
            case _Kind.ANSWER:
                self._calls[frame.call].set_result(frame.body)
            case _Kind.REFUSAL:
                self._calls[frame.call].set_exception(HandoffError(_text(frame.body)))
            case _Kind.GOODBYE if reason := _text(frame.body):
                raise RankError(f"rank {sender} has stopped: {reason}")
            case _Kind.GOODBYE:
                raise LeaderStopped

    def _answer(self, key: tuple[int, int], done: asyncio.Task[object]) -> None:
        del self._answering[key]
        match error := HandoffError("cancelled") if done.cancelled() else done.exception():
            case None:
                self._send_frame(key[0], _Kind.ANSWER, key[1], done.result())
            case HandoffError():
                self._send_frame(key[0], _Kind.REFUSAL, key[1], f"rank {self._rank}: {error}")
            case _ if not self._fault.done():
                self._fault.set_exception(error)


def _text(body: msgspec.Raw) -> str:
    return msgspec.msgpack.decode(body, type=str)
