"""A model's encoders. They keep no prompt's state, so an image goes by its digest alone."""

import contextlib
import hashlib
import logging
from collections.abc import Iterable
from typing import Literal

import grpc

from splitserve.common.rpc.channels import connect, describe_failure
from splitserve.common.wire.catalog import WEIGHTS
from splitserve.protos.v1.worker_pb2 import (
    PHASE_DRAINING,
    ROLE_ENCODE,
    ControlRequest,
    DescribeRequest,
    DescribeResponse,
    MergeCatalogRequest,
)
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from splitserve.router.fleet.replica import FleetContext

logger = logging.getLogger(__name__)


class EncoderProcess:
    role = "encode"

    def __init__(self, address: str, context: FleetContext) -> None:
        self.address = address
        self.info = DescribeResponse()
        self.channel = connect(address)
        self._failure: str | None = None
        self._stub = WorkerStub(self.channel)
        self._context = context

    @property
    def state(self) -> Literal["starting", "ready", "draining", "dead"]:
        if not self.info.id or self._failure:
            return "dead" if self.info.id else "starting"
        return "draining" if self.info.phase == PHASE_DRAINING else "ready"

    @property
    def problem(self) -> str | None:
        return self._failure or self.info.disobeyed.get(WEIGHTS)

    async def refresh(self) -> None:
        catalog, timeout, failure = self._context.catalog, self._context.timeout, None
        try:
            info = await self._stub.Describe(DescribeRequest(), timeout=timeout)
            if info.role != ROLE_ENCODE:
                failure = "is not an encoder"
            elif info.model.identity.config != self._context.model.config_digest:
                failure = "serves another model: its config.json differs from the router's"
            else:
                self.info = info
                if info.catalog_digest != catalog.digest:
                    ours = MergeCatalogRequest(entries=catalog.entries)
                    await self._stub.MergeCatalog(ours, timeout=timeout)
        except grpc.aio.AioRpcError as error:
            failure = describe_failure(error)
        if failure and failure != self._failure:
            logger.warning("The encoder at %s %s", self.address, failure)
        self._failure = failure

    async def reset_cache(self) -> None:
        """One that does not answer has lost its cache, or is not being used."""
        request = ControlRequest(worker_id=self.info.id, reset_prefix_cache=True)
        with contextlib.suppress(grpc.aio.AioRpcError):
            await self._stub.Control(request, timeout=self._context.timeout)


def choose_encoder(encoders: Iterable[EncoderProcess], digest: bytes, weights: bytes) -> str:
    """By rendezvous hashing: all routers agree, and a change moves only one encoder's share."""
    able = (e for e in encoders if e.state == "ready" and e.info.model.fingerprint == weights)
    best = max(
        able, key=lambda e: hashlib.sha256(digest + e.info.id.encode()).digest(), default=None
    )
    return best.address if best else ""
