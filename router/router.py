"""The one path that every request takes, whichever API it came by.

It is admitted, checked and tokenised, given a decode worker and perhaps a prefill worker and a
lender, and sent to the decode worker alone. The tokens that come back are turned into text.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Generic, TypeVar

from splitserve.common.errors import OverloadedError, UnknownModelError
from splitserve.protos.v1.inference_pb2 import GenerateResponse
from splitserve.router.errors import DeadlineError
from splitserve.router.order import Backend, Order
from splitserve.router.request import Request, prepare
from splitserve.router.transcript import Transcript

B = TypeVar("B", bound=Backend)


class Router(Generic[B]):
    def __init__(self, fleets: list[B], max_requests: int) -> None:
        """The first fleet gets the requests that name no model."""
        self.fleets = fleets
        self._max_requests = max_requests
        self._open_requests = 0

    def fleet(self, model: str | None) -> B:
        for fleet in self.fleets:
            if not model or model == fleet.model.name:
                return fleet
        names = " or ".join(repr(fleet.model.name) for fleet in self.fleets)
        raise UnknownModelError(f"model: {model!r:.200} is not served here. Use {names}.")

    async def generate(self, request: Request) -> AsyncGenerator[GenerateResponse, None]:
        """Ends with a finish reason or raises. Closing the generator cancels the work."""
        received_at, fleet = time.perf_counter(), self.fleet(request.model)
        with self._admitted():
            order = await _write_order(request, fleet)
            transcript = Transcript(
                order.id,
                fleet.model.tokenizer,
                len(order.prompt),
                order.params,
                request.stop,
                received_at,
            )
            async with aclosing(fleet.generate(order)) as stream:
                async for decoded in stream:
                    if (response := transcript.extend(decoded)).finish_reason:
                        break
                    yield response
        # Only now, so that a client's next request does not meet the load of this one.
        yield response

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        if self._open_requests >= self._max_requests:
            raise OverloadedError(
                f"the router is full: {self._open_requests} requests (--max-requests)"
            )
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1


async def _write_order(request: Request, backend: Backend) -> Order:
    limits, started = backend.limits(), time.monotonic()
    try:
        async with asyncio.timeout(request.timeout):
            prompt, params = await asyncio.to_thread(prepare, request, backend.model, limits)
    except TimeoutError:
        raise DeadlineError from None
    return Order(
        secrets.token_hex(12),
        prompt,
        params,
        cache_salt=request.cache_salt,
        priority=request.priority,
        deadline=None if request.timeout is None else started + request.timeout,
        open_ended="max_tokens" not in request.sampling,
    )
