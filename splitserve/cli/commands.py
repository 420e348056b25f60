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
from splitserve.common.settings import RouterSettings, StackSettings, WorkerSettings
from splitserve.common.telemetry.logs import configure_logging
from splitserve.supervisor.lifeline import lifeline


def up(settings: StackSettings) -> None:
    from splitserve.supervisor.up import up

    configure_logging("up", settings.log_level)
    _run_until_signalled(up(settings))


def router(settings: RouterSettings) -> None:
    from splitserve.router.service import serve

    configure_logging("router", settings.log_level)
    _run_until_signalled(serve(settings, _on_ready))


def prefill(settings: WorkerSettings) -> None:
    _prepare_worker("prefill", settings)
    from splitserve.prefill_service.service import serve

    _run_until_signalled(serve(settings, _on_ready))


def decode(settings: WorkerSettings) -> None:
    _prepare_worker("decode", settings)
    from splitserve.decode_service.service import serve

    _run_until_signalled(serve(settings, _on_ready))


def bench_peers(settings: PeersSettings) -> None:
    from splitserve.bench.peers import compare

    configure_logging("bench", "info")
    _run_until_signalled(compare(settings))


def _prepare_worker(role: str, settings: WorkerSettings) -> None:
    configure_logging(role, settings.log_level)
    listen(settings.host, settings.grpc_port, "--grpc-port").close()  # before the long load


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
