"""Parses a Lark grammar, as custom tools bring them."""

import json
import re
from dataclasses import dataclass, field
from math import inf

from splitserve.router.grammar.schema.errors import SchemaError


@dataclass(frozen=True, slots=True)
class Regex:
    source: str


@dataclass(frozen=True, slots=True)
class Choice:
    options: tuple[tuple["Item", ...], ...]
    least: int = 1
    most: float = 1


Item = Regex | Choice | str  # which names a rule or a terminal


@dataclass(slots=True)
class LarkGrammar:
    definitions: dict[str, Item] = field(default_factory=dict)
    ignored: list[Item] = field(default_factory=list)


_NAME = r"[A-Za-z_](?:\w|-(?!>))*"
_STRING = r'"((?:\\.|[^"\\\n])*)"'
_BLANK = re.compile(r"(?:[ \t\r]|(?://|#).*)*+")
_COUNTS = {"*": (0, inf), "+": (1, inf), "?": (0, 1)}
_EXPONENT = "[eE][+-]?[0-9]+"
_DECIMAL = r"([0-9]+\.[0-9]*|\.[0-9]+)"
_FLOAT = f"({_DECIMAL}({_EXPONENT})?|[0-9]+{_EXPONENT})"
# What `%import common` offers.
_COMMON = {
    "DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "INT": "[0-9]+", "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _DECIMAL, "FLOAT": _FLOAT, "SIGNED_FLOAT": f"[+-]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+", "SIGNED_NUMBER": f"[+-]?({_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"', "LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]", "WORD": "[A-Za-z]+", "CNAME": r"[A-Za-z_]\w*", "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+", "CR": r"\r", "LF": r"\n", "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": r"#[^\n]*", "CPP_COMMENT": r"//[^\n]*", "SQL_COMMENT": r"--[^\n]*",
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
}  # fmt: skip


def parse_lark(source: str) -> LarkGrammar:
    return _Parser(source).whole()


class _Parser:
    def __init__(self, source: str) -> None:
        self._source = source + "\n"
        self._at = 0
        self._grammar = LarkGrammar()

    def whole(self) -> LarkGrammar:
        while self._at < len(self._source):
            if self._take(r"%import +common\b"):
                self._import()
            elif self._take(r"%ignore\b"):
                self._grammar.ignored.append(self._choice())
            elif head := self._take(rf"[!?]*({_NAME})(?:\.-?\d+)? *:"):
                self._define(head[1], self._choice())
            self._expect(r"\n")
        return self._grammar

    def _take(self, expected: str) -> re.Match[str] | None:
        blank = _BLANK.match(self._source, self._at)
        assert blank is not None
        if found := re.compile(expected, re.ASCII).match(self._source, blank.end()):
            self._at = found.end()
        return found

    def _expect(self, expected: str) -> re.Match[str]:
        if found := self._take(expected):
            return found
        line = self._source.count("\n", 0, self._at) + 1
        rest = self._source[self._at :].partition("\n")[0].strip()
        problem = f"has {rest!r:.40}, which is not supported there" if rest else "ends too early"
        raise SchemaError(f"line {line} {problem}")

    def _define(self, name: str, item: Item) -> None:
        if self._grammar.definitions.setdefault(name, item) != item:
            raise SchemaError(f"{name} is defined twice")

    def _import(self) -> None:
        if several := self._take(r"\(([\w, ]+)\)"):
            names = [(name, name) for name in re.findall(r"\w+", several[1])]
        else:
            one = self._expect(rf"\.(\w+)(?: *-> *({_NAME}))?")
            names = [(one[1], one[2] or one[1])]
        for name, alias in names:
            if name not in _COMMON:
                raise SchemaError(f"there is no common.{name}")
            self._define(alias, Regex(_COMMON[name]))

    def _choice(self, least: int = 1) -> Choice:
        options: list[list[Item]] = [[]]
        while True:
            if self._take(r"(?:\s|(?://|#).*)*+\|"):  # an option may have a line of its own
                options.append([])
            elif (item := self._atom()) is not None:
                options[-1].append(self._repeated(item))
            elif not self._take(rf"-> *{_NAME}"):
                return Choice(tuple(map(tuple, options)), least)

    def _atom(self) -> Item | None:
        if opener := self._take(r"[(\[]\s*"):
            group = self._choice(least=int(opener[0][0] == "("))
            self._expect(r"\s*\)" if group.least else r"\s*\]")
            return group
        if ends := self._take(rf"{_STRING} *\.\. *{_STRING}"):
            return Regex(f"[{_escaped(ends[1])}-{_escaped(ends[2])}]")
        if string := self._take(rf"{_STRING}(i\b)?"):
            return Regex(f"(?{string[2] or ''}:{_escaped(string[1])})")
        if regex := self._take(r"/((?:\\.|[^/\\\n])+)/([a-z]*)"):
            return Regex(f"(?{regex[2]}){regex[1]}")
        return name[0] if (name := self._take(_NAME)) else None

    def _repeated(self, item: Item) -> Item:
        if sign := self._take(r"[*+?]"):
            return Choice(((item,),), *_COUNTS[sign[0]])
        count = self._take(r"~ *(\d{1,9})(?: *(\.\.) *(\d{1,9}))?")
        if not (count := count or self._take(r"\{ *(\d{0,9}) *(,?) *(\d{0,9}) *\}")):
            return item
        least = int(count[1] or 0)
        most = least if not count[2] else int(count[3]) if count[3] else inf
        if least > most:
            raise SchemaError(f"has the backward count {count[0]}")
        return Choice(((item,),), least, most)


def _escaped(literal: str) -> str:
    """The text of a string, as a regular expression."""
    try:
        text = json.loads(f'"{literal}"', strict=False)
    except ValueError:
        raise SchemaError(f"the string {literal!r:.40} has an escape that JSON has not") from None
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)
