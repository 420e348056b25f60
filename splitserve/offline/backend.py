"""A worker in this process, as the router's `Backend`."""

import asyncio
import math
from collections.abc import AsyncGenerator

from splitserve.common.sampling.params import Limits
from splitserve.common.wire.adapter_catalog import AdapterCatalog
from splitserve.common.worker.worker import Worker
from splitserve.decode_service.service import DecodeService
from splitserve.protos.v1.decode_pb2 import DecodeResponse, SteerRequest
from splitserve.router.pipeline.dispatch_request import DispatchRequest
from splitserve.router.text.served_model import ServedModel


class LocalBackend:
    def __init__(self, model: ServedModel, worker: Worker) -> None:
        self.model = model
        self.catalog = AdapterCatalog()
        self._limits = worker.loop.info.limits
        self._service = DecodeService.of(worker)

    async def share_catalog(self) -> None:
        """There is no other router."""

    def limits(self) -> Limits:
        return self._limits

    def capacity(self) -> float:
        return math.inf  # the scheduler is at hand, and refuses for itself

    def generate(self, dispatch: DispatchRequest) -> "_LocalStream":
        return _LocalStream(self._service, dispatch)


class _LocalStream:
    def __init__(self, service: DecodeService, dispatch: DispatchRequest) -> None:
        self._service = service
        self._dispatch = dispatch
        self._dismissed = set[int]()

    def dismiss(self, choice: int) -> None:
        self._dismissed.add(choice)
        self._service.steer(SteerRequest(call_id=self._dispatch.id, dismissed=[choice]))

    async def responses(self) -> AsyncGenerator[DecodeResponse, None]:
        request = self._dispatch.message()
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
                if response.prompt_logprobs or response.choice not in self._dismissed:
                    yield response
        finally:
            decoding.cancel()
            await asyncio.wait([decoding])
