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
from splitserve.router.pipeline.dispatch_request import DispatchRequest
from splitserve.router.pipeline.failover import Failover
from splitserve.router.routing.dispatcher import ReplicaState, Reservation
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
    def __init__(self, dispatch: DispatchRequest, fleet: "Fleet") -> None:
        self._dispatch = dispatch
        self._fleet = fleet
        self._failover = Failover(dispatch)
        self._fingerprint = b""  # of the weights that it has begun on
        self._failures: dict[ReplicaState, RequestError] = {}
        self._give_up_at: float | None = None
        self._donor: _Donor | None = None

    async def stream(self) -> AsyncGenerator[DecodeResponse, None]:
        failover = self._failover
        try:
            while failover.outputs:
                reservation, worker = await self._find_workers()
                try:
                    async with aclosing(self._stay(reservation, worker)) as responses:
                        async for response in responses:
                            yield response
                finally:
                    reservation.close(time.monotonic())
                    if isinstance(self._failures.get(reservation.decode), OverloadedError):
                        reservation.decode.report_full()
                        self._fleet.places.note_refusal(reservation.decode, time.monotonic())
        finally:
            self._let_donor_go()

    async def _stay(
        self, reservation: Reservation, worker: RemoteWorker
    ) -> AsyncGenerator[DecodeResponse, None]:
        """Until the request has ended, or needs another worker."""
        failover, lead, deadline = self._failover, self._failover.lead, self._dispatch.deadline
        seconds = None if deadline is None else deadline - time.monotonic()
        request, attempt = (
            self._request_for(reservation, worker),
            self._dispatch.timeline.attempt(worker.info.id),
        )
        request.trace.update(attempt.carrier())
        call = worker.decode(request, seconds)
        try:
            while failover.outputs:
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
                elif failover.take(decoded):
                    if decoded.choice == lead:
                        reservation.advance(decoded.token_ids[:], time.monotonic())
                    yield decoded
                    if (dismissed := failover.take_dismissals()) and failover.outputs:
                        await call.steer(dismissed=dismissed)
                if failover.is_out_of_room:
                    raise UnavailableError(f"{call.worker_id} has no room for the whole reply")
        except (OverloadedError, UnavailableError) as error:
            if self._fleet.is_closed:  # the router ended the call, and no worker has failed
                raise StoppingError from None
            attempt.fail(str(error))
            self._note_failure(reservation.decode, error, await call.was_accepted(), call.worker_id)
        finally:
            attempt.end()
            if self._donor is None or self._donor.call is not call:
                call.close()

    def _leave(self, call: DecodeCall) -> None:
        self._let_donor_go()
        self._failover.migrations += 1
        self._dispatch.timeline.moved("migration", call.worker_id)
        self._failures, self._give_up_at = {}, None
        self._donor = _Donor(call, set(self._failover.outputs))

    def _hear_from_successor(
        self, donor: _Donor, successor: RemoteWorker, decoded: DecodeResponse
    ) -> None:
        if decoded.token_ids or decoded.finish_reason:
            donor.awaited.discard(decoded.choice)
        if successor is donor.call.worker or donor.awaited.isdisjoint(self._failover.outputs):
            self._let_donor_go()

    def _let_donor_go(self) -> None:
        if self._donor is not None:
            self._donor.call.close()
        self._donor = None

    def _note_failure(
        self, member: ReplicaState, error: RequestError, was_accepted: bool, worker_id: str
    ) -> None:
        self._failures[member] = error
        if isinstance(error, OverloadedError):
            refusals = sum(isinstance(e, OverloadedError) for e in self._failures.values())
            if refusals == _MOST_REFUSALS:
                raise error
        elif was_accepted:
            # Without a limit, a request that kills workers could take down the whole fleet.
            if self._failover.failovers == self._fleet.settings.max_failovers:
                raise UnavailableError(f"{error}. That was one too many (--max-failovers)")
            self._failover.failovers += 1
            self._dispatch.timeline.moved("failover", worker_id)
            # Those that were full take a resumed request.
            self._failures, self._give_up_at = {member: error}, None
            logger.debug("Resuming %s elsewhere: %s", self._dispatch.id, error)

    async def _find_workers(self) -> tuple[Reservation, RemoteWorker]:
        fleet = self._fleet
        while not (found := await self._reserve()):
            if fleet.is_closed:
                raise StoppingError
            errors = list(self._failures.values())
            # If any worker was merely full, the client should come back.
            if full := [error for error in errors if isinstance(error, OverloadedError)]:
                raise full[0]
            now, deadline = time.monotonic(), self._dispatch.deadline or float("inf")
            self._give_up_at = self._give_up_at or now + fleet.settings.failover_timeout
            if now >= deadline:
                raise DeadlineError
            if now >= self._give_up_at:
                raise UnavailableError(". ".join(map(str, [*errors[-1:], fleet.unavailable()])))
            if await fleet.surveyed_within(min(self._give_up_at, deadline) - now):
                self._failures.clear()
        return found

    async def _reserve(self) -> tuple[Reservation, RemoteWorker] | None:
        failover, dispatch = self._failover, self._dispatch
        fingerprint = (
            self._fingerprint if failover.has_answered else self._fleet.registry.fingerprint
        )
        blocks = BlockHashes(
            dispatch.prompt + failover.outputs[failover.lead],
            CacheNamespace(fingerprint, dispatch.cache_salt),
        )
        if blocks.prompt_length > _LONG_PROMPT:
            sizes = {member.profile.block_size for member in self._fleet.registry.replicas}
            await asyncio.to_thread(lambda: list(map(blocks.reusable, sizes)))
        dispatcher = self._fleet.dispatcher
        # A request that moves needs neither a prefill worker nor a lender of the router's choosing.
        rules = replace(dispatcher.rules, disagg="never") if self._is_moving else None
        for lengths, replicas in itertools.product(failover.wanted_lengths, self._candidates()):
            members = [member for member in replicas if member not in self._failures]
            if reservation := dispatcher.dispatch(
                lengths, blocks, members, time.monotonic(), rules
            ):
                worker = replicas[reservation.decode]
                self._fingerprint = worker.info.model.fingerprint
                return reservation, worker
        return None

    def _candidates(self) -> list[dict[ReplicaState, RemoteWorker]]:
        """Best first: those that give the same bits, any that are ready, and the last resorts."""
        registry, failover = self._fleet.registry, self._failover
        if not failover.is_resumed:
            return [registry.replicas]
        if not failover.has_answered:
            return [registry.replicas, registry.last_resorts(self._fingerprint)]
        ready = registry.replicas if registry.fingerprint == self._fingerprint else {}
        alike = {m: w for m, w in ready.items() if m.profile.numerics == failover.numerics}
        return [alike, ready, registry.last_resorts(self._fingerprint)]

    def _has_somewhere_to_go(self) -> bool:
        registry, lengths = self._fleet.registry, self._failover.wanted_lengths[0]
        if self._failover.has_answered and registry.fingerprint != self._fingerprint:
            return False
        return any(member.profile.can_generate(lengths) for member in registry.replicas)

    @property
    def _is_moving(self) -> bool:
        donor = self._donor
        return donor is not None and self._failover.has_begun and donor.call.is_open

    def _request_for(self, reservation: Reservation, worker: RemoteWorker) -> DecodeRequest:
        choice = reservation.decision
        call = self._failover.depart(choice.decode.profile)
        if self._donor is not None and self._is_moving:
            if self._donor.call.worker is not worker:
                call.lender.address = self._donor.call.worker.address
                call.lender.tokens = len(self._dispatch.prompt) + call.sampling.max_tokens
            return call
        if choice.prefill is not None:
            call.prefill.address = choice.prefill.name
            call.prefill.always = self._fleet.dispatcher.rules.disagg == "always"
            # One that has already lost a worker gets no more chances to kill others.
            if choice.spare is not None and not self._failover.failovers:
                call.prefill.spare_address = choice.spare.name
        if choice.lender is not None:
            call.lender.address, call.lender.tokens = choice.lender.name, choice.lender.hit.usable
        return call
