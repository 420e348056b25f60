"""vLLM's `/inference/v1/generate`, which trainers call: tokens in, tokens out, and no text."""

from dataclasses import replace
from typing import Literal

from msgspec import Struct

from splitserve.router.api.openai import answers
from splitserve.router.api.openai.logprobs import prompt_logprobs
from splitserve.router.api.openai.options import GenerationBody
from splitserve.router.api.openai.renderers import usage_of
from splitserve.router.api.openai.unsupported import OF_GENERATION
from splitserve.router.core.events import Finish, FinishReason, PromptTokens, ReplyUpdate
from splitserve.router.core.request import Request
from splitserve.router.http.bodies import Integer, Items, StreamableBody, asking_for
from splitserve.router.http.generation import ReplyRenderer
from splitserve.router.http.logprobs import finite
from splitserve.router.http.options import Salt
from splitserve.router.http.route_field import Route
from splitserve.router.http.routed_experts import RoutedExperts
from splitserve.router.text.served_model import ServedModel


class TokenSampling(GenerationBody):
    unsupported = OF_GENERATION

    logprobs: Integer | None = None
    """Report log probabilities, with this many alternatives."""

    def request(self) -> Request:
        return self._request([], None, self.logprobs)


class TokensBody(StreamableBody):
    unsupported = asking_for("images", features=[], content_parts=[[]])

    token_ids: Items[int]
    """The prompt."""
    sampling_params: TokenSampling = TokenSampling()
    """The fields of /v1/completions. max_tokens is all that fits by default."""
    cache_salt: Salt | None = None
    """Only requests with the same salt share cached prompts."""
    priority: Integer | None = None
    """Lower goes first."""
    stream: Literal[False] | None = None
    """This route does not stream."""

    def request(self) -> Request:
        own = {"cache_salt": self.cache_salt, "priority": self.priority}
        given = {name: value for name, value in own.items() if value is not None}
        request = self.sampling_params.model_copy(update=given).request()
        return replace(request, model=self.model, input=self.token_ids, ids_field="token_ids")


class TokenScore(Struct):
    token: str  # "token_id:" and the id
    logprob: float


class TokenScores(TokenScore):
    top_logprobs: list[TokenScore]


class TokensLogprobs(Struct):
    content: list[TokenScores]


class TokensChoice(Struct):
    index: int
    token_ids: list[int]
    logprobs: TokensLogprobs | None
    finish_reason: FinishReason | None = None
    routed_experts: str | None = None


class GeneratedTokens(Struct):
    request_id: str
    model: str
    choices: list[TokensChoice]
    prompt_logprobs: answers.PromptLogprobs | None
    usage: answers.Usage
    splitserve: Route


class TokensRenderer(ReplyRenderer):
    def __init__(self, body: TokensBody, request: Request, model: ServedModel) -> None:
        self._name, self._tokenizer = request.model or model.name, model.tokenizer
        self._alternatives = body.sampling_params.prompt_logprobs
        self._scores: answers.PromptLogprobs = []
        self._routes = RoutedExperts() if body.sampling_params.return_routed_experts else None
        scored = "logprobs" in request.sampling
        self._choices = [
            TokensChoice(index, [], TokensLogprobs([]) if scored else None)
            for index in range(request.n)
        ]

    def stream(self, update: ReplyUpdate) -> bytes:
        raise NotImplementedError

    def end_stream(self, error: Struct | None) -> bytes:
        raise NotImplementedError

    def collect(self, update: ReplyUpdate) -> None:
        choice = self._choices[update.choice]
        choice.token_ids += update.token_ids
        if self._routes:
            self._routes.collect(update)
        if choice.logprobs:
            for token, entry in zip(update.token_ids, update.logprobs, strict=True):
                top = [TokenScore(f"token_id:{c.token_id}", finite(c.logprob)) for c in entry.top]
                choice.logprobs.content.append(
                    TokenScores(f"token_id:{token}", finite(entry.logprob), top)
                )
        for event in update.events:
            if isinstance(event, Finish):
                choice.finish_reason = event.reason
                choice.routed_experts = self._routes.encoded(choice.index) if self._routes else None
            elif (
                isinstance(event, PromptTokens)
                and not update.choice
                and self._alternatives is not None
            ):
                self._scores += prompt_logprobs(self._tokenizer, event, self._alternatives)

    def whole(self, last: ReplyUpdate) -> GeneratedTokens:
        assert last.route is not None
        parts = self._choices, self._scores or None, usage_of(last.usage), Route.of(last.route)
        return GeneratedTokens(last.request_id, self._name, *parts)
