"""The router's view of each worker."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any, Literal

import grpc

from splitserve.common.errors import UnavailableError
from splitserve.common.rpc.addresses import as_seen_from
from splitserve.common.rpc.channels import connect
from splitserve.common.rpc.messages import role_to_proto
from splitserve.common.rpc.status import error_from_status
from splitserve.common.settings import Role
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse
from splitserve.protos.v1.decode_pb2_grpc import DecodeStub
from splitserve.protos.v1.worker_pb2 import DescribeRequest, DescribeResponse
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from splitserve.router.cache_feed import CacheFeed
from splitserve.router.errors import DeadlineError
from splitserve.router.reports import load_of, profile_of
from splitserve.router.routing.dispatcher import Dispatcher, Member
from splitserve.router.routing.mirror import Mirror
from splitserve.router.served_model import ServedModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Surroundings:
    """What the workers of one model have in common."""

    model: ServedModel
    dispatcher: Dispatcher
    timeout: float
    on_join_or_leave: Callable[[], None]


class RemoteWorker:
    def __init__(self, role: Role, address: str, surroundings: Surroundings) -> None:
        self.role = role
        self.address = address
        self.info = DescribeResponse()
        self.problem: str | None = None
        self.is_listed = True
        # Both last for as long as one process keeps answering.
        self.member: Member | None = None
        self.feed: CacheFeed | None = None
        self._surroundings = surroundings
        self._channel = connect(address)
        self._describe = WorkerStub(self._channel).Describe
        self._decode = DecodeStub(self._channel).Decode
        self._calls: set[grpc.aio.UnaryStreamCall[Any, Any]] = set()
        self._other_replicas: list[RemoteWorker] = []

    @property
    def replicas(self) -> list["RemoteWorker"]:
        """Each has its own requests and cache, and is routed to by itself."""
        return [self, *self._other_replicas]

    @property
    def state(self) -> Literal["starting", "ready", "draining", "dead"]:
        if self.member is None:
            return "dead" if self.info.id else "starting"
        return "ready" if self.is_listed else "draining"

    @property
    def is_busy(self) -> bool:
        """With requests of this router."""
        return any(r._calls or (r.member and r.member.ours.requests) for r in self.replicas)

    async def refresh(self) -> None:
        if self.member is not None:
            self.member.await_report()
        try:
            info = await self._describe(DescribeRequest(), timeout=self._surroundings.timeout)
        except grpc.aio.AioRpcError as error:
            self._mark_down(f"does not answer ({error.code().name})")
            return
        if problem := self._objection(info):
            self._mark_down(problem)
            return
        if info.id != self.info.id:
            await self._replace_replicas(info)
        if self.member is None or info.id != self.info.id:
            self._join(info)
        assert self.member is not None
        assert self.feed is not None
        self.member.report(load_of(info))
        self.feed.announce(info.next_event)
        self.info, self.problem = info, None
        await asyncio.gather(*(replica.refresh() for replica in self._other_replicas))

    async def decode(
        self, request: DecodeRequest, seconds: float | None
    ) -> AsyncGenerator[DecodeResponse, None]:
        """Closing the generator cancels the work, and so does the end of that many seconds."""
        if self.member is None:
            raise self._lost()
        call = self._decode(request, timeout=seconds)
        self._calls.add(call)
        try:
            async for response in call:
                yield response
        except grpc.aio.AioRpcError as error:
            # The worker's own timer may be the first to end the call, with another status.
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED or call.time_remaining() == 0:
                raise DeadlineError from None
            raise error_from_status(error, self.info.id) from None
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too, and not only for a cancelled task.
            if call in self._calls:
                raise
            raise self._lost() from None
        finally:
            self._calls.discard(call)
            call.cancel()

    def disconnect(self, problem: str) -> None:
        """Ends its open streams with an error, and forgets its cache."""
        self.problem = problem
        self._leave()
        while self._calls:
            self._calls.pop().cancel()
        for replica in self._other_replicas:
            replica.disconnect(problem)

    async def close(self, reason: str) -> None:
        self.disconnect(reason)
        for replica in self.replicas:
            await replica._channel.close()

    def _objection(self, info: DescribeResponse) -> str | None:
        if info.role != role_to_proto(self.role):
            return f"is not a {self.role} worker"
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
        around = self._surroundings
        self.member = around.dispatcher.join(self.address, profile_of(info, self.role))
        mirror = Mirror(self.member.cache)
        self.feed = CacheFeed(mirror, info, self.address, self._channel, around.timeout)
        around.on_join_or_leave()
        if not info.dp_rank:
            logger.info("%s at %s is ready", info.id, self.address)

    def _leave(self) -> None:
        if self.member is not None and self.feed is not None:
            self.feed.close()
            self._surroundings.dispatcher.leave(self.member)
            self.member = self.feed = None
            self._surroundings.on_join_or_leave()

    async def _replace_replicas(self, info: DescribeResponse) -> None:
        old = self._other_replicas
        self._other_replicas = [
            RemoteWorker(self.role, as_seen_from(address, self.address), self._surroundings)
            for address in info.replica_addresses
        ]
        for replica in old:
            await replica.close("has restarted")

    def _mark_down(self, problem: str) -> None:
        if problem != self.problem:
            logger.warning("The %s worker at %s %s", self.role, self.address, problem)
        self.disconnect(problem)

    def _lost(self) -> UnavailableError:
        return UnavailableError(f"{self.info.id} {self.problem}")
