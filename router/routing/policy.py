"""The choice of workers for a request, as a pure function."""

import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from splitserve.router.routing import costs
from splitserve.router.routing.types import (
    Candidate,
    Decision,
    Lengths,
    ReplicaProfile,
    RoutingRules,
)

# In a pool that shares its work evenly, each worker's `recent` settles at this.
FAIR_SHARE = 8
_LONGEST_LEAD = 6
# Predictions this close count as equal when a numerics class is at stake.
_NEAR_ENOUGH = 1.05


def choose(
    lengths: Lengths, workers: Sequence[Candidate], rules: RoutingRules, turn: int
) -> Decision | None:
    """None if no decode worker has room for a request of that length.

    The workers hold one model. `turn` counts requests, and seeds the random policy.
    """
    decoders = [worker for worker in workers if worker.profile.can_generate(lengths)]
    if not decoders:
        return None
    decoders = _not_full(decoders)
    prefillers = [
        w
        for w in (workers if rules.disagg != "never" else ())
        if w.profile.role == "prefill" and lengths.prompt_tokens < w.profile.max_length
    ]
    if rules.policy == "kv":
        decision = _ByCost(lengths, workers, prefillers, rules).choose(decoders)
        return _with_spare(decision, prefillers)
    decode = _ignoring_caches(decoders, rules, turn)
    partners = _not_full([w for w in prefillers if w.profile.speaks_with(decode.profile)])
    decision = Decision(decode, _ignoring_caches(partners, rules, turn) if partners else None)
    return _with_spare(decision, prefillers)


def _with_spare(decision: Decision, prefillers: list[Candidate]) -> Decision:
    if (first := decision.prefill) is None:
        return decision
    others = (w for w in prefillers if w is not first)
    spare = min(
        (w for w in others if w.profile.speaks_with(decision.decode.profile)),
        key=lambda w: (w.profile.numerics != first.profile.numerics, w.load.queued_tokens),
        default=None,
    )
    return replace(decision, spare=spare)


def _not_full(pool: list[Candidate]) -> list[Candidate]:
    """If all are full, one is asked anyway: its load may have fallen, and it refuses cheaply."""
    return [w for w in pool if w.load.requests < w.profile.max_requests] or pool


def _ignoring_caches(pool: list[Candidate], rules: RoutingRules, turn: int) -> Candidate:
    if rules.policy == "least-loaded":
        return min(pool, key=lambda worker: worker.load.requests)
    if rules.policy == "round-robin":
        return pool[turn % len(pool)]
    return random.Random(f"{pool[0].profile.role} {turn}").choice(pool)


class _Offer(NamedTuple):
    """What it would take for a worker to come by the whole prompt."""

    worker: Candidate
    seconds: float
    lender: Candidate | None


class _ByCost:
    """Partners are found once for each kind of worker, so the work is linear in the fleet."""

    def __init__(
        self,
        lengths: Lengths,
        workers: Sequence[Candidate],
        prefillers: list[Candidate],
        rules: RoutingRules,
    ) -> None:
        self._lengths = lengths
        self._rules = rules
        self._holders = [worker for worker in workers if worker.hit.usable]
        self._lenders: dict[object, Candidate | None] = {}
        self._partners: dict[object, _Offer | None] = {}
        self._prefill_offers = {worker: self._prefill_offer(worker) for worker in prefillers}

    def choose(self, decoders: list[Candidate]) -> Decision:
        decoders = [worker for worker in decoders if self._has_blocks(worker)] or decoders
        plans = {worker: self._plan(worker) for worker in decoders}
        offers = [
            _Offer(
                worker,
                seconds + costs.decode_slowdown(worker, self._lengths) + costs.adapter_time(worker),
                None,
            )
            for worker, (seconds, _) in plans.items()
        ]
        if self._prefill_offers:
            best = min(offers, key=lambda offer: offer.seconds)
        else:
            best = self._cheapest_within_its_share(offers)
        return plans[best.worker][1]

    def _has_blocks(self, worker: Candidate) -> bool:
        load, profile = worker.load, worker.profile
        tokens = load.active_tokens + self._lengths.prompt_tokens - worker.hit.stored
        for retention, _, blocks in profile.groups:
            held = min(tokens, (load.requests + 1) * (retention.lookback or tokens))
            if retention.paged and held > blocks * profile.block_size:
                return False
        return True

    def _plan(self, decode: Candidate) -> tuple[float, Decision]:
        """The best way to get the prompt to this decode worker."""
        hit, uncached = decode.hit, self._lengths.prompt_tokens - decode.hit.usable
        if (remote := self._partner(decode.profile)) is None:
            local = self._offer(decode, hit.expected)
            return local.seconds, Decision(decode, lender=local.lender)
        if self._rules.disagg == "auto" and hit.usable >= self._lengths.images_end:
            # A prompt that is still on its way would be computed a second time.
            local = self._offer(decode, hit.usable)
            if hit.usable and uncached <= decode.profile.block_size:
                return local.seconds, Decision(decode, remote.worker, prefill_on_standby=True)
            # A local prefill holds up every stream on the worker for as long as it takes.
            disruption = local.seconds * (1 + decode.load.requests)
            # Sparing one request its wait is not worth making all of those miss their limit.
            limit = self._rules.gap_limit
            is_too_long = limit and decode.load.requests and local.seconds > limit
            if costs.queue_time(remote.worker) > disruption and not is_too_long:
                return disruption, Decision(decode, lender=local.lender)
        handoff = costs.transfer_time(decode, remote.worker, uncached, hit.stored - hit.usable)
        seconds = remote.seconds + costs.LEASE_SECONDS + handoff
        return seconds, Decision(decode, remote.worker, lender=remote.lender)

    def _partner(self, decode: ReplicaProfile) -> _Offer | None:
        kind = decode.versions, decode.numerics
        if kind not in self._partners:
            able = _not_full([w for w in self._prefill_offers if w.profile.speaks_with(decode)])
            offers = [self._prefill_offers[worker] for worker in able]
            alike = [o for o in offers if o.worker.profile.numerics == decode.numerics]
            if alike and _least_seconds(alike) <= _NEAR_ENOUGH * _least_seconds(offers):
                offers = alike
            self._partners[kind] = self._cheapest_within_its_share(offers) if offers else None
        return self._partners[kind]

    def _prefill_offer(self, worker: Candidate) -> _Offer:
        _, seconds, lender = self._offer(worker, worker.hit.expected)
        seconds += worker.load.requests * costs.LEASE_SECONDS + costs.adapter_time(worker)
        return _Offer(worker, seconds, lender)

    def _offer(self, worker: Candidate, cached: int) -> _Offer:
        length, lender = self._lengths.prompt_tokens, self._lender(worker)
        seconds = costs.prefill_time(worker, length - cached)
        if lender is not None and lender.hit.usable > cached:
            borrowing = costs.transfer_time(worker, lender, lender.hit.usable - cached)
            seconds = costs.LEASE_SECONDS + borrowing
            seconds += costs.prefill_time(worker, length - lender.hit.usable)
        if worker.on_disk > cached:
            reading = costs.disk_time(worker, worker.on_disk - cached)
            if (
                with_disk := reading + costs.prefill_time(worker, length - worker.on_disk)
            ) < seconds:
                seconds, lender = with_disk, None
        return _Offer(worker, costs.queue_time(worker) + seconds, lender)

    def _lender(self, borrower: Candidate) -> Candidate | None:
        profile = borrower.profile
        kind = profile.versions, profile.numerics, profile.precision
        if kind not in self._lenders:
            able = [
                holder
                for holder in self._holders
                if holder.profile.precision >= profile.precision
                and holder.profile.speaks_with(profile)
            ]
            self._lenders[kind] = max(
                able,
                key=lambda w: (
                    w.hit.usable,
                    w.profile.numerics == profile.numerics,
                    -w.load.requests,
                ),
                default=None,
            )
        lender = self._lenders[kind]
        if lender is None or (gain := lender.hit.usable - borrower.hit.usable) <= 0:
            return None
        # A close call goes to the read, which leaves the borrower's cores to other requests.
        worth = costs.prefill_time(borrower, gain) + costs.LEASE_SECONDS
        return lender if costs.transfer_time(borrower, lender, gain) <= worth else None

    def _cheapest_within_its_share(self, offers: list[_Offer]) -> _Offer:
        """By cost alone, a prefix that all prompts share would draw them all to one worker."""

        def rank(offer: _Offer) -> tuple[float, float]:
            return offer.seconds, offer.worker.recent

        best = min(offers, key=rank)
        favourite, length = best.worker, self._lengths.prompt_tokens
        longest_wait = costs.queue_time(favourite) + costs.prefill_time(favourite, length)
        neglected = [
            offer
            for offer in offers
            if offer.worker.recent < favourite.recent - _LONGEST_LEAD
            and offer.worker.profile.numerics == favourite.profile.numerics
            and offer.worker.lacks_adapter <= favourite.lacks_adapter
            and costs.queue_time(offer.worker) <= longest_wait
        ]
        return min(neglected, key=rank, default=best)


def _least_seconds(offers: list[_Offer]) -> float:
    return min(offer.seconds for offer in offers)
