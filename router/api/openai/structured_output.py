"""OpenAI's, vLLM's and SGLang's ways to ask for structured output."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.api.openai.unsupported import OF_STRUCTURED_OUTPUTS
from splitserve.router.core.json_input import Json
from splitserve.router.core.structured_output import KINDS, StructuredOutput
from splitserve.router.http.bodies import Items, JsonObject

_SINGLE_FIELDS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "json_schema": "json",
    "regex": "regex",
    "ebnf": "grammar",
}


class JsonSchemaFormat(JsonObject):
    name: str | None = None
    schema_: Json = Field(alias="schema")
    """A JSON schema. It is enforced whatever `strict` says."""
    strict: bool | None = None


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None
    schema_: Json | None = Field(None, alias="schema")
    """Short for json_schema.schema."""

    def asked(self) -> Iterator[tuple[str, object]]:
        nested = self.json_schema and self.json_schema.schema_
        schemas = [schema for schema in (nested, self.schema_) if schema is not None]
        if schemas and self.type == "text":
            raise InvalidRequestError("response_format", "a schema needs the type json_schema")
        if not schemas and self.type == "json_schema":
            raise InvalidRequestError("response_format", "needs json_schema.schema")
        if not schemas and self.type == "json_object":
            yield "json_object", True
        yield from (("json", schema) for schema in schemas)


class StructuredOutputs(JsonObject):
    unsupported = OF_STRUCTURED_OUTPUTS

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

    def asked(self) -> Iterator[tuple[str, object]]:
        values = dict(self) | {"json": self.json_}
        kinds = [kind for kind in KINDS if values[kind] not in (None, False)]
        if not kinds and (self.model_extra or {}).keys() - self.unsupported.keys():
            raise InvalidRequestError("structured_outputs", f"set one of {', '.join(KINDS)}")
        yield from ((kind, values[kind]) for kind in kinds)


class StructuredOutputFields(JsonObject):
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
    json_schema: Json | str | None = None
    """SGLang's name of structured_outputs.json."""
    regex: str | None = None
    """SGLang's name of structured_outputs.regex."""
    ebnf: str | None = None
    """SGLang's name of structured_outputs.grammar."""

    def structured_output(self) -> StructuredOutput | None:
        if not (asked := list(self._asked())):
            return None
        field, kind, value = asked[0]
        if len(asked) > 1:
            raise InvalidRequestError(
                asked[1][0], f"{field} already asks for {kind}. Set one form."
            )
        return StructuredOutput.of(field, kind, value)

    def _asked(self) -> Iterator[tuple[str, str, object]]:
        for field in ("response_format", "structured_outputs"):
            if (part := getattr(self, field)) is not None:
                yield from ((field, kind, value) for kind, value in part.asked())
        for field, kind in _SINGLE_FIELDS.items():
            if (value := getattr(self, field)) is not None:
                yield field, kind, value
