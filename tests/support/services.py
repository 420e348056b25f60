"""Workers served from the test's own event loop, so that a test can look inside them."""

import asyncio
import contextlib
from functools import partial

from splitserve.common.settings import WorkerSettings
from splitserve.common.worker.server import serve_worker
from splitserve.common.worker.worker import Worker
from splitserve.decode_service.service import DecodeService
from splitserve.prefill_service.service import PrefillService
from splitserve.protos.v1.decode_pb2_grpc import add_DecodeServicer_to_server
from splitserve.protos.v1.prefill_pb2_grpc import add_PrefillServicer_to_server

SERVICES = {
    "prefill": (add_PrefillServicer_to_server, PrefillService),
    "decode": (add_DecodeServicer_to_server, DecodeService),
}


@contextlib.asynccontextmanager
async def local_worker(role, model, **settings):
    """Yields the worker and its address."""
    defaults = {"model": str(model), "grpc_port": 0, "kv_cache_gb": 0.01, "peer_timeout": 2}
    worker = await Worker.load(role, WorkerSettings(**defaults | settings))
    add, service = SERVICES[role]
    ready = asyncio.get_running_loop().create_future()
    async with asyncio.TaskGroup() as group:
        services = {role: partial(add, service(worker))}
        serving = group.create_task(serve_worker(worker, services, ready.set_result))
        try:
            yield worker, (await ready).grpc
        finally:
            serving.cancel()


def blocks_held(worker):
    return worker.loop.engine.scheduler.pool.held


async def soon(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
