"""Ends a text at a stop string as it arrives, holding back exactly what might still change."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

_FIRST_SURROGATE = 0xD800


@dataclass(frozen=True, slots=True)
class StopStrings:
    strings: Sequence[str] = ()
    keep_match: bool = False
    # Each special token that is left out of the text, and that a stop string spells, passes
    # through as one lone surrogate. No decoded text has those, and no other string matches a part.
    stand_ins: Mapping[int, str] = field(default_factory=dict)
    spellings: Mapping[int, str] = field(default_factory=dict)  # by the stand-ins' code points

    @classmethod
    def of(cls, strings: Sequence[str], keep_match: bool, hidden: Mapping[int, str]) -> Self:
        """`hidden` has the spellings of the special tokens that are left out of the text."""
        joined = "\0".join(strings)
        named = {spelling: token for token, spelling in hidden.items() if spelling in joined}
        if not named:
            return cls(strings, keep_match)
        stand_ins = {
            token: chr(code) for code, token in enumerate(named.values(), _FIRST_SURROGATE)
        }
        spellings = re.compile("|".join(map(re.escape, sorted(named, key=len, reverse=True))))
        as_tokens = [spellings.sub(lambda found: stand_ins[named[found[0]]], s) for s in strings]
        by_code = dict(enumerate(named, _FIRST_SURROGATE))
        # A model can also spell a special token with ordinary ones.
        return cls(list(dict.fromkeys([*strings, *as_tokens])), keep_match, stand_ins, by_code)


class StopMatcher:
    def __init__(self, stops: StopStrings) -> None:
        self.stopped = False
        self.match: str | None = None  # the stop string that it has met, as the client spelled it
        self._strings = stops.strings
        self._keep_match = stops.keep_match
        self._deletions = dict.fromkeys(map(ord, stops.stand_ins.values()))
        self._spellings = stops.spellings
        self._held = ""

    def push(self, text: str, may_stop: bool = True) -> str:
        """The text that has become certain. It ends for good at the first stop string.

        Without `may_stop`, a stop string that ends in this text is ordinary text.
        """
        if self.stopped:
            return ""
        text = self._held + text
        if may_stop and (match := self._first_new_match(text)):
            self.stopped, self._held = True, ""
            self.match = text[match[0] : match[1]].translate(self._spellings)
            return self._shown(text[: match[1] if self._keep_match else match[0]])
        certain = self._first_possible_stop(text)
        self._held = text[certain:]
        return self._shown(text[:certain])

    def flush(self) -> str:
        """What was held back, now that nothing follows it."""
        held, self._held = self._held, ""
        return self._shown(held)

    def _shown(self, text: str) -> str:
        return text.translate(self._deletions) if self._deletions else text

    def _first_new_match(self, text: str) -> tuple[int, int] | None:
        seen = len(self._held)
        found = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._strings)
        # The first to be completed, so that it does not matter how much arrives at once.
        ends = ((at + len(stop), at) for at, stop in found if at >= 0)
        return (first[1], first[0]) if (first := min(ends, default=None)) else None

    def _first_possible_stop(self, text: str) -> int:
        starts = range(max(0, len(text) - max(map(len, self._strings), default=0)), len(text))
        begun = (at for at in starts if any(stop.startswith(text[at:]) for stop in self._strings))
        return next(begun, len(text))
