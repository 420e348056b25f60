"""The one path that every request takes, whichever API it came by.

It is admitted, checked and tokenised. Each of its prompts is dispatched to the model's
workers, and the tokens that come back are turned into events.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import AbstractContextManager, aclosing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Generic, TypeVar

from splitserve.common.base.errors import (
    InvalidRequestError,
    OverloadedError,
    UnavailableError,
    UnknownModelError,
)
from splitserve.common.base.shares import Share, has_room
from splitserve.common.rpc.channels import MAX_MESSAGE_BYTES, MAX_MESSAGE_BYTES_WITH_IMAGES
from splitserve.common.sampling.params import Limits
from splitserve.protos.v1.decode_pb2 import Grammar
from splitserve.protos.v1.inference_pb2 import TokenizeResponse
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.errors import DeadlineError
from splitserve.router.core.events import ReplyUpdate
from splitserve.router.core.request import Request, size_of
from splitserve.router.core.settings import NextTurnPrefill, RequestLog
from splitserve.router.core.tenants import OPERATOR, Tenant
from splitserve.router.grammar.checker import GrammarChecker
from splitserve.router.pipeline.adapter_names import adapter_names, adapter_of, check_names_differ
from splitserve.router.pipeline.dispatch_request import Backend, DispatchRequest, TranscriptRef
from splitserve.router.pipeline.media import HeldImages, fetch_images, images_in
from splitserve.router.pipeline.merge import merge
from splitserve.router.pipeline.next_turn import NextTurns
from splitserve.router.pipeline.output_processor import OutputProcessor, RequestTotals
from splitserve.router.pipeline.parse_queues import off_the_loop
from splitserve.router.pipeline.preparation import Prepared, prepare
from splitserve.router.pipeline.quotas import Charge, Quotas
from splitserve.router.pipeline.resume import StreamCursor
from splitserve.router.telemetry.monitor import Monitor
from splitserve.router.telemetry.timeline import Timeline
from splitserve.router.text import prompts

B = TypeVar("B", bound=Backend)

# How long a client may leave its stream unread before it loses it.
UNREAD_SECONDS = 600
# A batch must not fill the workers' queues, and so be refused for its own size.
_PROMPTS_AT_ONCE = 64


class Router(Generic[B]):
    def __init__(
        self,
        fleets: list[B],
        max_requests: int,
        log: RequestLog = "troubled",
        next_turn_prefill: NextTurnPrefill = "never",
    ) -> None:
        """The first fleet gets the requests that name no model."""
        check_names_differ(fleets)
        self.fleets = fleets
        self.monitor = Monitor([fleet.model.name for fleet in fleets], log)
        self._max_requests = max_requests
        self.quotas = Quotas()
        self._open_requests = Counter[Share]()
        # By model: those that a decode worker holds, or is about to be given.
        self._places_taken = defaultdict[str, Counter[Share]](Counter)
        self._images = HeldImages()
        self._grammars = GrammarChecker()
        self._next_turns = NextTurns(next_turn_prefill)

    @property
    def most_bytes(self) -> int:
        """Of a request."""
        takes_images = any(fleet.model.images for fleet in self.fleets)
        return MAX_MESSAGE_BYTES_WITH_IMAGES if takes_images else MAX_MESSAGE_BYTES

    def fleet(self, model: str | None, tenant: Tenant = OPERATOR) -> B:
        """The one with a model or an adapter of that name. A tenant learns of no others."""
        for fleet in self.fleets:
            name = model or fleet.model.name
            if (name == fleet.model.name or adapter_of(fleet, name)) and tenant.may_use(name):
                return fleet
        names = [fleet.model.name for fleet in self.fleets]
        if tenant.models is not None:
            names += [name for fleet in self.fleets for name in adapter_names(fleet)]
        advice = " or ".join(map(repr, filter(tenant.may_use, names))) or "another key"
        problem = f"{model!r:.200} is not served here" if model else "this key has no default"
        raise UnknownModelError(f"model: {problem}. Use {advice}.")

    async def generate(
        self, request: Request, timeline: Timeline | None = None, cursor: StreamCursor | None = None
    ) -> AsyncGenerator[ReplyUpdate, None]:
        """Finishes every choice or raises. Closing the generator cancels the work."""
        timeline = timeline or Timeline()
        with self.monitor.following(timeline, request):
            totals = RequestTotals(len(request.prompts) * request.n, timeline)
            fleet = self.fleet(request.model, tenant := request.tenant)
            self.monitor.assign(timeline, fleet.model.name)
            share, places = tenant.share, self._places_taken[fleet.model.name]
            with (
                self.admitted(tenant),
                self._place_in(fleet, share),
                self.quotas.opening(tenant, timeline.is_resumed) as charge,
                self._images.of(request.input),
            ):
                streams = await self._streams(request, fleet, totals, charge, cursor)
                at_once = min(len(request.prompts), _PROMPTS_AT_ONCE)
                whole = merge(streams, at_once) if at_once > 1 else next(streams)
                whole = cursor.follow(whole) if cursor else whole
                with_usage = request.usage_in_first_message or request.usage_in_every_message
                async with aclosing(whole):
                    async for update in whole:
                        if tenant.tokens_per_minute:
                            charge.add_output(len(update.token_ids), update.is_replayed)
                        if totals.count(update, with_usage):
                            break
                        with_usage = request.usage_in_every_message
                        # While a client lags, its worker may finish and have the place free.
                        places[share] -= 1
                        try:
                            yield update
                        finally:
                            places[share] += 1
        # Only now, so that a client's next request does not meet the load of this one.
        yield update

    async def tokenize(
        self,
        model: str | None,
        given: str | Conversation,
        add_special_tokens: bool | None,
        tenant: Tenant = OPERATOR,
    ) -> TokenizeResponse:
        fleet = self.fleet(model, tenant)
        with self.admitted(tenant), self.quotas.opening(tenant), self._images.of(given):
            await fetch_images(given, fleet.model, self._images)
            work = partial(prompts.tokenize, given, fleet.model, add_special_tokens)
            ids = await off_the_loop(size_of(given), work, bool(images_in(given)))
        return TokenizeResponse(token_ids=ids, max_model_len=limits_if_any(fleet).max_length)

    async def detokenize(
        self,
        model: str | None,
        ids: Sequence[int],
        field: str,
        skip_special_tokens: bool = False,
        tenant: Tenant = OPERATOR,
    ) -> str:
        fleet = self.fleet(model, tenant)
        limits = limits_if_any(fleet)
        if len(ids) > prompts.MAX_TOKENIZED:
            raise InvalidRequestError(field, f"at most {prompts.MAX_TOKENIZED} are allowed")

        def read() -> str:
            limits.check_ids(field, tokens := list(ids))
            if skip_special_tokens:
                tokens = [t for t in tokens if t not in fleet.model.tokenizer.specials]
            return prompts.detokenize(tokens, fleet.model, field)

        with self.admitted(tenant), self.quotas.opening(tenant):
            return await off_the_loop(len(ids), read)

    def admitted(self, tenant: Tenant = OPERATOR) -> AbstractContextManager[None]:
        """Bounds whatever queues inside the block."""
        refusal = f"the router is full: {self._max_requests} requests (--max-requests)"
        return _holding(self._open_requests, self._max_requests, tenant.share, refusal)

    def _place_in(self, fleet: B, share: Share) -> AbstractContextManager[None]:
        """Taken before tokenising, so that those beyond a burst's first wait for nothing."""
        name = fleet.model.name
        refusal = f"every decode worker for {name} is full (--max-running plus --max-queue)"
        return _holding(self._places_taken[name], fleet.capacity(), share, refusal)

    async def _streams(
        self,
        request: Request,
        fleet: B,
        totals: RequestTotals,
        charge: Charge,
        cursor: StreamCursor | None,
    ) -> Iterator[AsyncGenerator[ReplyUpdate, None]]:
        """One for each prompt. None is placed before all of them have been checked."""
        deadline = None if request.timeout is None else time.monotonic() + request.timeout
        adapter = adapter_of(fleet, request.model)  # before any wait, in which it could be unloaded
        prepared, grammar = await self._prepare(request, fleet, totals.request_id)
        if cursor:
            cursor.bind(prepared, adapter)
        charge.add_prompt(sum(len(prompt.tokens) for prompt in prepared.prompts))
        totals.timeline.mark_prepared()

        def stream(number: int) -> AsyncGenerator[ReplyUpdate, None]:
            prompt = prepared.prompts[number]
            dispatch = DispatchRequest(
                f"{totals.request_id}-{number}" if len(prepared.prompts) > 1 else totals.request_id,
                prompt.tokens,
                prompt.params,
                request.n,
                grammar,
                replace(prepared.namespace, adapter=adapter),
                request.priority,
                deadline,
                open_ended="max_tokens" not in request.sampling,
                timeline=totals.timeline,
                stable_tokens=prepared.stable_tokens,
                images=prompt.images,
                share=request.tenant.share,
                transcript=cursor.transcript(number) if cursor else TranscriptRef(),
            )
            output = OutputProcessor(
                request, prepared, number, dispatch, fleet.model.tokenizer, totals
            )
            source = fleet.generate(dispatch)
            updates = output.follow(cursor.regrouped(number, source) if cursor else source)
            return self._next_turns.after(updates, request, dispatch, fleet)

        return map(stream, range(len(prepared.prompts)))

    async def _prepare(
        self, request: Request, fleet: B, id_: str
    ) -> tuple[Prepared, Grammar | None]:
        limits, size = fleet.limits(), sum(map(size_of, request.prompts))
        try:
            async with asyncio.timeout(request.timeout):
                await fetch_images(request.input, fleet.model, self._images)
                work = partial(prepare, request, fleet.model, limits, id_)
                prepared = await off_the_loop(size, work, bool(images_in(request.input)))
                await self._next_turns.wait_for(request, fleet)
                return prepared, await prepared.checked_grammar(self._grammars, request.tenant.name)
        except TimeoutError:
            raise DeadlineError from None


@contextmanager
def _holding(held: Counter[Share], limit: float, share: Share, refusal: str) -> Iterator[None]:
    if not has_room(limit, held, share):
        raise OverloadedError(refusal)
    held[share] = held.pop(share, 0) + 1  # under the tenant's present weight
    try:
        yield
    finally:
        held[share] -= 1


def limits_if_any(backend: Backend) -> Limits:
    try:
        return backend.limits()
    except UnavailableError:
        return Limits(backend.model.tokenizer.size, max_model_len=0, pool_tokens=0)
