"""What each command runs. Imports are late, so that a process loads only what it is."""

import asyncio
import contextlib
import gc
import signal
from collections.abc import Coroutine
from typing import Any

import uvloop

from splitserve.bench.settings import PeersSettings
from splitserve.common.rpc.addresses import Endpoints, listen
from splitserve.common.settings import (
    RankSettings,
    Role,
    RouterSettings,
    StackSettings,
    WorkerSettings,
)
from splitserve.common.telemetry.logs import configure_logging
from splitserve.plan import PlanSettings, describe_handoff
from splitserve.supervisor.lifeline import lifeline
from splitserve.supervisor.node import running_node


def up(settings: StackSettings) -> None:
    from splitserve.supervisor.up import up

    configure_logging("up", settings.log_level)
    _run_until_signalled(up(settings))


def router(settings: RouterSettings) -> None:
    from splitserve.router.service import serve

    configure_logging("router", settings.log_level)
    _run_until_signalled(serve(settings, _on_ready))


def worker(role: Role, settings: WorkerSettings) -> None:
    configure_logging(role, settings.log_level)
    if settings.node_rank == 0:
        listen(settings.host, settings.grpc_port, "--grpc-port").close()  # before the long load
    _run_until_signalled(_run_node(role, settings))


def rank(settings: RankSettings) -> None:
    configure_logging(f"{settings.role}.{settings.rank}", settings.log_level)
    from splitserve.common.worker.follower import follow

    _run_until_signalled(follow(settings))


def plan(settings: PlanSettings) -> None:
    print(describe_handoff(settings))


def bench_peers(settings: PeersSettings) -> None:
    from splitserve.bench.peers import compare

    configure_logging("bench", "info")
    _run_until_signalled(compare(settings))


async def _run_node(role: Role, settings: WorkerSettings) -> None:
    async with running_node(role, settings) as node:
        # Only now, so that all the ranks import torch side by side.
        from splitserve.common.worker.follower import follow
        from splitserve.common.worker.server import serve_worker
        from splitserve.common.worker.worker import running_worker
        from splitserve.decode_service import service as decode
        from splitserve.prefill_service import service as prefill

        if node.follower is not None:
            await follow(node.follower)
            return
        async with running_worker(role, node.settings, node.listener) as worker:
            services = prefill.services if role == "prefill" else decode.services
            await serve_worker(worker, services(worker), _on_ready)


def _on_ready(endpoints: Endpoints) -> None:
    # Imports leave enough objects to make each full collection a pause in every stream.
    gc.freeze()
    lifeline.report_ready(endpoints)


def _run_until_signalled(service: Coroutine[Any, Any, None]) -> None:
    # Not `uvloop.run`, whose clean-up waits for threads and for reads that cannot be cancelled.
    loop = uvloop.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(service)
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        loop.run_until_complete(task)
