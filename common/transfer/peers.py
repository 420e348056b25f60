"""Connections to the workers that this one reads from, kept only while they are of use."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from splitserve.common.errors import HandoffError
from splitserve.common.rpc.channels import connect
from splitserve.common.transfer.transport import Transport

_IDLE_SECONDS = 600


class Peer:
    def __init__(self, address: str, transports: list[Transport]) -> None:
        self.channel = connect(address)
        self.users = 0
        self.last_used = time.monotonic()
        self.usable_transports = list(transports)
        self._transports = transports
        self._owner_id: str | None = None

    def identify(self, owner_id: str | None) -> None:
        """Another id at this address is another process, with other memory."""
        if self._owner_id not in (None, owner_id):
            for transport in self._transports:
                transport.forget(self._owner_id)
            self.usable_transports = list(self._transports)
        self._owner_id = owner_id

    async def close(self) -> None:
        self.identify(None)
        await self.channel.close()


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
            if not peer.users and self._by_address.get(address) is not peer:
                await peer.close()

    async def _close_idle(self) -> None:
        cutoff = time.monotonic() - _IDLE_SECONDS
        idle = [at for at, p in self._by_address.items() if not p.users and p.last_used < cutoff]
        for peer in [self._by_address.pop(address) for address in idle]:
            await peer.close()
