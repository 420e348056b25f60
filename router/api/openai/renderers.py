"""Renders a reply's events in OpenAI's shapes. A whole reply is its chunks, joined."""

from abc import abstractmethod
from collections import defaultdict
from functools import partial
from typing import Any, ClassVar

from msgspec import UNSET, Struct

from splitserve.protos.v1.inference_pb2 import Usage
from splitserve.router.api.openai import answers
from splitserve.router.api.openai.logprobs import (
    ChatLogprobsRenderer,
    CompletionLogprobsRenderer,
    prompt_logprobs,
)
from splitserve.router.api.openai.options import GenerationBody
from splitserve.router.core import events
from splitserve.router.core.events import ReplyUpdate
from splitserve.router.core.request import Request
from splitserve.router.http.generation import ReplyRenderer, server_sent_event
from splitserve.router.http.route_field import Route
from splitserve.router.http.routed_experts import RoutedExperts
from splitserve.router.text.served_model import ServedModel


class _Renderer(ReplyRenderer):
    answer: ClassVar[type[answers.Generation]]
    id_prefix: ClassVar[str]
    whole_kind: ClassVar[str]
    chunk_kind: ClassVar[str]
    logprobs_type: ClassVar[type[CompletionLogprobsRenderer | ChatLogprobsRenderer]]

    def __init__(self, body: GenerationBody, request: Request, model: ServedModel) -> None:
        self._body = body
        self._tokenizer = model.tokenizer
        # What is read for every token is kept here, as other objects will have left the cache.
        self._name = request.model or model.name
        self._includes_usage = body.includes_usage
        self._usage_so_far = request.usage_in_every_message
        self._has_logprobs = "logprobs" in request.sampling
        self._has_extras = body.return_token_ids or body.prompt_logprobs is not None
        self._routes = RoutedExperts() if body.return_routed_experts else None
        self._begun: set[int] = set()
        self._scores: dict[int, Any] = defaultdict(
            partial(self.logprobs_type, model.tokenizer, request)
        )
        self._collected: dict[int, answers.AnswerChoice] = {}

    def stream(self, update: ReplyUpdate) -> bytes:
        chunk = self._envelope(update, self.chunk_kind, [self._choice(update)])
        if self._has_extras:
            self._add_to_envelope(chunk)
        if self._includes_usage:
            chunk.usage = usage_of(update.usage) if self._usage_so_far else None
        if update.route is None:
            return server_sent_event(chunk)
        chunk.splitserve = Route.of(update.route)
        usage = [self._summed_up(update, self.chunk_kind, [])] if self._includes_usage else []
        return b"".join(map(server_sent_event, [chunk, *usage]))

    def end_stream(self, error: Struct | None) -> bytes:
        return (server_sent_event(error) if error else b"") + b"data: [DONE]\n\n"

    def collect(self, update: ReplyUpdate) -> None:
        if self._routes:
            self._routes.collect(update)
        part = self._choice(update)
        if (whole := self._collected.setdefault(update.choice, part)) is not part:
            _join(whole, part)

    def whole(self, last: ReplyUpdate) -> Any:
        choices = [choice for _, choice in sorted(self._collected.items())]
        for choice in choices:
            choice.routed_experts = self._routes.encoded(choice.index) if self._routes else UNSET
        self._add_to_envelope(whole := self._summed_up(last, self.whole_kind, choices))
        return whole

    @abstractmethod
    def _render_events(self, update: ReplyUpdate) -> answers.AnswerChoice: ...

    def _add_prompt(self, choice: Any, token_ids: list[int]) -> None:
        choice.prompt_token_ids = token_ids

    def _add_to_envelope(self, answer: Any) -> None:
        return

    def _envelope(self, update: ReplyUpdate, kind: str, choices: list[Any]) -> answers.Generation:
        id_ = f"{self.id_prefix}-{update.request_id}"
        return self.answer(id_, kind, update.created, self._name, choices)

    def _summed_up(self, last: ReplyUpdate, kind: str, choices: list[Any]) -> answers.Generation:
        assert last.route is not None
        answer = self._envelope(last, kind, choices)
        answer.usage, answer.splitserve = usage_of(last.usage), Route.of(last.route)
        return answer

    def _choice(self, update: ReplyUpdate) -> answers.AnswerChoice:
        choice = self._render_events(update)
        if self._has_logprobs:
            choice.logprobs = self._scores[update.choice].render(update)
        if self._has_extras:
            self._add_extras(choice, update)
        return choice

    def _add_extras(self, choice: answers.AnswerChoice, update: ReplyUpdate) -> None:
        if self._body.return_token_ids:
            choice.token_ids = list(update.token_ids)
        for event in update.events:
            if isinstance(event, events.PromptTokens):
                if self._body.return_token_ids:
                    self._add_prompt(choice, list(event.token_ids))
                if (alternatives := self._body.prompt_logprobs) is not None:
                    choice.prompt_logprobs = prompt_logprobs(self._tokenizer, event, alternatives)


class CompletionRenderer(_Renderer):
    answer = answers.Completion
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"
    logprobs_type = CompletionLogprobsRenderer

    def _render_events(self, update: ReplyUpdate) -> answers.CompletionChoice:
        choice = answers.CompletionChoice(update.choice)
        for event in update.events:
            if isinstance(event, events.Text):
                choice.text += event.text
            elif isinstance(event, events.Finish):
                choice.finish_reason = event.reason
        return choice


class ChatRenderer(_Renderer):
    answer = answers.ChatCompletion
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"
    logprobs_type = ChatLogprobsRenderer

    def __init__(self, body: GenerationBody, request: Request, model: ServedModel) -> None:
        super().__init__(body, request, model)
        self._in_custom_call: dict[int, bool] = {}  # by choice
        self._unsent_prompt: list[int] = []

    def _add_prompt(self, choice: answers.ChatChoice, token_ids: list[int]) -> None:
        """vLLM gives a chat's once, beside the choices."""
        if choice.index == 0:
            self._unsent_prompt += token_ids

    def _add_to_envelope(self, answer: answers.ChatCompletion) -> None:
        answer.prompt_token_ids, self._unsent_prompt = self._unsent_prompt or UNSET, []

    def _render_events(self, update: ReplyUpdate) -> answers.ChatChoice:
        delta = answers.AssistantMessage()
        choice = answers.ChatChoice(update.choice, delta)
        if update.choice not in self._begun:
            self._begun.add(update.choice)
            delta.role = "assistant"
        for event in update.events:
            match event:
                case events.Text():
                    delta.content = (delta.content or "") + event.text
                case events.Thinking():
                    delta.reasoning = delta.reasoning_content = (delta.reasoning or "") + event.text
                case events.CallStart():
                    self._in_custom_call[update.choice] = event.is_custom
                    delta.tool_calls = [*(delta.tool_calls or ()), _call_start(event)]
                case events.CallArguments():
                    part = _call_part(event, self._in_custom_call[update.choice])
                    if delta.tool_calls:
                        _join(delta.tool_calls[-1], part)
                    else:
                        delta.tool_calls = [part]
                case events.Finish():
                    choice.finish_reason = event.reason
        return choice

    def whole(self, last: ReplyUpdate) -> Any:
        whole = super().whole(last)
        for choice in whole.choices:
            message = choice.message = choice.delta
            choice.delta = UNSET
            if message.tool_calls:
                message.tool_calls = _whole_calls(message.tool_calls)
                message.content = message.content or None
            # vLLM gives a chat's once, beside the choices.
            whole.prompt_logprobs, choice.prompt_logprobs = choice.prompt_logprobs, UNSET
        return whole


def _call_start(event: events.CallStart) -> answers.ToolCall:
    if event.is_custom:
        custom = answers.CustomCall(event.name)
        return answers.ToolCall(event.index, event.id, "custom", custom=custom)
    return answers.ToolCall(event.index, event.id, "function", answers.FunctionCall(event.name))


def _call_part(event: events.CallArguments, is_custom: bool) -> answers.ToolCall:
    if is_custom:
        return answers.ToolCall(event.index, custom=answers.CustomCall(input=event.text))
    return answers.ToolCall(event.index, function=answers.FunctionCall(arguments=event.text))


def _whole_calls(parts: list[answers.ToolCall]) -> list[answers.ToolCall]:
    calls = []
    for part in parts:
        part.index = UNSET
        if part.id:
            calls.append(part)
        else:
            _join(calls[-1], part)
    return calls


def _join(whole: Struct, part: Struct) -> None:
    """As a client joins chunks: texts and lists grow, and any other value is replaced."""
    for name in part.__struct_fields__:
        if (value := getattr(part, name)) is UNSET or value is None:
            continue
        before = getattr(whole, name)
        if isinstance(before, Struct):
            _join(before, value)
        elif isinstance(before, list):
            before += value
        else:
            setattr(whole, name, before + value if isinstance(before, str) else value)


def usage_of(usage: Usage | None) -> answers.Usage:
    assert usage is not None
    prompt, completion = usage.prompt_tokens, usage.completion_tokens
    details = answers.PromptDetails(usage.cached_tokens)
    return answers.Usage(prompt, completion, prompt + completion, details)
