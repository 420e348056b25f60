"""Turns tokens into text as they come, holding back exactly what might still change."""

import codecs
from collections.abc import Sequence


class TextStream:
    def __init__(self, stops: Sequence[str] = ()) -> None:
        self.stopped = False
        self._stops = stops
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, data: bytes, final: bool = False) -> str:
        """The text that has become certain. It ends for good before the first stop string."""
        if self.stopped:
            return ""
        text = self._held + self._utf8.decode(data, final)
        if matches := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(matches)]
        certain = len(text) if final or not self._stops else self._first_possible_stop(text)
        self._held = text[certain:]
        return text[:certain]

    def _first_possible_stop(self, text: str) -> int:
        tails = (text[at:] for at in range(len(text)))
        held = next((t for t in tails if any(stop.startswith(t) for stop in self._stops)), "")
        return len(text) - len(held)
