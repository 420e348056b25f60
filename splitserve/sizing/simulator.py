"""A fleet in simulated time, with the real scheduler on each worker and the real router policy.

Only the steps' durations are modelled. Workers do not borrow prefixes from each other, and a
pipeline counts as one stage.
"""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from splitserve.common.base.errors import OverloadedError
from splitserve.common.base.spans import Span
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.config.settings import Role
from splitserve.common.sampling.params import Sample, SamplingParams
from splitserve.common.scheduler.batching import Step
from splitserve.common.scheduler.cache_manager import CacheManager, GroupSize
from splitserve.common.scheduler.groups.base import StepLimits
from splitserve.common.scheduler.request import EngineRequest, ExportOptions, RemoteState
from splitserve.common.scheduler.scheduler import Scheduler, SchedulerConfig
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.scheduler.step import ChunkOutput
from splitserve.common.telemetry.rates import Rate
from splitserve.load.latency import Observation
from splitserve.load.traces import TOKENS_PER_HASH, Arrival
from splitserve.router.routing.costs import moved_bytes
from splitserve.router.routing.dispatcher import Dispatcher, ReplicaState, Reservation
from splitserve.router.routing.hashes import BlockHashes
from splitserve.router.routing.mirror import CacheMirror
from splitserve.router.routing.types import Lengths, ReplicaProfile, RoutingRules, Speed
from splitserve.sizing.profile import StepProfile

_TOKEN = Sample(0)
_DRAWN, _EXPORTED = ChunkOutput([], [_TOKEN]), ChunkOutput([], [], b"logits")


@dataclass(frozen=True, slots=True)
class RolePlan:
    """The workers of one role."""

    profile: StepProfile
    count: int


@dataclass(frozen=True, slots=True)
class FleetPlan:
    prefill: RolePlan
    decode: RolePlan

    @property
    def ranks(self) -> int:
        return sum(pool.count * pool.profile.ranks for pool in (self.prefill, self.decode))


@dataclass(slots=True, eq=False)
class Worker:
    profile: StepProfile
    scheduler: Scheduler
    replica: ReplicaState
    is_busy: bool = False
    rate: Rate = field(default_factory=Rate)  # of its prompts


@dataclass(slots=True, eq=False)
class _Request:
    seen: Observation
    reservation: Reservation
    sequence: Sequence
    decode: Worker
    prefill: Worker | None = None


class Simulator:
    def __init__(self, fleet: FleetPlan, rules: RoutingRules) -> None:
        self.now = 0.0
        self.on_end: Callable[[Observation], None] = lambda _: None
        self._dispatcher = Dispatcher(rules)
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._numbers = itertools.count()
        self.workers: dict[str, Worker] = {}
        self._requests: dict[Sequence, _Request] = {}  # by their sequences on both sides
        self._hash_tokens: dict[int, int] = {}
        self._is_indexed = True
        self.replicas: list[ReplicaState] = []  # that get requests
        for _ in range(fleet.prefill.count):
            self.add_worker("prefill", fleet.prefill.profile)
        for _ in range(fleet.decode.count):
            self.add_worker("decode", fleet.decode.profile)

    def run(self, arrivals: list[Arrival]) -> list[Observation]:
        observations = [Observation(a.time, a.prompt_tokens) for a in arrivals]
        if not any(arrival.hash_ids for arrival in arrivals):  # so nothing is worth indexing
            self._is_indexed = False
            for worker in self.workers.values():
                worker.scheduler.cache.journal.on_news = None
        for arrival, seen in zip(arrivals, observations, strict=True):
            self.after(arrival.time, partial(self._arrive, arrival, seen))
        while self._agenda:
            self.now, _, act = heapq.heappop(self._agenda)
            act()
        assert not self._requests
        return observations

    def add_worker(self, role: Role, of: StepProfile) -> None:
        name, size = f"{role}-{next(self._numbers)}", of.block_size
        limits = of.max_length, of.max_running + of.max_queue
        replica = self._dispatcher.join(name, ReplicaProfile(role, size, *limits, of.groups))
        replica.speed = Speed(1 / of.per_prompt_token, of.read_bytes_per_second)
        config = SchedulerConfig(size, of.max_batch_tokens, of.max_running, of.max_queue)
        sizes = [GroupSize(group.retention, group.blocks) for group in of.groups]
        cache = CacheManager(sizes, StepLimits(size, of.max_batch_tokens))
        cache.journal.on_news = (lambda: None) if self._is_indexed else None
        self.workers[name] = Worker(of, Scheduler(config, cache), replica)
        self.replicas.append(replica)

    def remove_worker(self, worker: Worker) -> None:
        """One that gets no requests, and has none."""
        self._dispatcher.leave(worker.replica)
        del self.workers[worker.replica.name]

    def after(self, seconds: float, act: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self.now + seconds, next(self._numbers), act))

    def _arrive(self, arrival: Arrival, seen: Observation) -> None:
        prompt = self._prompt(arrival)
        lengths = Lengths(arrival.prompt_tokens, arrival.output_tokens)
        blocks = BlockHashes(prompt, CacheNamespace())
        reservation = self._dispatcher.dispatch(lengths, blocks, self.replicas, self.now)
        if reservation is None:
            seen.error = "it is longer than a decode worker's context or cache"
            return self.on_end(seen)
        prefill, remote = reservation.decision.prefill, RemoteState()
        if prefill is not None:
            always = self._dispatcher.rules.disagg == "always"
            remote = RemoteState("always" if always else "unless_cached")
        params = SamplingParams(arrival.output_tokens)
        sequence = Sequence(EngineRequest(prompt, params, remote=remote))
        request = _Request(seen, reservation, sequence, self.workers[reservation.decode.name])
        request.prefill = self.workers[prefill.name] if prefill else None
        self._requests[sequence] = request
        return self.after(request.decode.profile.per_request, partial(self._accept, request))

    def _prompt(self, arrival: Arrival) -> list[int]:
        """A run of one token stands for each hash id, and another for what is the request's own."""
        tokens = []
        for hash_id in arrival.hash_ids:
            tokens += [self._hash_tokens.setdefault(hash_id, next(self._numbers))] * TOKENS_PER_HASH
        tokens += [next(self._numbers)] * (arrival.prompt_tokens - len(tokens))
        return tokens[: arrival.prompt_tokens]

    def _accept(self, request: _Request) -> None:
        try:
            request.decode.scheduler.add(request.sequence)
        except OverloadedError:
            request.seen.error = "its decode worker was full"
            self._end(request)
        self._wake(request.decode)

    def _wake(self, worker: Worker) -> None:
        if worker.is_busy:
            return
        step = worker.scheduler.next_step()
        worker.scheduler.cache.take_copies()
        for sequence in step.admitted:
            if sequence.state is State.RECEIVING:
                self.after(worker.profile.per_handoff, partial(self._export, sequence))
        if step.chunks:
            worker.is_busy = True
            seconds = worker.profile.seconds(step.chunks.values())
            self.after(seconds, partial(self._retire, worker, step, seconds))

    def _retire(self, worker: Worker, step: Step, seconds: float) -> None:
        worker.scheduler.totals.count_step(step, seconds)
        if step.computes_prompts:
            worker.rate.add(step.tokens, seconds)
        outputs = [_DRAWN if r.sampling_state else _EXPORTED for r in step.logits_requests]
        worker.scheduler.commit(step, outputs)
        for sequence, chunk in step.chunks.items():
            if sequence.state is State.EXPORTING:
                self._read(sequence, len(chunk.tokens))
            elif chunk.logit_rows:
                self._emit(request := self._requests[sequence])
                if sequence.finished:
                    self._end(request)
        worker.is_busy = False
        if events := worker.scheduler.cache.journal.take():
            CacheMirror(worker.replica.cache).apply(events)
        self._wake(worker)

    def _export(self, sequence: Sequence) -> None:
        request = self._requests[sequence]
        assert request.prefill is not None
        wanted = ExportOptions(snapshot=sequence.cache.wanted_snapshot)
        export = Sequence(EngineRequest(sequence.tokens, None, export=wanted))
        try:
            request.prefill.scheduler.add(export)
        except OverloadedError:
            request.decode.scheduler.abandon_handoff(sequence)
            return self._wake(request.decode)
        self._requests[export] = request
        return self._wake(request.prefill)

    def _read(self, export: Sequence, last_chunk: int) -> None:
        """Earlier chunks were read while later ones were computed, but not what was cached."""
        request, cached = self._requests.pop(export), export.counters.cached_tokens or 0
        sequence, profile = request.sequence, request.decode.profile
        tokens = last_chunk + max(0, cached - sequence.computed)
        size = moved_bytes(profile.groups, tokens)
        sequence.extend([_TOKEN])
        self._emit(request)
        self.after(size / profile.read_bytes_per_second, partial(self._confirm, request, export))

    def _confirm(self, request: _Request, export: Sequence) -> None:
        assert request.prefill is not None
        sequence, scheduler = request.sequence, request.decode.scheduler
        tokens = Span(sequence.computed, sequence.prompt_length)
        offered = request.prefill.scheduler.cache.export(export, tokens)
        scheduler.cache.receive(sequence, tokens, tokens.stop, offered)
        scheduler.complete_handoff(sequence, sequence.prompt_length)
        request.prefill.scheduler.release(export)
        if sequence.finished:
            self._end(request)
        self._wake(request.prefill)
        self._wake(request.decode)

    def _emit(self, request: _Request) -> None:
        request.seen.times.append(self.now)
        request.seen.output_tokens += 1
        request.reservation.advance([_TOKEN.token], self.now)

    def _end(self, request: _Request) -> None:
        del self._requests[request.sequence]
        request.reservation.close(self.now)
        self.on_end(request.seen)
