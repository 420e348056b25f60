"""Starts and stops a whole stack."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

from splitserve.common.base.addresses import Endpoints, listen
from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import available_cores
from splitserve.common.base.tasks import alongside
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.identity import weights_digest
from splitserve.common.device.cuda_driver import count_gpus
from splitserve.common.scheduler.sizing import check_cache_fits, check_side, context_length
from splitserve.common.spec.registry import read_spec
from splitserve.common.spec.towers import require_vision
from splitserve.common.speculation.methods import layouts_with_draft, locate_draft
from splitserve.router.core.callers import Callers
from splitserve.router.http.access import client_access
from splitserve.router.text.served_model import ServedModel
from splitserve.supervisor.child import Child, spawn_on_standby
from splitserve.supervisor.gpus import deal_gpus, fit_to_gpus
from splitserve.supervisor.keeper import keep_running
from splitserve.supervisor.plan import plan_router, plan_workers
from splitserve.supervisor.settings import StackSettings

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Stack:
    endpoints: Endpoints
    can_chat: bool
    router: Child
    worker_addresses: list[str]  # in the order of `plan_workers`


@asynccontextmanager
async def running_stack(settings: StackSettings) -> AsyncIterator[Stack]:
    """Workers that exit are started again for as long as the block lasts."""
    gpus = 0 if settings.wants_cpu else count_gpus()
    settings = fit_to_gpus(settings, gpus)
    async with AsyncExitStack() as running:
        # It needs the workers' addresses, and has its imports done by the time that they are known.
        router = await running.enter_async_context(
            spawn_on_standby("router", "splitserve.router.service")
        )
        settings, folder, can_chat = await asyncio.to_thread(_check_and_download, settings)
        plans = deal_gpus(plan_workers(settings, folder, available_cores()), gpus)
        logger.info("Starting %d prefill and %d decode workers", settings.prefill, settings.decode)
        pending = {asyncio.Future[str](): plan for plan in plans}
        async with alongside(*(keep_running(*plan, address) for address, plan in pending.items())):
            addresses = [await address for address in pending]
            async with running.pop_all():  # so that it stops before the workers do
                router.begin(plan_router(settings, folder, addresses))
                yield Stack(await router.ready(), can_chat, router, addresses)


def _check_and_download(settings: StackSettings) -> tuple[StackSettings, str, bool]:
    """Finds what it can of the reasons not to start, before the slow parts."""
    if settings.http_port == settings.grpc_port != 0:
        raise StartupError(
            f"--http-port and --grpc-port are both {settings.http_port}. Change one."
        )
    client_access(settings, Callers(settings))
    listen(settings.host, settings.http_port, "--http-port").close()
    listen(settings.host, settings.grpc_port, "--grpc-port").close()
    checkpoint = Checkpoint.locate(settings.model, settings.revision)
    spec, folder = read_spec(checkpoint.read_json("config.json")), str(checkpoint.folder)
    context_length(settings, spec)
    checkpoints, draft = [checkpoint], locate_draft(settings, checkpoint, spec)
    if draft and draft.checkpoint:
        checkpoints.append(draft.checkpoint)
        # By its folder, so that every process gets the same commit.
        pinned = f"{draft.method}:{draft.checkpoint.folder}"
        settings = settings.model_copy(update={"speculate": pinned})
    for role, worker in plan_workers(settings, folder, available_cores()):
        if role == "encode":
            require_vision(checkpoint, settings.language_model_only)
        else:
            check_side(settings, role, spec)
            check_cache_fits(worker, layouts_with_draft(worker, spec, draft))
    model = ServedModel.load(settings.model_copy(update={"model": folder, "revision": None}))
    if settings.load_format != "random":
        for files in checkpoints:
            weights_digest(files.weight_files())  # once here, and remembered for the workers
    return settings, folder, model.chat_template is not None
