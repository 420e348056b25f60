"""Connections to the workers that this one reads from, kept only while they are of use."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from splitserve.common.errors import HandoffError
from splitserve.common.rpc.addresses import as_seen_from
from splitserve.common.rpc.channels import connect
from splitserve.common.transfer.transport import Transport, owner_of
from splitserve.protos.v1.transfer_pb2 import Lease, Shard

_IDLE_SECONDS = 600


class Peer:
    def __init__(self, address: str, transports: list[Transport]) -> None:
        self.address = address
        self.channel = connect(address)
        self.users = 0
        self.last_used = time.monotonic()
        self.usable_transports = list(transports)  # one that fails is removed, unless it is last
        self.staging_turn = asyncio.Lock()
        self._transports = transports
        self._owner_id: str | None = None
        self._rank_channels: dict[str, grpc.aio.Channel] = {}
        self._retired: list[grpc.aio.Channel] = []

    def identify(self, lease: Lease | None) -> None:
        """Another id at this address is another process, with other memory."""
        owner_id = None if lease is None else owner_of(lease)
        if self._owner_id not in (None, owner_id):
            for transport in self._transports:
                transport.forget(self._owner_id)
            self.usable_transports = list(self._transports)
            self._retired += self._rank_channels.values()
            self._rank_channels.clear()
        self._owner_id = owner_id

    def transport_for(self, lease: Lease) -> Transport:
        return next(t for t in self.usable_transports if all(map(t.reaches, lease.shards)))

    def channel_to(self, shard: Shard) -> grpc.aio.Channel:
        if not shard.address:
            return self.channel
        if shard.address not in self._rank_channels:
            self._rank_channels[shard.address] = connect(as_seen_from(shard.address, self.address))
        return self._rank_channels[shard.address]

    async def rest(self) -> None:
        """For when it has no users."""
        retired, self._retired = self._retired, []
        for channel in retired:
            await channel.close()

    async def close(self) -> None:
        self.identify(None)
        self._retired.append(self.channel)
        await self.rest()


class Peers:
    def __init__(self, transports: list[Transport]) -> None:
        self._transports = transports
        self._by_address: dict[str, Peer] = {}

    @asynccontextmanager
    async def use(self, address: str) -> AsyncIterator[Peer]:
        await self._close_idle()
        if address not in self._by_address:
            self._by_address[address] = Peer(address, self._transports)
        peer = self._by_address[address]
        peer.users += 1
        try:
            yield peer
        except HandoffError:
            if self._by_address.get(address) is peer:
                del self._by_address[address]  # the next handoff starts afresh
            raise
        finally:
            peer.users -= 1
            peer.last_used = time.monotonic()
            if not peer.users:
                await (peer.rest() if self._by_address.get(address) is peer else peer.close())

    async def _close_idle(self) -> None:
        cutoff = time.monotonic() - _IDLE_SECONDS
        idle = [at for at, p in self._by_address.items() if not p.users and p.last_used < cutoff]
        for peer in [self._by_address.pop(address) for address in idle]:
            await peer.close()
