"""Connections to the workers that this rank reads from, kept only while they are of use."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import grpc

from splitserve.common.errors import HandoffError, PeerLostError
from splitserve.common.rpc.addresses import as_seen_from
from splitserve.common.rpc.channels import connect
from splitserve.common.transfer.planner import Ranges
from splitserve.common.transfer.transport import Source, Transport, owner_of
from splitserve.protos.v1.transfer_pb2 import Lease, Shard

logger = logging.getLogger(__name__)

# A link slower than this counts as broken.
_SLOWEST_BYTES_PER_SECOND = 10e6
_IDLE_SECONDS = 600
_SWEEP_SECONDS = 2


def seconds_allowed(patience: float, size: int) -> float:
    """For reading that many bytes."""
    return patience + size / _SLOWEST_BYTES_PER_SECOND


class Owner:
    """How to read from one start of one replica.

    The last transport works wherever the services can talk. Another is given up only once it has
    failed or stalled and the last has then worked, which shows that the owner is not to blame.
    One that has worked before only sits out its stall: after a cut link, TCP resends late.
    """

    def __init__(self, name: str, transports: list[Transport], patience: float) -> None:
        self.name = name
        self._staging_turns = {transport: asyncio.Lock() for transport in transports}
        *self._preferred, self._fallback = transports
        self._patience = patience
        self._overdue: list[Transport] = []
        self._proven: set[Transport] = set()

    def transport_for(self, lease: Lease) -> Transport:
        usable = (t for t in self._preferred if t not in self._overdue)
        return next((t for t in usable if all(map(t.reaches, lease.shards))), self._fallback)

    def staging_turn(self, lease: Lease) -> asyncio.Lock:
        """One buffer at a time, so that a stalled read cannot lead to all of them being held."""
        return self._staging_turns[self.transport_for(lease)]

    async def read(self, source: Source, ranges: Ranges) -> None:
        transport, problems = self.transport_for(source.lease), {}
        if transport is not self._fallback:
            try:
                with self._watching(transport, ranges):
                    await transport.read(source, ranges)
                self._proven.add(transport)
                return
            except HandoffError as error:
                problems[transport] = str(error)
                transport.forget(self.name)
        await self._fallback.read(source, ranges)
        for stalled in set(self._overdue) - self._proven:
            problems[stalled] = f"a {stalled.name} read has stalled"
        for failed, problem in problems.items():
            if failed in self._preferred:
                self._preferred.remove(failed)
                instead = self.transport_for(source.lease).name
                logger.warning(
                    "Reading from %r over %s from now on: %s", self.name, instead, problem
                )

    @contextmanager
    def _watching(self, transport: Transport, ranges: Ranges) -> Iterator[None]:
        def mark() -> None:
            marked.append(transport)
            self._overdue.append(transport)

        marked: list[Transport] = []
        seconds = seconds_allowed(self._patience, ranges.total_bytes)
        timer = asyncio.get_running_loop().call_later(seconds, mark)
        try:
            yield
        finally:
            timer.cancel()
            if marked:
                self._overdue.remove(transport)


class Peer:
    def __init__(self, address: str, transports: list[Transport], patience: float) -> None:
        self.address = address
        self.users = 0
        self.last_used = time.monotonic()
        self._transports = transports
        self._patience = patience
        self._owner: Owner | None = None
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._retired: list[grpc.aio.Channel] = []

    @property
    def channel(self) -> grpc.aio.Channel:
        return self.channel_to(Shard())

    @property
    def is_connected(self) -> bool:
        states = (channel.get_state() for channel in self._channels.values())
        return grpc.ChannelConnectivity.READY in states

    def channel_to(self, shard: Shard) -> grpc.aio.Channel:
        address = as_seen_from(shard.address or self.address, self.address)
        if address not in self._channels:
            self._channels[address] = connect(address)
        return self._channels[address]

    def identify(self, lease: Lease) -> Owner:
        """Another id at this address is another process, with other memory."""
        if self._owner is None or self._owner.name != owner_of(lease):
            self._forget()
            self._owner = Owner(owner_of(lease), self._transports, self._patience)
        return self._owner

    def reconnect(self) -> None:
        """The next calls get new connections, and the old ones are closed when nobody uses them."""
        self._retired += self._channels.values()
        self._channels.clear()

    async def rest(self) -> None:
        """For when it has no users."""
        retired, self._retired = self._retired, []
        for channel in retired:
            await channel.close()

    async def close(self) -> None:
        self._forget()
        self.reconnect()
        await self.rest()

    def _forget(self) -> None:
        if self._owner is not None:
            self.reconnect()
            for transport in self._transports:
                transport.forget(self._owner.name)


class Peers:
    def __init__(self, transports: list[Transport], patience: float) -> None:
        self._transports = transports
        self._patience = patience
        self._by_address: dict[str, Peer] = {}

    def __len__(self) -> int:
        return len(self._by_address)

    @asynccontextmanager
    async def use(self, address: str) -> AsyncIterator[Peer]:
        if address not in self._by_address:
            self._by_address[address] = Peer(address, self._transports, self._patience)
        peer = self._by_address[address]
        peer.users += 1
        try:
            yield peer
        except PeerLostError:
            peer.reconnect()  # the connection may be dead without knowing it, or backing off
            raise
        finally:
            peer.users -= 1
            peer.last_used = time.monotonic()
            if not peer.users:
                await peer.rest()

    async def sweep(self) -> None:
        """Until it is cancelled: drops what is kept about peers that are gone, or long unused."""
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            cutoff = time.monotonic() - _IDLE_SECONDS
            gone = [
                address
                for address, peer in self._by_address.items()
                if not peer.users and (peer.last_used < cutoff or not peer.is_connected)
            ]
            for peer in [self._by_address.pop(address) for address in gone]:
                await peer.close()
