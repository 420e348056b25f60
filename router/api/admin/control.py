"""The HTTP routes that change a worker, and who may use them."""

from functools import cached_property, partial
from typing import Annotated, Any

import grpc
from msgspec import Struct
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from splitserve.common.base.addresses import is_loopback
from splitserve.common.base.errors import UnavailableError
from splitserve.common.base.tasks import together
from splitserve.common.config.settings import MAX_PROFILE_STEPS, Role
from splitserve.common.wire.messages import role_to_proto
from splitserve.protos.v1.worker_pb2 import ControlRequest, ProfileRequest
from splitserve.router.api.admin.adapters import adapter_operations
from splitserve.router.api.admin.training import training_operations
from splitserve.router.core.tenants import OPERATOR, Tenant
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.fleet.replica import Replica
from splitserve.router.fleet.status import describe_worker
from splitserve.router.fleet.worker_process import WorkerProcess
from splitserve.router.http.access import (
    bears_admin_key,
    require_operator,
    unauthorized,
)
from splitserve.router.http.api import HttpApi, Operation
from splitserve.router.http.bodies import WHOLE, Body, json_response, receive_body

_NEEDS_ADMIN_KEY = "this route needs the --admin-key. Send it as `Authorization: Bearer KEY`"
_NO_ADMIN = "admin routes are off, as the router listens beyond loopback. Start it with --admin-key"
_PROFILE_SECONDS = 30


class RoleBody(Body):
    role: Role
    """What the worker is to be from now on."""


class ProfileBody(Body):
    steps: Annotated[int, Field(ge=1, le=MAX_PROFILE_STEPS), WHOLE] | None = None
    """Of each phase. Default: the worker's --profile-steps."""


class Profiling(Struct):
    """The folder is on the worker's hosts. It fills as steps of each phase come."""

    folder: str


class AdminApi(HttpApi):
    def operations(self) -> list[Operation]:
        path = "/v1/workers/{id}"
        drain = partial(self._control, drain=True)
        suspend = partial(self._control, suspend=True)
        resume = partial(self._control, resume=True)
        return [
            Operation("POST", f"{path}/drain", drain, "Admin: has a worker hand over and exit."),
            Operation("POST", f"{path}/role", self._role, "Admin: changes a worker's role.",
                      None, RoleBody, {"role": "prefill"}),
            Operation("POST", f"{path}/suspend", suspend, "Admin: frees a worker's pool."),
            Operation("POST", f"{path}/resume", resume, "Admin: undoes a suspension."),
            Operation("POST", f"{path}/profile", self._profile, "Admin: profiles its next steps.",
                      Profiling, ProfileBody, {"steps": 3}),
            *adapter_operations(self),
            *training_operations(self),
        ]  # fmt: skip

    @cached_property
    def _paths(self) -> set[str]:
        return {operation.path for operation in self.operations()}

    def authorize(self, request: Request) -> Tenant:
        path = request.scope["path"].rstrip()  # a route of an older Starlette allows a newline
        changes_a_worker = path.startswith("/v1/workers/") and request.method not in ("GET", "HEAD")
        if changes_a_worker or path.startswith("/v1/admin/") or path.rstrip("/") in self._paths:
            if bears_admin_key(request, self.settings):
                return OPERATOR
            if self.settings.admin_key:
                raise unauthorized(_NEEDS_ADMIN_KEY)
            if not is_loopback(self.settings.host):
                raise HTTPException(403, _NO_ADMIN)
            return require_operator(super().authorize(request))
        return super().authorize(request)

    async def _profile(self, request: Request) -> Response:
        _, worker = self._find(request)
        body = ProfileBody.parse(await receive_body(request) or b"{}")
        return json_response(await _start_profiling(worker, body))

    async def _role(self, request: Request) -> Response:
        fleet, worker = self._find(request)
        role = RoleBody.parse(await receive_body(request)).role
        async with fleet.changing_roles:
            decoders = [w for w in fleet.workers if w.role == "decode" and w.state == "ready"]
            if role == "prefill" and decoders == [worker]:
                raise HTTPException(409, f"{worker.info.id} is the only ready decode worker")
            return await self._control(request, role=role_to_proto(role))

    async def _control(self, request: Request, **action: Any) -> Response:
        fleet, worker = self._find(request)
        await worker.control(order := ControlRequest(**action))
        if order.drain:
            worker.note_leaving()  # it may be gone before it could say so
        else:
            await worker.refresh()
        return json_response(describe_worker(worker, fleet), 202 if order.drain else 200)

    def _find(self, request: Request) -> tuple[Fleet, WorkerProcess]:
        wanted = request.path_params["id"]
        for fleet in self.router.fleets:
            for worker in fleet.workers:
                if worker.info.id == wanted and worker.state != "dead":
                    return fleet, worker
        raise HTTPException(404, f"no live worker has the id {wanted!r:.100}. See /v1/workers")


async def _start_profiling(worker: WorkerProcess, body: ProfileBody) -> Profiling:
    """Replica 0 names the capture, so that all the replicas share a folder."""
    request = ProfileRequest(worker_id=worker.info.id, steps=body.steps or 0)

    async def ask(replica: Replica) -> str:
        try:
            response = await replica.stub.Profile(request, timeout=_PROFILE_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(f"{worker.info.id}: {error.details()}") from None
        request.number = response.number
        return response.folder

    folder = await ask(worker.replicas[0])
    await together(map(ask, worker.replicas[1:]))
    return Profiling(folder=folder)
