"""The HTTP routes that change a worker."""

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from splitserve.common.config.settings import Role
from splitserve.common.wire.messages import role_to_proto
from splitserve.protos.v1.worker_pb2 import ControlRequest
from splitserve.router.api.admin.profiling import ProfileBody, Profiling, start_profiling
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.fleet.status import describe_worker
from splitserve.router.fleet.worker_process import WorkerProcess
from splitserve.router.http.api import Operation
from splitserve.router.http.bodies import Body, json_response, receive_body


class RoleBody(Body):
    role: Role
    """What the worker is to be from now on."""


class ControlRoutes:
    def __init__(self, fleets: list[Fleet]) -> None:
        self._fleets = fleets

    def operations(self) -> list[Operation]:
        path = "/v1/workers/{id}"
        return [
            Operation("POST", f"{path}/drain", self._drain,
                      "Admin: has a worker hand over and exit."),
            Operation("POST", f"{path}/role", self._role, "Admin: changes a worker's role.",
                      None, RoleBody, {"role": "prefill"}),
            Operation("POST", f"{path}/suspend", self._suspend, "Admin: frees a worker's pool."),
            Operation("POST", f"{path}/resume", self._resume, "Admin: undoes a suspension."),
            Operation("POST", f"{path}/profile", self._profile, "Admin: profiles its next steps.",
                      Profiling, ProfileBody, {"steps": 3}),
        ]  # fmt: skip

    async def _profile(self, request: Request) -> Response:
        _, worker = self._find(request)
        body = ProfileBody.parse(await receive_body(request) or b"{}")
        return json_response(await start_profiling(worker, body))

    async def _drain(self, request: Request) -> Response:
        return await self._control(request, ControlRequest(drain=True), status=202)

    async def _suspend(self, request: Request) -> Response:
        return await self._control(request, ControlRequest(suspend=True))

    async def _resume(self, request: Request) -> Response:
        return await self._control(request, ControlRequest(resume=True))

    async def _role(self, request: Request) -> Response:
        fleet, worker = self._find(request)
        role = RoleBody.parse(await receive_body(request)).role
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
        return json_response(describe_worker(worker, fleet), status)

    def _find(self, request: Request) -> tuple[Fleet, WorkerProcess]:
        wanted = request.path_params["id"]
        for fleet in self._fleets:
            for worker in fleet.workers:
                if worker.info.id == wanted and worker.state != "dead":
                    return fleet, worker
        raise HTTPException(404, f"no live worker has the id {wanted!r:.100}. See /v1/workers")
