"""The table through which a worker's ranks meet, on gRPC so that it asks for credentials.

It holds their keys, and how to read their memory. torch's own store would show those to anyone.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from splitserve.common.rpc.channels import Access, grpc_server
from splitserve.common.rpc.status import Context
from splitserve.protos.v1.rendezvous_pb2 import (
    AddRequest,
    AddResponse,
    GetRequest,
    GetResponse,
    SetRequest,
    SetResponse,
)
from splitserve.protos.v1.rendezvous_pb2_grpc import RendezvousServicer


def rendezvous_access(token: str | None) -> Access | None:
    """A worker on one node has a token of its own. Nodes share only the services' credentials."""
    return Access(token, "only this worker's own ranks may call here") if token else None


@contextlib.asynccontextmanager
async def serving_rendezvous(host: str, port: int, token: str | None) -> AsyncIterator[None]:
    async with grpc_server(host, port, [_Table()], access=rendezvous_access(token)) as server:
        try:
            yield
        finally:
            await server.finish_calls(0)  # they wait for values that will not come


class _Table(RendezvousServicer):
    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._changed = asyncio.Event()

    async def Set(self, request: SetRequest, context: Context) -> SetResponse:
        self._set(request.key, request.value)
        return SetResponse()

    async def Add(self, request: AddRequest, context: Context) -> AddResponse:
        total = int(self._values.get(request.key, 0)) + request.amount
        self._set(request.key, b"%d" % total)
        return AddResponse(sum=total)

    async def Get(self, request: GetRequest, context: Context) -> GetResponse:
        keys = set(request.keys)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(request.seconds):
                while not keys <= self._values.keys():
                    await self._changed.wait()
        return GetResponse(values={key: self._values[key] for key in keys & self._values.keys()})

    def _set(self, key: str, value: bytes) -> None:
        self._values[key] = value
        self._changed.set()
        self._changed.clear()
