"""What a way of moving bytes between pools must offer."""

from dataclasses import dataclass
from typing import Protocol

import grpc

from splitserve.common.transfer.planner import Plan
from splitserve.protos.v1 import transfer_pb2


@dataclass(frozen=True, slots=True)
class Source:
    """One pool of an owner, under a lease."""

    channel: grpc.aio.Channel
    lease: transfer_pb2.Lease
    shard: transfer_pb2.Shard


class Transport(Protocol):
    name: str

    def advertise(self, shard: transfer_pb2.Shard) -> None:
        """Adds what a peer needs in order to read this worker's pool."""

    def reaches(self, shard: transfer_pb2.Shard) -> bool: ...

    async def read(self, source: Source, plan: Plan) -> None:
        """Copies into this worker's pool, or raises `HandoffError`.

        However it ends, even cancelled, it ends only once no more bytes can land.
        """

    def forget(self, owner_id: str) -> None:
        """Drops what is kept about a peer."""
