"""The routes of the Responses API."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from splitserve.router.api.responses import answers
from splitserve.router.api.responses.bodies import InputBody, ResponseBody
from splitserve.router.api.responses.compaction import CompactBody, CompactionRenderer
from splitserve.router.api.responses.renderer import ResponseRenderer, ScoredResponseRenderer
from splitserve.router.api.responses.store import (
    NOT_STORED,
    PreviousResponseError,
    ResponseStore,
    open_storage,
)
from splitserve.router.core import request as core
from splitserve.router.core.callers import Callers
from splitserve.router.core.errors import UnsupportedFieldError
from splitserve.router.core.settings import FrontendSettings
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.http.access import tenant_of
from splitserve.router.http.api import HttpApi, Operation
from splitserve.router.http.bodies import json_response
from splitserve.router.http.errors import Error, error_body
from splitserve.router.http.generation import GenerationResponse
from splitserve.router.pipeline.parse_queues import off_the_loop
from splitserve.router.pipeline.router import Router
from splitserve.router.text.served_model import ServedModel

B = TypeVar("B", bound=InputBody)
T = TypeVar("T")

_FIELD_NAMES = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning",
}


class ResponsesApi(HttpApi):
    def __init__(self, router: Router[Fleet], settings: FrontendSettings, callers: Callers) -> None:
        super().__init__(router, settings, callers)
        self._storage = open_storage(settings)

    def operations(self) -> list[Operation]:
        text = {"input": "Name three planets."}
        one = "/v1/responses/{id}"
        return [
            Operation("POST", "/v1/responses", self._create, "Answers a list of items.",
                      answers.Response, ResponseBody, text | {"max_output_tokens": 16}),
            Operation("POST", "/v1/responses/input_tokens", self._count, "Counts their tokens.",
                      answers.InputTokens, InputBody, text),
            Operation("POST", "/v1/responses/compact", self._compact, "Sums them up.",
                      answers.Compaction, CompactBody, text | {"model": self.settings.name}),
            Operation("GET", one, self._get, "Gives a stored response.", answers.Response),
            Operation("DELETE", one, self._delete, "Deletes it.", answers.Deleted),
        ]  # fmt: skip

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            await self._storage.open()
            yield
        finally:
            await self._storage.close()

    def error_body(self, error: Exception) -> Error:
        body = error_body(error, _FIELD_NAMES)
        if isinstance(error, PreviousResponseError):
            body.error.code = "previous_response_not_found"
        return body

    async def _create(self, http: Request) -> GenerationResponse:
        def render(
            body: ResponseBody, request: core.Request, model: ServedModel
        ) -> ResponseRenderer:
            kind = ScoredResponseRenderer if "logprobs" in request.sampling else ResponseRenderer
            save = partial(self._store(http).save, body.items, core.size_of(request.prompts[0]))
            return kind(body, request, model, None if body.store is False else save)

        read = partial(self._read, ResponseBody, ResponseBody.request)
        return await self.generate_from(read, render, http)

    async def _compact(self, http: Request) -> GenerationResponse:
        read = partial(self._read, CompactBody, CompactBody.request)
        return await self.generate_from(read, CompactionRenderer, http)

    async def _count(self, http: Request) -> Response:
        body, chat = await self._read(InputBody, InputBody.conversation, http)
        tokens = await self.router.tokenize(body.model, chat, None, tenant_of(http))
        return json_response(answers.InputTokens(len(tokens.token_ids)))

    async def _get(self, http: Request) -> Response:
        if http.query_params.get("stream") == "true":
            raise UnsupportedFieldError("stream", "a stored response is given only as a whole")
        with self.router.admitted(tenant_of(http)):
            if (data := await self._store(http).get(http.path_params["id"])) is None:
                raise _not_found(http)
        return Response(data, media_type="application/json")

    async def _delete(self, http: Request) -> Response:
        with self.router.admitted(tenant_of(http)):
            if not await self._store(http).delete(http.path_params["id"]):
                raise _not_found(http)
        return json_response(answers.Deleted(http.path_params["id"]))

    async def _read(self, schema: type[B], use: Callable[[B], T], http: Request) -> tuple[B, T]:
        """As `read`, once the body's input has all that it names in the store."""

        def use_if_whole(body: B) -> T | None:
            return None if body.needs_store else use(body)

        body, made = await self.read(http, schema, use_if_whole)
        if made is not None:
            return body, made
        store, previous = self._store(http), body.previous_response_id
        with self.router.admitted(tenant_of(http)):
            history = await store.history(previous) if previous else []
            body.input = history + await store.resolve(body.items)
            return body, await off_the_loop(store.bytes_read, lambda: use(body))

    def _store(self, http: Request) -> ResponseStore:
        """Even without --api-key, clients that send different keys are kept apart."""
        if not (tenant := tenant_of(http)).is_operator:
            # So they outlast its keys. No key has a line break.
            return ResponseStore(self._storage, f"\n{tenant.name}")
        _, _, api_key = http.headers.get("authorization", "").strip().partition(" ")
        return ResponseStore(self._storage, api_key.strip())


def _not_found(http: Request) -> HTTPException:
    return HTTPException(404, f"the response {http.path_params['id']!r:.200} {NOT_STORED}")
