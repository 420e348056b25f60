"""The forms that a client may demand of a reply."""

from dataclasses import dataclass
from typing import Self

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core.json_input import (
    MAX_DOCUMENT_BYTES,
    Json,
    check_document,
    check_size,
    read_object,
)
from splitserve.router.core.literals import quote

MAX_GRAMMAR_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class StructuredOutput:
    field: str  # the client's name for it
    grammar: Json  # under "schema", "regex", "source" (the client's Lark or GBNF) or "lark" (ours)

    @classmethod
    def json_object(cls, field: str) -> Self:
        return cls.json_schema(field, {"type": "object"})

    @classmethod
    def json_schema(cls, field: str, schema: Json | str) -> Self:
        if isinstance(schema, str):
            schema = read_object(_bounded(schema, field, MAX_GRAMMAR_BYTES), field)
        check_document(schema, field, MAX_GRAMMAR_BYTES)
        return cls(field, {"schema": schema})

    @classmethod
    def regex(cls, field: str, pattern: str) -> Self:
        return cls(field, {"regex": _bounded(pattern, field)})

    @classmethod
    def choice(cls, field: str, options: list[str]) -> Self:
        if not options:
            raise InvalidRequestError(field, "needs a string to choose")
        _bounded("|".join(options), field)
        return cls(field, {"lark": f"start: ANY\nANY: {' | '.join(map(quote, options))}"})

    @classmethod
    def lark_or_gbnf(cls, field: str, source: str) -> Self:
        return cls(field, {"source": _bounded(source, field)})


def _bounded(text: str, field: str, max_bytes: int = MAX_DOCUMENT_BYTES) -> str:
    try:
        check_size(len(text.encode()), field, max_bytes)
    except UnicodeEncodeError:
        raise InvalidRequestError(field, "holds a lone surrogate") from None
    return text
