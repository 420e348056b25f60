"""JSON, and the notations that differ from it only in their strings, keys and constants."""

import json
import re
import string
import sys
from collections.abc import Callable

from splitserve.router.core.json_input import MAX_DOCUMENT_DEPTH, Json
from splitserve.router.text.arguments.notations import (
    BARE_KEY_ENDS,
    JSON,
    PYTHON_CONSTANTS,
    Literals,
)
from splitserve.router.text.cursor import Cursor, Reading

Emit = Callable[[str], None]

SCALAR_CHARACTERS = string.ascii_letters + string.digits + "+-."
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_FROM_PYTHON = {python: constant for constant, python in PYTHON_CONSTANTS.items()}
_WHITE_SPACE = " \t\r\n"
_CONTROLS = "".join(map(chr, range(0x20)))
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}


class LiteralReader:
    """Each method says whether it read a well-formed text. JSON is passed on as it is written."""

    def __init__(self, cursor: Cursor, emit: Emit, notation: Literals) -> None:
        self._cursor = cursor
        self._emit = emit
        self._notation = notation
        self._is_json = notation == JSON
        self._depth = 0

    def arguments(self) -> Reading[bool]:
        if not self._notation.keywords:
            return self.value()
        return self._sequence(self._notation.brackets, "{}", lambda: self._member("="))

    def value(self) -> Reading[bool]:
        first = yield from self._after_white_space()
        if first == "{":
            return (yield from self._sequence("{}", "{}", lambda: self._member(":")))
        if first == "[":
            return (yield from self._sequence("[]", "[]", self.value))
        if word := (yield from self._cursor.skip(SCALAR_CHARACTERS)):
            scalar = as_scalar(word)
            return self._passed(scalar if scalar == word or not self._is_json else "")
        return (yield from self._string())

    def _passed(self, text: str) -> bool:
        if text:
            self._emit(text)
        return bool(text)

    def _after_white_space(self) -> Reading[str]:
        self._passed((yield from self._cursor.skip(_WHITE_SPACE)))
        return (yield from self._cursor.peek())

    def _sign(self, written: str, in_json: str) -> Reading[bool]:
        yield from self._after_white_space()
        return (yield from self._cursor.take(written)) and self._passed(in_json)

    def _sequence(
        self, written: str, in_json: str, item: Callable[[], Reading[bool]]
    ) -> Reading[bool]:
        if self._depth == MAX_DOCUMENT_DEPTH or not (yield from self._sign(written[0], in_json[0])):
            return False
        self._depth += 1
        has_more = (yield from self._after_white_space()) != written[1]
        while has_more:
            if not (yield from item()):
                return False
            has_more = yield from self._sign(",", ",")
        self._depth -= 1
        return (yield from self._sign(written[1], in_json[1]))

    def _member(self, sign: str) -> Reading[bool]:
        yield from self._after_white_space()
        key = ""
        if sign == "=" or self._notation.fence:
            # Gemma's template leaves a key bare even if it has spaces.
            ends = BARE_KEY_ENDS[sign].replace(" ", "")
            key = (yield from self._cursor.skip(ends, negated=True)).rstrip(" ")
        has_key = self._passed(dumps(key)) if key else (yield from self._string())
        return has_key and (yield from self._sign(sign, ":")) and (yield from self.value())

    def _string(self) -> Reading[bool]:
        cursor, fence = self._cursor, self._notation.fence
        if fence and (yield from cursor.take(fence)):
            self._emit('"')
            while not (yield from cursor.take(fence)):
                if not self._passed(escaped((yield from cursor.until(fence)))):
                    return False
            return self._passed('"')
        quote = yield from cursor.peek()
        if not (quote and quote in self._notation.quotes and (yield from self._sign(quote, '"'))):
            return False
        stops = quote + "\\" + _CONTROLS * self._is_json
        while not (yield from cursor.take(quote)):
            piece = escaped(cursor.run(stops, negated=True)) or (yield from self._escape())
            if not self._passed(piece):
                return False
        return self._passed('"')

    def _escape(self) -> Reading[str]:
        """As JSON has it, or nothing if there is no valid one."""
        cursor = self._cursor
        if not ((yield from cursor.take("\\")) and (letter := (yield from cursor.peek()))):
            return ""
        if self._is_json and letter not in '"\\/bfnrtu':
            return ""
        cursor.at += 1
        if letter not in _HEX_DIGITS:
            as_in_python = "'" if letter == "'" else escaped(f"\\{letter}")
            return f"\\{letter}" if letter in '"\\/bfnrt' else as_in_python
        start = cursor.at
        for _ in range(_HEX_DIGITS[letter]):
            if not (digit := (yield from cursor.peek())) or digit not in string.hexdigits:
                return ""
            cursor.at += 1
        if letter == "u":
            return f"\\u{cursor.since(start)}"
        code = int(cursor.since(start), 16)
        return json.dumps(chr(code))[1:-1] if code <= sys.maxunicode else ""


def as_scalar(word: str) -> str:
    """A number or a constant as JSON, or nothing if it is neither."""
    word = _FROM_PYTHON.get(word, word)
    return word if word in PYTHON_CONSTANTS or _NUMBER.fullmatch(word) else ""


def as_json(text: str, notation: Literals) -> str:
    """Nothing, unless the whole text is one value."""
    pieces: list[str] = []
    cursor = Cursor()
    cursor.append(text, final=True)
    try:
        next(LiteralReader(cursor, pieces.append, notation).value())
    except StopIteration as end:  # at once, as there is nothing to wait for
        if end.value and cursor.at == len(text):
            return "".join(pieces)
    return ""


def write_literals(arguments: Json, notation: Literals) -> str:
    def written(value: object) -> str:
        match value:
            case str() if notation.fence:
                return f"{notation.fence}{value}{notation.fence}"
            case dict() if notation.fence:
                return f"{{{','.join(f'{key}:{written(v)}' for key, v in value.items())}}}"
            case list() if notation.fence:
                return f"[{','.join(map(written, value))}]"
        text = dumps(value)
        return PYTHON_CONSTANTS.get(text, text) if notation.keywords else text

    if notation.keywords:
        return f"({', '.join(f'{key}={written(value)}' for key, value in arguments.items())})"
    return written(arguments)


dumps = json.JSONEncoder(ensure_ascii=False).encode


def escaped(text: str) -> str:
    return dumps(text)[1:-1]
