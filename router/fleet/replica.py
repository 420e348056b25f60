"""One data-parallel replica of a worker. It has its own requests and cache, and is routed to."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass

import grpc

from splitserve.common.config.settings import Role
from splitserve.common.rpc.channels import connect, describe_failure
from splitserve.common.wire.catalog import Catalog
from splitserve.common.wire.messages import ORDERS, role_from_proto, role_to_proto
from splitserve.protos.v1.worker_pb2 import DescribeRequest, DescribeResponse, MergeCatalogRequest
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from splitserve.router.fleet.cache_feed import CacheFeed
from splitserve.router.fleet.disks import Disks
from splitserve.router.fleet.pacer import Pacer
from splitserve.router.fleet.pulse import Pulse
from splitserve.router.fleet.reports import load_of, profile_of
from splitserve.router.fleet.token_feed import DecodeClient
from splitserve.router.routing.dispatcher import Dispatcher, ReplicaState
from splitserve.router.routing.mirror import CacheMirror
from splitserve.router.text.served_model import ServedModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class FleetContext:
    """What the workers of one model have in common."""

    model: ServedModel
    dispatcher: Dispatcher
    timeout: float
    on_change: Callable[[], None]
    pacer: Pacer
    catalog: Catalog
    disks: Disks


class Replica:
    def __init__(self, role: Role, address: str, context: FleetContext) -> None:
        self.role = self.listed_role = role
        self.address = address
        self.info = DescribeResponse()
        self.problem: str | None = None
        # Both last for as long as one process keeps answering.
        self.routing: ReplicaState | None = None
        self.cache_feed: CacheFeed | None = None
        self.channel = connect(address)
        self.stub = WorkerStub(self.channel)
        self.pulse = Pulse(self.channel, context.timeout)
        self.decode_client = DecodeClient(self.channel, context.pacer, self.pulse.hear)
        self._context = context

    async def refresh(self, is_leaving: bool) -> None:
        if self.routing is not None:
            self.routing.expect_report()
        try:
            info = await self.stub.Describe(DescribeRequest(), timeout=self._context.timeout)
        except grpc.aio.AioRpcError as error:
            self._mark_down(describe_failure(error), expected=is_leaving)
            return
        self.pulse.hear()
        if problem := self._objection(info):
            self._mark_down(problem)
            return
        if self.routing is None or _life_of(info) != _life_of(self.info):
            self._join(info)
        assert self.routing is not None
        assert self.cache_feed is not None
        self.routing.report(load_of(info))
        self.info, self.problem = info, None
        self.routing.adapters = set(info.adapters)
        self._context.disks.report(self.routing, info, self.channel)
        self.cache_feed.announce(info.next_event)
        if not info.dp_rank and info.catalog_digest != self._context.catalog.digest:
            await self.merge_catalog()

    def check_pulse(self) -> bool:
        """Once in every beat. Returns whether it is late."""
        if (routing := self.routing) is None:
            return False
        was_late, routing.is_late = routing.is_late, self.pulse.beat(routing.ours.requests > 0)
        if routing.is_late and not was_late:
            logger.warning("%s at %s is late, so its requests move", self.info.id, self.address)
        return routing.is_late

    async def merge_catalog(self) -> None:
        """After a failure, its next report shows that the copies still differ."""
        if self.routing is not None and ORDERS in self.info.features:
            catalog, timeout = self._context.catalog, self._context.timeout
            ours = MergeCatalogRequest(entries=catalog.entries)
            with contextlib.suppress(grpc.aio.AioRpcError):
                catalog.merge((await self.stub.MergeCatalog(ours, timeout=timeout)).entries)
                self._context.on_change()

    def disconnect(self, problem: str) -> None:
        """Ends its open streams with an error, and forgets its cache."""
        self.problem = problem
        self._leave()
        for call in list(self.decode_client.calls):
            call.close(problem)

    async def close(self, reason: str) -> None:
        self.disconnect(reason)
        await self.channel.close()

    def _objection(self, info: DescribeResponse) -> str | None:
        if info.first_role != role_to_proto(self.listed_role):
            return f"is not a {self.listed_role} worker"
        model = self._context.model
        for file, theirs, ours in [
            ("config.json", info.model.identity.config, model.config_digest),
            ("tokenizer.json", info.model.identity.tokenizer, model.tokenizer_digest),
        ]:
            if theirs and theirs != ours:
                return f"serves another model: its {file} differs from the router's"
        return None

    def _join(self, info: DescribeResponse) -> None:
        self._leave()
        context, self.role = self._context, role_from_proto(info.role)
        self.routing = context.dispatcher.join(self.address, profile_of(info, self.role))
        mirror = CacheMirror(self.routing.cache)
        self.cache_feed = CacheFeed(mirror, info.id, self.channel, context.timeout)
        context.on_change()
        if not info.dp_rank:
            logger.info("%s at %s is ready to %s", info.id, self.address, self.role)

    def _leave(self) -> None:
        if self.routing is not None and self.cache_feed is not None:
            self.cache_feed.close()
            self._context.disks.leave(self.routing)
            self._context.dispatcher.leave(self.routing)
            self.routing = self.cache_feed = None
            self._context.on_change()

    def _mark_down(self, problem: str, expected: bool = False) -> None:
        if problem != self.problem:
            level = logging.INFO if expected else logging.WARNING
            logger.log(level, "The %s worker at %s %s", self.role, self.address, problem)
        self.disconnect(problem)


def _life_of(info: DescribeResponse) -> object:
    """When this changes, nothing that was known of the replica's cache holds."""
    return info.id, info.role, info.model.fingerprint
