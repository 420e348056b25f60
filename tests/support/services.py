"""Workers served from the test's own event loop, so that a test can look inside them."""

import asyncio
import contextlib

from splitserve.common.config.settings import WorkerSettings
from splitserve.common.worker.rank import running_rank
from splitserve.common.worker.server import serve_worker
from splitserve.common.worker.worker import Worker
from splitserve.decode_service.service import DecodeService
from splitserve.prefill_service.service import PrefillService

SERVICES = [PrefillService.of, DecodeService.of]


@contextlib.asynccontextmanager
async def local_worker(role, model, **settings):
    """Yields the worker and its address."""
    defaults = {
        "model": str(model),
        "grpc_port": 0,
        "kv_cache_gb": 0.01,
        "peer_timeout": 2,
        "device": "cpu",
    }
    ready = asyncio.get_running_loop().create_future()
    async with (
        running_rank(role, WorkerSettings(**defaults | settings), 0) as rank,
        asyncio.TaskGroup() as group,
    ):
        worker = Worker(rank)
        serving = group.create_task(serve_worker(worker, SERVICES, ready.set_result))
        try:
            yield worker, (await ready).grpc
        finally:
            serving.cancel()


def blocks_held(worker):
    return worker.loop.stats().pools[0].held


async def soon(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
