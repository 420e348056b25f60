"""Sends a request to the workers chosen for it, and to others when those refuse, die or leave."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from splitserve.common.base.errors import OverloadedError, RequestError, UnavailableError
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse
from splitserve.router.core.errors import DeadlineError, StoppingError
from splitserve.router.fleet.decode_call import DecodeCall
from splitserve.router.fleet.workers import RemoteWorker
from splitserve.router.pipeline.dispatch_request import Order
from splitserve.router.pipeline.failover import Journey
from splitserve.router.routing.dispatcher import Member, Ticket
from splitserve.router.routing.hashes import BlockHashes

if TYPE_CHECKING:
    from splitserve.router.fleet.fleet import Fleet

logger = logging.getLogger(__name__)

# Workers that look full come last, so after this many refusals the rest would refuse too.
_MOST_REFUSALS = 4
_LONG_PROMPT = 2048  # tokens. Hashing more would hold up the streams


@dataclass(slots=True)
class _Donor:
    """A leaving worker that has parked the request. It stays for as long as its call is open."""

    call: DecodeCall
    awaited: set[int]  # the choices that have yet to show that they have arrived


class Placement:
    def __init__(self, order: Order, fleet: "Fleet") -> None:
        self._order = order
        self._fleet = fleet
        self._journey = Journey(order)
        self._fingerprint = b""  # of the weights that it has begun on
        self._failures: dict[Member, RequestError] = {}
        self._give_up_at: float | None = None
        self._donor: _Donor | None = None

    async def stream(self) -> AsyncGenerator[DecodeResponse, None]:
        journey = self._journey
        try:
            while journey.outputs:
                ticket, worker = await self._find_workers()
                try:
                    async with aclosing(self._stay(ticket, worker)) as responses:
                        async for response in responses:
                            yield response
                finally:
                    ticket.close(time.monotonic())
                    if isinstance(self._failures.get(ticket.decode), OverloadedError):
                        ticket.decode.report_full()
                        self._fleet.places.note_refusal(ticket.decode, time.monotonic())
        finally:
            self._let_donor_go()

    async def _stay(
        self, ticket: Ticket, worker: RemoteWorker
    ) -> AsyncGenerator[DecodeResponse, None]:
        """Until the request has ended, or needs another worker."""
        journey, lead, deadline = self._journey, self._journey.lead, self._order.deadline
        seconds = None if deadline is None else deadline - time.monotonic()
        request, attempt = (
            self._request_for(ticket, worker),
            self._order.watch.attempt(worker.info.id),
        )
        request.trace.update(attempt.carrier())
        call = worker.decode(request, seconds)
        try:
            while journey.outputs:
                decoded = await call.read()
                if self._donor is not None:
                    self._hear_from_successor(self._donor, worker, decoded)
                if decoded.paused:
                    self._leave(call)
                    return
                if decoded.leaving:
                    if worker.role == "decode":
                        worker.note_leaving()
                    if self._has_somewhere_to_go():
                        await call.steer(pause=True)
                elif journey.take(decoded):
                    if decoded.choice == lead:
                        ticket.advance(decoded.token_ids[:], time.monotonic())
                    yield decoded
                    if (dismissed := journey.take_dismissals()) and journey.outputs:
                        await call.steer(dismissed=dismissed)
                if journey.is_out_of_room:
                    raise UnavailableError(f"{call.worker_id} has no room for the whole reply")
        except (OverloadedError, UnavailableError) as error:
            if self._fleet.is_closed:  # the router ended the call, and no worker has failed
                raise StoppingError from None
            attempt.fail(str(error))
            self._note_failure(ticket.decode, error, await call.was_accepted(), call.worker_id)
        finally:
            attempt.end()
            if self._donor is None or self._donor.call is not call:
                call.close()

    def _leave(self, call: DecodeCall) -> None:
        self._let_donor_go()
        self._journey.migrations += 1
        self._order.watch.moved("migration", call.worker_id)
        self._failures, self._give_up_at = {}, None
        self._donor = _Donor(call, set(self._journey.outputs))

    def _hear_from_successor(
        self, donor: _Donor, successor: RemoteWorker, decoded: DecodeResponse
    ) -> None:
        if decoded.token_ids or decoded.finish_reason:
            donor.awaited.discard(decoded.choice)
        if successor is donor.call.worker or donor.awaited.isdisjoint(self._journey.outputs):
            self._let_donor_go()

    def _let_donor_go(self) -> None:
        if self._donor is not None:
            self._donor.call.close()
        self._donor = None

    def _note_failure(
        self, member: Member, error: RequestError, was_accepted: bool, worker_id: str
    ) -> None:
        self._failures[member] = error
        if isinstance(error, OverloadedError):
            refusals = sum(isinstance(e, OverloadedError) for e in self._failures.values())
            if refusals == _MOST_REFUSALS:
                raise error
        elif was_accepted:
            # Without a limit, a request that kills workers could take down the whole fleet.
            if self._journey.failovers == self._fleet.settings.max_failovers:
                raise UnavailableError(f"{error}. That was one too many (--max-failovers)")
            self._journey.failovers += 1
            self._order.watch.moved("failover", worker_id)
            # Those that were full take a resumed request.
            self._failures, self._give_up_at = {member: error}, None
            logger.debug("Resuming %s elsewhere: %s", self._order.id, error)

    async def _find_workers(self) -> tuple[Ticket, RemoteWorker]:
        fleet = self._fleet
        while not (found := await self._dispatch()):
            if fleet.is_closed:
                raise StoppingError
            errors = list(self._failures.values())
            # If any worker was merely full, the client should come back.
            if full := [error for error in errors if isinstance(error, OverloadedError)]:
                raise full[0]
            now, deadline = time.monotonic(), self._order.deadline or float("inf")
            self._give_up_at = self._give_up_at or now + fleet.settings.failover_timeout
            if now >= deadline:
                raise DeadlineError
            if now >= self._give_up_at:
                raise UnavailableError(". ".join(map(str, [*errors[-1:], fleet.unavailable()])))
            if await fleet.surveyed_within(min(self._give_up_at, deadline) - now):
                self._failures.clear()
        return found

    async def _dispatch(self) -> tuple[Ticket, RemoteWorker] | None:
        journey, order = self._journey, self._order
        fingerprint = self._fingerprint if journey.has_answered else self._fleet.roster.fingerprint
        blocks = BlockHashes(
            order.prompt + journey.outputs[journey.lead],
            CacheNamespace(fingerprint, order.cache_salt),
        )
        if blocks.prompt_length > _LONG_PROMPT:
            sizes = {member.profile.block_size for member in self._fleet.roster.replicas}
            await asyncio.to_thread(lambda: list(map(blocks.reusable, sizes)))
        dispatcher = self._fleet.dispatcher
        # A request that moves needs neither a prefill worker nor a lender of the router's choosing.
        rules = replace(dispatcher.rules, disagg="never") if self._is_moving else None
        for job, replicas in itertools.product(journey.jobs, self._candidates()):
            members = [member for member in replicas if member not in self._failures]
            if ticket := dispatcher.dispatch(job, blocks, members, time.monotonic(), rules):
                worker = replicas[ticket.decode]
                self._fingerprint = worker.info.model.fingerprint
                return ticket, worker
        return None

    def _candidates(self) -> list[dict[Member, RemoteWorker]]:
        """Best first: those that give the same bits, any that are ready, and the last resorts."""
        roster, journey = self._fleet.roster, self._journey
        if not journey.is_resumed:
            return [roster.replicas]
        if not journey.has_answered:
            return [roster.replicas, roster.last_resorts(self._fingerprint)]
        ready = roster.replicas if roster.fingerprint == self._fingerprint else {}
        alike = {m: w for m, w in ready.items() if m.profile.numerics == journey.numerics}
        return [alike, ready, roster.last_resorts(self._fingerprint)]

    def _has_somewhere_to_go(self) -> bool:
        roster, job = self._fleet.roster, self._journey.jobs[0]
        if self._journey.has_answered and roster.fingerprint != self._fingerprint:
            return False
        return any(member.profile.can_generate(job) for member in roster.replicas)

    @property
    def _is_moving(self) -> bool:
        donor = self._donor
        return donor is not None and self._journey.has_begun and donor.call.is_open

    def _request_for(self, ticket: Ticket, worker: RemoteWorker) -> DecodeRequest:
        choice = ticket.choice
        call = self._journey.depart(choice.decode.profile)
        if self._donor is not None and self._is_moving:
            if self._donor.call.worker is not worker:
                call.lender.address = self._donor.call.worker.address
                call.lender.tokens = len(self._order.prompt) + call.sampling.max_tokens
            return call
        if choice.prefill is not None:
            call.prefill.address = choice.prefill.name
            call.prefill.always = self._fleet.dispatcher.rules.disagg == "always"
            # One that has already lost a worker gets no more chances to kill others.
            if choice.spare is not None and not self._journey.failovers:
                call.prefill.spare_address = choice.spare.name
        if choice.lender is not None:
            call.lender.address, call.lender.tokens = choice.lender.name, choice.lender.hit.usable
        return call
