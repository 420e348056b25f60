"""Moves blocks with one-sided NIXL reads, over shared memory, RDMA or a direct path between GPUs.

Over TCP, UCX emulates a read with messages that the owner answers. If the reader has gone by then,
the owner aborts on the failed send, or crashes as it frees the replies that were still queued. No
error handling mode covers those replies, so emulation is off and such pairs use gRPC.

NIXL cannot cancel a read. Its bytes still land after the request is released and the peer
invalidated, so a read that is no longer wanted is polled until it completes or its peer is gone.
"""

import asyncio
import contextlib
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from splitserve.common.base.bugs import BUGS
from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import to_the_end
from splitserve.common.cache.storage import Storage
from splitserve.common.device import machine
from splitserve.common.transfer.mappings import Mappings
from splitserve.common.transfer.planner import Offsets, Ranges
from splitserve.common.transfer.transport import PROBE_BYTES, Source, Transport, owner_of
from splitserve.common.transfer.ucx_options import configure_ucx
from splitserve.protos.v1 import transfer_pb2

T = TypeVar("T")

_IDLE_PROGRESS_MICROSECONDS = 100_000
_SHORTEST_POLL_SECONDS = 0.001
_LONGEST_POLL_SECONDS = 0.1
# The user's own UCX_* variables win over engine_config.
_BACKEND_OPTIONS = {"ucx_error_handling_mode": "peer", "engine_config": "PROTO_EMULATION_ENABLE=n"}


class NixlTransport(Transport):
    name = "nixl"

    def __init__(self, agent_name: str, storage: Storage, loopback_only: bool) -> None:
        configure_ucx(loopback_only, storage.device.is_gpu)
        self._gpu = storage.memory.device.index
        storage.device.activate()
        # The bindings, because NIXL's Python wrapper makes the progress thread spin when idle.
        from nixl import _bindings as nixl

        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.useListenThread = False
        config.pthrDelay = _IDLE_PROGRESS_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        self._nixl = nixl
        self._agent = nixl.nixlAgent(agent_name, config)
        self.plugins: list[str] = sorted(self._agent.getAvailPlugins())
        self._backends = [self._agent.createBackend("UCX", _BACKEND_OPTIONS)]
        self._memory = storage.memory
        self._region = self._register(self._memory)
        self._scratch = storage.device.allocate(PROBE_BYTES)
        self._register(self._scratch)
        self._ipc_domain = machine.ipc_domain()
        # Without either it is no use trying a remote peer, and UCX would log errors.
        self.reaches_remote_peers = (
            bool(machine.rdma_devices()) or os.environ.get("UCX_PROTO_EMULATION_ENABLE", "n") != "n"
        )
        self._mappings = Mappings(storage.device, before_unmapping=self._release_keys)

        # Over shared memory, posting a read does the copy, so it stays off the event loop.
        self._thread = ThreadPoolExecutor(1, "nixl", storage.device.activate)
        self._remote_names: dict[str, dict[int, bytes]] = {}  # touched on that thread only
        self._reads: Counter[str] = Counter()
        self._to_forget: set[str] = set()

    def advertise(self, shard: transfer_pb2.Shard) -> None:
        if self._region is None:
            self._region = self._register(self._memory)
        shard.nixl.metadata = self._agent.getLocalMD()
        shard.nixl.base_address = self._memory.data_ptr()
        shard.nixl.ipc_domain = self._ipc_domain
        if self._gpu is not None:
            shard.nixl.gpu = self._gpu

    def withdraw(self) -> None:
        self._agent.deregisterMem(self._region, self._backends)
        self._region = None

    def reaches(self, shard: transfer_pb2.Shard) -> bool:
        return shard.HasField("nixl") and (self.reaches_remote_peers or self._is_near(shard.nixl))

    async def read(self, source: Source, ranges: Ranges) -> None:
        await self._mappings.keep(source)
        await to_the_end(self._read_into(self._memory, source, ranges))

    async def probe(self, source: Source, span: Span) -> None:
        ranges = Ranges(*np.array([[span.start], [0], [len(span)]]))
        await self._mappings.keep(source)
        await to_the_end(self._read_into(self._scratch, source, ranges))

    def forget(self, owner_id: str) -> None:
        self._mappings.forget(owner_id)
        self._invalidate_when_idle(owner_id)

    def _is_near(self, theirs: transfer_pb2.NixlEndpoint) -> bool:
        """Within a machine, UCX reads from a GPU to a GPU or from host to host, and not across."""
        if theirs.HasField("gpu") != (self._gpu is not None):
            return False
        if self._gpu is None:
            return theirs.ipc_domain == self._ipc_domain
        return machine.pid_domain(theirs.ipc_domain) == machine.pid_domain(self._ipc_domain)

    async def _release_keys(self, owner_id: str) -> None:
        """The first key that UCX unpacks from a GPU holds a mapping of its own."""
        self._invalidate_when_idle(owner_id)
        await asyncio.wrap_future(self._thread.submit(lambda: None))

    def _invalidate_when_idle(self, owner_id: str) -> None:
        # Invalidating a peer would hide the state of its reads, and not stop them.
        if self._reads[owner_id]:
            self._to_forget.add(owner_id)
        else:
            self._to_forget.discard(owner_id)
            self._thread.submit(self._invalidate, owner_id)

    def _register(self, memory: Tensor) -> Any:
        span = memory.data_ptr(), memory.nbytes, self._gpu or 0, ""
        region = self._nixl.nixlRegDList(self._segment(self._gpu), [span])
        self._agent.registerMem(region, self._backends)
        return region

    async def _read_into(self, memory: Tensor, source: Source, ranges: Ranges) -> None:
        owner_id = owner_of(source.lease)
        self._reads[owner_id] += 1
        try:
            if (request := await self._call(self._post, memory, source, ranges)) is not None:
                await self._poll(request)
        finally:
            self._reads -= Counter([owner_id])
            if owner_id in self._to_forget:
                self._invalidate_when_idle(owner_id)

    def _post(self, memory: Tensor, source: Source, ranges: Ranges) -> Any:
        """The request, unless it is over: a read of shared memory takes one trip to the thread."""
        request = self._create_request(memory, source, ranges)
        return None if self._is_over(request, self._agent.postXferReq, "") else request

    async def _poll(self, request: Any) -> None:
        started = (clock := asyncio.get_running_loop().time)()
        while True:
            pause = (clock() - started) / 10
            await asyncio.sleep(min(max(pause, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS))
            if await self._call(self._is_over, request, self._agent.getXferStatus):
                return

    def _is_over(self, request: Any, ask: Callable[..., Any], *args: object) -> bool:
        """Releases a request that has ended, and raises if it failed."""
        status = None
        try:
            status = ask(request, *args)
        finally:
            if status != self._nixl.NIXL_IN_PROG:
                self._thread.submit(self._agent.releaseXferReq, request)
        if status not in (self._nixl.NIXL_IN_PROG, self._nixl.NIXL_SUCCESS):
            raise RuntimeError(f"it ended with {status}")
        return bool(status == self._nixl.NIXL_SUCCESS)

    async def _call(self, function: Callable[..., T], *args: object) -> T:
        try:
            return await asyncio.wrap_future(self._thread.submit(function, *args))
        except BUGS:
            raise
        except Exception as error:  # NIXL's exceptions share no other base
            raise HandoffError(f"a NIXL read failed: {error}") from None

    def _create_request(self, memory: Tensor, source: Source, ranges: Ranges) -> Any:
        names = self._remote_names.setdefault(owner_of(source.lease), {})
        endpoint = source.shard.nixl
        if source.rank not in names:
            names[source.rank] = self._agent.loadRemoteMD(endpoint.metadata)
        their_gpu = endpoint.gpu if endpoint.HasField("gpu") else None
        return self._agent.createXferReq(
            self._nixl.NIXL_READ,
            self._descriptors(memory.data_ptr() + ranges.target, ranges.lengths, self._gpu),
            self._descriptors(endpoint.base_address + ranges.source, ranges.lengths, their_gpu),
            names[source.rank],
            "",
            self._backends,
        )

    def _descriptors(self, addresses: Offsets, lengths: Offsets, gpu: int | None) -> Any:
        table = np.stack([addresses, lengths, np.full_like(lengths, gpu or 0)], axis=1)
        return self._nixl.nixlXferDList(self._segment(gpu), table.astype(np.uint64))

    def _segment(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

    def _invalidate(self, owner_id: str) -> None:
        for name in self._remote_names.pop(owner_id, {}).values():
            # NIXL drops a peer by itself when it sees it disconnect.
            with contextlib.suppress(self._nixl.nixlNotFoundError):
                self._agent.invalidateRemoteMD(name)
