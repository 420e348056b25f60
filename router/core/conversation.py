"""A chat and its tools, as every API hands them over."""

import json
import re
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Literal, Self, get_args

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core.images import MAX_IMAGES, ImageFile
from splitserve.router.core.json_input import Json, check_document

MAX_MESSAGES = 16384
MAX_TOOLS = 512
TOOL_NAME = r"[A-Za-z0-9_.-]{1,128}"
# The roles that a client may use, and what a template calls them.
_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_SET_BY_THE_REQUEST = ("messages", "tools", "add_generation_prompt", "continue_final_message")
CUSTOM_INPUT = "input"  # the one parameter of a custom tool, as the model sees it
LARK_KEYWORD = "x-lark"  # in the schema of a string, as `pattern` is for a regular expression

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False
    is_custom: bool = False  # clients give and get its input as text, and not as a JSON object
    input_rule: Json = field(default_factory=dict)  # schema keywords that hold it to its grammar

    @classmethod
    def custom(
        cls,
        name: str,
        description: str = "",
        syntax: Literal["lark", "regex"] | None = None,
        definition: str = "",
    ) -> Self:
        """A tool that takes free text, or text in a grammar. The model sees a function."""
        text, rule = {"type": "string"}, {}
        if syntax is not None:
            text["description"] = f"Text that matches this {syntax} grammar:\n{definition}"
            rule = {LARK_KEYWORD: definition if syntax == "lark" else _regex_as_lark(definition)}
        return cls(name, description, _with_input(text), True, True, rule)

    def __post_init__(self) -> None:
        if not re.fullmatch(TOOL_NAME, self.name):
            raise InvalidRequestError(
                "tools", f"{self.name!r:.200} is not 1 to 128 letters, digits, '_', '.' and '-'"
            )
        if self.parameters is not None:
            check_document(self.parameters, "tools")
            if self.parameters.get("type", "object") != "object":
                raise InvalidRequestError("tools", f"{self.name}'s parameters must be an object")

    @property
    def enforced_parameters(self) -> Json:
        if self.is_custom:
            return _with_input({"type": "string"} | self.input_rule)
        return self.parameters or {"additionalProperties": False}

    def for_template(self) -> Json:
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


def _regex_as_lark(regex: str) -> str:
    """A slash or a line break would end it there."""
    escaped = re.sub(r"\\?([/\n])|\\.", lambda m: rf"\x{ord(m[1]):02x}" if m[1] else m[0], regex)
    return f"start: /{escaped}/" if regex else 'start: ""'


def _with_input(schema: Json) -> Json:
    required = {"required": [CUSTOM_INPUT], "additionalProperties": False}
    return {"type": "object", "properties": {CUSTOM_INPUT: schema}} | required


@dataclass(frozen=True, slots=True)
class NamedTool:
    """The one tool that must be called."""

    name: str


@dataclass(frozen=True, slots=True)
class AllowedTools:
    """Only these may be called. The prompt still shows all the tools, and so stays cached."""

    names: frozenset[str]
    required: bool = False


ToolChoice = Literal["auto", "none", "required"] | NamedTool | AllowedTools


def custom_arguments(text: str) -> Json:
    """A past call of a custom tool, as the `arguments` of its function."""
    return {CUSTOM_INPUT: text}


@dataclass(frozen=True, slots=True)
class Conversation:
    messages: list[Json]  # in OpenAI's shape, with content as `content_of` gives it
    tools: list[Tool] = field(default_factory=list)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    template_kwargs: Json = field(default_factory=dict)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    # It gets the nearest level that the template has. "on" thinks at the template's own level.
    reasoning_effort: Effort | Literal["on"] | None = None
    thinking_budget: int | None = None  # tokens, after which the thinking is closed

    def __post_init__(self) -> None:
        if not 0 < len(self.messages) <= MAX_MESSAGES:
            raise InvalidRequestError("messages", f"there must be 1 to {MAX_MESSAGES}")
        for place, message in enumerate(self.messages):
            _check_message(message, place)
        if self.continue_final_message and self.messages[-1].get("tool_calls"):
            raise InvalidRequestError("continue_final_message", "cannot go on with tool calls")
        if len(self.images) > MAX_IMAGES:
            raise InvalidRequestError("messages", f"they may have {MAX_IMAGES} images in all")
        if len(self.tools) > MAX_TOOLS:
            raise InvalidRequestError("tools", f"at most {MAX_TOOLS} are allowed")
        if len({tool.name for tool in self.tools}) < len(self.tools):
            raise InvalidRequestError("tools", "each needs a name of its own")
        named = self.tool_choice.names if isinstance(self.tool_choice, AllowedTools) else ()
        if len(self.callable_tools) < max(len(named), self.must_call):
            raise InvalidRequestError("tool_choice", "asks for a tool that is not in tools")
        if self.reasoning_effort not in (None, "on", *get_args(Effort)):
            raise InvalidRequestError("reasoning_effort", f"use {', '.join(get_args(Effort))}")
        if not 0 <= (self.thinking_budget or 0) < 2**31:
            raise InvalidRequestError("thinking_token_budget", f"must be from 0 to {2**31 - 1}")
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequestError("continue_final_message", "excludes add_generation_prompt")
        check_document(self.template_kwargs, "chat_template_kwargs")
        for name in _SET_BY_THE_REQUEST:
            if name in self.template_kwargs:
                raise InvalidRequestError("chat_template_kwargs", f"set {name} in the request")

    @property
    def images(self) -> list[ImageFile]:
        return [image for message in self.messages for image in message.get("images", ())]

    @property
    def must_call(self) -> bool:
        if isinstance(self.tool_choice, AllowedTools):
            return self.tool_choice.required
        return self.tool_choice not in ("auto", "none")

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, NamedTool)

    @property
    def callable_tools(self) -> list[Tool]:
        if isinstance(self.tool_choice, NamedTool):
            return [tool for tool in self.tools if tool.name == self.tool_choice.name]
        if isinstance(self.tool_choice, AllowedTools):
            return [tool for tool in self.tools if tool.name in self.tool_choice.names]
        return [] if self.tool_choice == "none" else self.tools

    def messages_for_template(self) -> list[Json]:
        """With four roles, no empty field but the content, and an id for each call and result."""
        messages: list[Json] = []
        unanswered: defaultdict[str, deque[str]] = defaultdict(deque)  # ids, by the tool's name
        in_order: deque[str] = deque()
        for place, given in enumerate(self.messages):
            message = {key: value for key, value in given.items() if value}
            message |= {"role": _ROLES[given["role"]], "content": given.get("content") or ""}
            if not message.get("reasoning_content", "").strip():
                message.pop("reasoning_content", None)
            if "tool_calls" in message:
                calls = enumerate(message["tool_calls"])
                message["tool_calls"] = [_call(call, f"call_{place}_{i}") for i, call in calls]
                unanswered.clear()
                in_order = deque(call["id"] for call in message["tool_calls"])
                for call in message["tool_calls"]:
                    unanswered[call["function"]["name"]].append(call["id"])
            elif message["role"] == "tool":
                ids = unanswered[message.get("name", "")] or in_order
                message.setdefault("tool_call_id", ids.popleft() if ids else f"call_{place}")
            messages.append(message)
        return messages


def _check_message(message: Json, place: int) -> None:
    if (role := message["role"]) not in _ROLES:
        raise InvalidRequestError(
            "messages",
            f"message {place} has the unknown role {role!r:.100}. Use one of {', '.join(_ROLES)}",
        )
    for name in ("tool_calls", "reasoning_content"):
        if role != "assistant" and message.get(name):
            raise InvalidRequestError(
                "messages", f"message {place} has {name}, which only the assistant's can have"
            )


def _call(call: Json, default_id: str) -> Json:
    arguments = call["function"].get("arguments") or {}
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    arguments = arguments if arguments.strip() else "{}"
    function = {"name": call["function"]["name"], "arguments": arguments}
    return {"id": call.get("id") or default_id, "function": function}
