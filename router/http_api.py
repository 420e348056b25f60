"""The HTTP routes."""

import asyncio
import time
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from splitserve.common.errors import RequestError
from splitserve.common.rpc.channels import MAX_MESSAGE_BYTES
from splitserve.router.openai.bodies import Body, ChatBody, CompletionBody
from splitserve.router.openai.errors import error_response
from splitserve.router.openai.replies import ChatReply, CompletionReply, Reply
from splitserve.router.openai.response import GenerationResponse
from splitserve.router.router import Router
from splitserve.router.workers import RemoteWorker

_BODY_SECONDS = 60
_LAYOUT = ("tp", "pp", "dp", "ep", "block_size", "kv_dtype")
_COUNTS = (
    "running", "waiting", "blocks_total", "blocks_held", "leases",
    "state_slots_total", "state_slots_held", "checksum_mismatches", "steps",
)  # fmt: skip


class HttpApi:
    def __init__(self, router: Router) -> None:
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
        reply = reply_type(body, self._router.model, with_logprobs="logprobs" in request.sampling)
        return GenerationResponse(self._router.generate(request), reply, bool(body.stream))

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._model_card()]})

    async def _model(self, request: Request) -> Response:
        self._router.check_model(request.path_params["name"])
        return JSONResponse(self._model_card())

    def _model_card(self) -> dict[str, Any]:
        name = self._router.model.name
        return {"id": name, "object": "model", "created": self._started, "owned_by": "splitserve"}

    async def _workers(self, request: Request) -> Response:
        await self._router.fleet.refresh()
        return JSONResponse([_describe(worker) for worker in self._router.fleet.workers])

    async def _health(self, request: Request) -> Response:
        self._router.fleet.choose_decode()  # raises with the reason
        return JSONResponse({"status": "ok"})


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


def _describe(worker: RemoteWorker) -> dict[str, Any]:
    info, layout = worker.info, worker.info.layout
    replicas = [{name: getattr(r.info, name) for name in _COUNTS} for r in worker.replicas]
    return {
        "id": info.id or None,
        "role": worker.role,
        "address": worker.address,
        "pids": list(info.pids),
        "state": worker.state,
        **{name: sum(replica[name] for replica in replicas) for name in _COUNTS},
        "numerics": info.numerics or None,
        "layout": {name: getattr(layout, name) for name in _LAYOUT} if layout.tp else None,
        "replicas": replicas,
    }
