"""Reads a text that is still arriving. Its methods are generators that yield to wait for more."""

import re
import string
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

_JSON_OUTSIDE_STRINGS = frozenset(' \t\r\n{}[]",:+-.eE0123456789truefalsn')
_WORD = string.ascii_letters + string.digits + "_.-"


@cache
def _any_but(characters: str) -> re.Pattern[str]:
    return re.compile(f"[^{re.escape(characters)}]")


class Cursor:
    def __init__(self, given: str = "") -> None:
        """`given` is read like the rest, but never handed over."""
        self.at = 0  # since the last commit
        self.committed = -len(given)  # how much of the appended text
        self._text = given
        self._ended = False

    @property
    def appended(self) -> int:
        return self.committed + len(self._text)

    def append(self, text: str, final: bool) -> None:
        self._text += text
        self._ended = final

    def commit(self) -> str:
        """Hands over what has been read, to which there is then no going back."""
        read = self._text[max(0, -self.committed) : self.at]
        self.committed += self.at
        self._text, self.at = self._text[self.at :], 0
        return read

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.at == len(self._text) and not self._ended:
            yield
        return self._text[self.at : self.at + 1]

    def skip(self, characters: str = string.whitespace) -> Reading[str]:
        start = self.at
        while (character := (yield from self.peek())) and character in characters:
            beyond = _any_but(characters).search(self._text, self.at)
            self.at = beyond.start() if beyond else len(self._text)
        return self._text[start : self.at]

    def word(self) -> Reading[str]:
        yield from self.skip()
        return (yield from self.skip(_WORD))

    def accept(self, *literals: str) -> Reading[bool]:
        """Moves past all of them, each after any white space, or not at all."""
        start = self.at
        for literal in literals:
            yield from self.skip()
            for expected in literal:
                if (yield from self.peek()) != expected:
                    self.at = start
                    return False
                self.at += 1
        return True

    def plain_text(self, marker: str) -> Reading[str]:
        """Commits some text that does not begin with the marker, up to where it next might."""
        self.at = 0
        yield from self.skip()
        self.at += len((yield from self.peek()))
        text = self._text
        if (doubt := text.find(marker, self.at)) < 0:
            doubt = text.find(marker[0], max(self.at, len(text) - len(marker) + 1))
        self.at = len((text if doubt < 0 else text[:doubt]).rstrip(string.whitespace)) or self.at
        return self.commit()

    def rest(self) -> str:
        """Commits all that has arrived."""
        self.at = len(self._text)
        return self.commit()

    def json_object(self, on_character: Callable[[str], None] | None = None) -> Reading[str]:
        """Finds an object's end by its braces, or gives nothing at what cannot be JSON."""
        yield from self.skip()
        if (yield from self.peek()) != "{":
            return ""
        start, depth, in_string, escaped = self.at, 0, False, False
        while character := (yield from self.peek()):
            if not in_string and character not in _JSON_OUTSIDE_STRINGS:
                break
            self.at += 1
            if on_character is not None:
                on_character(character)
            if character == '"' and not escaped:
                in_string = not in_string
            elif not in_string and not (depth := depth + (character == "{") - (character == "}")):
                return self._text[start : self.at]
            escaped = character == "\\" and not escaped
        return ""
