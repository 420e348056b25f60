"""The one path that every request takes, whichever API it came by.

It is admitted, checked and tokenised, given a decode worker and perhaps a prefill worker and a
lender, and sent to the decode worker alone. The tokens that come back are turned into text.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from splitserve.common.errors import OverloadedError, UnknownModelError
from splitserve.common.sampling.params import Limits, SamplingParams
from splitserve.protos.v1.inference_pb2 import GenerateResponse
from splitserve.router.errors import DeadlineError
from splitserve.router.fleet import Fleet
from splitserve.router.placement import Order, place
from splitserve.router.request import Request, prepare
from splitserve.router.routing.hashes import BlockHashes
from splitserve.router.transcript import Transcript


class Router:
    def __init__(self, fleets: list[Fleet], max_requests: int) -> None:
        """The first fleet gets the requests that name no model."""
        self.fleets = fleets
        self._max_requests = max_requests
        self._open_requests = 0

    def fleet(self, model: str | None) -> Fleet:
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
            async with aclosing(place(order, fleet)) as stream:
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


async def _write_order(request: Request, fleet: Fleet) -> Order:
    roster, started = fleet.roster, time.monotonic()
    if roster.limits is None:
        raise fleet.unavailable()

    def work(limits: Limits) -> tuple[list[int], SamplingParams, BlockHashes]:
        prompt, params = prepare(request, fleet.model, limits)
        blocks = BlockHashes(prompt, roster.fingerprint, request.cache_salt)
        for size in {member.profile.block_size for member in roster.replicas}:
            blocks.reusable(size)  # here, where a long prompt holds up no stream
        return prompt, params, blocks

    try:
        async with asyncio.timeout(request.timeout):
            prompt, params, blocks = await asyncio.to_thread(work, roster.limits)
    except TimeoutError:
        raise DeadlineError from None
    deadline = None if request.timeout is None else started + request.timeout
    return Order(secrets.token_hex(12), request, prompt, params, blocks, deadline)
