"""Arguments between tags. A value is a string unless the schema allows what it looks like."""

from splitserve.router.core.json_input import Json
from splitserve.router.text.arguments.literals import (
    SCALAR_CHARACTERS,
    Emit,
    LiteralReader,
    as_json,
    as_scalar,
    dumps,
    escaped,
)
from splitserve.router.text.arguments.notations import PYTHON, Tags
from splitserve.router.text.arguments.parameter_types import Types, parameter_types, type_of
from splitserve.router.text.cursor import Cursor, Reading

_STRING: Types = frozenset({"string"})


class TagReader:
    """Each method says whether it read a well-formed text."""

    def __init__(self, cursor: Cursor, emit: Emit, tags: Tags, schema: Json) -> None:
        self._cursor = cursor
        self._emit = emit
        self._tags = tags
        self._schema = schema

    def arguments(self) -> Reading[bool]:
        cursor, tags, comma = self._cursor, self._tags, ""
        self._emit("{")
        while (yield from cursor.accept(tags.before_key)):
            key = yield from cursor.skip(tags.key_ends, negated=True)
            types = parameter_types(self._schema, key)
            if (yield from cursor.accept(*tags.before_value.split())):
                types = (types & _STRING or types) if tags.before_literal else types
            elif tags.before_literal and (yield from cursor.accept(*tags.before_literal.split())):
                types = types - _STRING or types
            else:
                return False
            yield from cursor.take(tags.padding)
            self._emit(f"{comma}{dumps(key)}: ")
            if not (yield from self._value(types)):
                return False
            comma = ", "
        if is_whole := (yield from cursor.accept(tags.end)):
            self._emit("}")
        return is_whole

    def _value(self, types: Types) -> Reading[bool]:
        cursor, may_be_string = self._cursor, "string" in types
        if not may_be_string:
            yield from cursor.skip()
        first = yield from cursor.peek()
        if first in ("[", "{") and type_of(first) in types:
            if may_be_string:
                return (yield from self._held_value(types))
            is_whole = yield from LiteralReader(cursor, self._emit, PYTHON).value()
            return is_whole and (yield from cursor.accept(self._tags.after_value))
        cursor.at = 0
        if not may_be_string:
            return (yield from self._held_value(types))
        if types != _STRING:
            scalar = as_scalar((yield from cursor.skip(SCALAR_CHARACTERS)))
            if scalar and type_of(scalar) in types and (yield from self._ends_value()):
                self._emit(scalar)
                return True
            cursor.at = 0
        self._emit('"')
        if is_whole := (yield from self._text(lambda piece: self._emit(escaped(piece)))):
            self._emit('"')
        return is_whole

    def _held_value(self, types: Types) -> Reading[bool]:
        """Only its end tells its type. What is no literal is a string, for the client to judge."""
        pieces: list[str] = []
        if is_whole := (yield from self._text(pieces.append)):
            text = "".join(pieces)
            self._emit(as_json(text if "string" in types else text.strip(), PYTHON) or dumps(text))
        return is_whole

    def _text(self, take: Emit) -> Reading[bool]:
        cursor, tags = self._cursor, self._tags
        while not (yield from self._ends_value()):
            if not (piece := (yield from cursor.until(tags.after_value, tags.padding))):
                return False
            take(piece)
        return True

    def _ends_value(self) -> Reading[bool]:
        """Nothing is escaped, so a closing tag counts only where the call goes on from it."""
        cursor, tags, start = self._cursor, self._tags, self._cursor.at
        yield from cursor.take(tags.padding)
        if (yield from cursor.take(tags.after_value)):
            yield from cursor.skip()
            for following in (tags.before_key, tags.end):
                if (yield from cursor.sees(following)) or not (yield from cursor.peek()):
                    return True
        cursor.at = start
        return False


def write_tags(arguments: Json, tags: Tags) -> str:
    def written(key: str, value: object) -> str:
        before, text = tags.before_value, value
        if not isinstance(value, str):
            before, text = tags.before_literal or before, dumps(value)
        padded = f"{tags.padding}{text}{tags.padding}"
        return f"{tags.before_key}{key}{before}{padded}{tags.after_value}{tags.separator}"

    return "".join(written(key, value) for key, value in arguments.items()) + tags.end
