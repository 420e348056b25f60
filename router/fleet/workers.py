"""The router's view of each worker."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import grpc

from splitserve.common.base.addresses import as_seen_from
from splitserve.common.base.errors import UnavailableError
from splitserve.common.config.settings import Role
from splitserve.common.rpc.channels import connect, describe_failure
from splitserve.common.wire.messages import role_from_proto, role_to_proto
from splitserve.protos.v1.decode_pb2 import DecodeRequest
from splitserve.protos.v1.worker_pb2 import (
    PHASE_DRAINING,
    PHASE_SUSPENDED,
    ControlRequest,
    DescribeRequest,
    DescribeResponse,
)
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from splitserve.router.fleet.cache_feed import CacheFeed
from splitserve.router.fleet.decode_call import DecodeCall
from splitserve.router.fleet.reports import load_of, profile_of
from splitserve.router.fleet.token_feed import DecodeClient
from splitserve.router.routing.dispatcher import Dispatcher, ReplicaState
from splitserve.router.routing.mirror import CacheMirror
from splitserve.router.text.served_model import ServedModel

logger = logging.getLogger(__name__)

_CONTROL_SECONDS = 3600  # the worker limits each change by its own --drain-timeout


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What the workers of one model have in common."""

    model: ServedModel
    dispatcher: Dispatcher
    timeout: float
    on_change: Callable[[], None]


class RemoteWorker:
    def __init__(
        self,
        role: Role,
        address: str,
        surroundings: Surroundings,
        first_replica: "RemoteWorker | None" = None,
    ) -> None:
        self.role = self._listed_role = role
        self.address = address
        self.info = DescribeResponse()
        self.problem: str | None = None
        self.is_listed = True
        # Both last for as long as one process keeps answering.
        self.member: ReplicaState | None = None
        self.feed: CacheFeed | None = None
        self._surroundings = surroundings
        self._channel = connect(address)
        self._stub = WorkerStub(self._channel)
        self.decode_client = DecodeClient(self._channel)
        self.calls: set[DecodeCall] = set()
        self._controls: set[grpc.aio.Call] = set()
        self._is_leaving = False
        self._one_refresh_at_a_time = asyncio.Lock()
        self._first_replica = first_replica
        self._other_replicas: list[RemoteWorker] = []

    @property
    def replicas(self) -> list["RemoteWorker"]:
        """Each has its own requests and cache, and is routed to by itself."""
        return [self, *self._other_replicas]

    @property
    def state(self) -> Literal["starting", "ready", "draining", "suspended", "dead"]:
        if self.member is None:
            return "dead" if self.info.id else "starting"
        if self.info.phase == PHASE_SUSPENDED:
            return "suspended"
        return "ready" if self.is_listed and not self._is_leaving else "draining"

    @property
    def is_busy(self) -> bool:
        """With requests of this router."""
        return any(r.calls or (r.member and r.member.ours.requests) for r in self.replicas)

    async def refresh(self) -> None:
        async with self._one_refresh_at_a_time:  # or an older report could overtake a newer
            await self._refresh()

    async def _refresh(self) -> None:
        if self.member is not None:
            self.member.await_report()
        try:
            info = await self._stub.Describe(DescribeRequest(), timeout=self._surroundings.timeout)
        except grpc.aio.AioRpcError as error:
            self._mark_down(describe_failure(error), expected=self._is_leaving)
            return
        if problem := self._objection(info):
            self._mark_down(problem)
            return
        if info.id != self.info.id:
            await self._replace_replicas(info)
        if self.member is None or (info.id, info.role) != (self.info.id, self.info.role):
            self._join(info)
        assert self.member is not None
        assert self.feed is not None
        self.member.report(load_of(info))
        self.feed.announce(info.next_event)
        before = self.state
        self.info, self.problem, self._is_leaving = info, None, info.phase == PHASE_DRAINING
        if self.state != before:
            self._surroundings.on_change()
        await asyncio.gather(*(replica.refresh() for replica in self._other_replicas))

    def decode(self, request: DecodeRequest, seconds: float | None) -> DecodeCall:
        return DecodeCall(self, request, seconds)

    async def control(self, request: ControlRequest) -> None:
        request.worker_id = self.info.id
        self._controls.add(call := self._stub.Control(request, timeout=_CONTROL_SECONDS))
        try:
            await call
        except grpc.aio.AioRpcError as error:
            raise UnavailableError(f"{self.info.id}: {error.details()}") from None
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) is not None and task.cancelling():
                raise
            raise UnavailableError(f"{self.info.id} {self.problem}") from None
        finally:
            self._controls.discard(call)

    def note_leaving(self) -> None:
        """It has said so on a stream, which its next report would tell us only later."""
        worker = self._first_replica or self
        if not worker._is_leaving:
            worker._is_leaving = True
            self._surroundings.on_change()

    def disconnect(
        self, problem: str, end: Callable[[DecodeCall], None] = DecodeCall.close
    ) -> None:
        """Ends its open streams with an error, and forgets its cache."""
        self.problem = problem
        self._leave()
        for call in list(self.calls):
            end(call)
        for control in list(self._controls):
            control.cancel()
        for replica in self._other_replicas:
            replica.disconnect(problem, end)

    async def close(self, reason: str) -> None:
        self.disconnect(reason)
        for replica in self.replicas:
            await replica._channel.close()

    def _objection(self, info: DescribeResponse) -> str | None:
        if (info.first_role or info.role) != role_to_proto(self._listed_role):
            return f"is not a {self._listed_role} worker"
        model = self._surroundings.model
        for file, theirs, ours in [
            ("config.json", info.model.config_digest, model.config_digest),
            ("tokenizer.json", info.model.identity.tokenizer, model.tokenizer_digest),
        ]:
            if theirs and theirs != ours:
                return f"serves another model: its {file} differs from the router's"
        return None

    def _join(self, info: DescribeResponse) -> None:
        self._leave()
        around, self.role = self._surroundings, role_from_proto(info.role)
        self.member = around.dispatcher.join(self.address, profile_of(info, self.role))
        mirror = CacheMirror(self.member.cache)
        self.feed = CacheFeed(mirror, info.id, self._channel, around.timeout)
        around.on_change()
        if not info.dp_rank:
            logger.info("%s at %s is ready to %s", info.id, self.address, self.role)

    def _leave(self) -> None:
        if self.member is not None and self.feed is not None:
            self.feed.close()
            self._surroundings.dispatcher.leave(self.member)
            self.member = self.feed = None
            self._surroundings.on_change()

    async def _replace_replicas(self, info: DescribeResponse) -> None:
        old = self._other_replicas
        self._other_replicas = [
            RemoteWorker(
                self._listed_role, as_seen_from(address, self.address), self._surroundings, self
            )
            for address in info.replica_addresses
        ]
        for replica in old:
            await replica.close("has restarted")

    def _mark_down(self, problem: str, expected: bool = False) -> None:
        if problem != self.problem:
            level = logging.INFO if expected else logging.WARNING
            logger.log(level, "The %s worker at %s %s", self.role, self.address, problem)
        self.disconnect(problem, DecodeCall.lose_worker)
