"""A chat and its tools, as either client API hands them over."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from splitserve.common.errors import InvalidRequestError
from splitserve.router.json_input import Json, ValueCounter, check_document, read_object

MAX_MESSAGES = 16384
MAX_TOOLS = 512
TOOL_NAME = r"[A-Za-z0-9_.-]{1,128}"
_SET_BY_THE_REQUEST = ("messages", "tools", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False

    def __post_init__(self) -> None:
        if not re.fullmatch(TOOL_NAME, self.name):
            raise InvalidRequestError(
                "tools", f"{self.name!r:.200} is not 1 to 128 letters, digits, '_', '.' and '-'"
            )
        if self.parameters is not None:
            check_document(self.parameters, "tools")
            if self.parameters.get("type", "object") != "object":
                raise InvalidRequestError("tools", f"{self.name}'s parameters must be an object")

    def for_template(self) -> Json:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True, slots=True)
class Named:
    """The one tool that must be called."""

    name: str


ToolChoice = Literal["auto", "none", "required"] | Named


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Json]  # in OpenAI's shape, with text for content
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    template_kwargs: Json = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        if not 0 < len(self.messages) <= MAX_MESSAGES:
            raise InvalidRequestError("messages", f"there must be 1 to {MAX_MESSAGES}")
        if len(self.tools) > MAX_TOOLS:
            raise InvalidRequestError("tools", f"at most {MAX_TOOLS} are allowed")
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise InvalidRequestError("tools", "each needs a name of its own")
        if self.must_call and not self.callable_tools:
            raise InvalidRequestError("tool_choice", "asks for a tool that is not in tools")
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequestError("continue_final_message", "excludes add_generation_prompt")
        check_document(self.template_kwargs, "chat_template_kwargs")
        for name in _SET_BY_THE_REQUEST:
            if name in self.template_kwargs:
                raise InvalidRequestError("chat_template_kwargs", f"set {name} in the request")

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, Named)

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, Named):
            return [tool for tool in self.tools if tool.name == self.tool_choice.name]
        return [] if self.tool_choice == "none" else self.tools

    def messages_for_template(self) -> list[Json]:
        """Templates know no developer role, and take a call's arguments as an object."""
        counter, messages = ValueCounter("messages"), [dict(m) for m in self.messages]
        for message in messages:
            if message.get("role") == "developer":
                message["role"] = "system"
            if calls := message.pop("tool_calls", None):
                message["tool_calls"] = [_call_for_template(call, counter) for call in calls]
        return messages


def _call_for_template(call: Json, counter: ValueCounter) -> Json:
    arguments: Any = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = read_object(arguments, "arguments", counter)
        except InvalidRequestError as error:
            raise InvalidRequestError("messages", f"in a tool call, {error}") from None
    return call | {"type": "function", "function": call["function"] | {"arguments": arguments}}
