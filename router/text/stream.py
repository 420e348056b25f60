"""Turns tokens into text as they come, holding back exactly what might still change."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str] = (), keep_stop: bool = False) -> None:
        self.stopped = False
        self._stops = stops
        self._keep_stop = keep_stop
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, data: bytes, final: bool = False, may_stop: bool = True) -> str:
        """The text that has become certain. It ends for good at the first stop string.

        Without `may_stop`, a stop string that ends in this data is ordinary text.
        """
        if self.stopped:
            return ""
        text = self._held + self._utf8.decode(data, final)
        if not self._stops:
            return text
        if may_stop and (match := self._first_new_match(text)):
            self.stopped = True
            return text[: match[1] if self._keep_stop else match[0]]
        certain = len(text) if final else self._first_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _first_new_match(self, text: str) -> tuple[int, int] | None:
        seen = len(self._held)
        found = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
        return min(((at, at + len(stop)) for at, stop in found if at >= 0), default=None)

    def _first_possible_stop(self, text: str) -> int:
        tails = (text[at:] for at in range(len(text)))
        held = next((t for t in tails if any(stop.startswith(t) for stop in self._stops)), "")
        return len(text) - len(held)
