"""A worker as discovery lists it and an operator controls it. Replica 0 speaks for it."""

import asyncio
from collections.abc import Awaitable
from contextlib import ExitStack
from typing import Literal, TypeVar

import grpc

from splitserve.common.base.addresses import as_seen_from
from splitserve.common.base.errors import UnavailableError
from splitserve.common.config.settings import Role
from splitserve.common.rpc.status import error_from_status
from splitserve.protos.v1.worker_pb2 import (
    PHASE_DRAINING,
    PHASE_SUSPENDED,
    ControlRequest,
    DescribeResponse,
    StageWeightsRequest,
    StageWeightsResponse,
)
from splitserve.router.fleet.replica import FleetContext, Replica

T = TypeVar("T")

CONTROL_SECONDS = 3600  # the worker limits each change by its own --drain-timeout


class WorkerProcess:
    def __init__(self, role: Role, address: str, context: FleetContext) -> None:
        self.address = address
        self.replicas = [Replica(role, address, context)]
        self.is_listed = True
        self._is_leaving = False
        self._context = context
        self._controls: set[grpc.aio.Call] = set()
        self._one_refresh_at_a_time = asyncio.Lock()  # or an older report could overtake a newer

    @property
    def info(self) -> DescribeResponse:
        return self.replicas[0].info

    @property
    def role(self) -> Role:
        return self.replicas[0].role

    @property
    def problem(self) -> str | None:
        return self.replicas[0].problem

    @property
    def state(self) -> Literal["starting", "ready", "draining", "suspended", "dead"]:
        if self.replicas[0].routing is None:
            return "dead" if self.info.id else "starting"
        if self.info.phase == PHASE_SUSPENDED:
            return "suspended"
        return "ready" if self.is_listed and not self._is_leaving else "draining"

    @property
    def is_busy(self) -> bool:
        """With requests of this router."""
        return any(
            r.decode_client.calls or (r.routing and r.routing.ours.requests) for r in self.replicas
        )

    async def refresh(self) -> None:
        async with self._one_refresh_at_a_time:
            (first, *others), before = self.replicas, self.info
            await first.refresh(self._is_leaving)
            if first.problem is not None:
                self.disconnect(first.problem)
                return
            is_leaving = self.info.phase == PHASE_DRAINING
            if (self.info.phase, is_leaving) != (before.phase, self._is_leaving):
                self._context.on_change()
            self._is_leaving = is_leaving
            if self.info.id != before.id:
                self.replicas[1:] = (
                    Replica(first.listed_role, as_seen_from(address, self.address), self._context)
                    for address in self.info.replica_addresses
                )
                await asyncio.gather(*(replica.close("has restarted") for replica in others))
            await asyncio.gather(*(replica.refresh(is_leaving) for replica in self.replicas[1:]))

    async def control(self, request: ControlRequest) -> None:
        request.worker_id = self.info.id
        call = self.replicas[0].stub.Control(request, timeout=CONTROL_SECONDS)
        try:
            await self._while_connected(call, call)
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(f"{self.info.id}: {error.details()}") from None

    async def stage(self, source: str, calls: ExitStack) -> StageWeightsResponse | None:
        """None if the worker is lost. The weights stay until `calls` closes."""
        request = StageWeightsRequest(source=source)
        call = self.replicas[0].stub.StageWeights(request, timeout=2 * CONTROL_SECONDS)
        calls.callback(call.cancel)
        try:
            return await self._while_connected(call, anext(aiter(call)))
        except UnavailableError:
            return None
        except grpc.aio.AioRpcError as status:
            if type(error := error_from_status(status, self.info.id)) is UnavailableError:
                return None
            raise error from None

    async def _while_connected(self, call: grpc.aio.Call, answer: Awaitable[T]) -> T:
        self._controls.add(call)
        try:
            return await answer
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            raise UnavailableError(f"{self.info.id} {self.problem}") from None
        finally:
            self._controls.discard(call)

    def note_leaving(self) -> None:
        """It has said so on a stream, which its next report would tell us only later."""
        if not self._is_leaving:
            self._is_leaving = True
            self._context.on_change()

    def disconnect(self, problem: str) -> None:
        for replica in self.replicas:
            replica.disconnect(problem)
        for control in list(self._controls):
            control.cancel()

    async def close(self, reason: str) -> None:
        self.disconnect(reason)
        await asyncio.gather(*(replica.channel.close() for replica in self.replicas))
