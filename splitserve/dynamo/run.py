"""Starts an ordinary worker as a child, and stands between it and Dynamo.

Two processes, so that Dynamo's runtime and its threads share no interpreter with the engine.
"""

import asyncio
import math
import os
import tempfile
from pathlib import Path
from typing import NoReturn

from splitserve.common.base.addresses import numeric_host
from splitserve.common.base.errors import FatalError
from splitserve.common.base.extras import require_extra
from splitserve.common.base.signals import draining_on_sigterm
from splitserve.common.base.tasks import alongside
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.rpc.channels import connect
from splitserve.common.spec.registry import read_spec
from splitserve.dynamo.relay import Replica
from splitserve.dynamo.settings import DynamoSettings
from splitserve.protos.v1.worker_pb2 import DescribeRequest
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from splitserve.router.core.settings import ServingSettings
from splitserve.router.text.served_model import ServedModel
from splitserve.supervisor.child import Child, spawn

_HOST_VARIABLES = (
    "DYN_TCP_RPC_HOST",
    "DYN_TCP_RESPONSE_STREAM_HOST",
    "DYN_EVENT_PLANE_HOST",
    "DYN_SYSTEM_HOST",
)
_ANSWER_SECONDS = 60
_SHUTDOWN_SECONDS = 15


async def run_under_dynamo(settings: DynamoSettings) -> None:
    require_extra("dynamo", "`splitserve dynamo`")
    name = settings.served_model_name or settings.model
    checkpoint = await asyncio.to_thread(Checkpoint.locate, settings.model, settings.revision)
    read_spec(checkpoint.read_json("config.json"))  # refuses what it can before the download
    # The folder, or Dynamo would download the model again, and at another commit.
    settings = settings.model_copy(update={"model": str(checkpoint.folder), "revision": None})
    model = ServedModel.load(
        ServingSettings(
            model=settings.model, served_model_name=name, chat_template=settings.chat_template
        )
    )
    if checkpoint.hub_id and settings.load_format != "random":
        await asyncio.to_thread(checkpoint.weight_files)
    # Dynamo's publisher runs in this process. It hashes tokens and salts, and passes on neither.
    with tempfile.TemporaryDirectory(prefix="splitserve-") as private:
        if not (settings.kv_events_dir or settings.spreads_replicas):
            settings = settings.model_copy(update={"kv_events_dir": Path(private)})
        await _relay(settings, model)


async def _relay(settings: DynamoSettings, model: ServedModel) -> None:
    async with spawn(settings.worker_role, settings.worker) as child:
        first = await _connect((await child.ready()).grpc)
        replicas = [first, *[await _connect(address) for address in first.info.replica_addresses]]
        for variable in _HOST_VARIABLES:
            os.environ.setdefault(variable, numeric_host(settings.host))
        # Dynamo ends the process when this has passed, so the drain must fit in it.
        limit = math.ceil(settings.drain_timeout) + _SHUTDOWN_SECONDS
        os.environ.setdefault("DYN_WORKER_GRACEFUL_SHUTDOWN_TIMEOUT", str(limit))
        from splitserve.dynamo.backend import serve  # it needs the extra

        # Dynamo's runtime gets the signal too. It leaves discovery, drains, and returns.
        with draining_on_sigterm(lambda: None):
            async with alongside(_fail_on_exit(child)):
                await serve(settings, model, replicas)


async def _connect(address: str) -> Replica:
    channel = connect(address)
    info = await WorkerStub(channel).Describe(DescribeRequest(), timeout=_ANSWER_SECONDS)
    return Replica(address, channel, info)


async def _fail_on_exit(child: Child) -> NoReturn:
    raise FatalError(f"{await child.exited()}.")
