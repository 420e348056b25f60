"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeVar

from msgspec.json import encode
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from splitserve.common.base.errors import RequestError, UnavailableError
from splitserve.common.base.tasks import together
from splitserve.common.rpc.channels import MAX_MESSAGE_BYTES
from splitserve.router.api.admin.observe import TelemetryApi
from splitserve.router.api.admin.status_page import page_operations
from splitserve.router.api.openai import shapes
from splitserve.router.api.openai.bodies import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    TokenizeBody,
)
from splitserve.router.api.openai.errors import UnknownRouteError, error_response
from splitserve.router.api.openai.options import GenerationBody
from splitserve.router.api.openai.page import render_page
from splitserve.router.api.openai.replies import ChatReply, CompletionReply, Reply
from splitserve.router.api.openai.response import GenerationResponse
from splitserve.router.api.openai.schema import Body
from splitserve.router.api.openai.spec import Operation, openapi
from splitserve.router.core.errors import TooLargeError
from splitserve.router.core.json_input import Json, ValueCounter
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.fleet.status import describe_worker
from splitserve.router.pipeline.parse_queues import off_the_loop, parsed
from splitserve.router.pipeline.router import Router

B = TypeVar("B", bound=Body)
T = TypeVar("T")

_BODY_SECONDS = 60
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'"}


class HttpApi:
    def __init__(self, router: Router[Fleet], more: Sequence[Operation] = ()) -> None:
        self._more = more
        self._router = router
        self._started = int(time.time())

    def app(self) -> Starlette:
        routes = [Route(o.path, o.handler, methods=[o.method]) for o in self._operations()]
        routes += [Route("/openapi.json", self._openapi), Route("/docs", self._docs)]
        handlers = dict.fromkeys((RequestError, HTTPException, Exception), _handle_error)
        app = Starlette(routes=routes, exception_handlers=handlers)
        app.add_exception_handler(405, _handle_wrong_method)
        app.router.default = _refuse_unknown_route
        return app

    def _operations(self) -> list[Operation]:
        text = {"prompt": "Three planets are"}
        chat = {"messages": [{"role": "user", "content": "Name three planets."}], "max_tokens": 16}
        return [
            Operation("/v1/completions", self._completions, "Continues prompts.",
                      shapes.Completion, CompletionBody, text),
            Operation("/v1/chat/completions", self._chat_completions, "Answers a conversation.",
                      shapes.ChatCompletion, ChatBody, chat),
            Operation("/tokenize", self._tokenize, "Turns a text or a conversation into tokens.",
                      shapes.Tokens, TokenizeBody, text),
            Operation("/detokenize", self._detokenize, "Turns tokens into text.",
                      shapes.Text, DetokenizeBody, {"tokens": [100, 200]}),
            Operation("/v1/models", self._models, "Lists the served models.", shapes.Models),
            Operation("/v1/models/{name:path}", self._model, "Describes one.", shapes.Model),
            Operation("/v1/workers", self._workers, "Lists each worker's state and load."),
            Operation("/health", self._health, "Says whether a request can be served.",
                      shapes.Health, query=("model",)),
            *TelemetryApi(self._router).operations(),
            *page_operations(),
            *self._more,
        ]  # fmt: skip

    async def _completions(self, request: Request) -> Response:
        return await self._generate(request, CompletionBody, CompletionReply)

    async def _chat_completions(self, request: Request) -> Response:
        return await self._generate(request, ChatBody, ChatReply)

    async def _generate(
        self, http: Request, schema: type[GenerationBody], reply_type: type[Reply]
    ) -> Response:
        with self._router.monitor.reading("http", http.headers) as timeline:
            body, request = await self._read(http, schema, lambda body: body.request())
            reply = reply_type(body, request, self._router.fleet(request.model).model)
        return GenerationResponse(
            self._router.generate(request, timeline), reply, bool(body.stream)
        )

    async def _tokenize(self, request: Request) -> Response:
        body, given = await self._read(request, TokenizeBody, TokenizeBody.given)
        answer = await self._router.tokenize(body.model, given, body.add_special_tokens)
        spell = self._router.fleet(body.model).model.tokenizer.vocabulary_entry

        def write() -> bytes:
            tokens = list(answer.token_ids)
            spellings = [spell(token) for token in tokens] if body.return_token_strs else None
            sizes = {"count": len(tokens), "max_model_len": answer.max_model_len}
            return encode(sizes | {"tokens": tokens, "token_strs": spellings})

        with self._router.admitted():
            content = await off_the_loop(len(answer.token_ids), write)
        return Response(content, media_type="application/json")

    async def _detokenize(self, request: Request) -> Response:
        body, tokens = await self._read(request, DetokenizeBody, lambda body: body.tokens)
        skips = bool(body.skip_special_tokens)
        text = await self._router.detokenize(body.model, tokens, "tokens", skips)
        return JSONResponse({"prompt": text})

    async def _read(self, http: Request, schema: type[B], use: Callable[[B], T]) -> tuple[B, T]:
        def parse() -> tuple[B, T]:
            body = schema.parse(data)
            body = body.for_model(self._router.fleet(body.model).model)
            return body, use(body)

        data = await receive_body(http)
        with self._router.admitted():
            return await parsed(len(data), parse)

    async def _models(self, request: Request) -> Response:
        cards = [self._model_card(fleet) for fleet in self._router.fleets]
        return JSONResponse({"object": "list", "data": cards})

    async def _model(self, request: Request) -> Response:
        return JSONResponse(self._model_card(self._router.fleet(request.path_params["name"])))

    def _model_card(self, fleet: Fleet) -> Json:
        name = fleet.model.name
        return {"id": name, "object": "model", "created": self._started, "owned_by": "splitserve"}

    async def _workers(self, request: Request) -> Response:
        fleets = self._router.fleets
        await together(fleet.refresh() for fleet in fleets)
        return JSONResponse([describe_worker(w, fleet) for fleet in fleets for w in fleet.workers])

    async def _health(self, request: Request) -> Response:
        """One model's trouble must not take the router, and so the others, out of service."""
        name = request.query_params.get("model")
        fleets = [self._router.fleet(name)] if name else self._router.fleets
        down = {f.model.name: str(f.unavailable()) for f in fleets if not f.can_serve}
        if len(down) == len(fleets):
            raise UnavailableError(". ".join(down.values()))
        return JSONResponse(
            {"status": "degraded", "unavailable": down} if down else {"status": "ok"}
        )

    async def _openapi(self, request: Request) -> Response:
        return JSONResponse(self._document)

    async def _docs(self, request: Request) -> Response:
        return HTMLResponse(self._page, headers=_PAGE_HEADERS)

    @cached_property
    def _document(self) -> Json:
        return openapi(self._operations())

    @cached_property
    def _page(self) -> str:
        return render_page(self._document)


async def _handle_error(request: Request, error: Exception) -> Response:
    return error_response(error)


async def _handle_wrong_method(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    assert error.headers is not None
    message = f"{request.scope['path']:.200} takes {error.headers['Allow']}, not {request.method}"
    return error_response(HTTPException(405, message, error.headers))


async def _refuse_unknown_route(scope: Scope, receive: Receive, send: Send) -> None:
    await error_response(UnknownRouteError(scope["method"], scope["path"]))(scope, receive, send)


async def receive_body(request: Request) -> bytes:
    body, values = bytearray(), ValueCounter()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_MESSAGE_BYTES:
                    raise TooLargeError(None, f"the body exceeds {MAX_MESSAGE_BYTES} bytes")
                values.feed(piece)
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {_BODY_SECONDS} s") from None
    return bytes(body)
