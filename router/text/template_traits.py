"""Learns what a chat template needs, and how its model writes, by rendering probes."""

import re
from dataclasses import replace
from itertools import product
from typing import Any

from splitserve.router.core.conversation import Tool
from splitserve.router.core.json_input import Json
from splitserve.router.text.history import Arguments, PastThinking, TemplateTraits, adapt
from splitserve.router.text.outline import ChatOutline
from splitserve.router.text.template_sandbox import TemplateError, TemplateSandbox
from splitserve.router.text.thinking_formats import THINKING_SWITCHES, ThinkingFormat

_SIGN = "probe_sign"
_THINKING_ON = dict.fromkeys(THINKING_SWITCHES, True)


def _call(*ids: str, arguments: str = '{"probe_key": 1}') -> Json:
    function = {"name": "probe_call", "arguments": arguments}
    calls = [{"id": id_, "function": function} for id_ in ids]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(id_: str) -> Json:
    return {"role": "tool", "content": "Done.", "tool_call_id": id_}


_SYSTEM = {"role": "system", "content": "Be brief."}
_USER = {"role": "user", "content": "Hello."}
_REPLY = {"role": "assistant", "content": "Yes."}
_CALL, _RESULT = _call("call_1"), _result("call_1")
_PARAMETER = {"type": "string", "description": "probe_parameter"}
_TOOL = Tool("probe_tool", "Hi.", {"type": "object", "properties": {"a": _PARAMETER}})

_FLAG = (False, True)
# The conversations that must come through whole, and the traits to try, least drastic first.
# Each row builds on those before it.
_PROBES: list[tuple[list[list[Json]], dict[str, tuple[Any, ...]]]] = [
    (
        [[_USER]],
        dict.fromkeys(
            ("content_as_parts", "tools_as_text", "needs_system", "needs_tool_list"), _FLAG
        ),
    ),
    ([[_USER, _REPLY | {"content": ""}, _USER]], {"empty_reply": ("", " ")}),
    ([[_USER, _USER], [_USER, _REPLY, _REPLY, _USER]], {"alternates": _FLAG}),
    (
        [[_USER, _CALL, _RESULT]],
        {
            "calls_as_text": _FLAG,
            "results": ("anywhere", "never"),
            "arguments": ("object", "text"),
            "null_beside_calls": _FLAG,
            "short_ids": _FLAG,
        },
    ),
    (
        [[_SYSTEM, _SYSTEM, _USER], [_SYSTEM, _USER, _REPLY], [_USER, _REPLY, _SYSTEM, _USER]],
        {"system": ("anywhere", "first", "never")},
    ),
    ([[_SYSTEM], [_REPLY, _USER], [_CALL, _RESULT, _USER]], {"user_first": _FLAG}),
    (
        [[_USER, *[_CALL | {"content": "Wait."}, _RESULT] * 2, _REPLY, _USER]],
        {"text_apart_from_calls": _FLAG},
    ),
    ([[_USER, _call("call_1", "call_2"), _RESULT, _result("call_2")]], {"one_call": _FLAG}),
    ([[_USER, _RESULT]], {"results": ("anywhere", "after calls")}),
]


class TemplateProber:
    """Of one template, for requests with tools or for those without."""

    def __init__(
        self, sandbox: TemplateSandbox, with_tools: bool, thinking_format: ThinkingFormat
    ) -> None:
        self.sandbox = sandbox
        self.tools = [_TOOL.for_template()] if with_tools else []
        self.traits = TemplateTraits(thinking_format=thinking_format)
        for conversations, options in _PROBES:
            tries = (dict(zip(options, row, strict=True)) for row in product(*options.values()))
            for traits in (self.traits, *(replace(self.traits, **changes) for changes in tries)):
                if all(self._takes_whole(messages, traits) for messages in conversations):
                    self.traits = traits
                    break
        self.traits = replace(
            self.traits,
            arguments=self._find_arguments(),
            shows_ids="probe1234" in self._sample([_USER, _CALL, _result("probe1234")]),
            nameless_roles=self._find_nameless_roles(),
            describes_parameters="probe_parameter" in self._sample([_USER]),
            thinking=self._find_thinking(),
            thinking_format=replace(thinking_format, lead=self._find_thinking_lead()),
            thinking_opener="".join(
                re.findall(rf"{re.escape(thinking_format.start)}\s*\Z", self.sample_prompt())
            ),
        )

    def sample_call(self) -> str:
        """Empty if the template itself writes no calls."""
        return "" if self.traits.calls_as_text else self._sample([_USER, _CALL])

    def sample_prompt(self) -> str:
        return self._sample([_USER], _THINKING_ON)

    def sample_thinking(self) -> str:
        return self._sample([_USER, _REPLY | {"reasoning_content": "Hm."}], thinking="field")

    def _find_thinking_lead(self) -> str:
        turn = self.sample_thinking().removeprefix(self._sample([_USER]))
        lead, found, _ = turn.partition(self.traits.thinking_format.start)
        return lead if found and lead.isspace() else ""

    def _find_arguments(self) -> Arguments:
        if "'probe_key'" in self.sample_call():  # it prints an object as Python does
            return "text"
        cut = '{"probe_key": "cu'
        sample = self._sample([_USER, _call("call_1", arguments=cut)], arguments="text")
        takes_either = self.traits.arguments == "object" and cut in sample
        return "either" if takes_either else self.traits.arguments

    def _find_nameless_roles(self) -> frozenset[str]:
        name, as_sent = {"name": _SIGN}, self.traits.as_sent()
        probes = {
            "system": [_SYSTEM | name, _USER],
            "user": [_USER | name],
            "assistant": [_USER, _REPLY | name, _USER],
            "tool": [_USER, _CALL, _RESULT | name],
        }
        return frozenset(
            role
            for role, messages in probes.items()
            if _SIGN not in self._render(adapt(messages, self.tools, as_sent))
        )

    def _find_thinking(self) -> PastThinking:
        thought = {"reasoning_content": _SIGN}
        for messages in ([_USER, _CALL | thought, _RESULT], [_USER, _REPLY | thought]):
            if _SIGN in self._sample(messages, _THINKING_ON):
                return "field"
        past = [_USER, _REPLY | thought, _USER]
        # Some print whatever they are given, the keys of a part too.
        sample = self._sample(past, thinking="part")
        if _SIGN in sample and not re.search("['\"]thinking['\"]", sample):
            return "part"
        # One that strips thinking from the content has no use for it.
        return "inline" if _SIGN in self._sample(past, thinking="inline") else "field"

    def _takes_whole(self, messages: list[Json], traits: TemplateTraits) -> bool:
        outline = ChatOutline(messages, self.tools, traits)
        prompt = self._render(adapt(outline.messages, outline.tools, traits))
        return outline.missing_from(prompt) is None

    def _sample(self, messages: list[Json], variables: Json | None = None, **changes: Any) -> str:
        traits = replace(self.traits, **changes)
        return self._render(adapt(messages, self.tools, traits) | (variables or {}))

    def _render(self, variables: Json) -> str:
        try:
            return self.sandbox.render(variables | {"add_generation_prompt": True})
        except TemplateError:
            return ""
