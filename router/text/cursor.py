"""Reads a text that is still arriving. Its methods are generators that yield to wait for more.

No method's cost depends on how much text is held, so a parser is linear if it bounds how often it
goes back.
"""

import re
import string
from collections.abc import Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_WORD = string.ascii_letters + string.digits + "_.-"


@cache
def _run_of(characters: str, negated: bool) -> re.Pattern[str]:
    return re.compile(f"[{'^' * negated}{re.escape(characters)}]*")


class Cursor:
    def __init__(self, given: str = "") -> None:
        """`given` is read like the rest, but never handed over."""
        self.at = 0  # since the last commit
        self.committed = -len(given)  # how much of the appended text
        self._text = given
        self._start = 0  # of what is not committed, in `_text`
        self._ended = False

    @property
    def appended(self) -> int:
        return self.committed + len(self._text) - self._start

    def append(self, text: str, final: bool) -> None:
        # CPython extends a string in place if a local variable is its only reference.
        held, self._text = self._text[self._start :], ""
        held += text
        self._text, self._start, self._ended = held, 0, final

    def commit(self) -> str:
        """Hands over what has been read, to which there is then no going back."""
        read = self.since(max(0, -self.committed))
        self.committed += self.at
        self._start, self.at = self._start + self.at, 0
        return read

    def since(self, at: int) -> str:
        return self._text[self._start + at : self._start + self.at]

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while (index := self._start + self.at) == len(self._text) and not self._ended:
            yield
        return self._text[index : index + 1]

    def skip(self, characters: str = string.whitespace, negated: bool = False) -> Reading[str]:
        start = self.at
        while (next_one := (yield from self.peek())) and (next_one in characters) != negated:
            self.run(characters, negated)
        return self.since(start)

    def run(self, characters: str, negated: bool = False) -> str:
        """Moves past as many of those, or with `negated` of any others, as have arrived."""
        found = _run_of(characters, negated).match(self._text, self._start + self.at)
        assert found is not None
        self.at += len(found[0])
        return found[0]

    def word(self) -> Reading[str]:
        yield from self.skip()
        return (yield from self.skip(_WORD))

    def take(self, literal: str) -> Reading[bool]:
        """Moves past it if it comes next."""
        while not self._text.startswith(literal, index := self._start + self.at):
            if self._ended or not literal.startswith(self._text[index : index + len(literal)]):
                return False
            yield
        self.at += len(literal)
        return True

    def accept(self, *literals: str) -> Reading[bool]:
        """Moves past all of them, each after any white space, or not at all."""
        start = self.at
        for literal in literals:
            yield from self.skip()
            if not (yield from self.take(literal)):
                self.at = start
                return False
        return True

    def sees(self, *literals: str) -> Reading[bool]:
        """Whether `accept` would move."""
        start = self.at
        found = yield from self.accept(*literals)
        self.at = start
        return found

    def until(self, marker: str, lead: str = "") -> Reading[str]:
        """Moves at least one character, and on to where the marker, or its lead, might next be."""
        start = self.at
        self.at += len((yield from self.peek()))
        text, index = self._text, self._start + self.at
        if (doubt := text.find(marker, index)) < 0:
            doubt = text.find(marker[0], max(index, len(text) - len(marker) + 1))
        doubt = len(text) if doubt < 0 else doubt
        self.at = doubt - self._start - len(lead) * text.endswith(lead, index, doubt)
        return self.since(start)

    def plain_text(self, marker: str) -> Reading[str]:
        """Commits some text, up to the white space before where the marker might next be."""
        self.at = 0
        yield from self.skip()
        piece = yield from self.until(marker)
        self.at -= len(piece) - len(piece.rstrip(string.whitespace))
        return self.commit()

    def rest(self) -> str:
        """Commits all that has arrived."""
        self.at = len(self._text) - self._start
        return self.commit()
