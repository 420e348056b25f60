"""The forms that a client may demand of a reply."""

import json
from dataclasses import dataclass
from typing import Self

from llguidance import regex_to_lark

from splitserve.common.errors import InvalidRequestError
from splitserve.router.json_input import Json, check_document, check_size, read_object

# One optional space and no more: given the choice, a small model may write white space forever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


@dataclass(frozen=True, slots=True)
class Form:
    field: str  # the client's name for it
    grammar: Json  # one of llguidance's list of grammars, or {"source": Lark or GBNF}

    @classmethod
    def json_object(cls, field: str) -> Self:
        return cls.json_schema(field, {"type": "object"})

    @classmethod
    def json_schema(cls, field: str, schema: Json | str) -> Self:
        if isinstance(schema, str):
            schema = read_object(_bounded(schema, field), field)
        check_document(schema, field)
        return cls(field, json_grammar(schema))

    @classmethod
    def regex(cls, field: str, pattern: str) -> Self:
        # As in JSON Schema, \d and \w are ASCII.
        lark = regex_to_lark(_bounded(pattern, field), "dw")
        return cls(field, {"lark_grammar": f"start: /{lark}/" if lark else 'start: ""'})

    @classmethod
    def choice(cls, field: str, options: list[str]) -> Self:
        if not options:
            raise InvalidRequestError(field, "needs a string to choose")
        _bounded("|".join(options), field)
        return cls(field, {"lark_grammar": f"start: ANY\nANY: {' | '.join(map(quote, options))}"})

    @classmethod
    def lark_or_gbnf(cls, field: str, source: str) -> Self:
        return cls(field, {"source": _bounded(source, field)})


def json_grammar(schema: Json) -> Json:
    return {"json_schema": schema | {"x-guidance": _JSON_STYLE}}


def quote(text: str) -> str:
    """As a Lark literal, which may not hold DEL as it is."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _bounded(text: str, field: str) -> str:
    try:
        check_size(len(text.encode()), field)
    except UnicodeEncodeError:
        raise InvalidRequestError(field, "holds a lone surrogate") from None
    return text
