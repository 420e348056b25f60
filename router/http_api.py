"""The HTTP routes."""

import asyncio
import time
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from splitserve.common.errors import RequestError, UnavailableError
from splitserve.common.rpc.channels import MAX_MESSAGE_BYTES
from splitserve.common.tasks import together
from splitserve.router.fleet import Fleet
from splitserve.router.openai.bodies import Body, ChatBody, CompletionBody
from splitserve.router.openai.errors import error_response
from splitserve.router.openai.replies import ChatReply, CompletionReply, Reply
from splitserve.router.openai.response import GenerationResponse
from splitserve.router.router import Router
from splitserve.router.status import describe_worker

_BODY_SECONDS = 60


class HttpApi:
    def __init__(self, router: Router[Fleet]) -> None:
        self._router = router
        self._started = int(time.time())

    def app(self) -> Starlette:
        routes = [
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/v1/chat/completions", self._chat_completions, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/workers", self._workers),
            Route("/health", self._health),
        ]
        handlers = {RequestError: _handle_error, HTTPException: _handle_error}
        return Starlette(routes=routes, exception_handlers=handlers)

    async def _completions(self, request: Request) -> Response:
        return self._generate(CompletionBody.parse(await _read_body(request)), CompletionReply)

    async def _chat_completions(self, request: Request) -> Response:
        return self._generate(ChatBody.parse(await _read_body(request)), ChatReply)

    def _generate(self, body: Body, reply_type: type[Reply]) -> Response:
        request = body.request()
        model = self._router.fleet(request.model).model
        reply = reply_type(body, model, with_logprobs="logprobs" in request.sampling)
        return GenerationResponse(self._router.generate(request), reply, bool(body.stream))

    async def _models(self, request: Request) -> Response:
        cards = [self._model_card(fleet) for fleet in self._router.fleets]
        return JSONResponse({"object": "list", "data": cards})

    async def _model(self, request: Request) -> Response:
        return JSONResponse(self._model_card(self._router.fleet(request.path_params["name"])))

    def _model_card(self, fleet: Fleet) -> dict[str, Any]:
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


async def _handle_error(request: Request, error: Exception) -> Response:
    return error_response(error)


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > MAX_MESSAGE_BYTES:
                    raise HTTPException(413, f"the body exceeds {MAX_MESSAGE_BYTES} bytes")
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, f"the body did not arrive within {_BODY_SECONDS} s") from None
    return bytes(body)
