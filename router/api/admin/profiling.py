"""Asks a live worker to profile its next steps."""

from typing import Annotated

import grpc
from msgspec import Struct
from pydantic import Field

from splitserve.common.base.errors import UnavailableError
from splitserve.common.base.tasks import together
from splitserve.common.config.settings import MAX_PROFILE_STEPS
from splitserve.protos.v1.worker_pb2 import ProfileRequest
from splitserve.router.fleet.replica import Replica
from splitserve.router.fleet.worker_process import WorkerProcess
from splitserve.router.http.bodies import WHOLE, Body

_SECONDS = 30


class ProfileBody(Body):
    steps: Annotated[int, Field(ge=1, le=MAX_PROFILE_STEPS), WHOLE] | None = None
    """Of each phase. Default: the worker's --profile-steps."""


class Profiling(Struct):
    """The folder is on the worker's hosts. It fills as steps of each phase come."""

    folder: str


async def start_profiling(worker: WorkerProcess, body: ProfileBody) -> Profiling:
    """Replica 0 names the capture, so that all the replicas share a folder."""
    request = ProfileRequest(worker_id=worker.info.id, steps=body.steps or 0)

    async def ask(replica: Replica) -> str:
        try:
            response = await replica.stub.Profile(request, timeout=_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(f"{worker.info.id}: {error.details()}") from None
        request.number = response.number
        return response.folder

    folder = await ask(worker.replicas[0])
    await together(map(ask, worker.replicas[1:]))
    return Profiling(folder=folder)
