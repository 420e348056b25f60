"""The tools of a request, and the choice among them."""

import json
from typing import Annotated, Literal

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core import conversation as core
from splitserve.router.core.json_input import Json
from splitserve.router.http.bodies import Items, JsonObject
from splitserve.router.http.unions import NO_HOSTED_TOOLS, known_types


class ClientTool(JsonObject):
    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    """A JSON schema of an object."""
    input_examples: Items[Json] | None = None
    """They follow the description."""
    strict: bool | None = None
    """Enforce that schema even when tool_choice is auto."""
    defer_loading: bool | None = None
    """The model sees it only once a tool_reference or a tool_addition has named it."""

    def plain(self) -> core.Tool:
        examples = (json.dumps(one, ensure_ascii=False) for one in self.input_examples or ())
        lines = [self.description, *(f"Example input: {example}" for example in examples)]
        description = "\n".join(filter(None, lines))
        return core.Tool(self.name, description, self.input_schema, bool(self.strict))


Tool = Annotated[
    ClientTool, known_types(ClientTool, "tools", "a tool", NO_HOSTED_TOOLS, lambda _: "custom")
]


class ToolUseChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    """The tool that must be called, if the type is tool."""
    disable_parallel_tool_use: bool | None = None
    """A reply may hold only one call."""

    def plain(self) -> core.ToolChoice:
        if self.type != "tool":
            return "required" if self.type == "any" else self.type
        if self.name is None:
            raise InvalidRequestError("tool_choice", "the type tool needs a name")
        return core.NamedTool(self.name)
