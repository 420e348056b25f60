"""OpenAI's and vLLM's ways to ask for structured output."""

from collections.abc import Callable, Iterator
from typing import Any, Literal

from pydantic import Field

from splitserve.common.errors import InvalidRequestError
from splitserve.router.grammar.forms import Form
from splitserve.router.json_input import Json
from splitserve.router.openai.schema import Items, Object

_MAKERS: dict[str, Callable[[str, Any], Form]] = {
    "json": Form.json_schema,
    "json_object": lambda field, _: Form.json_object(field),
    "regex": Form.regex,
    "choice": Form.choice,
    "grammar": Form.lark_or_gbnf,
}
_UNSUPPORTED = ("structural_tag", "whitespace_pattern", "disable_additional_properties")


class JsonSchemaFormat(Object):
    name: str | None = None
    schema_: Json = Field(alias="schema")
    """A JSON schema. It is enforced whatever `strict` says."""
    strict: bool | None = None


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None


class StructuredOutputs(Object):
    json_: Json | str | None = Field(None, alias="json")
    """A JSON schema."""
    json_object: bool | None = None
    """Any JSON object."""
    regex: str | None = None
    """A regular expression that matches the whole reply."""
    choice: Items[str] | None = None
    """The strings to choose from."""
    grammar: str | None = None
    """A grammar in Lark or GBNF."""


class FormFields(Object):
    response_format: ResponseFormat | None = None
    """JSON, with or without a schema."""
    structured_outputs: StructuredOutputs | None = None
    """One form that the reply must have."""
    guided_json: Json | str | None = None
    """The older name of structured_outputs.json."""
    guided_regex: str | None = None
    """The older name of structured_outputs.regex."""
    guided_choice: Items[str] | None = None
    """The older name of structured_outputs.choice."""
    guided_grammar: str | None = None
    """The older name of structured_outputs.grammar."""

    def form(self) -> Form | None:
        if not (asked := list(self._asked())):
            return None
        field, kind, value = asked[0]
        if len(asked) > 1:
            raise InvalidRequestError(
                asked[1][0], f"{field} already asks for {kind}. Set one form."
            )
        return _MAKERS[kind](field, value)

    def _asked(self) -> Iterator[tuple[str, str, object]]:
        if (asked := self.response_format) and asked.type == "json_object":
            yield "response_format", "json_object", True
        if asked and asked.type == "json_schema":
            if asked.json_schema is None:
                raise InvalidRequestError("response_format", "needs json_schema.schema")
            yield "response_format", "json", asked.json_schema.schema_
        if outputs := self.structured_outputs:
            for name in _UNSUPPORTED:
                if (outputs.model_extra or {}).get(name):
                    raise InvalidRequestError("structured_outputs", f"{name} is not supported")
            values = dict(outputs) | {"json": outputs.json_}
            kinds = [kind for kind in _MAKERS if values[kind] not in (None, False)]
            if not kinds and outputs.model_extra:
                raise InvalidRequestError("structured_outputs", f"set one of {', '.join(_MAKERS)}")
            yield from (("structured_outputs", kind, values[kind]) for kind in kinds)
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                yield f"guided_{kind}", kind, value
