"""Parses a `pattern`: JavaScript's syntax, and the additions of Python and Rust that fit in it."""

import re
from dataclasses import dataclass
from math import inf

from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.strings import Spelling, character_in
from splitserve.router.grammar.schema.terminals import Terminal


@dataclass(frozen=True, slots=True)
class Group:
    options: tuple[tuple["Part", ...], ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    part: "Part"
    least: int
    most: float


@dataclass(frozen=True, slots=True)
class LookAhead:
    group: Group
    wanted: bool


@dataclass(frozen=True, slots=True)
class Anchor:
    at_start: bool


Part = Terminal | Group | Repeat | LookAhead | Anchor  # a terminal here is one character

_SPACE = r"\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff"
_CLASSES = {"d": "0-9", "w": "0-9A-Za-z_", "s": _SPACE}
_CONTROLS = dict(zip("abfnrtv0", "\a\b\f\n\r\t\v\0", strict=True))
_COUNTS = {"*": (0, inf), "+": (1, inf), "?": (0, 1)}
_SURROGATES = range(0xD800, 0xE000)


def parse(pattern: str, spelling: Spelling) -> Group:
    return _Parser(pattern, spelling).whole()


class _Parser:
    def __init__(self, pattern: str, spelling: Spelling) -> None:
        self._spelling = spelling
        self._pattern = pattern
        self._at = 0
        self._flags: set[str] = set()

    def whole(self) -> Group:
        group = self._options()
        if self._at < len(self._pattern):
            raise SchemaError("closes a group that it has not opened")
        return group

    def _take(self, expected: str) -> re.Match[str] | None:
        if found := re.compile(expected, re.DOTALL | re.ASCII).match(self._pattern, self._at):
            self._at = found.end()
        return found

    def _options(self) -> Group:
        options: list[list[Part]] = [[]]
        while self._at < len(self._pattern) and self._pattern[self._at] != ")":
            if self._take(r"\|"):
                options.append([])
            elif flags := self._take(r"\(\?([isu]*)-?([is]*)\)"):
                self._set_flags(flags)
            else:
                options[-1].append(self._repeated(self._atom()))
        return Group(tuple(map(tuple, options)))

    def _set_flags(self, flags: re.Match[str]) -> None:
        self._flags = (self._flags | set(flags[1])) - set(flags[2])

    def _repeated(self, part: Part) -> Part:
        while count := self._take(r"(?:([*+?])|\{ *(\d{1,12}) *(,?) *(\d{0,12}) *\})\??"):
            sign, first, comma, last = count.groups()
            least, most = _COUNTS.get(sign) or (int(first), int(last or first))
            if least > most:
                raise SchemaError(f"has the backward count {count[0]}")
            part = Repeat(part, least, inf if comma and not last else most)
        return part

    def _atom(self) -> Part:
        if self._take(r"\("):
            return self._group()
        if anchor := self._take(r"[$^]|\\[AZz]"):
            return Anchor(at_start=anchor[0] in ("^", r"\A"))
        if self._take(r"\."):
            if "s" in self._flags:
                return self._spelling.character
            return character_in(self._spelling, r"[^\n\r\u2028\u2029]")
        if stray := self._take(r"[*+?]|\\b|\{,\d+\}"):
            raise SchemaError(f"has {stray[0]}, which is not supported there")
        ignore_case = "i" in self._flags
        if self._take(r"\["):
            return character_in(self._spelling, self._class(), ignore_case)
        member = self._member()
        if isinstance(member, int) and not ignore_case and member not in _SURROGATES:
            return self._spelling.spelled(chr(member))
        return character_in(self._spelling, f"[{_in_class(member)}]", ignore_case)

    def _group(self) -> Part:
        outer_flags, look = self._flags, self._take(r"\?[=!]")
        if not look:
            if flags := self._take(r"\?([isu]*)-?([is]*):"):
                self._set_flags(flags)
            elif not self._take(r"\?P?<\w+>") and (other := self._take(r"\?<?.")):
                raise SchemaError(f"has ({other[0]}, which is not supported")
        group = self._options()
        if not self._take(r"\)"):
            raise SchemaError("has an unclosed group")
        self._flags = outer_flags
        return LookAhead(group, wanted=look[0] == "?=") if look else group

    def _class(self) -> str:
        if self._take(r"\^\]"):
            return r"[\s\S]"
        members = ["^"] if self._take(r"\^") else []
        if self._take(r"\]"):
            members.append(r"\]")
        while not self._take(r"\]"):
            posix = self._take(r"\[:\^?[a-z]+:\]")
            first = posix[0] if posix else self._member()
            if not (isinstance(first, int) and self._take(r"-(?!\]|\\[dwsDWSpP])")):
                members.append(_in_class(first))
            elif isinstance(last := self._member(), int) and first <= last:
                members.append(_range(first, last))
            else:
                raise SchemaError("has a backward range")
        return f"[{''.join(members)}]"

    def _member(self) -> int | str:
        """A code point, or a class."""
        if named := self._take(r"\\([dwsDWS])"):
            return f"[{'^' * named[1].isupper()}{_CLASSES[named[1].lower()]}]"
        if named := self._take(r"\\[pP](\{[\w =^-]+\}|[A-Z])"):
            return named[0]
        if pair := self._take(r"\\u((?i:d[89ab][0-9a-f]{2}))\\u((?i:d[c-f][0-9a-f]{2}))"):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        digit = "[0-9a-fA-F]"
        if code := self._take(rf"\\(x{digit}{{2}}|u{digit}{{4}}|U{digit}{{8}}|[xu]\{{{digit}+\}})"):
            if (point := int(code[1][1:].strip("{}"), 16)) > 0x10FFFF:
                raise SchemaError(f"has {code[0]}, which is no character")
            return point
        if control := self._take(r"\\([abfnrtv]|0(?!\d))"):
            return ord(_CONTROLS[control[1]])
        if plain := self._take(r"\\[^0-9A-Za-z]|[^\\]"):
            return ord(plain[0][-1])
        if escape := self._take(r"\\."):
            raise SchemaError(f"has {escape[0]}, which is not supported")
        raise SchemaError("ends in the middle of a class or an escape")


def _in_class(member: int | str) -> str:
    return _range(member, member) if isinstance(member, int) else member


def _range(first: int, last: int) -> str:
    """Without the surrogates, which no text holds."""
    first = _SURROGATES.stop if first in _SURROGATES else first
    last = _SURROGATES.start - 1 if last in _SURROGATES else last
    if first > last:
        return "[a&&b]"
    ends = (chr(c) if chr(c).isalnum() else rf"\x{{{c:x}}}" for c in dict.fromkeys((first, last)))
    return "-".join(ends)
