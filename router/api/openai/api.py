"""The routes of OpenAI's API, and vLLM's for tokens."""

import time
from functools import partial
from importlib.metadata import version

from starlette.requests import Request
from starlette.responses import Response

from splitserve.router.api.openai import answers
from splitserve.router.api.openai.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from splitserve.router.api.openai.renderers import ChatRenderer, CompletionRenderer
from splitserve.router.api.openai.tokens import GeneratedTokens, TokensBody, TokensRenderer
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.http.access import tenant_of
from splitserve.router.http.api import HttpApi, Operation
from splitserve.router.http.bodies import json_response
from splitserve.router.pipeline.adapter_names import adapter_names
from splitserve.router.pipeline.parse_queues import off_the_loop
from splitserve.router.pipeline.router import limits_if_any

_STARTED = int(time.time())
_VERSION = answers.Version(version("splitserve"))


class OpenAiApi(HttpApi):
    def operations(self) -> list[Operation]:
        text = {"prompt": "Three planets are"}
        turns = {"messages": [{"role": "user", "content": "Name three planets."}], "max_tokens": 16}
        complete = partial(self.generate, CompletionBody, CompletionRenderer)
        chat = partial(self.generate, ChatBody, ChatRenderer)
        tokens = partial(self.generate, TokensBody, TokensRenderer)
        ids = {"token_ids": [100, 200], "sampling_params": {"max_tokens": 16}}
        return [
            Operation("POST", "/v1/completions", complete, "Continues prompts.",
                      answers.Completion, CompletionBody, text),
            Operation("POST", "/v1/chat/completions", chat, "Answers a conversation.",
                      answers.ChatCompletion, ChatBody, turns),
            Operation("POST", "/inference/v1/generate", tokens, "Continues tokens, with no text.",
                      GeneratedTokens, TokensBody, ids),
            Operation("POST", "/tokenize", self._tokenize, "Turns a text or a chat into tokens.",
                      answers.Tokens, TokenizeBody, text),
            Operation("POST", "/detokenize", self._detokenize, "Turns tokens into text.",
                      answers.Detokenized, DetokenizeBody, {"tokens": [100, 200]}),
            Operation("GET", "/v1/models", self._models, "Lists the models and adapters.",
                      answers.ModelList),
            Operation("GET", "/v1/models/{name:path}", self._model, "Describes one.",
                      answers.ModelCard),
            Operation("GET", "/version", self._version, "Gives the router's version.",
                      answers.Version),
        ]  # fmt: skip

    async def _tokenize(self, request: Request) -> Response:
        body, given = await self.read(request, TokenizeBody, TokenizeBody.given)
        tenant = tenant_of(request)
        answer = await self.router.tokenize(body.model, given, body.add_special_tokens, tenant)
        spell = self.router.fleet(body.model, tenant).model.tokenizer.vocabulary_entry

        def write() -> Response:
            ids = list(answer.token_ids)
            spellings = [spell(token) for token in ids] if body.return_token_strs else None
            return json_response(answers.Tokens(len(ids), answer.max_model_len, ids, spellings))

        with self.router.admitted(tenant):
            return await off_the_loop(len(answer.token_ids), write)

    async def _detokenize(self, request: Request) -> Response:
        body, tokens = await self.read(request, DetokenizeBody, lambda body: body.tokens)
        skips = bool(body.skip_special_tokens)
        text = await self.router.detokenize(body.model, tokens, "tokens", skips, tenant_of(request))
        return json_response(answers.Detokenized(text))

    async def _models(self, request: Request) -> Response:
        fleets = self.router.fleets
        cards = [self._card(fleet, fleet.model.name) for fleet in fleets]
        cards += [self._card(fleet, name) for fleet in fleets for name in adapter_names(fleet)]
        allowed = [card for card in cards if tenant_of(request).may_use(card.id)]
        return json_response(answers.ModelList("list", allowed))

    async def _model(self, request: Request) -> Response:
        fleet = self.router.fleet(name := request.path_params["name"], tenant_of(request))
        return json_response(self._card(fleet, name or fleet.model.name))

    async def _version(self, request: Request) -> Response:
        return json_response(_VERSION)

    def _card(self, fleet: Fleet, name: str) -> answers.ModelCard:
        length = limits_if_any(fleet).max_length or None
        parent = None if name == fleet.model.name else fleet.model.name
        return answers.ModelCard(name, "model", _STARTED, "splitserve", length, parent)
