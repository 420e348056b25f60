"""Feeds a mirror from one replica: its KV events, and a snapshot whenever some were missed."""

import asyncio
import logging
from typing import NoReturn

import grpc

from splitserve.protos.v1.cache_pb2 import SnapshotRequest, WatchRequest
from splitserve.protos.v1.cache_pb2_grpc import CacheStub
from splitserve.router.routing.mirror import CacheMirror

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_SNAPSHOTS = 0.25
_SECONDS_AFTER_FAILURE = 1


class CacheFeed:
    def __init__(
        self,
        mirror: CacheMirror,
        worker_id: str,
        channel: grpc.aio.Channel,
        timeout: float,
        is_disk: bool = False,
    ) -> None:
        self.mirror = mirror
        self._worker_id = worker_id
        self._stub = CacheStub(channel)
        self._timeout = timeout
        self._is_disk = is_disk
        self._announced = 0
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

    async def _follow(self) -> NoReturn:
        while True:
            await self._resync()
            next_snapshot = asyncio.get_running_loop().time() + _SECONDS_BETWEEN_SNAPSHOTS
            while not self.mirror.needs_snapshot:
                await self._watch()
                if not self.mirror.needs_snapshot:  # the stream failed, so snapshots stand in
                    await asyncio.sleep(_SECONDS_AFTER_FAILURE)
                    self.mirror.expect(self._announced)
            await asyncio.sleep(next_snapshot - asyncio.get_running_loop().time())

    async def _watch(self) -> None:
        """Until the stream ends or the mirror needs a snapshot."""
        request = WatchRequest(
            worker_id=self._worker_id, next_event=self.mirror.next_event, disk=self._is_disk
        )
        call = self._stub.Watch(request)
        try:
            async for message in call:
                self.mirror.receive(message.first_event, message.batches)
                if self.mirror.needs_snapshot:
                    return
        except grpc.aio.AioRpcError as error:
            logger.debug("The events of %s have stopped (%s)", self._worker_id, error.code().name)
        finally:
            call.cancel()

    async def _resync(self) -> None:
        logged = None
        while problem := await self._take_snapshot():
            if problem != logged:
                logger.warning("The cache of %s is not known, as %s", self._worker_id, problem)
            logged = problem
            await asyncio.sleep(_SECONDS_AFTER_FAILURE)

    async def _take_snapshot(self) -> str | None:
        call = self._stub.Snapshot(SnapshotRequest(disk=self._is_disk), timeout=self._timeout)
        try:
            parts = [part async for part in call]
        except grpc.aio.AioRpcError as error:
            return f"its snapshot failed ({error.code().name})"
        finally:
            call.cancel()
        if not parts or parts[0].worker_id != self._worker_id:
            return "another process answers at its address"
        groups = zip(*(part.groups for part in parts), strict=False)
        hashes = [[block for piece in group for block in piece.hashes] for group in groups]
        self.mirror.restore(parts[0].next_event, hashes)
        return None
