"""Keeps text that spells a control token from becoming that token.

Or a web page in a tool's result could end its message and speak as the system. Such spellings
pass through the template as stand-ins. Those that are then in the prompt are the template's own,
and are renamed for a tokenizer that knows the tokens only by those names.
"""

import re
import secrets
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from splitserve.common.base.errors import InvalidRequestError
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.errors import TooLargeError
from splitserve.router.core.json_input import Json, ValueCounter, read_object
from splitserve.router.text.arguments.literals import dumps
from splitserve.router.text.tokenizer import Tokenizer


class Rendered(NamedTuple):
    text: str
    for_tokenizer: str
    tokenizer: Tokenizer


class ControlTokens:
    """The special tokens, and the other added ones that the template or the replies use."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str,
        markers: Collection[str],
        of_images: Collection[str] = (),
    ) -> None:
        """The assistant's text may hold `markers`, as clients send replies back unparsed.

        No text at all may hold those `of_images`.
        """
        self._tokenizer = tokenizer
        self._markers = frozenset(markers)
        used = (text for text in tokenizer.added_ids if text in template or text in markers)
        spellings = {*tokenizer.specials.values(), *filter(re.compile(r"[^\w\s]").search, used)}
        self._trusted = spellings.difference(of_images)
        spellings.update(of_images)
        self._pattern = re.compile(_any_of(sorted(spellings)) or "(?!)")
        secret = secrets.token_hex(8)
        self._names = {text: f"{secret}{number}x" for number, text in enumerate(spellings)}

    @cached_property
    def _renamed(self) -> Tokenizer:
        return self._tokenizer.renamed(self._names)

    def render(self, chat: Conversation, render: Callable[[Conversation], str]) -> Rendered:
        stand_ins = _StandIns(self._pattern)
        messages = [self._hidden_in(message, stand_ins) for message in chat.messages]
        if chat.continue_final_message and chat.messages[-1]["role"] == "assistant":
            messages[-1] = self._as_written(chat.messages[-1], stand_ins)
        described = stand_ins.hide([[tool.description, tool.parameters] for tool in chat.tools])
        if not stand_ins.used:
            text = render(chat)
            return Rendered(text, text, self._tokenizer)
        tools = [
            replace(tool, description=description, parameters=parameters)
            for tool, (description, parameters) in zip(chat.tools, described, strict=True)
        ]
        text = render(replace(chat, messages=messages, tools=tools))
        renamed = self._pattern.sub(lambda found: self._names[found[0]], text)
        return Rendered(stand_ins.show(text), stand_ins.show(renamed), self._renamed)

    def _hidden_in(self, message: Json, stand_ins: "_StandIns") -> Json:
        if message["role"] in ("system", "developer"):  # in which model cards put tokens
            return self._as_written(message, stand_ins)
        kept = self._markers if message["role"] == "assistant" else ()
        hidden = {k: stand_ins.hide(v, kept) for k, v in message.items() if k != "tool_calls"}
        calls = list(map(stand_ins.hide_in_call, message.get("tool_calls") or ()))
        return hidden | {"tool_calls": calls}

    def _as_written(self, message: Json, stand_ins: "_StandIns") -> Json:
        return {key: stand_ins.hide(value, self._trusted) for key, value in message.items()}


class _StandIns:
    def __init__(self, pattern: re.Pattern[str]) -> None:
        self.used: dict[str, int] = {}
        self._pattern = pattern
        # Digits outlast a template's filters. An error may show them, so each request has its own.
        self._mark = f"~{secrets.randbelow(10**18):018}"
        self._counter = ValueCounter("messages")

    def hide(self, value: Any, kept: Collection[str] = ()) -> Any:
        def stand_in(found: re.Match[str]) -> str:
            if found[0] in kept:
                return found[0]
            return f"{self._mark}{self.used.setdefault(found[0], len(self.used))}~"

        match value:
            case str():
                return self._pattern.sub(stand_in, value)
            case list():
                return [self.hide(item, kept) for item in value]
            case dict():
                return {self.hide(key): self.hide(item, kept) for key, item in value.items()}
        return value

    def hide_in_call(self, call: Json) -> Any:
        """JSON's escapes can disguise a spelling, until the template gets the parsed arguments."""
        function = call["function"]
        if isinstance(text := function.get("arguments"), str) and "\\" in text:
            try:
                parsed = read_object(text, "messages", self._counter)
            except TooLargeError:
                raise
            except InvalidRequestError:  # and then they reach the template as text
                parsed = {}
            if (hidden := self.hide(parsed)) != parsed:
                call = call | {"function": function | {"arguments": dumps(hidden)}}
        return self.hide(call)

    def show(self, text: str) -> str:
        spellings = list(self.used)
        return re.sub(rf"{self._mark}(\d+)~", lambda found: spellings[int(found[1])], text)


def _any_of(ordered: Iterable[str]) -> str:
    """A pattern for the longest that matches. As a trie, it is quick for thousands."""
    options = [
        re.escape(first) + _any_of([text[1:] for text in group]) if first else ""
        for first, group in groupby(ordered, lambda text: text[:1])
    ]
    return "".join(options) if len(options) < 2 else f"(?:{'|'.join(reversed(options))})"
