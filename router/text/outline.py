"""Finds what a template would leave out of a conversation.

The prompt itself cannot tell, as templates trim and escape, and one text may occur in many places.
"""

import re

from splitserve.router.json_input import Json
from splitserve.router.text.history import Traits, called_tools, names_a_speaker

_MARK = re.compile(r"piece\d+mark")


class Outline:
    """The same conversation, with a unique mark in place of each piece of text."""

    def __init__(self, messages: list[Json], tools: list[Json], traits: Traits) -> None:
        self._thinking_is_content = traits.thinking == "inline"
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
            parameter = {self._mark(f"the parameters of {name}"): {"type": "string"}}
            function["parameters"] = {"type": "object", "properties": parameter}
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
