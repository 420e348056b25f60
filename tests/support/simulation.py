"""The scheduler, run on a model whose every result can be worked out by hand."""

from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import strategies as st

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.shares import Share
from splitserve.common.base.spans import Span
from splitserve.common.cache.events import BlockStored
from splitserve.common.cache.extent import Extent
from splitserve.common.cache.keys import event_hash, is_public
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.sampling.params import Sample, SamplingParams
from splitserve.common.scheduler.batching import Step
from splitserve.common.scheduler.cache_manager import CacheManager, GroupSize
from splitserve.common.scheduler.groups.base import StepLimits
from splitserve.common.scheduler.request import EngineRequest, ExportOptions, RemoteState
from splitserve.common.scheduler.scheduler import Scheduler, SchedulerConfig
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.scheduler.step import NO_SLOT, ChunkOutput
from splitserve.common.spec.retention import FULL, RECURRENT, sliding_window
from splitserve.common.speculation.depth import DepthPolicy
from splitserve.common.speculation.drafter import Drafter
from splitserve.common.speculation.speculator import Speculator


def next_token(context, choice=0):
    return (sum(context) + len(context) + choice) % 3


def continued(prompt, count, choice):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens, choice))
    return tokens


def expected_tokens(sequence):
    request = sequence.request
    return continued(request.prompt, request.sampling.max_tokens, sequence.choice)


class Simulation:
    """A model whose cache entry is the whole prefix, so any misplaced block shows."""

    def __init__(
        self,
        blocks=16,
        block_size=4,
        budget=64,
        max_running=8,
        max_queue=100,
        stages=1,
        slots=0,
        host=0,
        drafts=0,
        windows=(),
        window_kind=sliding_window,
    ):
        """0 stages stands for one with overlapped steps. A window is its length and its blocks."""
        config = SchedulerConfig(
            block_size, budget, max_running, max_queue, stages or 1, not stages
        )
        sizes = [(FULL, blocks), *((window_kind(length), n) for length, n in windows)]
        sizes += [(RECURRENT, slots)] * bool(slots)
        limits = StepLimits(block_size, budget, stages or 2)
        self.cache = cache = CacheManager([GroupSize(*size, host) for size in sizes], limits)
        self.speculator = None
        if drafts:
            drafter = _HandDrafter(self, cache, budget)
            self.speculator = Speculator(drafter, DepthPolicy(), drafts, False)
        self.sampled = []
        self.in_flight = []
        self.scheduler = Scheduler(config, cache, self.speculator)
        cache.journal.on_news = lambda: None
        self.published = [set() for _ in sizes]
        self.pool = cache.pools[0]
        self.memory, self.host = [{} for _ in sizes], [{} for _ in sizes]  # by group, and by block
        self.least_offers = True
        self.slow_peers = ExitStack()  # their loans, and the reads that were given up
        self._held_for_peers = []  # the extents of each
        self.computed_tokens = 0

    def add(
        self,
        prompt,
        max_tokens=1,
        handoff="never",
        lendable=0,
        priority=0,
        n=1,
        scored=False,
        given=(0, 0, 0),
        salt="",
        tenant=("", 1),
    ):
        """`given` has how many tokens each choice has generated on another worker."""
        scoring = 0 if scored else None
        sampling = SamplingParams(max_tokens, prompt_logprobs=scoring) if max_tokens else None
        counts = [min(count, max_tokens - 1) for count in (*given, *[0] * n)][
            : n if sampling else 1
        ]
        sequences = Sequence.for_choices(
            EngineRequest(
                list(prompt),
                sampling,
                CacheNamespace(salt=salt),
                choices={c: continued(prompt, k, c)[len(prompt) :] for c, k in enumerate(counts)},
                priority=priority,
                remote=RemoteState(handoff, lendable),
                export=ExportOptions(0, 0 if sampling else len(prompt) // 2, scoring),
                share=Share(*tenant),
            )
        )
        self.scheduler.add(sequences[0])
        return sequences[0]

    def resume(self, paused):
        choices = {paused.choice: paused.tokens[paused.prompt_length :]}
        request = replace(paused.request, choices=choices, resumed=True, remote=RemoteState())
        sequence = Sequence(request, paused.choice)
        self.scheduler.add(sequence)
        return sequence

    def check_events(self):
        """A subscriber that follows them knows exactly what is cached."""
        for event in self.cache.journal.take():
            known, hashes = self.published[event.group_idx], set(event.block_hashes)
            assert known.isdisjoint(hashes) if isinstance(event, BlockStored) else hashes <= known
            known ^= hashes
        for known, pool in zip(self.published, self.cache.pools, strict=True):
            assert known == set(map(event_hash, filter(is_public, pool.findable())))

    def read(self, blocks, position, drafter=False, group=0):
        block, offset = divmod(position, self.cache.block_size)
        return self.memory[group][blocks[block]][~offset if drafter else offset]

    def write(self, blocks, tokens, start, stop, drafter=False, group=0):
        for position in range(start, stop):
            block, offset = divmod(position, self.cache.block_size)
            entry = {~offset if drafter else offset: tokens[: position + 1]}
            self.memory[group][blocks[block]] = self.memory[group].get(blocks[block], {}) | entry

    def make_copies(self):
        """At once, and so ahead of the steps in flight: the earliest that a rank could."""
        for group, direction, source, target in self.cache.take_copies():
            sources = self.host if direction == "from_host" else self.memory
            targets = self.host if direction == "to_host" else self.memory
            targets[group][target] = sources[group].get(source, {})

    def fill_pipeline(self):
        scheduler, config = self.scheduler, self.scheduler.config
        while len(self.in_flight) < scheduler.depth and (step := scheduler.next_step()).chunks:
            assert sum(len(c.tokens) for c in step.chunks.values()) <= config.max_batch_tokens
            assert len(self.scheduler.running) <= config.max_running
            self.in_flight.append(step)
        self.make_copies()

    def step(self, meanwhile=lambda: None):
        self.fill_pipeline()
        step, outputs, sampled = self.in_flight.pop(0) if self.in_flight else Step(), [], []
        meanwhile()
        self.make_copies()
        requests = iter(step.logits_requests)
        for sequence, chunk in step.chunks.items():
            tokens = self._forward(sequence, chunk)
            if chunk.logit_rows:
                outputs.append(output := _answer(next(requests), tokens, sequence.choice))
                sampled += [None] * len(output.scores) + [s.token for s in output.samples]
                sampled += [None] * bool(output.logits)
        self.sampled = sampled
        if self.speculator:
            self.speculator.follow(step, outputs, 0)
        self.scheduler.commit(step, outputs)
        holders = {*self.scheduler.running, *(s for step in self.in_flight for s in step.chunks)}
        for group, pool in zip(self.cache.groups, self.cache.pools, strict=True):
            held = {block for other in holders for block in group.held(other)}
            held.update(*(extents[group.index].blocks for extents in self._held_for_peers))
            assert pool.held == len(held)
            assert pool.free + pool.cached + pool.held == pool.total
        self.check_events()
        return step

    def _forward(self, sequence, chunk):
        own = [self.sampled[-1 - token] if token < 0 else token for token in chunk.tokens]
        tokens = sequence.tokens[: chunk.start] + own
        assert own
        assert sequence.cache.tables is chunk.tables, "freed under a step"
        self.computed_tokens += len(own)
        for index, table in enumerate(chunk.tables):
            group = self.cache.groups[index]
            self.write(table, tokens, chunk.start, chunk.stop, group=index)
            held = group.held(sequence)
            for position in range(group.retention.needed(chunk.start).start, chunk.stop):
                assert table[position // self.cache.block_size] in held
                assert self.read(table, position, group=index) == tokens[: position + 1]
        if self.cache.slots:
            states = self.memory[-1]
            source = [] if chunk.state_source == NO_SLOT else states[chunk.state_source]
            assert source == tokens[: chunk.start]
            for position, slot in chunk.state_targets:
                states[slot] = tokens[:position]
        return tokens

    def end_transfers(self, succeed, exact=True, slow=False):
        """And draws, which also go on beside the steps."""
        for sequence in list(self.scheduler.running):
            self.make_copies()
            if sequence.state is State.EXPORTING:
                whole = Span(0, len(sequence.tokens))
                self._check_offer(sequence, whole, self.cache.export(sequence, whole))
                self.scheduler.release(sequence)
            elif sequence.state is State.SAMPLING:
                _draw(sequence)
                self.scheduler.complete_sampling(sequence)
            elif sequence.state in (State.RECEIVING, State.BORROWING):
                self._receive(sequence, succeed, exact, slow)

    def lend(self, like, first, slow=False):
        """To a worker that has the first tokens of that sequence. Returns where the loan ends."""
        sequence = Sequence(EngineRequest(like.tokens, None, like.request.namespace))
        sequence.cache.parked_at = like.cache.parked_at
        with ExitStack() as lease:
            loan = lease.enter_context(self.cache.lend(sequence, first))
            self.make_copies()
            if loan is not None:
                lease.callback(self._check_offer, sequence, Span(first, loan.stop), loan.extents)
                if slow:
                    self._outlast_steps(lease.pop_all(), loan.extents)
            return loan and loan.stop

    def _outlast_steps(self, holding, extents):
        self.slow_peers.enter_context(holding)
        self._held_for_peers.append(extents)
        self.slow_peers.callback(self._held_for_peers.pop)

    def _land_late(self, extents):
        for memory, extent in zip(self.memory, extents, strict=True):
            memory.update({block: {} for block in extent.blocks})

    def _check_offer(self, sequence, tokens, extents):
        """It has all that a reader needs of those tokens, and nothing in it is wrong."""
        for group, extent in zip(self.cache.groups, extents, strict=True):
            if not group.retention.paged:
                states = [self.memory[-1][slot] for slot in extent.blocks]
                stops = [tokens.stop, sequence.cache.wanted_snapshot][: max(1, len(states))]
                assert states == [sequence.tokens[:stop] for stop in stops]
                continue
            assert set(tokens & group.retention.needed(tokens.stop)) <= set(extent.tokens)
            for position in extent.tokens:
                entry = self.read(self._table_of(extent), position, group=group.index)
                assert entry == sequence.tokens[: position + 1]

    def _table_of(self, extent):
        return [None] * (extent.tokens.start // self.cache.block_size) + extent.blocks

    def _receive(self, sequence, succeed, exact, slow):
        whole = sequence.state is State.RECEIVING
        lent = min(sequence.request.remote.lendable, len(sequence.tokens) - 1)
        stop = len(sequence.tokens) if whole else lent
        source = sequence.tokens if succeed else [-1] * stop
        parts = Span(sequence.computed, stop).split(1 + whole)
        try:
            for tokens in filter(None, parts):
                extents = self._take_offer(sequence, tokens, stop, source)
                if slow and not succeed:
                    self._outlast_steps(self.cache.pinned(extents), extents)
                    self.slow_peers.callback(self._land_late, extents)
        except HandoffError:
            assert not whole, "a handoff has its blocks from the start"
            succeed = False
        if whole:
            if sequence.is_scoring:
                sequence.score(0, [Sample(t, n) for n, t in enumerate(sequence.tokens[1:], 1)])
            _draw(sequence)
        if succeed:
            self.scheduler.complete_handoff(sequence, stop, exact)
        else:
            self.scheduler.abandon_handoff(sequence)

    def _take_offer(self, sequence, tokens, end, source):
        """An owner with smaller blocks may offer no more than is needed, and that is tried too."""
        is_least = self.least_offers and sum(source) % 2
        offer = [
            Extent(tokens & retention.needed(end) if is_least else tokens)
            if retention.paged
            else Extent(Span(0, 1 + (sequence.state is State.RECEIVING)))
            for retention in self.cache.retentions
        ]
        extents = self.cache.receive(sequence, tokens, end, offer)
        self.make_copies()
        for group, extent in zip(self.cache.groups, extents, strict=True):
            assert set(extent.tokens) <= set(offer[group.index].tokens)
            if group.retention.paged:
                span = extent.tokens.start, extent.tokens.stop
                self.write(self._table_of(extent), source, *span, group=group.index)
            else:
                for slot, at in zip(
                    extent.blocks, [end, sequence.cache.wanted_snapshot], strict=False
                ):
                    self.memory[-1][slot] = source[:at]
        return extents

    def drain(self):
        self.scheduler.suspended = False
        self.slow_peers.close()
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting or self.in_flight):
                return
            self.step()
            self.end_transfers(succeed=True)
        pytest.fail("the scheduler stopped making progress")


class _HandDrafter(Drafter):
    """Its pages are at negative offsets. It rests now and then, and some drafts are wrong."""

    def __init__(self, simulation, cache, max_rows):
        runner = SimpleNamespace(
            config=SimpleNamespace(looks_back=False, max_rows=max_rows),
            device=SimpleNamespace(fence=lambda: lambda: None),
            forward=lambda chunks: list(map(self._forward, chunks)),
        )
        super().__init__(None, runner, cache, DepthPolicy(), None, 0)
        self._simulation = simulation

    def estimate(self, context, max_depth):
        return super().estimate(context, max_depth * (sum(context.since(0)) % 4 > 0))

    def _sample(self, drafts, chunks):
        guesses = []
        for (context, draft), chunk in zip(drafts, chunks, strict=True):
            tokens = self._forward(chunk)
            assert tokens == context.since(0) + draft
            guesses.append(next_token(tokens, context.sequence.choice) + (sum(tokens) % 5 == 0))
        return guesses

    def _forward(self, chunk):
        simulation, blocks = self._simulation, chunk.tables[0]
        assert not (simulation.scheduler.config.overlapped and simulation.in_flight), "met a step"
        tokens = simulation.read(blocks, chunk.start - 1, drafter=True) if chunk.start else []
        for position in range(chunk.start):
            assert simulation.read(blocks, position, drafter=True) == tokens[: position + 1]
        tokens = tokens + list(chunk.tokens)
        simulation.write(blocks, tokens, chunk.start, chunk.stop, drafter=True)
        return tokens


def _answer(request, tokens, choice):
    """A score's logprob is the position of its token."""
    first = len(tokens) - request.chunk.logit_rows + 1
    scores = [Sample(token, position) for position, token in enumerate(request.scored, first)]
    if len(scores) == request.chunk.logit_rows:
        return ChunkOutput(scores, [])
    if request.sampling_state is None:
        return ChunkOutput(scores, [], b"x")
    samples = []
    for known in range(len(tokens) - request.chunk.drafts, len(tokens) + 1):
        samples.append(Sample(next_token(tokens[:known], choice)))
        if tokens[known : known + 1] != [samples[-1].token]:
            break
    return ChunkOutput(scores, samples)


def _draw(sequence):
    context = list(sequence.tokens)
    for choice in sequence.sharing_logits:
        choice.extend([Sample(next_token(context, choice.choice))])


EVENTS = st.one_of(
    st.tuples(
        st.just("add"),
        st.lists(st.integers(0, 1), min_size=1, max_size=14),
        st.integers(0, 10),
        st.sampled_from(["never", "never", "unless_cached", "always"]),
        st.sampled_from([0, 0, 3, 4, 20]),
        st.integers(-1, 1),
        st.sampled_from([1, 1, 3]),
        st.booleans(),
        st.sampled_from([(0, 0, 0), (0, 0, 0), (9, 1, 0), (0, 1, 5)]),
    ),
    st.tuples(st.just("step")),
    st.tuples(st.just("step")),
    st.tuples(st.just("cancel"), st.integers(0, 50), st.booleans()),
    st.tuples(st.just("lend"), st.integers(0, 50), st.integers(0, 6), st.booleans()),
    st.tuples(st.just("end_slow_peers")),
    st.tuples(st.just("pause"), st.integers(0, 50)),
    st.tuples(st.just("suspend"), st.booleans()),
    st.tuples(st.just("end_transfers"), st.booleans(), st.booleans(), st.booleans()),
)


def play(simulation, events):
    """Asserts that every request gets its own tokens, and that nothing leaks."""
    sequences, cancelled = [], set()
    for event in events:
        match event:
            case "add", prompt, max_tokens, handoff, *options:
                handoff = handoff if max_tokens else "never"
                first = simulation.add(prompt, max_tokens, handoff, *options)
                sequences += [first, *first.siblings]
            case ("step",):
                simulation.step()
            case "cancel", index, mid_step if sequences:
                cancelled.add(victim := sequences[index % len(sequences)])
                if mid_step:
                    simulation.step(lambda: simulation.scheduler.release(victim))
                simulation.scheduler.release(victim)
            case "lend", index, *options if sequences:
                simulation.lend(sequences[index % len(sequences)], *options)
            case ("end_slow_peers",):
                simulation.slow_peers.close()
            case "pause", index if sequences:
                sequences[index % len(sequences)].pausing = True
            case "suspend", suspended:
                simulation.scheduler.suspended = suspended
                for pool in simulation.cache.pools:
                    pool.evict_all()
            case "end_transfers", *outcome:
                simulation.end_transfers(*outcome)
    simulation.drain()
    kept = [sequence for sequence in sequences if sequence not in cancelled]
    paused = [sequence for sequence in kept if sequence.request.sampling and not sequence.finished]
    assert all(sequence.pausing for sequence in paused)
    resumed = list(map(simulation.resume, paused))
    simulation.drain()

    assert not any(pool.held for pool in simulation.cache.pools)
    for sequence in kept + resumed:
        if sequence.request.prompt_logprobs is not None and not sequence.choice:
            prompt = sequence.tokens[1 : sequence.prompt_length]
            assert sequence.output.scores == [Sample(t, at) for at, t in enumerate(prompt, 1)]
        if sequence.request.sampling is None:
            assert sequence.output.logits
        elif sequence not in paused:
            assert sequence.tokens == expected_tokens(sequence)
