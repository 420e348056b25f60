"""Connections to the workers that this rank reads from, kept only while they are of use."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from splitserve.common.base.addresses import as_seen_from
from splitserve.common.base.errors import PeerLostError
from splitserve.common.rpc.channels import connect
from splitserve.common.transfer.selector import TransportSelector
from splitserve.common.transfer.transport import Transport, owner_of
from splitserve.protos.v1.transfer_pb2 import Lease, Shard

_IDLE_SECONDS = 600
_SWEEP_SECONDS = 2


class Peer:
    def __init__(self, address: str, transports: list[Transport], timeout: float) -> None:
        self.address = address
        self.users = 0
        self.last_used = time.monotonic()
        self._transports = transports
        self._timeout = timeout
        self._selector: TransportSelector | None = None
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

    def selector_for(self, lease: Lease) -> TransportSelector:
        """Another id at this address is another process, with other memory."""
        if self._selector is None or self._selector.name != owner_of(lease):
            self._forget()
            self._selector = TransportSelector(owner_of(lease), self._transports, self._timeout)
        return self._selector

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
        if self._selector is not None:
            self.reconnect()
            self._selector.forget()


class Peers:
    def __init__(self, transports: list[Transport], timeout: float) -> None:
        self._transports = transports
        self._timeout = timeout
        self._by_address: dict[str, Peer] = {}

    def __len__(self) -> int:
        return len(self._by_address)

    @asynccontextmanager
    async def use(self, address: str) -> AsyncIterator[Peer]:
        if address not in self._by_address:
            self._by_address[address] = Peer(address, self._transports, self._timeout)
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
