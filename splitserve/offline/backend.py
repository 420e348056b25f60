"""A worker in this process, as the router's `Backend`."""

import asyncio
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing

from splitserve.common.base.errors import RecalledError
from splitserve.common.engine.gate import Gate
from splitserve.common.engine.info import EngineInfo
from splitserve.common.sampling.params import Limits
from splitserve.common.worker.worker import Worker
from splitserve.decode_service.service import DecodeService
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse, SteerRequest
from splitserve.router.pipeline.dispatch_request import DispatchRequest
from splitserve.router.pipeline.progress import ReplyProgress
from splitserve.router.routing.types import ReplicaProfile
from splitserve.router.text.served_model import ServedModel


class LocalBackend:
    def __init__(self, model: ServedModel, worker: Worker) -> None:
        self.model = model
        self.catalog = worker.orders.catalog
        self.staging = worker.orders.staging
        self._orders = worker.orders
        self._info = worker.loop.info
        self._service = DecodeService.of(worker)

    async def share_catalog(self) -> None:
        """There is no other router."""

    async def settle(self, order: str) -> str:
        await self._orders.settled()
        return f"the engine {why}" if (why := self._orders.problems.get(order)) else ""

    def decodes_with(self, fingerprint: bytes) -> bool:
        return self._info.identity.fingerprint == fingerprint

    def limits(self) -> Limits:
        return self._info.limits

    def capacity(self) -> float:
        return math.inf  # the scheduler is at hand, and refuses for itself

    def generate(self, dispatch: DispatchRequest) -> "_LocalStream":
        return _LocalStream(self._service, dispatch, self._orders.gate, self._info)


class _LocalStream:
    def __init__(
        self, service: DecodeService, dispatch: DispatchRequest, gate: Gate, info: EngineInfo
    ) -> None:
        self._service = service
        self._dispatch = dispatch
        self._gate = gate
        self._info = info
        self._progress = ReplyProgress(dispatch)

    def dismiss(self, choice: int) -> None:
        self._progress.outputs.pop(choice, None)
        self._service.steer(SteerRequest(call_id=self._dispatch.id, dismissed=[choice]))

    async def responses(self) -> AsyncGenerator[DecodeResponse, None]:
        progress = self._progress
        while progress.outputs:
            await self._gate.opened()
            length, weights = self._info.limits.max_length, self._info.identity.fingerprint
            call = progress.next_call(ReplicaProfile("decode", 0, length, 0, (), weights=weights))
            try:
                async with aclosing(self._attempt(call)) as responses:
                    async for response in responses:
                        if progress.record(response):
                            yield response
                return
            except RecalledError:
                progress.is_recalled |= progress.has_answered

    async def _attempt(self, request: DecodeRequest) -> AsyncGenerator[DecodeResponse, None]:
        request.call_id = self._dispatch.id
        has_news = asyncio.Event()
        mailbox = asyncio.Queue[DecodeResponse | Exception | None](1)

        async def decode() -> None:
            try:
                async with self._service.decoding(request, has_news.set) as messages:
                    for message in messages:
                        if message is None:
                            has_news.clear()
                            await has_news.wait()
                        else:
                            await mailbox.put(message)
            except Exception as error:
                await mailbox.put(error)
            else:
                await mailbox.put(None)

        decoding = asyncio.create_task(decode())
        try:
            while (response := await mailbox.get()) is not None:
                if isinstance(response, Exception):
                    raise response
                yield response
        finally:
            decoding.cancel()
            await asyncio.wait([decoding])
