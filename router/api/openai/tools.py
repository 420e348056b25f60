"""Tools, the choice among them and their past calls, in OpenAI's shapes."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import PydanticCustomError

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core import conversation as core
from splitserve.router.core.json_input import Json
from splitserve.router.http.bodies import JsonObject


class Named(JsonObject):
    name: str


class FunctionOrCustom(JsonObject):
    """It names a tool. Subclasses say more of it."""

    type: Literal["function", "custom"] | None = None
    function: Named | None = None
    custom: Named | None = None

    @model_validator(mode="after")
    def _has_its_kind(self) -> Self:
        if getattr(self, self.kind) is None:
            raise PydanticCustomError("missing", "needs {kind}", {"kind": self.kind})
        return self

    @property
    def kind(self) -> str:
        return self.type or ("custom" if self.custom else "function")

    @property
    def name(self) -> str:
        return str(getattr(self, self.kind).name)


class CalledFunction(Named):
    arguments: str | Json | None = None
    """A JSON object, or as much of one as was written."""


class CalledCustom(Named):
    input: str


class PastCall(FunctionOrCustom):
    id: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustom | None = None

    def plain(self) -> Json:
        arguments = self.function and self.function.arguments
        if self.custom and self.kind == "custom":
            arguments = core.custom_arguments(self.custom.input)
        return {"id": self.id, "function": {"name": self.name, "arguments": arguments}}


class Function(Named):
    description: str | None = None
    parameters: Json | None = None
    """A JSON schema of an object."""
    strict: bool | None = None
    """Enforce that schema even when tool_choice is auto."""


class InputGrammar(JsonObject):
    syntax: Literal["lark", "regex"]
    definition: str


class InputFormat(JsonObject):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None


class Custom(Named):
    description: str | None = None
    format: InputFormat | None = None
    """Default: any text."""

    def grammar(self) -> InputGrammar | None:
        if self.format is None or self.format.type == "text":
            return None
        if self.format.grammar is None:
            raise InvalidRequestError("tools", f"{self.name!r:.200} needs format.grammar")
        return self.format.grammar


class Tool(FunctionOrCustom):
    function: Function | None = None
    custom: Custom | None = None
    """A tool whose input is text, and not JSON."""

    def plain(self) -> core.Tool:
        tool, beside = getattr(self, self.kind), self.model_extra or {}
        if (beside | tool.model_extra).get("defer_loading"):
            raise InvalidRequestError("tools", "defer_loading is not supported. Leave it out")
        name, description = tool.name, tool.description or ""
        if isinstance(tool, Function):
            strict = bool(tool.strict or beside.get("strict"))
            return core.Tool(name, description, tool.parameters, strict)
        if grammar := tool.grammar():
            return core.Tool.custom(name, description, grammar.syntax, grammar.definition)
        return core.Tool.custom(name, description)


class Allowed(JsonObject):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[FunctionOrCustom], Field(fail_fast=True, max_length=core.MAX_TOOLS)]


class AllowedChoice(JsonObject):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


ToolChoice = Literal["auto", "none", "required"] | FunctionOrCustom | AllowedChoice


def plain_choice(choice: ToolChoice) -> core.ToolChoice:
    if isinstance(choice, AllowedChoice):
        names = frozenset(tool.name for tool in choice.allowed_tools.tools)
        return core.AllowedTools(names, choice.allowed_tools.mode == "required")
    return core.NamedTool(choice.name) if isinstance(choice, FunctionOrCustom) else choice
