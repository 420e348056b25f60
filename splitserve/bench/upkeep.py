"""`splitserve bench upkeep`: a real router's CPU time and memory, by the size of its fleet.

The workers are simulated, each at an address of its own. Every second each reports, and stores and
evicts some blocks.
"""

import asyncio
import itertools
import logging
import random
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import msgspec
import psutil

from splitserve.bench.settings import UpkeepSettings
from splitserve.common.base.errors import FatalError
from splitserve.common.cache.events import BlockRemoved, BlockStored, KVEventBatch
from splitserve.common.rpc.channels import grpc_server
from splitserve.common.rpc.status import Context
from splitserve.common.wire.handshake import VERSIONS
from splitserve.common.wire.messages import versions_to_proto
from splitserve.decode_service.feed import Feeds
from splitserve.figures import table
from splitserve.load.serve import run_load
from splitserve.load.settings import ServeSettings
from splitserve.load.workload import plan_load
from splitserve.protos.v1 import cache_pb2, cache_pb2_grpc, decode_pb2, decode_pb2_grpc, worker_pb2
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH
from splitserve.protos.v1.worker_pb2_grpc import WorkerServicer
from splitserve.router.core.settings import RouterSettings
from splitserve.supervisor.child import spawn

logger = logging.getLogger(__name__)

_BLOCKS_PER_SECOND = 32
_SETTLING_SECONDS = 8
_COLUMNS = ["Workers", "Without requests, cores", "With them", "Memory, MB", "Reports a second"]


class _Worker(WorkerServicer, cache_pb2_grpc.CacheServicer, decode_pb2_grpc.DecodeServicer):
    def __init__(self, number: int) -> None:
        role = worker_pb2.ROLE_DECODE if number % 2 else worker_pb2.ROLE_PREFILL
        self.reports = 0
        self._feeds = Feeds()
        self._info = worker_pb2.DescribeResponse(
            id=f"simulated-{number}",
            role=role,
            first_role=role,
            model=worker_pb2.ServedModel(vocab_size=256, max_model_len=2**20, pool_tokens=2**20),
            versions=versions_to_proto(VERSIONS),
            layout=worker_pb2.WorkerLayout(block_size=16),
            groups=[worker_pb2.CacheGroup(kind="full_attention", paged=True, blocks_total=2**16)],
            max_requests=1024,
        )

    async def _refuse(self, request: object, context: Context) -> None:
        raise NotImplementedError

    Control = Profile = MergeCatalog = StageWeights = _refuse  # type: ignore[assignment]
    Lend = Steer = Transcript = _refuse  # type: ignore[assignment]

    async def Describe(self, request: object, context: Context) -> worker_pb2.DescribeResponse:
        self.reports += 1
        return self._info

    async def Snapshot(
        self, request: object, context: Context
    ) -> AsyncIterator[cache_pb2.SnapshotResponse]:
        yield cache_pb2.SnapshotResponse(worker_id=self._info.id, next_event=self._info.next_event)

    async def Watch(
        self, request: object, context: Context
    ) -> AsyncIterator[cache_pb2.WatchResponse]:
        hashes: list[int] = []
        await asyncio.sleep(random.random())
        while True:
            old, hashes = hashes, [random.getrandbits(64) for _ in range(_BLOCKS_PER_SECOND)]
            batch = KVEventBatch(0, [BlockRemoved(old), BlockStored(hashes, None, [], 16)])
            first, self._info.next_event = self._info.next_event, self._info.next_event + 1
            yield cache_pb2.WatchResponse(
                first_event=first, batches=[msgspec.msgpack.encode(batch)]
            )
            await asyncio.sleep(1)

    async def Feed(self, requests: object, context: Context) -> None:  # type: ignore[override]
        await self._feeds.serve(context)

    async def Decode(self, request: decode_pb2.DecodeRequest, context: Context) -> None:  # type: ignore[override]
        reply = decode_pb2.DecodeResponse(token_ids=[100], finish_reason=FINISH_REASON_LENGTH)
        with self._feeds.outlet(request) as outlet:
            await outlet.send(iter([reply]))


async def measure_upkeep(settings: UpkeepSettings) -> None:
    figures = [await _measure(settings, count) for count in settings.workers]
    ratios = (f"{last / first:.1f}x" for first, last in zip(figures[0], figures[-1], strict=True))
    rows = [[n, f"{a:.3f}", f"{b:.3f}", f"{c:.0f}", f"{d:.0f}"] for n, a, b, c, d in figures]
    print(f"\n{settings.rate:g} requests a second.\n")
    print(table(_COLUMNS, [*rows, list(ratios)]))


async def _measure(settings: UpkeepSettings, count: int) -> tuple[float, ...]:
    logger.info("Workers: %d", count)
    workers = list(map(_Worker, range(count)))
    async with AsyncExitStack() as stack:
        servers = [
            await stack.enter_async_context(grpc_server("127.0.0.1", 0, [w])) for w in workers
        ]
        addresses = tuple(f"127.0.0.1:{server.port}" for server in servers)
        router_settings = RouterSettings(
            **settings.model_dump(include={"model", "revision"}),
            prefill_workers=addresses[::2],
            decode_workers=addresses[1::2],
            first_token_limit=1,
            switch_roles="never",
            peer_timeout=60,  # the workers share one busy loop
            http_port=0,
            grpc_port=0,
            log_level="error",
        )
        router = await stack.enter_async_context(spawn("router", router_settings))
        url, process = str((await router.ready()).http), psutil.Process(router.process.pid)
        load = ServeSettings(
            url=url,
            rate=settings.rate,
            requests=int(settings.rate * settings.seconds) or 1,
            output_tokens=1,
            vocab_size=256,
        )

        def reading() -> tuple[float, float, int]:
            return time.monotonic(), sum(process.cpu_times()[:2]), sum(w.reports for w in workers)

        await asyncio.sleep(_SETTLING_SECONDS)
        readings = [reading()]
        await asyncio.sleep(settings.seconds)
        readings.append(reading())
        observations, _ = await run_load(load, plan_load(load), progress=False)
        readings.append(reading())
        if errors := [seen.error for seen in observations if seen.error]:
            raise FatalError(f"a request failed: {errors[0]}")
        cores = [(b[1] - a[1]) / (b[0] - a[0]) for a, b in itertools.pairwise(readings)]
        reports = (readings[-1][2] - readings[0][2]) / (readings[-1][0] - readings[0][0])
        return count, *cores, process.memory_info().rss / 1e6, reports
