"""Finds what a template would leave out of a conversation.

The prompt itself cannot tell, as templates trim and escape, and one text may occur in many places.
"""

import re
from collections.abc import Iterator

from splitserve.router.core.json_input import Json
from splitserve.router.text.history import TemplateTraits, called_tools, names_a_speaker

_MARK = re.compile(r"piece\d+mark")


class ChatOutline:
    """The same conversation, with a unique mark in place of each piece of text."""

    def __init__(self, messages: list[Json], tools: list[Json], traits: TemplateTraits) -> None:
        self._thinking_is_content = traits.thinking == "inline"
        self._describes_parameters = traits.describes_parameters
        self._pieces: dict[str, str] = {}
        self._called = called_tools(messages)
        self.tools = [self._tool(tool["function"]) for tool in tools]
        self.messages = [self._message(m, f"message {i}") for i, m in enumerate(messages)]

    def missing_from(self, prompt: str) -> str | None:
        """The first piece that is, in words."""
        found = set(_MARK.findall(prompt))
        return next((piece for mark, piece in self._pieces.items() if mark not in found), None)

    def _mark(self, piece: str) -> str:
        mark = f"piece{len(self._pieces)}mark"
        self._pieces[mark] = piece
        return mark

    def _tool(self, function: Json) -> Json:
        name = function["name"]
        function = function | {"description": self._mark(f"the tool {name}")}
        if function["parameters"].get("properties"):
            properties = {self._mark(f"the parameters of {name}"): {"type": "string"}}
            # A template may take a parameter that is called "type" for the keyword, and skip it.
            for key in _names_in(function["parameters"]) if self._describes_parameters else ():
                if key not in properties:
                    mark = self._mark(f"the parameter {key:.100} of {name}")
                    properties[key] = {"type": "string", "description": mark}
            function["parameters"] = {"type": "object", "properties": properties}
        return {"type": "function", "function": function}

    def _message(self, message: Json, place: str) -> Json:
        message, place = dict(message), f"{place} ({message['role']})"
        has_thinking = "reasoning_content" in message
        if message["content"].strip() or (has_thinking and self._thinking_is_content):
            message["content"] = self._mark(f"the content of {place}")
        if names_a_speaker(message, self._called):
            message["name"] = self._mark(f"the name of {place}")
        if has_thinking:  # no mark, as a template may strip past thinking
            message["reasoning_content"] = "Hm."
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [self._call(call, place) for call in calls]
        return message

    def _call(self, call: Json, place: str) -> Json:
        mark = self._mark(f"a tool call of {place}")
        return call | {"function": call["function"] | {"arguments": f'{{"a": "{mark}"}}'}}


def _names_in(schema: object) -> Iterator[str]:
    """Of the properties of an object, and of the objects and arrays in it."""
    if isinstance(schema, dict):
        if isinstance(properties := schema.get("properties"), dict):
            for name, inner in properties.items():
                yield name
                yield from _names_in(inner)
        yield from _names_in(schema.get("items"))
