"""Keeps what recent calls have sent, so that another router can take up their replies at once.

Nothing depends on it: a reply that is not here is generated again.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse

KEPT_SECONDS = 120  # after a call's end
KEPT_BYTES = 64 << 20  # of the calls that have ended
_OVERHEAD_BYTES = 48  # of each message, in Python


class Transcripts:
    def __init__(self) -> None:
        self._messages: dict[bytes, list[bytes]] = {}
        self._ended: dict[bytes, tuple[int, asyncio.TimerHandle]] = {}  # oldest first, with sizes
        self._bytes = 0

    def read(self, key: bytes) -> list[bytes]:
        return list(self._messages.get(key, ()))

    @contextmanager
    def recording(self, request: DecodeRequest) -> Iterator[list[bytes] | None]:
        """The list to add the call's messages to, if they are to be kept."""
        if not (key := request.reply_key):
            yield None
            return
        self._forget(key)
        messages = self._messages[key] = [
            DecodeResponse(choice=one.index, token_ids=one.output_token_ids).SerializeToString()
            for one in request.choices
            if one.output_token_ids
        ]
        try:
            yield messages
        finally:
            if self._messages.get(key) is messages:  # or a later call has taken the reply over
                self._keep(key, sum(map(len, messages)) + _OVERHEAD_BYTES * (8 + len(messages)))

    def _keep(self, key: bytes, size: int) -> None:
        timer = asyncio.get_running_loop().call_later(KEPT_SECONDS, self._forget, key)
        self._ended[key], self._bytes = (size, timer), self._bytes + size
        while self._bytes > KEPT_BYTES:
            self._forget(next(iter(self._ended)))

    def _forget(self, key: bytes) -> None:
        self._messages.pop(key, None)
        if key in self._ended:
            size, timer = self._ended.pop(key)
            self._bytes -= size
            timer.cancel()
