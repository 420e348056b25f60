"""One request on a decode worker.

It waits here until it has blocks for its prompt, so a prefill worker never computes what nobody
can take. Its first choice then has the prompt handed over, or computes it, and the others branch
off from that one.
"""

import asyncio
import logging
from collections.abc import Iterable
from dataclasses import replace

from splitserve.common.base.errors import HandoffError, InvalidRequestError
from splitserve.common.base.tasks import alongside
from splitserve.common.engine.engine import Engine
from splitserve.common.engine.loop import EngineLoop, Until
from splitserve.common.sampling.grammar import Grammar
from splitserve.common.sampling.params import MAX_CHOICES
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.telemetry.scope import Stages, span
from splitserve.common.transfer.pull import Puller
from splitserve.common.wire.messages import sampling_from_proto
from splitserve.common.worker.lifecycle import Lifecycle
from splitserve.decode_service.feed import Write
from splitserve.decode_service.handoff import hand_off
from splitserve.decode_service.reply import Reply
from splitserve.protos.v1.decode_pb2 import Choice, DecodeRequest, DecodeResponse
from splitserve.protos.v1.inference_pb2 import Route

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_PLEAS = 1
_QUEUED = State.UNBORN, State.WAITING


class Generation:
    def __init__(
        self,
        loop: EngineLoop,
        puller: Puller,
        lifecycle: Lifecycle,
        here: Route,
        request: DecodeRequest,
        stages: Stages,
    ) -> None:
        self._loop = loop
        self._puller = puller
        self._lifecycle = lifecycle
        self._request = request
        self._choices = _read_choices(loop.engine, request)
        # One may have ended with the last token that another worker sent.
        open_ones = [choice for choice in self._choices if not choice.finished]
        for choice in self._choices:
            choice.state = State.RELEASED if choice.finished else State.WAITING
        self._first, *siblings = open_ones or self._choices[:1]
        self._first.siblings = siblings
        if request.prefill.address:
            self._first.handoff = "always" if request.prefill.always else "unless_cached"
        route = Route(decode_worker=here.decode_worker, decode_dp_rank=here.decode_dp_rank)
        self._reply = Reply(self._choices, self._first, route, stages)
        self._is_pausing = False
        self._should_plead = self._lifecycle.is_leaving
        self._next_plea: asyncio.TimerHandle | None = None

    async def run(self, write: Write) -> None:
        """Returns when every choice has ended. Once paused, it waits to be cancelled."""
        if self._first.finished:
            for response in self._reply.news():
                await write(response)
            return
        others = self._first.siblings * self._request.HasField("lender")
        with (
            self._loop.scheduled(self._first) as until,
            self._lifecycle.generating(self._plead),
        ):
            # In tasks of their own, so that a failed transfer never interrupts a write.
            work = [self._obtain_prompt(until), *(self._borrow(other, until) for other in others)]
            async with alongside(*work):
                await self._stream(write, until)
            if not all(choice.finished for choice in self._choices):
                await write(DecodeResponse(paused=True))
                # The worker must outlast the move, but what it has parked is free to be evicted.
                await asyncio.Event().wait()

    def dismiss(self, indices: Iterable[int]) -> None:
        unwanted = set(indices)
        for choice in self._choices:
            if choice.choice in unwanted and not choice.finished:
                choice.finish_reason = "stop"
                # In any other state it is released once its transfer or draw is over.
                if choice.state in (*_QUEUED, State.RUNNING):
                    self._loop.engine.scheduler.release(choice)
        self._loop.wake(self._first)

    def pause(self) -> None:
        self._is_pausing = True
        for choice in self._choices:
            choice.pausing = True
        self._loop.wake(self._first)

    async def _stream(self, write: Write, until: Until) -> None:
        reply = self._reply
        while not reply.ended:
            await until(lambda: reply.has_news() or self._should_plead or self._can_let_go())
            if self._can_let_go():
                for choice in reversed(self._choices):
                    self._loop.engine.scheduler.release(choice)
                self._loop.wake(self._first)
            for response in reply.news():
                await write(response)
            if self._should_plead:
                self._should_plead = False
                await write(DecodeResponse(leaving=True))
                # There may be another worker for it by then.
                self._next_plea = asyncio.get_running_loop().call_later(
                    _SECONDS_BETWEEN_PLEAS, self._plead
                )

    def _can_let_go(self) -> bool:
        """Those that hold blocks have been parked, and the rest need not wait for any."""
        return self._is_pausing and all(
            choice.state in (*_QUEUED, State.RELEASED) for choice in self._choices
        )

    def _plead(self) -> None:
        if self._next_plea is not None:
            self._next_plea.cancel()
        self._should_plead = self._lifecycle.is_leaving and not self._is_pausing
        self._loop.wake(self._first)

    async def _obtain_prompt(self, until: Until) -> None:
        first, prefill = self._first, self._request.prefill
        await until(lambda: first.state is not State.WAITING)
        self._reply.mark_admitted()
        if first.grammar is not None:
            first.grammar.compile_ahead()
        await self._borrow(first, until)
        addresses = [address for address in (prefill.address, prefill.spare_address) if address]
        while first.state is State.RECEIVING:
            try:
                with span("decode.handoff") as handoff:
                    handoff.set({"splitserve.prefill_address": addresses[0]})
                    await hand_off(
                        self._loop,
                        self._puller,
                        first,
                        self._request,
                        addresses[0],
                        self._reply.route,
                    )
                    handoff.set(_describe_handoff(self._reply.route))
            except HandoffError as error:
                self._puller.stats.totals.handoff_failures += 1
                failed = addresses.pop(0)
                logger.warning(
                    "Prefilling %r %s, as the handoff from %r failed after %d bytes: %s",
                    self._request.request_id,
                    f"on {addresses[0]!r}" if addresses else "here",
                    failed,
                    self._reply.route.transferred_bytes,
                    error,
                )
                self._reply.mark_handoff_failed()
                first.handoff = "always" if addresses else "never"
                self._loop.engine.scheduler.abandon_handoff(first)
            self._loop.wake(first)
            await until(lambda: first.state is not State.WAITING)
        self._reply.mark_computing()

    async def _borrow(self, choice: Sequence, until: Until) -> None:
        await until(lambda: choice.state not in _QUEUED)
        if choice.state is State.BORROWING:
            request = self._request
            await self._puller.borrow(choice, request.lender.address, request.request_id)


def _describe_handoff(route: Route) -> dict[str, str | int]:
    names = "prefill_worker", "transport", "transferred_bytes"
    return {f"splitserve.{name}": getattr(route, name) for name in names}


def _read_choices(engine: Engine, request: DecodeRequest) -> list[Sequence]:
    choices, prompt = request.choices or [Choice()], list(request.prompt_token_ids)
    if len(choices) > MAX_CHOICES:
        raise InvalidRequestError("n", f"must be at most {MAX_CHOICES}")
    engine.limits.check_prompt(prompt)
    params, grammar = sampling_from_proto(request.sampling), None
    if any(choice.output_token_ids for choice in choices):
        params = replace(params, prompt_logprobs=None)  # they come before any token
    if request.HasField("grammar"):
        given = request.grammar
        engine.limits.check_ids(given.field, given.end_token_ids or [-1])
        ends = tuple(given.end_token_ids)
        grammar = Grammar(engine.vocabulary, given.definition, ends, given.field)
    return [
        Sequence(
            prompt + list(choice.output_token_ids),
            params,
            lendable=request.lender.tokens,
            namespace=engine.namespace(request.cache_salt),
            priority=request.priority,
            resumed=request.resumed,
            prompt_length=len(prompt),
            choice=choice.index,
            grammar=grammar,
        )
        for choice in choices
    ]
