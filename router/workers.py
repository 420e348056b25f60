"""The router's view of each worker."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import grpc

from splitserve.common.errors import UnavailableError
from splitserve.common.rpc.addresses import as_seen_from
from splitserve.common.rpc.channels import connect
from splitserve.common.rpc.messages import credentials_from_proto, limits_from_proto, role_to_proto
from splitserve.common.rpc.status import error_from_status
from splitserve.common.sampling.params import Limits
from splitserve.common.settings import Role
from splitserve.common.transfer.handshake import Credentials
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse
from splitserve.protos.v1.decode_pb2_grpc import DecodeStub
from splitserve.protos.v1.worker_pb2 import DescribeRequest, DescribeResponse
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from splitserve.router.served_model import ServedModel

logger = logging.getLogger(__name__)


class RemoteWorker:
    def __init__(self, role: Role, address: str, model: ServedModel, timeout: float) -> None:
        self.role = role
        self.address = address
        self.state: Literal["starting", "ready", "dead"] = "starting"
        self.info = DescribeResponse()
        self.load = 0
        self._model = model
        self._timeout = timeout
        self._channel = connect(address)
        self._describe = WorkerStub(self._channel).Describe
        self._decode = DecodeStub(self._channel).Decode
        self._calls: set[grpc.aio.UnaryStreamCall[Any, Any]] = set()
        self._last_problem: str | None = None
        self._other_replicas: list[RemoteWorker] = []

    @property
    def replicas(self) -> list["RemoteWorker"]:
        """Each has its own requests and cache, and is routed to by itself."""
        return [self, *self._other_replicas]

    @property
    def limits(self) -> Limits:
        return limits_from_proto(self.info.model)

    @property
    def credentials(self) -> Credentials:
        model = self.info.model
        return credentials_from_proto(self.info.versions, model.fingerprint, model.identity)

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Load is the number of these blocks that are open, so no error can leave it wrong."""
        self.load += 1
        try:
            yield
        finally:
            self.load -= 1

    async def refresh(self) -> None:
        try:
            info = await self._describe(DescribeRequest(), timeout=self._timeout)
        except grpc.aio.AioRpcError as error:
            self._mark_down(f"does not answer ({error.code().name})")
            return
        if info.role != role_to_proto(self.role):
            self._mark_down(f"is not a {self.role} worker")
            return
        for file, theirs, ours in [
            ("config.json", info.model.config_digest, self._model.config_digest),
            ("tokenizer.json", info.model.identity.tokenizer, self._model.tokenizer_digest),
        ]:
            if theirs and theirs != ours:
                self._mark_down(f"serves another model: its {file} differs from the router's")
                return
        if info.id != self.info.id:
            await self._replace_replicas(info)
        await asyncio.gather(*(replica.refresh() for replica in self._other_replicas))
        if not info.dp_rank and (self.state != "ready" or info.id != self.info.id):
            logger.info("%s at %s is ready", info.id, self.address)
        self.info, self.state, self._last_problem = info, "ready", None

    async def decode(self, request: DecodeRequest) -> AsyncGenerator[DecodeResponse, None]:
        """Closing the generator cancels the work."""
        if self.state != "ready":
            raise self._lost()
        call = self._decode(request)
        self._calls.add(call)
        try:
            async for response in call:
                yield response
        except grpc.aio.AioRpcError as error:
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
        """Ends its open streams with an error."""
        self._last_problem = problem
        if self.state == "ready":
            self.state = "dead"
        while self._calls:
            self._calls.pop().cancel()
        for replica in self._other_replicas:
            replica.disconnect(problem)

    async def _replace_replicas(self, info: DescribeResponse) -> None:
        old, self._other_replicas = (
            self._other_replicas,
            [
                RemoteWorker(self.role, as_seen_from(at, self.address), self._model, self._timeout)
                for at in info.replica_addresses
            ],
        )
        for replica in old:
            replica.disconnect("has restarted")
            await replica._channel.close()

    def _mark_down(self, problem: str) -> None:
        if problem != self._last_problem:
            logger.warning("The %s worker at %s %s", self.role, self.address, problem)
        self.disconnect(problem)

    def _lost(self) -> UnavailableError:
        return UnavailableError(f"{self.info.id} {self._last_problem}")
