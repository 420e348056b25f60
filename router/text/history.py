"""Rewrites a conversation into a form that a given chat template takes whole."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core.errors import TooLargeError
from splitserve.router.core.images import IMAGE_MARK
from splitserve.router.core.json_input import Json, ValueCounter, read_object
from splitserve.router.text.thinking_formats import THINK_TAGS, ThinkingFormat
from splitserve.router.text.tool_formats import FALLBACK_FORMAT
from splitserve.router.text.tool_formats.base import ToolFormat

Arguments = Literal["object", "text", "either"]
# In reasoning_content, as a part of the content, or between markers in its text.
PastThinking = Literal["field", "part", "inline"]


@dataclass(frozen=True, slots=True)
class TemplateTraits:
    """What a template needs. With the defaults, a conversation reaches it as it was sent."""

    # How a message is spelled.
    needs_tool_list: bool = False  # an empty one, where there are no tools
    needs_system: bool = False
    content_as_parts: bool = False  # even if it has no image
    empty_reply: str = ""
    arguments: Arguments = "object"
    null_beside_calls: bool = False
    short_ids: bool = False  # nine letters and digits
    shows_ids: bool = True
    nameless_roles: frozenset[str] = frozenset()
    describes_parameters: bool = False
    thinking: PastThinking = "field"
    thinking_format: ThinkingFormat = THINK_TAGS
    thinking_opener: str = ""  # what ends the prompt of a new reply, if that opens its thinking
    call_format: ToolFormat = FALLBACK_FORMAT  # of calls that are written as text

    # How the messages are arranged.
    system: Literal["anywhere", "first", "never"] = "anywhere"
    results: Literal["anywhere", "after calls", "never"] = "anywhere"
    user_first: bool = False
    alternates: bool = False
    one_call: bool = False
    text_apart_from_calls: bool = False
    calls_as_text: bool = False
    tools_as_text: bool = False

    def as_sent(self) -> Self:
        return self._arranged("anywhere", False)

    def as_plain_turns(self) -> Self:
        """Only the user and the assistant, in turn, with nothing but text."""
        return self._arranged("never", True)

    def _arranged(self, where: Literal["anywhere", "never"], strictly: bool) -> Self:
        return replace(
            self,
            system=where,
            results=where,
            user_first=strictly,
            alternates=strictly,
            one_call=False,
            text_apart_from_calls=False,
            calls_as_text=strictly,
            tools_as_text=strictly,
        )


def adapt(messages: list[Json], tools: list[Json], traits: TemplateTraits) -> Json:
    """The template's `messages` and `tools`. Nothing that is given is changed in place."""
    called = called_tools(messages)
    messages = [_with_text_in_content(message, called, traits) for message in messages]
    messages = [m for turn in _turns(messages) for m in _arrange_turn(*turn, called, traits)]
    messages = _arrange_system(messages, traits)
    if traits.user_first or (tools and traits.tools_as_text):
        first = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
        if first == len(messages) or messages[first]["role"] != "user":
            messages.insert(first, _said("user", ""))
        if tools and traits.tools_as_text:
            messages[first] = _joined([_said("user", _tools_text(tools, traits)), messages[first]])
            tools = []
    if traits.alternates:
        messages = list(_alternating(messages))
    if traits.needs_system and messages[0]["role"] != "system":
        messages.insert(0, _said("system", ""))
    messages = list(_with_the_models_ids(messages, traits.call_format))
    counter = ValueCounter("messages")
    return {
        "messages": [_spelled(message, counter, traits) for message in messages],
        "tools": tools or ([] if traits.needs_tool_list else None),
    }


def called_tools(messages: list[Json]) -> set[str]:
    return {call["function"]["name"] for m in messages for call in m.get("tool_calls", ())}


def names_a_speaker(message: Json, called: set[str]) -> bool:
    """A result's name only repeats that of its call."""
    return "name" in message and not (message["role"] == "tool" and message["name"] in called)


def inline_thinking(message: Json, traits: TemplateTraits) -> Json:
    thought = traits.thinking_format.write(message["reasoning_content"])
    return _without(message, "reasoning_content") | {"content": thought + message["content"]}


def _with_text_in_content(message: Json, called: set[str], traits: TemplateTraits) -> Json:
    if message["role"] in traits.nameless_roles and names_a_speaker(message, called):
        message = _name_in_content(message)
    if traits.thinking == "inline" and "reasoning_content" in message:
        message = inline_thinking(message, traits)
    return message


def _name_in_content(message: Json) -> Json:
    if "name" not in message:
        return message
    thought, end, text = "", "", message["content"]
    if message["role"] == "assistant":  # a template may strip all that comes before the answer
        thought, end, text = text.rpartition(THINK_TAGS.end)
    return _without(message, "name") | {"content": f"{thought}{end}{message['name']}: {text}"}


def _turns(messages: list[Json]) -> list[tuple[Json, list[Json]]]:
    """Each message, with the results that follow it if it has calls."""
    turns: list[tuple[Json, list[Json]]] = []
    for message in messages:
        if message["role"] == "tool" and turns and "tool_calls" in turns[-1][0]:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns


def _arrange_turn(
    message: Json, results: list[Json], called: set[str], traits: TemplateTraits
) -> Iterator[Json]:
    if not (calls := message.get("tool_calls")):
        is_stray = message["role"] == "tool" and traits.results != "anywhere"
        yield _result_as_user(message, called) if is_stray else message
        return
    by_call = _results_by_call(calls, results)
    if not traits.shows_ids:  # only its place then tells which call a result answers
        results = [result for own in by_call for result in own]
    rounds = [(calls, results)]
    if traits.one_call:
        rounds = [([call], own) for call, own in zip(calls, by_call, strict=True)]
    if traits.text_apart_from_calls and message["content"].strip():
        yield _without(message, "tool_calls", "reasoning_content")
        message = message | {"content": ""}
    for calls, results in rounds:
        message = message | {"tool_calls": calls}
        yield _calls_in_content(message, traits.call_format) if traits.calls_as_text else message
        yield from (_result_as_user(r, called) if traits.results == "never" else r for r in results)
        message = _said("assistant", "")


def _results_by_call(calls: list[Json], results: list[Json]) -> list[list[Json]]:
    places = {call["id"]: place for place, call in enumerate(calls)}
    if len(places) < len(calls):  # some servers give all their calls one id
        places = {}
    by_call: list[list[Json]] = [[] for _ in calls]
    for place, result in enumerate(results):
        by_call[places.get(result["tool_call_id"], min(place, len(calls) - 1))].append(result)
    return by_call


def _result_as_user(result: Json, called: set[str]) -> Json:
    text = (_name_in_content(result) if names_a_speaker(result, called) else result)["content"]
    return _said("user", f"<tool_response>\n{text}\n</tool_response>")


def _calls_in_content(message: Json, tool_format: ToolFormat) -> Json:
    functions = [call["function"] for call in message["tool_calls"]]
    calls = tool_format.write([(f["name"], f["arguments"]) for f in functions])
    text = message["content"]
    text += calls if text[-1:] in ("", "\n") else f"\n{calls}"
    return _without(message, "tool_calls") | {"content": text}


def _tools_text(tools: list[Json], traits: TemplateTraits) -> str:
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = traits.call_format.write([("NAME", traits.call_format.sample_arguments)])
    return f"You have these tools:\n{listed}\nTo call one, write:\n{example}"


def _arrange_system(messages: list[Json], traits: TemplateTraits) -> list[Json]:
    if traits.system == "anywhere":
        return messages
    count = 0
    if traits.system == "first":
        count = next((i for i, m in enumerate(messages) if m["role"] != "system"), len(messages))
    rest = [
        _said("user", _name_in_content(m)["content"]) if m["role"] == "system" else m
        for m in messages[count:]
    ]
    return [_joined(messages[:count]), *rest] if count else rest


def _alternating(messages: list[Json]) -> Iterator[Json]:
    """Calls and results take no turn."""
    last = ""
    for role, run in itertools.groupby(messages, lambda message: message["role"]):
        for message in [_joined(list(run))] if role == "user" else run:
            if role in ("user", "assistant") and "tool_calls" not in message:
                if role == last:
                    yield _said("assistant" if role == "user" else "user", "")
                last = role
            yield message


def _joined(messages: list[Json]) -> Json:
    if len(messages) == 1:
        return messages[0]
    texts = (_name_in_content(message)["content"] for message in messages)
    return _said(messages[0]["role"], "\n\n".join(filter(None, texts)))


def _with_the_models_ids(messages: list[Json], tool_format: ToolFormat) -> Iterator[Json]:
    ids: dict[str, str] = {}
    numbers = itertools.count()
    for message in messages:
        if calls := message.get("tool_calls"):
            new = [tool_format.call_id(c["function"]["name"], next(numbers)) for c in calls]
            ids |= {call["id"]: id_ for call, id_ in zip(calls, new, strict=True) if id_}
            renamed = [c | {"id": id_ or c["id"]} for c, id_ in zip(calls, new, strict=True)]
            message = message | {"tool_calls": renamed}
        elif id_ := ids.get(message.get("tool_call_id", "")):
            message = message | {"tool_call_id": id_}
        yield message


def _spelled(message: Json, counter: ValueCounter, traits: TemplateTraits) -> Json:
    message = dict(message)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [_spelled_call(call, counter, traits) for call in calls]
        if traits.null_beside_calls and not message["content"].strip():
            message["content"] = None
    elif message["role"] == "assistant":
        message["content"] = message["content"] or traits.empty_reply
    elif message["role"] == "tool":
        message["tool_call_id"] = _spelled_id(message["tool_call_id"], traits)
    if thought := message.get("reasoning_content"):
        message |= {"reasoning": thought, "thinking": thought}
        if traits.thinking == "part":
            answer = {"type": "text", "text": message["content"] or ""}
            message["content"] = [{"type": "thinking", "thinking": thought}, answer]
    if isinstance(text := message["content"], str) and (
        traits.content_as_parts or IMAGE_MARK in text
    ):
        message["content"] = [
            {"type": "image"} if piece == IMAGE_MARK else {"type": "text", "text": piece}
            for piece in [*filter(None, re.split(f"({IMAGE_MARK})", text))] or [""]
        ]
    return message


def _spelled_call(call: Json, counter: ValueCounter, traits: TemplateTraits) -> Json:
    arguments: Any = call["function"]["arguments"]
    if traits.arguments != "text":
        try:
            arguments = read_object(arguments, "messages", counter)
        except TooLargeError:
            raise
        except InvalidRequestError:  # such as those of a call that max_tokens cut short
            arguments = arguments if traits.arguments == "either" else {"unparsed": arguments}
    function = call["function"] | {"arguments": arguments}
    return {"id": _spelled_id(call["id"], traits), "type": "function", "function": function}


def _spelled_id(given: str, traits: TemplateTraits) -> str:
    if not traits.short_ids or re.fullmatch("[A-Za-z0-9]{9}", given):
        return given
    return hashlib.sha256(given.encode(errors="surrogatepass")).hexdigest()[:9]


def _said(role: str, text: str) -> Json:
    return {"role": role, "content": text}


def _without(message: Json, *keys: str) -> Json:
    return {key: value for key, value in message.items() if key not in keys}
