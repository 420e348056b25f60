"""Feeds a mirror from one replica: its KV events, and a snapshot whenever some were missed."""

import asyncio
import logging
from functools import cache
from typing import NoReturn

import grpc
import zmq
import zmq.asyncio

from splitserve.common.rpc.addresses import as_seen_from
from splitserve.protos.v1.cache_pb2 import SnapshotRequest
from splitserve.protos.v1.cache_pb2_grpc import CacheStub
from splitserve.protos.v1.worker_pb2 import DescribeResponse
from splitserve.router.routing.mirror import Mirror

logger = logging.getLogger(__name__)

# A batch that the worker says it has sent is lost if this much silence follows.
_QUIET_MILLISECONDS = 500
_SECONDS_BETWEEN_SNAPSHOTS = 0.25
_SECONDS_AFTER_FAILURE = 1
_MOST_QUEUED = 10_000
_LARGEST_BATCH_BYTES = 64 << 20


class CacheFeed:
    def __init__(
        self,
        mirror: Mirror,
        info: DescribeResponse,
        address: str,
        channel: grpc.aio.Channel,
        timeout: float,
    ) -> None:
        self.mirror = mirror
        self._worker_id = info.id
        self._snapshot = CacheStub(channel).Snapshot
        self._timeout = timeout
        self._announced = 0
        self._complaint: str | None = None
        self._socket = _subscribe(info.events_address, address)
        self._task = asyncio.create_task(self._follow())

    @property
    def in_sync(self) -> bool:
        return not self.mirror.needs_snapshot and self.mirror.next_event >= self._announced

    def announce(self, next_event: int) -> None:
        """Takes the worker's count of its batches. Raises if the feed has died of a bug."""
        self._announced = next_event
        if self._task.done():
            self._task.result()

    def close(self) -> None:
        self._task.cancel()
        self._socket.close()

    async def _follow(self) -> NoReturn:
        while True:
            # Batches wait in the socket meanwhile. Those that the snapshot covers are skipped.
            await self._resync()
            next_snapshot = asyncio.get_running_loop().time() + _SECONDS_BETWEEN_SNAPSHOTS
            while not self.mirror.needs_snapshot:
                announced = self._announced
                if await self._socket.poll(_QUIET_MILLISECONDS):
                    self.mirror.receive(await self._socket.recv_multipart())
                    await asyncio.sleep(0)  # with a backlog, neither call lets others run
                else:
                    self.mirror.expect(announced)
            await asyncio.sleep(next_snapshot - asyncio.get_running_loop().time())

    async def _resync(self) -> None:
        while problem := await self._take_snapshot():
            if problem != self._complaint:
                logger.warning("The cache of %s is not known, as %s", self._worker_id, problem)
            self._complaint = problem
            await asyncio.sleep(_SECONDS_AFTER_FAILURE)
        self._complaint = None

    async def _take_snapshot(self) -> str | None:
        call = self._snapshot(SnapshotRequest(), timeout=self._timeout)
        try:
            parts = [part async for part in call]
        except grpc.aio.AioRpcError as error:
            return f"its snapshot failed ({error.code().name})"
        finally:
            call.cancel()
        if not parts or parts[0].worker_id != self._worker_id:
            return "another process answers at its address"
        self.mirror.restore(
            parts[0].next_event,
            (block for part in parts for block in part.blocks),
            (block for part in parts for block in part.checkpoints),
        )
        return None


@cache
def _context() -> zmq.asyncio.Context:
    context = zmq.asyncio.Context()
    context.set(zmq.MAX_SOCKETS, context.get(zmq.SOCKET_LIMIT))  # the default is 1,023
    return context


def _subscribe(advertised: str, worker_address: str) -> zmq.asyncio.Socket:
    address = as_seen_from(advertised, worker_address)
    socket = _context().socket(zmq.SUB)
    # Not always: of a name with both kinds of address, ZMQ would try only the IPv6 one.
    socket.setsockopt(zmq.IPV6, "[" in advertised + address)
    socket.setsockopt(zmq.RCVHWM, _MOST_QUEUED)
    socket.setsockopt(zmq.MAXMSGSIZE, _LARGEST_BATCH_BYTES)
    socket.setsockopt(zmq.LINGER, 0)
    socket.subscribe(b"")
    try:
        socket.connect(f"tcp://{address}")
    except zmq.ZMQError as error:
        logger.warning("No KV events can come from %r (%s), so snapshots stand in", address, error)
    return socket
