"""Keeps what recent calls have sent, so that another router can take up their replies at once.

Nothing depends on it: a reply that is not here is generated again.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse

KEPT_SECONDS = 120  # after a call's end
KEPT_BYTES = 64 << 20  # of the calls that have ended
LONGEST_BYTES = 8 << 20  # of one. It keeps only its start
_OVERHEAD_BYTES = 48  # of each message, in Python


@dataclass(slots=True)
class _Transcript:
    messages: list[bytes] = field(default_factory=list)
    size: int = 8 * _OVERHEAD_BYTES

    def add(self, message: bytes) -> None:
        if self.size < LONGEST_BYTES:
            self.messages.append(message)
            self.size += len(message) + _OVERHEAD_BYTES


class Transcripts:
    def __init__(self) -> None:
        self._transcripts: dict[bytes, _Transcript] = {}
        self._ended: dict[bytes, asyncio.TimerHandle] = {}  # oldest first
        self._bytes = 0

    def read(self, key: bytes) -> list[bytes]:
        return list(self._transcripts[key].messages) if key in self._transcripts else []

    @contextmanager
    def recording(self, request: DecodeRequest) -> Iterator[Callable[[bytes], None] | None]:
        """What takes the call's messages, if they are to be kept."""
        if not (key := request.reply_key):
            yield None
            return
        transcript = _Transcript()
        for message in _start_of(request, self.read(key)):
            transcript.add(message)
        self._forget(key)
        self._transcripts[key] = transcript
        try:
            yield transcript.add
        finally:
            if self._transcripts.get(key) is transcript:  # or a later call has taken the reply over
                self._keep(key)

    def _keep(self, key: bytes) -> None:
        self._ended[key] = asyncio.get_running_loop().call_later(KEPT_SECONDS, self._forget, key)
        self._bytes += self._transcripts[key].size
        while self._bytes > KEPT_BYTES:
            self._forget(next(iter(self._ended)))

    def _forget(self, key: bytes) -> None:
        transcript = self._transcripts.pop(key, None)
        if transcript and (timer := self._ended.pop(key, None)):
            self._bytes -= transcript.size
            timer.cancel()


def _start_of(request: DecodeRequest, earlier: list[bytes]) -> list[bytes]:
    """An earlier call's messages are the better start, as they have the logprobs too."""
    sent = defaultdict[int, list[int]](list)
    for response in map(DecodeResponse.FromString, earlier):
        sent[response.choice] += response.token_ids
    brought = {one.index: list(one.output_token_ids) for one in request.choices}
    if any(brought.values()) and all(sent[index] == tokens for index, tokens in brought.items()):
        return earlier
    parts = (DecodeResponse(choice=index, token_ids=ids) for index, ids in brought.items() if ids)
    return [part.SerializeToString() for part in parts]
