"""Turns a back end's tokens into the events of a reply."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from copy import deepcopy

from splitserve.common.base.errors import RequestError
from splitserve.protos.v1.decode_pb2 import DecodeResponse
from splitserve.protos.v1.inference_pb2 import (
    FINISH_REASON_LENGTH,
    FINISH_REASON_STOP,
    Route,
    TokenLogprobs,
)
from splitserve.router.core.events import FinishReason, PromptTokens, ReplyUpdate, Text
from splitserve.router.core.request import Request
from splitserve.router.pipeline.detokenizer import Detokenizer
from splitserve.router.pipeline.dispatch_request import DispatchRequest, TokenStream
from splitserve.router.pipeline.preparation import Prepared
from splitserve.router.pipeline.resume import holder_of
from splitserve.router.telemetry.timeline import Timeline
from splitserve.router.text.tokenizer import Tokenizer

# These keep a message far below the 4 MiB that a gRPC client accepts, and quick to convert.
_TOKENS_PER_MESSAGE = 64
_BARE_TOKENS_PER_MESSAGE = 2**19  # of a prompt that is not scored
_CHARACTERS_PER_MESSAGE = 2**16
_ENDINGS: dict[int, FinishReason] = {FINISH_REASON_STOP: "stop", FINISH_REASON_LENGTH: "length"}


class RequestTotals:
    """What belongs to a request as a whole."""

    def __init__(self, choices: int, timeline: Timeline) -> None:
        self.timeline = timeline
        self.request_id = timeline.id
        self.usage = timeline.usage
        self.route = Route()
        self._unfinished = choices

    def count(self, update: ReplyUpdate, with_usage: bool) -> bool:
        """Completes the update, and says whether it is the last."""
        update.request_id, update.created = self.request_id, self.timeline.created
        self.usage.completion_tokens += len(update.token_ids)
        self._unfinished -= update.finishes_choice
        if not update.is_replayed:
            self.timeline.record(update)
        if with_usage or not self._unfinished:
            update.usage = deepcopy(self.usage)
        if not self._unfinished:
            route = update.route = deepcopy(self.route)
            route.timings.first_token_ms = 1000 * (self.timeline.first_token or 0)
            route.timings.total_ms = 1000 * self.timeline.elapsed
        return not self._unfinished


class OutputProcessor:
    """Of one prompt and its choices."""

    def __init__(
        self,
        request: Request,
        prepared: Prepared,
        number: int,
        dispatch: DispatchRequest,
        tokenizer: Tokenizer,
        totals: RequestTotals,
    ) -> None:
        self._dispatch = dispatch
        self._totals = totals
        self._indexes = range(number * dispatch.n, (number + 1) * dispatch.n)
        self._open = {
            choice: Detokenizer(index, request, dispatch, prepared, tokenizer)
            for choice, index in enumerate(self._indexes)
        }
        self._echo = prepared.prompts[number].text if request.echo else None
        self._returns_prompt = request.echo or request.return_prompt_token_ids
        self._offsets = prepared.prompts[number].offsets
        asked = request.sampling
        self._scored = "prompt_logprobs" in asked or (request.echo and "logprobs" in asked)
        self._has_logprobs = dispatch.params.logprobs is not None
        self._prompt_sent = self._cached_tokens = 0
        self._scores: list[TokenLogprobs] = []  # that have yet to be sent
        self._begun = False
        self._route = Route()

    async def follow(self, source: TokenStream) -> AsyncGenerator[ReplyUpdate, None]:
        self._totals.usage.prompt_tokens += len(self._dispatch.prompt)
        async with aclosing(source.responses()) as stream:
            async for decoded in stream:
                for count, update in enumerate(self._extend(decoded, source)):
                    if count:
                        await asyncio.sleep(0)  # a backlog must not hold up other streams
                    if self._open:
                        yield update
                if not self._open:
                    break
            else:
                raise RequestError("the generation ended before its choices had finished")
        self._totals.route = self._route
        yield update

    def _extend(self, decoded: DecodeResponse, source: TokenStream) -> Iterator[ReplyUpdate]:
        if decoded.HasField("route"):
            self._route = self._totals.timeline.routes[self._dispatch.id] = decoded.route
            holder = holder_of(self._route.decode_worker, self._route.decode_dp_rank)
            self._dispatch.transcript.holder = holder
            cached = max(0, len(self._dispatch.prompt) - self._route.computed_prompt_tokens)
            self._totals.usage.cached_tokens += cached - self._cached_tokens
            self._cached_tokens = cached
        if not self._begun:
            self._begun = True
            yield from self._begin()
        if self._scored and decoded.prompt_logprobs:
            yield from self._take_scores(decoded.prompt_logprobs)
        tokens, choice = decoded.token_ids[:], self._open.get(decoded.choice)
        if choice is None or not (tokens or decoded.finish_reason):
            return
        for start in range(0, len(tokens) or 1, _TOKENS_PER_MESSAGE):
            part = slice(start, start + _TOKENS_PER_MESSAGE)
            ending = _ENDINGS.get(decoded.finish_reason) if part.stop >= len(tokens) else None
            update = choice.extend(
                tokens[part], decoded.logprobs[part] if self._has_logprobs else (), ending
            )
            if update.finishes_choice:
                del self._open[decoded.choice]
                if not decoded.finish_reason:
                    source.dismiss(decoded.choice)
                yield update
                return
            yield update

    def _begin(self) -> Iterator[ReplyUpdate]:
        text = self._echo or ""
        for start in range(0, len(text), _CHARACTERS_PER_MESSAGE):
            part = text[start : start + _CHARACTERS_PER_MESSAGE]
            yield from (ReplyUpdate(index, [Text(part)]) for index in self._indexes)
        if self._scored:
            yield from self._prompt_part(1, [TokenLogprobs()])  # nothing predicts the first token
        elif self._returns_prompt:
            yield from self._prompt_part(len(self._dispatch.prompt), [])

    def _take_scores(self, scores: Sequence[TokenLogprobs]) -> Iterator[ReplyUpdate]:
        """In the same updates however they arrive, as a resume point counts those."""
        self._scores += scores
        count = len(self._scores)
        if self._prompt_sent + count < len(self._dispatch.prompt):
            count -= count % _TOKENS_PER_MESSAGE
        due, self._scores = self._scores[:count], self._scores[count:]
        return self._prompt_part(count, due)

    def _prompt_part(self, count: int, logprobs: Sequence[TokenLogprobs]) -> Iterator[ReplyUpdate]:
        new = slice(self._prompt_sent, self._prompt_sent + count)
        tokens, offsets = self._dispatch.prompt[new], self._offsets[new]
        self._prompt_sent += count
        most = _TOKENS_PER_MESSAGE if self._scored else _BARE_TOKENS_PER_MESSAGE
        for start in range(0, count, most):
            part = slice(start, start + most)
            event = PromptTokens(tokens[part], logprobs[part], offsets[part], not new.start + start)
            yield from (ReplyUpdate(index, [event]) for index in self._indexes)
