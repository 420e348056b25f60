"""Renders a reply's events as a response of output items, and stores it."""

import time
from collections.abc import Awaitable, Callable
from typing import cast

from msgspec import UNSET, Struct

from splitserve.router.api.responses import answers
from splitserve.router.api.responses.bodies import ReasoningParam, ResponseBody
from splitserve.router.api.responses.ids import item_id, response_id
from splitserve.router.api.responses.tools import names_in_namespaces
from splitserve.router.core.events import Finish, ReplyUpdate, Text, Thinking
from splitserve.router.core.json_input import Json
from splitserve.router.core.request import Request
from splitserve.router.http.blocks import Block, BlockRenderer, event_line, named_event
from splitserve.router.http.errors import Error
from splitserve.router.http.generation import server_sent_event
from splitserve.router.http.logprobs import TokenLogprob, TokenSpeller
from splitserve.router.http.opaque import to_opaque
from splitserve.router.http.route_field import Route
from splitserve.router.text.served_model import ServedModel

Save = Callable[[answers.Response], Awaitable[bool]]

# By an item's type: how the events of its text begin, and that text's key in the last of them.
# Thinking is a summary, as the specification and OpenAI's clients disagree on the other events.
_TEXTS: dict[type, tuple[str, str]] = {
    answers.MessageOutput: ("response.output_text", "text"),
    answers.ReasoningOutput: ("response.reasoning_summary_text", "text"),
    answers.FunctionCallOutput: ("response.function_call_arguments", "arguments"),
    answers.CustomCallOutput: ("response.custom_tool_call_input", "input"),
}
# For a block whose text lies in a part: how the part's events begin, and the key of its index.
_PARTS: dict[type, tuple[str, str]] = {
    Text: ("response.content_part", "content_index"),
    Thinking: ("response.reasoning_summary_part", "summary_index"),
}
# By an error's type. OpenAI's clients know only a few codes for a failed response.
_FAILURES = {"invalid_request_error": "invalid_prompt", "rate_limit_error": "rate_limit_exceeded"}


class ResponseRenderer(BlockRenderer):
    def __init__(
        self, body: ResponseBody, request: Request, model: ServedModel, save: Save | None
    ) -> None:
        super().__init__()
        self._save = save
        self._response = _echo(body, request, model)
        self._namespaced = names_in_namespaces(body.all_tools)
        self._logprobs: list[TokenLogprob] = []  # of the open message
        self._sent = 0  # events
        # Of the open block: what each of its events has, and the one that each token fills in.
        self._place: Json = {}
        self._delta: Json = {}
        self._delta_line = b""

    def begin(self, first: ReplyUpdate) -> bytes:
        self._response.id, self._response.created_at = response_id(first.request_id), first.created
        states = "response.created", "response.in_progress"
        return b"".join(self._event(state, response=self._response) for state in states)

    def open(self, block: Block) -> bytes:
        item = self._item(block, "in_progress")
        sent = self._event("response.output_item.added", output_index=block.index, item=item)
        self._place = {"item_id": item.id, "output_index": block.index}
        if block.kind in _PARTS:
            name, index = _PARTS[block.kind]
            self._place[index] = 0
            empty = answers.OutputText("", []) if block.kind is Text else answers.SummaryText("")
            sent += self._event(f"{name}.added", **self._place, part=empty)
        name = f"{_TEXTS[type(item)][0]}.delta"
        self._delta_line, self._delta = event_line(name), {"type": name, **self._place}
        if block.kind is Text:
            self._delta["logprobs"] = ()
        return sent

    def extend(self, text: str) -> bytes:
        delta = self._delta
        delta["delta"], delta["sequence_number"] = text, self._sent
        self._sent += 1
        return self._delta_line + server_sent_event(delta)

    def close(self, block: Block) -> bytes:
        item = self._item(block, "completed" if block.is_complete else "incomplete")
        self._response.output.append(item)
        name, key = _TEXTS[type(item)]
        text: Json = {key: block.text}
        if block.kind is Text:
            text["logprobs"] = self._logprobs
        sent = b""
        if block.is_complete or not block.call:  # a client may run the tool on this event
            sent += self._event(f"{name}.done", **self._place, **text)
        if isinstance(item, answers.MessageOutput | answers.ReasoningOutput):
            [part] = item.content if isinstance(item, answers.MessageOutput) else item.summary
            sent += self._event(f"{_PARTS[block.kind][0]}.done", **self._place, part=part)
        return sent + self._event("response.output_item.done", output_index=block.index, item=item)

    def conclude(self, last: ReplyUpdate, finish: Finish) -> None:
        assert last.route is not None
        response = self._response
        response.usage, response.splitserve = _usage(last), Route.of(last.route)
        if finish.reason == "length":
            response.incomplete_details = answers.IncompleteDetails("max_output_tokens")
        elif not all(block.is_complete for block in self.blocks):
            response.incomplete_details = answers.IncompleteDetails("malformed_tool_call")
        else:
            response.completed_at = int(time.time())
        response.status = "incomplete" if response.incomplete_details else "completed"

    def count_from(self, events: int) -> None:
        self._sent = events

    async def finish(self) -> None:
        if self._save:
            self._response.store = await self._save(self._response)

    def end_stream(self, error: Struct | None) -> bytes:
        response, sent = self._response, b""
        if error is not None:
            details = cast(Error, error).error
            # The specification nests the details, and OpenAI does not.
            flat = {"code": details.code, "message": details.message, "param": details.param}
            sent = self._event("error", **flat, error=details)
            response.status, response.store = "failed", False
            response.error = answers.Failure(
                _FAILURES.get(details.type, "server_error"), details.message
            )
            unfinished = self.blocks[len(response.output) :]
            response.output += [self._item(block, "incomplete") for block in unfinished]
        sent += self._event(f"response.{response.status}", response=response)
        return sent + b"data: [DONE]\n\n"

    def whole(self, last: ReplyUpdate) -> Struct:
        return self._response

    def _event(self, name: str, /, **fields: object) -> bytes:
        self._sent += 1
        return named_event({"type": name, "sequence_number": self._sent - 1, **fields})

    def _item(self, block: Block, status: answers.ItemStatus) -> answers.Output:
        """One that has only begun has no parts yet."""
        text, has_parts = block.text, status != "in_progress"
        own = self._response.id, block.index
        if call := block.call:
            namespace, name = self._namespaced.get(call.name, (UNSET, call.name))
            fields = status, call.id, name, namespace, text
            if call.is_custom:
                return answers.CustomCallOutput(item_id("ctc", *own), *fields)
            return answers.FunctionCallOutput(item_id("fc", *own), *fields)
        if block.kind is Text:
            message = answers.MessageOutput(item_id("msg", *own), status, "assistant", [])
            if has_parts:
                message.content.append(answers.OutputText(text, self._logprobs))
            return message
        reasoning = answers.ReasoningOutput(item_id("rs", *own), status, [])
        if has_parts:  # some clients send the thinking back only if it has the second form
            reasoning.summary.append(answers.SummaryText(text))
            reasoning.encrypted_content = to_opaque(text)
        return reasoning


class ScoredResponseRenderer(ResponseRenderer):
    """A message has the log probabilities of every token that is not thinking."""

    def __init__(
        self, body: ResponseBody, request: Request, model: ServedModel, save: Save | None
    ) -> None:
        super().__init__(body, request, model, save)
        self._speller = TokenSpeller(model.tokenizer, request)
        self._thinking_tokens = self._streamed = 0

    def stream(self, update: ReplyUpdate) -> bytes:
        thought = update.thinking_tokens - self._thinking_tokens
        self._thinking_tokens += thought
        self._logprobs += self._speller.logprobs(update)[thought:]
        return super().stream(update)

    def extend(self, text: str) -> bytes:
        if "logprobs" in self._delta:
            self._delta["logprobs"] = self._logprobs[self._streamed :]
            self._streamed = len(self._logprobs)
        return super().extend(text)

    def close(self, block: Block) -> bytes:
        sent = super().close(block)
        if block.kind is Text:
            self._logprobs, self._streamed = [], 0
        return sent


def _usage(last: ReplyUpdate) -> answers.ResponseUsage:
    assert last.usage is not None
    prompt, output = last.usage.prompt_tokens, last.usage.completion_tokens
    cached = answers.InputDetails(last.usage.cached_tokens)
    thought = answers.OutputDetails(last.thinking_tokens)
    return answers.ResponseUsage(prompt, output, prompt + output, cached, thought)


def _echo(body: ResponseBody, request: Request, model: ServedModel) -> answers.Response:
    sampling, choice = model.sampling_defaults | request.sampling, body.tool_choice or "auto"
    return answers.Response(
        created_at=0,
        model=request.model or model.name,
        output=[],
        store=body.store is not False,
        previous_response_id=body.previous_response_id,
        instructions=body.instructions,
        tools=[tool.model_dump() for tool in body.tools or ()],
        tool_choice=choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        parallel_tool_calls=body.parallel_tool_calls is not False,
        max_tool_calls=body.max_tool_calls,
        text={"format": body.format.echo()},
        reasoning=(body.reasoning or ReasoningParam()).model_dump(),
        max_output_tokens=body.max_output_tokens,
        temperature=sampling.get("temperature", 1.0),
        top_p=sampling.get("top_p", 1.0),
        presence_penalty=sampling.get("presence_penalty", 0.0),
        frequency_penalty=sampling.get("frequency_penalty", 0.0),
        top_logprobs=body.top_logprobs or 0,
        metadata=body.metadata or {},
        safety_identifier=body.safety_identifier,
        prompt_cache_key=body.prompt_cache_key,
    )
