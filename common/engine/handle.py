"""A submitted request, as a service sees it: commands go in, and events come out."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from operator import attrgetter

from splitserve.common.base.spans import Span
from splitserve.common.engine.engine import Engine
from splitserve.common.engine.events import Computed, Event, NewTokens, Paused, PromptScores, Usage
from splitserve.common.engine.inbound import Inbound
from splitserve.common.scheduler.cache_manager import Loan
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.telemetry.draft_counts import summed

# With 128 alternatives each, this many tokens' logprobs stay below any limit on a message.
_TOKENS_PER_EVENT = 1024
_QUEUED = State.AWAITING_FORK, State.WAITING
_COUNTERS = attrgetter("cached_tokens", "borrowed_tokens", "preemptions", "drafts.drafted")


class RequestHandle:
    """No event is queued. Each is read off the sequences, so a late reader gets larger ones."""

    def __init__(
        self,
        engine: Engine,
        sequences: list[Sequence],
        wake_engine: Callable[[], None],
        on_news: Callable[[], None],
    ) -> None:
        self.request = sequences[0].request
        self.is_pausing = False
        self._engine = engine
        self._sequences = {sequence.choice: sequence for sequence in sequences}
        self._first = sequences[0]
        self._wake_engine = wake_engine
        self._on_news = on_news
        self._changed = asyncio.Event()
        self._has_news = False
        self._scores_read = 0

    @property
    def choices(self) -> list[int]:
        """The first obtains the prompt's state, and the others branch off from it."""
        return list(self._sequences)

    async def admitted(self, choice: int = 0) -> Inbound | None:
        """Waits for its blocks, or its end. With an `Inbound`, another worker is to fill them."""
        sequence = self._sequences[choice]
        await self._until(lambda: sequence.state not in _QUEUED)
        if sequence.state in (State.RECEIVING, State.BORROWING):
            return Inbound(self._engine, sequence, self._after_command)
        return None

    async def first_token(self) -> None:
        await self._until(lambda: self._first.output.samples)

    def likely_prefixes(self) -> list[list[int]]:
        """Each with one more token: what it found cached, and all of its first choice."""
        tokens, cached = self._first.tokens, self._first.counters.cached_tokens
        return [] if cached is None else [tokens[: cached + 1], list(tokens)]

    def cancel(self, choice: int) -> None:
        """It finishes as at a stop token."""
        if (sequence := self._sequences.get(choice)) and not sequence.finished:
            sequence.output.finish_reason = "stop"
            # In any other state it is released once its transfer or its sampling is over.
            if sequence.state in (*_QUEUED, State.RUNNING):
                self._engine.scheduler.release(sequence)
            self._after_command()

    def pause(self) -> None:
        """Parks the choices in the cache, for another worker to borrow. `Paused` follows."""
        self.is_pausing = True
        for sequence in self._sequences.values():
            sequence.pausing = True
        self._after_command()

    def events(self) -> Iterator[Event | None]:
        """None means that there is no more until `on_news`. Raises if the request fails."""
        return self._outputs() if self.request.sampling else self._exports()

    async def __aiter__(self) -> AsyncIterator[Event]:
        for event in self.events():
            if event is None:
                self._changed.clear()
                await self._changed.wait()
            else:
                yield event

    def notify(self) -> None:
        """For the engine, when a sequence has changed."""
        if self.is_pausing and self._is_parked():
            self.release()
        self._has_news = True
        self._changed.set()
        self._on_news()

    def release(self) -> None:
        """For the engine, at the end of `submit`'s block."""
        for sequence in reversed(self._sequences.values()):  # or the first would fork the others
            self._engine.scheduler.release(sequence)
        self._wake_engine()

    def _is_parked(self) -> bool:
        """Those that held blocks have let them go, and the rest need not wait for any."""
        return all(s.state in (*_QUEUED, State.RELEASED) for s in self._sequences.values())

    def _after_command(self) -> None:
        self._wake_engine()
        self.notify()

    async def _until(self, condition: Callable[[], object]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()

    def _outputs(self) -> Iterator[Event | None]:
        """The loop that runs for every token that is generated, so it calls little."""
        sequences, scores = list(self._sequences.values()), self._first.output.scores
        cursors, reported = dict.fromkeys(sequences, 0), None
        while cursors:
            self._has_news, may_be_stale = False, True
            for sequence, read in list(cursors.items()):
                output = sequence.output
                if output.error:
                    raise output.error
                while self._scores_read < len(scores):
                    yield self._next_scores()
                samples = output.samples[read : read + _TOKENS_PER_EVENT]
                cursors[sequence] = read = read + len(samples)
                finish_reason = usage = None
                if read < len(output.samples):
                    self._has_news = True
                # One that ends at its first token still sees its handoff through.
                elif sequence.state is State.RELEASED and not output.error:
                    del cursors[sequence]
                    finish_reason = output.finish_reason
                if not (samples or finish_reason):
                    continue
                if may_be_stale or finish_reason:  # it is too dear to sum for each choice
                    may_be_stale, counters = False, [_COUNTERS(s.counters) for s in sequences]
                    if counters != reported:
                        reported, usage = counters, self._usage()
                yield NewTokens(sequence.choice, samples, finish_reason, usage)
            if cursors and not self._has_news:
                yield None
        if not all(sequence.finished for sequence in sequences):
            yield Paused()

    def _exports(self) -> Iterator[Event | None]:
        sequence, announced = self._first, self.request.export.first_missing
        length, output, cache = len(sequence.tokens), sequence.output, self._engine.scheduler.cache
        while announced < length or sequence.is_scoring or self._scores_read < len(output.scores):
            if output.error:
                raise output.error
            # Whole blocks, until the last: no block is read while it is being written.
            stop = sequence.computed
            stop -= 0 if stop == length else stop % cache.block_size
            if self._scores_read < len(output.scores):
                yield self._next_scores()
            elif stop > announced:
                extents = cache.export(sequence, Span(announced, stop))
                yield Computed(Loan(stop, extents, exact=True), output.logits, self._usage())
                announced = stop
            else:
                yield None

    def _next_scores(self) -> PromptScores:
        start = self._scores_read
        scores = self._first.output.scores[start : start + _TOKENS_PER_EVENT]
        self._scores_read += len(scores)
        return PromptScores(scores)

    def _usage(self) -> Usage:
        prompt_length, given = len(self.request.prompt), self.request.choices
        counters = {choice: sequence.counters for choice, sequence in self._sequences.items()}
        return Usage(
            cached_tokens=self._first.counters.cached_tokens or 0,
            borrowed_tokens=self._first.counters.borrowed_tokens,
            recomputed_tokens=sum(
                max(0, prompt_length + len(given[choice]) - 1 - one.cached_tokens)
                for choice, one in counters.items()
                if given[choice] and one.cached_tokens is not None
            ),
            preemptions=sum(one.preemptions for one in counters.values()),
            drafted_tokens=summed(one.drafts.drafted for one in counters.values()),
            accepted_tokens=summed(one.drafts.accepted for one in counters.values()),
        )
