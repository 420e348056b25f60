"""The decode service."""

from contextlib import closing
from functools import partial
from typing import Self

from splitserve.common.engine.loop import EngineLoop
from splitserve.common.rpc.channels import AddService
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.telemetry.scope import Stages, serving
from splitserve.common.transfer.pull import Puller
from splitserve.common.wire.messages import ACCEPTED
from splitserve.common.worker.lifecycle import Lifecycle
from splitserve.common.worker.worker import Worker
from splitserve.decode_service.feed import Feeds, Write
from splitserve.decode_service.generation import Generation
from splitserve.decode_service.reply import WAITING
from splitserve.protos.v1.decode_pb2 import DecodeRequest, SteerRequest, SteerResponse
from splitserve.protos.v1.decode_pb2_grpc import DecodeServicer, add_DecodeServicer_to_server
from splitserve.protos.v1.inference_pb2 import Route


class DecodeService(DecodeServicer):
    def __init__(self, loop: EngineLoop, puller: Puller, lifecycle: Lifecycle, here: Route) -> None:
        self._loop = loop
        self._puller = puller
        self._lifecycle = lifecycle
        self._here = here
        self._generations: dict[str, Generation] = {}
        self._feeds = Feeds()

    @classmethod
    def of(cls, worker: Worker) -> Self:
        here = Route(decode_worker=worker.id, decode_dp_rank=worker.dp_rank)
        return cls(worker.loop, worker.puller, worker.lifecycle, here)

    async def Decode(self, request: DecodeRequest, context: Context) -> None:  # type: ignore[override]
        async with errors_as_status(context):
            # Before any work, so that the router can tell which workers a request may have killed.
            await context.send_initial_metadata([ACCEPTED])
            async with self._feeds.outlet(request, context.write) as write:
                await self.decode(request, write)

    async def Feed(self, requests: object, context: Context) -> None:  # type: ignore[override]
        with self._lifecycle.generating(lambda: None):  # it may hold a reply's last tokens
            await self._feeds.serve(context)

    async def Steer(self, request: SteerRequest, context: Context) -> SteerResponse:
        self.steer(request)
        return SteerResponse()

    async def decode(self, request: DecodeRequest, write: Write) -> None:
        with serving(request.request_id, request.trace), closing(Stages(WAITING)) as stages:
            generation = Generation(
                self._loop, self._puller, self._lifecycle, self._here, request, stages
            )
            if request.call_id:
                self._generations[request.call_id] = generation
            try:
                await generation.run(write)
            finally:
                self._generations.pop(request.call_id, None)

    def steer(self, request: SteerRequest) -> None:
        if generation := self._generations.get(request.call_id):
            generation.dismiss(request.dismissed)
            if request.pause:
                generation.pause()


def services(worker: Worker) -> dict[str, AddService]:
    return {"splitserve.v1.Decode": partial(add_DecodeServicer_to_server, DecodeService.of(worker))}
