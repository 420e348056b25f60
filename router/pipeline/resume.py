"""Lets any router continue a stream from the last event that its client got.

A resume point says how far each choice has come, and no router remembers anything. The new router
runs the request again under its old id, from which its seed derives, and passes on only what is
new. It asks the worker for the tokens so far, and generates them again if the worker has gone.
"""

import hashlib
import hmac
import zlib
from base64 import b64decode
from binascii import b2a_base64
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import pairwise
from typing import NamedTuple, Self

from msgspec import Struct, msgpack

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.checkpoint.adapter import Adapter
from splitserve.protos.v1.decode_pb2 import DecodeResponse
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_UNSPECIFIED
from splitserve.router.core.events import ReplyUpdate
from splitserve.router.core.request import Request
from splitserve.router.pipeline.dispatch_request import TokenStream, TranscriptRef
from splitserve.router.pipeline.preparation import Prepared
from splitserve.router.telemetry.timeline import Timeline

MAX_CHOICES = 128  # in all. Every event has a mark for each
_VERSION = b"resume 1"  # it enters the signature, so a router refuses the points of another
_SIGNATURE_BYTES = 10
_CHECK_BITS, _CHECK_MODULUS = 16, 65521
_encode = msgpack.Encoder().encode


class Cut(NamedTuple):
    """An update of which the client got only the first server-sent events."""

    choice: int
    mark: int  # after it
    events: int


class Point(Struct, array_like=True, omit_defaults=True, gc=False):
    request_id: bytes
    created: int
    input: int  # a checksum of what the workers were given
    holders: list[int]  # of each prompt's transcript
    # For each choice a position, and below it a checksum of its tokens. The position counts tokens
    # and then the finish. Before the first token it is negative, and counts a prompt's updates.
    marks: list[int]
    events: int = 0  # server-sent ones, of the updates that the marks cover
    cut: Cut | None = None


class StreamCursor:
    """Where a stream stands."""

    def __init__(self, key: bytes, request: Request, timeline: Timeline, field: str) -> None:
        self.start: Point | None = None
        self._signer = hashlib.blake2b(key=key, digest_size=_SIGNATURE_BYTES)
        self._n = request.n
        self._field = field
        prompts = len(request.prompts)
        self._id, self._created = bytes.fromhex(timeline.id), timeline.created
        self._transcripts = [TranscriptRef() for _ in range(prompts)]
        self._marks = [0] * prompts * request.n
        self._input = 0
        self._latest = 0, 0  # the last update's choice, and its mark before that

    @classmethod
    def open(
        cls,
        secret: bytes,
        request: Request,
        digest: bytes,
        timeline: Timeline,
        field: str,
        point: str,
    ) -> Self | None:
        """`digest` is of the request as it was sent. A `point` restores the timeline's id."""
        key = hmac.digest(secret, _encode([_VERSION, request.tenant.name, digest]), "sha256")
        cursor = cls(key, request, timeline, field)
        if point:
            start = cursor.start = cursor._verified(point)
            cursor._id, cursor._created = start.request_id, start.created
            timeline.id, timeline.created = start.request_id.hex(), start.created
            timeline.is_resumed = True
            cursor._transcripts = [TranscriptRef(holder=holder) for holder in start.holders]
        for number, transcript in enumerate(cursor._transcripts):
            transcript.key = hmac.digest(key, b"%b %d" % (cursor._id, number), "sha256")
        return cursor if len(cursor._marks) <= MAX_CHOICES else None

    def bind(self, prepared: Prepared, adapter: Adapter | None) -> None:
        """The same request may meet another adapter, image or template the second time."""
        prompts = [(p.tokens, [image.digest for image in p.images]) for p in prepared.prompts]
        self._input = zlib.crc32(_encode((prompts, adapter and adapter.digest)))
        self._require(self.start is None or self.start.input == self._input)

    def transcript(self, prompt: int) -> TranscriptRef:
        return self._transcripts[prompt]

    def point(self, events: int = 0, of_latest: int = 0) -> bytes:
        """After the latest update, or else after so many of its server-sent events."""
        marks, cut = self._marks, None
        if of_latest:
            (choice, before), marks = self._latest, list(marks)
            cut, marks[choice] = Cut(choice, marks[choice], of_latest), before
        holders = [transcript.holder for transcript in self._transcripts]
        data = _encode(Point(self._id, self._created, self._input, holders, marks, events, cut))
        return b2a_base64(self._signature(data) + data, newline=False)

    def regrouped(self, prompt: int, source: TokenStream) -> TokenStream:
        """With each choice's tokens divided just where the client's stream was."""
        if (start := self.start) is None:
            return source
        edges = {}
        for choice in range(self._n):
            marks = [start.marks[index := prompt * self._n + choice]]
            marks += [start.cut.mark] if start.cut and start.cut.choice == index else []
            edges[choice] = [mark >> _CHECK_BITS for mark in marks if mark > 0]
        return _Regrouped(source, edges)

    async def follow(
        self, updates: AsyncGenerator[ReplyUpdate, None]
    ) -> AsyncGenerator[ReplyUpdate, None]:
        """After a resume, the replayed updates all come first, and then any that was cut."""
        async with aclosing(updates):
            if start := self.start:
                behind = {choice for choice, mark in enumerate(start.marks) if mark}
                awaited, early = start.cut and start.cut.choice, list[ReplyUpdate]()
                while behind or awaited is not None:
                    if (update := await anext(updates)).choice in behind:
                        if self._catches_up(update, start.marks[update.choice]):
                            behind.remove(update.choice)
                        yield update
                    elif update.choice == awaited:
                        awaited, early = None, [update, *early]
                    else:
                        early.append(update)
                for update in early:
                    self._advance(update)
                    if update is early[0] and start.cut:
                        self._require(self._marks[update.choice] == start.cut.mark)
                    yield update
            async for update in updates:
                self._advance(update)
                yield update

    def _advance(self, update: ReplyUpdate) -> None:
        """Runs for every token."""
        mark = self._marks[choice := update.choice]
        position, check, self._latest = (
            mark >> _CHECK_BITS,
            mark % (1 << _CHECK_BITS),
            (choice, mark),
        )
        for token in update.token_ids:
            check = (31 * check + token) % _CHECK_MODULUS
        count = len(update.token_ids) + update.finishes_choice
        position = max(position, 0) + count if count else position - 1
        self._marks[choice] = position << _CHECK_BITS | check

    def _catches_up(self, update: ReplyUpdate, wanted: int) -> bool:
        update.is_replayed = True
        self._advance(update)
        mark = self._marks[update.choice]
        is_there = mark >> _CHECK_BITS >= max(1, wanted >> _CHECK_BITS) or update.finishes_choice
        self._require(mark == wanted or not is_there)
        return mark == wanted

    def _require(self, is_the_same: bool) -> None:
        if not is_the_same:
            problem = "the reply now comes out differently, as after a change of weights or adapter"
            raise InvalidRequestError(self._field, f"{problem}. Send the request anew")

    def _signature(self, data: bytes) -> bytes:
        signer = self._signer.copy()
        signer.update(data)
        return signer.digest()

    def _verified(self, text: str) -> Point:
        try:
            raw = b64decode(text.strip(), validate=True)
            signature, data = raw[:_SIGNATURE_BYTES], raw[_SIGNATURE_BYTES:]
            if hmac.compare_digest(signature, self._signature(data)):
                point = msgpack.decode(data, type=Point)
                # Routers that share no secret sign with none.
                sizes = len(point.request_id), len(point.holders), len(point.marks)
                own = len(self._id), len(self._transcripts), len(self._marks)
                if sizes == own and (point.cut is None or 0 <= point.cut.choice < len(self._marks)):
                    return point
        except ValueError:
            pass
        rule = "Send the request exactly as before, with a key of the same tenant"
        raise InvalidRequestError(self._field, f"is not a resume point of this request. {rule}")


def holder_of(worker_id: str, dp_rank: int) -> int:
    """Enough of a replica's name to find it by."""
    return zlib.crc32(f"{worker_id}/{dp_rank}".encode())


class _Regrouped:
    def __init__(self, source: TokenStream, edges: dict[int, list[int]]) -> None:
        self._source = source
        self._edges = edges

    def dismiss(self, choice: int) -> None:
        self._source.dismiss(choice)

    async def responses(self) -> AsyncGenerator[DecodeResponse, None]:
        held = {choice: DecodeResponse() for choice, edges in self._edges.items() if edges}
        async with aclosing(self._source.responses()) as responses:
            async for response in responses:
                if response.prompt_logprobs or (whole := held.get(response.choice)) is None:
                    yield response
                    continue
                if response.HasField("route"):
                    whole.ClearField("route")
                whole.MergeFrom(response)
                edges = self._edges[response.choice]
                if whole.finish_reason or len(whole.token_ids) >= edges[-1]:
                    for part in _divided(held.pop(response.choice), edges):
                        yield part


def _divided(whole: DecodeResponse, edges: list[int]) -> Iterator[DecodeResponse]:
    end = len(whole.token_ids) + bool(whole.finish_reason)
    for start, stop in pairwise(sorted({0, end, *(min(edge, end) for edge in edges)})):
        yield DecodeResponse(
            choice=whole.choice,
            token_ids=whole.token_ids[start:stop],
            logprobs=whole.logprobs[start:stop],
            finish_reason=whole.finish_reason if stop == end else FINISH_REASON_UNSPECIFIED,
            route=whole.route if whole.HasField("route") else None,
        )
