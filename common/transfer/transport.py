"""What a way of moving bytes between ranks must offer."""

from dataclasses import dataclass

import grpc

from splitserve.common.base.spans import Span
from splitserve.common.transfer.planner import Ranges
from splitserve.protos.v1 import transfer_pb2

PROBE_BYTES = 4096


def owner_of(lease: transfer_pb2.Lease) -> str:
    """Names one replica of one start of a worker, and one life of its memory."""
    return f"{lease.owner_id}/{lease.dp_rank}" + f"#{lease.epoch}" * bool(lease.epoch)


@dataclass(frozen=True, slots=True)
class Source:
    """One rank of an owner, under a lease."""

    channel: grpc.aio.Channel
    lease: transfer_pb2.Lease
    rank: int

    @property
    def shard(self) -> transfer_pb2.Shard:
        return self.lease.shards[self.rank]

    def request(self, ranges: Ranges) -> transfer_pb2.ReadRequest:
        offsets, lengths = ranges.source.tolist(), ranges.lengths.tolist()
        return transfer_pb2.ReadRequest(lease_id=self.lease.id, offsets=offsets, lengths=lengths)


class Transport:
    """The defaults suit one that keeps nothing about its memory or its peers."""

    name: str

    def advertise(self, shard: transfer_pb2.Shard) -> None:
        """Adds what a peer needs in order to read this rank's memory."""

    def withdraw(self) -> None:
        """Lets go of the memory, until the next `advertise`."""

    def reaches(self, shard: transfer_pb2.Shard) -> bool:
        return True

    async def read(self, source: Source, ranges: Ranges) -> None:
        """Copies into this rank's memory, or raises `HandoffError`.

        However it ends, even cancelled, it ends only once no more bytes can land.
        """
        raise NotImplementedError

    async def probe(self, source: Source, span: Span) -> None:
        """Reads up to `PROBE_BYTES` and throws them away, or raises `HandoffError`.

        They land outside the rank's memory, so they may do so at any later time.
        """

    def forget(self, owner_id: str) -> None:
        """Drops what is kept about a peer."""
