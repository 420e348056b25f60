"""A router and its one worker, on one event loop."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import cast

from splitserve.client.record import Record
from splitserve.client.requests import Call
from splitserve.common.base.errors import UnavailableError
from splitserve.common.base.tasks import alongside
from splitserve.common.config.settings import WorkerSettings
from splitserve.common.wire.catalog import PAUSE
from splitserve.common.worker.rank import running_rank
from splitserve.common.worker.worker import Worker
from splitserve.offline.backend import LocalBackend
from splitserve.protos.v1.inference_pb2 import DetokenizeRequest, GenerateRequest, TokenizeRequest
from splitserve.protos.v1.worker_pb2 import ControlRequest
from splitserve.router.api.grpc import read_request, render
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.errors import DeadlineError
from splitserve.router.core.settings import ServingSettings
from splitserve.router.pipeline import adapter_names, orders
from splitserve.router.pipeline.router import Router
from splitserve.router.text.served_model import ServedModel
from splitserve.supervisor.node import running_node

Weights = str | os.PathLike[str] | list[str]  # a checkpoint, or the addresses of offers

_NO_LIMIT = 2**31 - 1


class LocalEngine:
    def __init__(self, worker: Worker, model: ServedModel, places: int) -> None:
        self.worker = worker
        self.tokenizer = model.tokenizer
        self.places = places
        self._backend = LocalBackend(model, worker)
        self._router = Router([self._backend], _NO_LIMIT)
        self._places = asyncio.Semaphore(places)

    async def generate(self, call: Call, record: Record) -> None:
        request = read_request(call.request)
        self._check_awake()
        try:
            async with asyncio.timeout(call.timeout), self._places:
                record.mark("admitted")
                async with aclosing(self._router.generate(request)) as updates:
                    async for update in updates:
                        record.add(render(update))
        except TimeoutError:
            raise DeadlineError from None

    def _check_awake(self) -> None:
        """Or a caller with one thread would wait forever."""
        if self.worker.lifecycle.is_suspended:
            raise UnavailableError("the engine is suspended. Call resume() first")
        if self._backend.catalog.hold is not None:
            raise UnavailableError("the engine is paused. Call resume() first")

    async def update_weights(self, source: Weights, mode: str) -> str:
        where = source if isinstance(source, list) else os.fspath(source)
        return await orders.update_weights(self._backend, where, mode)

    async def pause(self, mode: str) -> None:
        await orders.set_hold(self._backend, PAUSE, mode)

    async def reset_prefix_cache(self) -> None:
        await self.worker.lifecycle.control(ControlRequest(reset_prefix_cache=True))

    async def try_adapters(self) -> None:
        await adapter_names.try_fixed_adapters(self._router.fleet(None))

    async def load_adapter(self, name: str, path: str, replaces: bool) -> None:
        self._check_awake()
        fleets = self._router.fleets
        await adapter_names.load_adapter(fleets, fleets[0], name, path, replaces)

    async def unload_adapter(self, name: str) -> None:
        await adapter_names.unload_adapter(self._router.fleets, name)

    async def suspend(self) -> None:
        await self.worker.lifecycle.control(ControlRequest(suspend=True))

    async def resume(self) -> None:
        await self.worker.lifecycle.control(ControlRequest(resume=True))
        await orders.set_hold(self._backend, PAUSE, None)

    async def tokenize(self, request: TokenizeRequest) -> list[int]:
        given: str | Conversation = request.prompt
        if request.HasField("chat"):
            given = cast(Conversation, read_request(GenerateRequest(chat=request.chat)).input)
        special = request.add_special_tokens if request.HasField("add_special_tokens") else None
        return list((await self._router.tokenize(None, given, special)).token_ids)

    async def detokenize(self, request: DetokenizeRequest) -> str:
        return await self._router.detokenize(None, request.token_ids, "token_ids")


@asynccontextmanager
async def running_engine(
    settings: WorkerSettings, serving: ServingSettings
) -> AsyncIterator[LocalEngine]:
    """Interrupts the block if a step fails or a rank is lost."""
    model = await asyncio.to_thread(ServedModel.load, serving)
    # Where a server would refuse a request, it waits here for a place instead.
    unlimited = settings.model_copy(update={"max_queue": _NO_LIMIT // 2})
    unlimited = unlimited.with_adapter_slots(serving.lora)
    async with (
        running_node("decode", unlimited) as node,
        running_rank("decode", node.settings, node.first_rank, node.rendezvous_token) as rank,
    ):
        worker = Worker(rank)
        await worker.replica.exchange_shards(0)  # the others wait for a port, and never dial it
        async with alongside(*worker.background_work()):
            places = worker.loop.info.config.max_running + settings.max_queue
            await (engine := LocalEngine(worker, model, places)).try_adapters()
            yield engine
