"""The tools of a request, and the choice among them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from splitserve.router.core import conversation as core
from splitserve.router.core.json_input import Json
from splitserve.router.http.bodies import JsonObject
from splitserve.router.http.unions import NO_HOSTED_TOOLS, known_types

_AT_MOST = Field(fail_fast=True, max_length=core.MAX_TOOLS)


def full_name(namespace: str | None, name: str) -> str:
    """As the model sees it. Chat templates have no namespaces."""
    return f"{namespace}__{name}" if namespace else name


class FunctionToolParam(JsonObject):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    """A JSON schema of an object."""
    strict: bool | None = None
    """Enforce that schema even when tool_choice is auto."""

    def plain(self) -> core.Tool:
        return core.Tool(self.name, self.description or "", self.parameters, bool(self.strict))


class FreeText(JsonObject):
    type: Literal["text"]


class InputGrammar(JsonObject):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomToolParam(JsonObject):
    type: Literal["custom"]
    name: str
    description: str | None = None
    format: Annotated[FreeText | InputGrammar, Field(discriminator="type")] | None = None
    """What its input must be. Default: any text."""

    def plain(self) -> core.Tool:
        name, description = self.name, self.description or ""
        if isinstance(self.format, InputGrammar):
            return core.Tool.custom(name, description, self.format.syntax, self.format.definition)
        return core.Tool.custom(name, description)


_Single = FunctionToolParam | CustomToolParam
SingleTool = Annotated[
    _Single, Field(discriminator="type"), known_types(_Single, "tools", "a tool", NO_HOSTED_TOOLS)
]


class NamespaceParam(JsonObject):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: Annotated[list[SingleTool], _AT_MOST]

    def plain(self) -> Iterator[core.Tool]:
        about = self.description  # is said once, by the first of them
        for tool in (member.plain() for member in self.tools):
            description, about = "\n".join(filter(None, [about, tool.description])), None
            yield replace(tool, name=full_name(self.name, tool.name), description=description)


AnyTool = _Single | NamespaceParam
Tool = Annotated[
    AnyTool, Field(discriminator="type"), known_types(AnyTool, "tools", "a tool", NO_HOSTED_TOOLS)
]
Tools = Annotated[list[Tool], _AT_MOST]


def plain_tools(tools: Iterable[AnyTool]) -> Iterator[core.Tool]:
    for tool in tools:
        yield from tool.plain() if isinstance(tool, NamespaceParam) else [tool.plain()]


def names_in_namespaces(tools: Iterable[AnyTool]) -> dict[str, tuple[str, str]]:
    """The namespace and the name of each such tool, by its full name."""
    spaces = (tool for tool in tools if isinstance(tool, NamespaceParam))
    return {full_name(s.name, t.name): (s.name, t.name) for s in spaces for t in s.tools}


class ChosenTool(JsonObject):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None

    def plain(self) -> core.NamedTool:
        return core.NamedTool(full_name(self.namespace, self.name))


class ChosenTools(JsonObject):
    type: Literal["allowed_tools"]
    tools: Annotated[list[ChosenTool], _AT_MOST]
    """Only these may be called. The prompt still shows all the tools, and so stays cached."""
    mode: Literal["auto", "none", "required"] | None = "auto"

    def plain(self) -> core.ToolChoice:
        names = frozenset(tool.plain().name for tool in self.tools)
        return "none" if self.mode == "none" else core.AllowedTools(names, self.mode == "required")


_Chosen = ChosenTool | ChosenTools
ToolChoice = (
    Literal["auto", "none", "required"]
    | Annotated[
        _Chosen,
        Field(discriminator="type"),
        known_types(_Chosen, "tool_choice", "a choice", NO_HOSTED_TOOLS),
    ]
)
