"""What a router remembers between choices: each worker's cache and load, and what it has sent."""

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf

from splitserve.router.routing.hashes import BlockHashes
from splitserve.router.routing.index import Claim, IndexedCache, PrefixIndex
from splitserve.router.routing.policy import FAIR_SHARE, choose
from splitserve.router.routing.types import (
    Candidate,
    Decision,
    Lengths,
    Load,
    ReplicaProfile,
    RoutingRules,
    Speed,
)

# Computed blocks that no event has confirmed by then were not kept.
CLAIM_SECONDS = 2
# Long enough to spare a full worker a crowd, and too short for it to run out of work.
_REFUSAL_SECONDS = 0.25


@dataclass(slots=True, eq=False)
class ReplicaState:
    """One life of one replica."""

    name: str
    profile: ReplicaProfile
    cache: IndexedCache
    speed: Speed = field(default_factory=Speed)
    ours: Load = field(default_factory=Load)
    others: Load = field(default_factory=Load)  # from other routers
    recent: float = 0
    disk: IndexedCache | None = None  # which others may share
    disk_speed: float = 0
    is_late: bool = False  # it may have frozen
    adapters: set[bytes] = field(default_factory=set)  # that it holds, or has just been sent
    _our_peak: Load = field(default_factory=Load)
    # Until when it is taken to be full, and how many of ours it held when it said so.
    _refusal: tuple[float, int] = -inf, 0

    def charge(self, load: Load, times: int = 1) -> None:
        self.ours = self.ours.plus(load, times)
        if load.requests * times > 0:
            self._our_peak = Load(*map(max, self._our_peak, self.ours))

    def expect_report(self) -> None:
        """Any of our requests that is open from now until `report` may be part of it."""
        self._our_peak = self.ours

    def report(self, total: Load) -> None:
        """Takes the worker's own account of its load. What is not ours is other routers'."""
        rest = Load(*(max(0, amount) for amount in total.plus(self._our_peak, -1)))
        self.others = rest if rest.requests else Load()

    def report_full(self, now: float) -> None:
        """The rest of its places are taken by other routers' requests."""
        missing = max(0, self.profile.max_requests - self.ours.requests)
        self.others = self.others._replace(requests=missing)
        self._refusal = now + _REFUSAL_SECONDS, self.ours.requests

    def places(self, now: float) -> int:
        until, held = self._refusal
        return held if now < until else self.profile.max_requests


def decode_capacity(
    replicas: Iterable[ReplicaState], ready: Collection[ReplicaState], now: float
) -> float:
    """In requests of this router. It errs high, as a worker refuses whatever gets past."""
    decoders = [replica for replica in replicas if replica.profile.role == "decode"]
    if not any(replica in ready for replica in decoders):
        return inf  # requests then wait for one
    # A worker that is leaving, or has taken in another's requests, holds more than its places.
    return sum(max(r.ours.requests, r.places(now) if r in ready else 0) for r in decoders)


class Dispatcher:
    def __init__(self, rules: RoutingRules, first_turn: int = 0) -> None:
        self.rules = rules
        self.index = PrefixIndex()
        self._turn = first_turn
        self._expiring: deque[tuple[float, IndexedCache, Claim]] = deque()

    def join(self, name: str, profile: ReplicaProfile) -> ReplicaState:
        cache = self.index.open(profile.block_size, [group.retention for group in profile.groups])
        return ReplicaState(name, profile, cache)

    def leave(self, replica: ReplicaState) -> None:
        self.index.close(replica.cache)

    def dispatch(
        self,
        lengths: Lengths,
        prompt: BlockHashes,
        replicas: Sequence[ReplicaState],
        now: float,
        rules: RoutingRules | None = None,
    ) -> "Reservation | None":
        """The request counts from this moment until its reservation is closed."""
        self._expire_claims(now)
        hits = self.index.look_up(prompt, [replica.cache for replica in replicas])
        disks = list({replica.disk for replica in replicas if replica.disk})
        on_disk = {
            d: h.usable for d, h in zip(disks, self.index.look_up(prompt, disks), strict=True)
        }
        needed = {adapter.digest} if (adapter := prompt.namespace.adapter) else set()
        candidates = {
            Candidate(
                m.name,
                m.profile,
                m.speed,
                m.ours.plus(m.others),
                hit,
                m.recent,
                not needed <= m.adapters,
                on_disk[m.disk] if m.disk else 0,
                m.disk_speed,
            ): m
            for m, hit in zip(replicas, hits, strict=True)
        }
        if (decision := choose(lengths, list(candidates), rules or self.rules, self._turn)) is None:
            return None
        self._turn += 1
        prompt_worker = candidates[decision.prompt_worker]
        role = prompt_worker.profile.role
        pool = [replica for replica in replicas if replica.profile.role == role]
        kept = 1 - 1 / (FAIR_SHARE * len(pool))
        for replica in pool:
            replica.recent *= kept
        prompt_worker.recent += 1
        for replica in prompt_worker, candidates[decision.decode]:
            replica.adapters |= needed
        decode = candidates[decision.decode]
        reservation = Reservation(self, decision, decode, prompt_worker, prompt)
        reservation.sources += [candidates[decision.lender]] if decision.lender else []
        return reservation

    def mark_computed(self, cache: IndexedCache, claim: Claim, now: float) -> None:
        """The claim's blocks have been computed, and their events are on the way."""
        self._expire_claims(now)
        claim.computed = True
        if claim in cache.claims:
            self._expiring.append((now + CLAIM_SECONDS, cache, claim))

    def _expire_claims(self, now: float) -> None:
        while self._expiring and self._expiring[0][0] <= now:
            _, cache, claim = self._expiring.popleft()
            cache.claims.discard(claim)


class Reservation:
    """A request's part in its workers' load and caches. Closing it takes back all of its load."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        decision: Decision,
        decode: ReplicaState,
        prompt_worker: ReplicaState,
        blocks: BlockHashes,
    ) -> None:
        self.decision = decision
        self.decode = decode
        self._dispatcher = dispatcher
        self._blocks = blocks
        self._prompt_worker = prompt_worker
        self.sources = [prompt_worker] if prompt_worker is not decode else []  # that it reads from
        # Pages that passed through a narrower dtype stay out of a cache.
        self._decode_keeps = prompt_worker.profile.precision >= decode.profile.precision

        length, lent = blocks.prompt_length, decision.lender.hit.usable if decision.lender else 0
        cached = max(decision.prompt_worker.hit.expected, decision.prompt_worker.on_disk, lent)
        handed_off = prompt_worker is not decode
        self._prefill_load = Load(int(handed_off), length - cached, length * handed_off)
        prompt_worker.charge(self._prefill_load)
        decode.charge(Load(requests=1, active_tokens=length))
        keepers = {prompt_worker, decode} if self._decode_keeps else {prompt_worker}
        self._claims = {replica.cache: self._claim(replica) for replica in keepers}

    @property
    def has_begun(self) -> bool:
        return len(self._blocks.tokens) > self._blocks.prompt_length

    @property
    def waits_for_late_worker(self) -> bool:
        """The first token may come before the reads have ended, and the second cannot."""
        is_reading = len(self._blocks.tokens) <= self._blocks.prompt_length + 1
        return self.decode.is_late or (is_reading and any(s.is_late for s in self.sources))

    def advance(self, tokens: Sequence[int], now: float) -> None:
        """Takes the reply's next tokens. The first shows that the prompt has been computed."""
        if tokens and not self.has_begun:
            for cache, claim in self._claims.items():
                self._dispatcher.mark_computed(cache, claim, now)
            self._end_prefill()
        self._blocks.tokens += tokens
        requests, queued, active = self.decode.ours
        self.decode.ours = Load(requests, queued, active + len(tokens))

    def close(self, now: float) -> None:
        # The next turn of a conversation may arrive before the events of this reply.
        if self.has_begun and self._decode_keeps:
            self._dispatcher.mark_computed(self.decode.cache, self._claim(self.decode), now)
        for cache, claim in self._claims.items():
            cache.claims.discard(claim)
        self._end_prefill()
        self.decode.charge(Load(requests=1, active_tokens=len(self._blocks.tokens)), -1)

    def _claim(self, replica: ReplicaState) -> Claim:
        hashes = self._blocks.reusable(replica.profile.block_size)
        return replica.cache.claim(hashes, is_received=replica is not self._prompt_worker)

    def _end_prefill(self) -> None:
        self._prompt_worker.charge(self._prefill_load, -1)
        self._prefill_load, self._claims = Load(), {}
