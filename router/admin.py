"""The HTTP routes that change a worker."""

import json
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from splitserve.common.errors import InvalidRequestError
from splitserve.common.rpc.messages import role_to_proto
from splitserve.protos.v1.worker_pb2 import ControlRequest
from splitserve.router.fleet import Fleet
from splitserve.router.http_api import _receive_body as read_body
from splitserve.router.openai.spec import Operation
from splitserve.router.status import describe_worker
from splitserve.router.telemetry.profiling import ProfileBody, Profiling, start_profiling
from splitserve.router.workers import RemoteWorker


class AdminApi:
    def __init__(self, fleets: list[Fleet]) -> None:
        self._fleets = fleets

    def routes(self) -> list[Route]:
        actions = {
            "drain": self._drain,
            "role": self._role,
            "suspend": self._suspend,
            "resume": self._resume,
        }
        return [
            Route(f"/v1/workers/{{id}}/{name}", handler, methods=["POST"])
            for name, handler in actions.items()
        ]

    def operations(self) -> list[Operation]:
        summary = "Profiles a worker's next steps of each phase. It is an admin route."
        path = "/v1/workers/{id}/profile"
        return [Operation(path, self._profile, summary, Profiling, ProfileBody, {"steps": 3})]

    async def _profile(self, request: Request) -> Response:
        _, worker = self._find(request)
        body = ProfileBody.parse(await read_body(request) or b"{}")
        return JSONResponse((await start_profiling(worker, body)).model_dump())

    async def _drain(self, request: Request) -> Response:
        return await self._control(request, ControlRequest(drain=True), status=202)

    async def _suspend(self, request: Request) -> Response:
        return await self._control(request, ControlRequest(suspend=True))

    async def _resume(self, request: Request) -> Response:
        return await self._control(request, ControlRequest(resume=True))

    async def _role(self, request: Request) -> Response:
        fleet, worker = self._find(request)
        role = (await _read_object(request)).get("role")
        if role not in ("prefill", "decode"):
            raise InvalidRequestError("role", 'must be "prefill" or "decode"')
        async with fleet.changing_roles:
            decoders = [w for w in fleet.workers if w.role == "decode" and w.state == "ready"]
            if role == "prefill" and decoders == [worker]:
                raise HTTPException(409, f"{worker.info.id} is the only ready decode worker")
            return await self._control(request, ControlRequest(role=role_to_proto(role)))

    async def _control(
        self, request: Request, order: ControlRequest, status: int = 200
    ) -> Response:
        fleet, worker = self._find(request)
        await worker.control(order)
        if order.drain:
            worker.note_leaving()  # it may be gone before it could say so
        else:
            await worker.refresh()
        return JSONResponse(describe_worker(worker, fleet), status)

    def _find(self, request: Request) -> tuple[Fleet, RemoteWorker]:
        wanted = request.path_params["id"]
        for fleet in self._fleets:
            for worker in fleet.workers:
                if worker.info.id == wanted and worker.state != "dead":
                    return fleet, worker
        raise HTTPException(404, f"no live worker has the id {wanted!r:.100}. See /v1/workers")


async def _read_object(request: Request) -> dict[str, Any]:
    try:
        body = json.loads(await read_body(request))
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise InvalidRequestError(None, "the body must be a JSON object")
    return body
