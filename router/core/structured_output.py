"""The forms that a client may demand of a reply."""

from dataclasses import dataclass
from typing import Any, Self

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
KINDS = ("json", "json_object", "regex", "choice", "grammar")  # as vLLM names them


@dataclass(frozen=True, slots=True)
class StructuredOutput:
    field: str  # the client's name for it
    grammar: Json  # under "schema", "regex", "source" (the client's Lark or GBNF) or "lark" (ours)

    @classmethod
    def of(cls, field: str, kind: str, value: Any) -> Self:
        """`kind` is one of `KINDS`. A schema may be an object, or its JSON."""
        match kind:
            case "json":
                if isinstance(value, str):
                    value = read_object(_bounded(value, field, MAX_GRAMMAR_BYTES), field)
                check_document(value, field, MAX_GRAMMAR_BYTES)
                return cls(field, {"schema": value})
            case "json_object":
                return cls(field, {"schema": {"type": "object"}})
            case "regex":
                return cls(field, {"regex": _bounded(value, field)})
            case "choice":
                if not value:
                    raise InvalidRequestError(field, "needs a string to choose")
                _bounded("|".join(value), field)
                return cls(field, {"lark": f"start: ANY\nANY: {' | '.join(map(quote, value))}"})
        assert kind == "grammar", kind
        return cls(field, {"source": _bounded(value, field)})


def _bounded(text: str, field: str, max_bytes: int = MAX_DOCUMENT_BYTES) -> str:
    try:
        check_size(len(text.encode()), field, max_bytes)
    except UnicodeEncodeError:
        raise InvalidRequestError(field, "holds a lone surrogate") from None
    return text
