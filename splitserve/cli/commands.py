"""What each command runs. Imports are late, so that a process loads only what it is."""

import gc
import os
import pkgutil

from splitserve.common.base.addresses import Endpoints, listen
from splitserve.common.base.resources import return_freed_memory
from splitserve.common.base.signals import run_until_signalled
from splitserve.common.config.settings import (
    EncoderSettings,
    RankSettings,
    Role,
    ServiceSettings,
    Settings,
    WorkerSettings,
)
from splitserve.common.rpc.channels import secure_services
from splitserve.common.telemetry.logs import configure_logging
from splitserve.doctor.settings import DoctorSettings
from splitserve.dynamo.settings import DynamoSettings
from splitserve.plan import PlanSettings, describe_handoff
from splitserve.router.core.settings import RouterSettings
from splitserve.sizing.settings import SizeSettings
from splitserve.supervisor.lifeline import lifeline
from splitserve.supervisor.node import running_node
from splitserve.supervisor.settings import StackSettings

_ALLOCATIONS_PER_COLLECTION = 20_000


def up(settings: StackSettings) -> None:
    from splitserve.supervisor.up import up

    _begin("up", settings)
    run_until_signalled(up(settings))


def router(settings: RouterSettings) -> None:
    from splitserve.router.service import serve

    _begin("router", settings)
    run_until_signalled(serve(settings, _on_ready))


def worker(role: Role, settings: WorkerSettings) -> None:
    _begin(role, settings)
    if settings.node_rank == 0:
        listen(settings.host, settings.grpc_port, "--grpc-port").close()  # before the long load
        if settings.metrics_port:
            listen(settings.host, settings.metrics_port, "--metrics-port").close()
    if settings.profile_dir:
        from splitserve.common.runner.phases import check_writable

        check_writable(settings.profile_dir)
    run_until_signalled(_run_node(role, settings))


def encoder(settings: EncoderSettings) -> None:
    from splitserve.encode_service.service import serve

    _begin("encode", settings)
    listen(settings.host, settings.grpc_port, "--grpc-port").close()  # before the load
    run_until_signalled(serve(settings, _on_ready))


def rank(settings: RankSettings) -> None:
    _begin(f"{settings.role}.{settings.rank}", settings)
    run_until_signalled(
        _run_rank(settings.role, settings, settings.rank, settings.rendezvous_token)
    )


def plan(settings: PlanSettings) -> None:
    print(describe_handoff(settings))


def dynamo(settings: DynamoSettings) -> None:
    from splitserve.dynamo.run import run_under_dynamo

    if settings.node_rank:  # node 0 speaks for the worker
        return worker(settings.worker_role, settings.worker)
    _begin("dynamo", settings)
    return run_until_signalled(run_under_dynamo(settings))


def doctor(settings: DoctorSettings) -> None:
    from splitserve.doctor.report import report

    configure_logging("doctor", "warning")
    secure_services(settings)
    run_until_signalled(report(settings))


def size(settings: SizeSettings) -> None:
    from splitserve.sizing.search import size_fleet

    size_fleet(settings)


def benchmark(function: str, settings: Settings) -> None:
    """`function` is a module and a name, as in `bench.host:measure_host_time`."""
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # or it remarks on each new process
    configure_logging("bench", "info")
    if work := pkgutil.resolve_name(f"splitserve.{function}")(settings):
        run_until_signalled(work)


def _begin(process: str, settings: ServiceSettings) -> None:
    configure_logging(process, settings.log_level, settings.log_format)
    secure_services(settings)


async def _run_node(role: Role, settings: WorkerSettings) -> None:
    async with running_node(role, settings) as node:
        await _run_rank(role, node.settings, node.first_rank, node.rendezvous_token)


async def _run_rank(
    role: Role, settings: WorkerSettings, rank: int, rendezvous_token: str | None
) -> None:
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # or it warns of hosts without names
    gc.disable()  # collections would take a quarter of the time that importing torch does
    # Only now, so that all the ranks of a node import torch side by side.
    from splitserve.common.worker.server import run_rank
    from splitserve.decode_service.service import DecodeService
    from splitserve.prefill_service.service import PrefillService

    gc.freeze()
    gc.enable()
    # Every worker serves both, so that its role can change.
    services = [PrefillService.of, DecodeService.of]
    await run_rank(role, settings, rank, rendezvous_token, services, _on_ready)


def _on_ready(endpoints: Endpoints) -> None:
    # Imports leave enough objects to make each full collection a pause in every stream.
    gc.freeze()
    # A step's short-lived objects would reach the default threshold, and be promoted.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    return_freed_memory()
    lifeline.report_ready(endpoints)
