"""A submitted request, as a service sees it: commands go in, and events come out."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator

from splitserve.common.base.spans import Span
from splitserve.common.engine.engine import Engine
from splitserve.common.engine.events import Computed, Event, NewTokens, Paused, PromptScores, Usage
from splitserve.common.engine.inbound import Inbound
from splitserve.common.scheduler.cache_manager import Loan
from splitserve.common.scheduler.draft_counts import summed
from splitserve.common.scheduler.request import EngineRequest
from splitserve.common.scheduler.sequence import Sequence, State

# With 20 alternatives each, this many tokens' logprobs stay far below any limit on a message.
_TOKENS_PER_EVENT = 1024
_QUEUED = State.UNBORN, State.WAITING


class RequestHandle:
    """No event is queued. Each is read off the sequences, so a late reader gets larger ones."""

    def __init__(
        self,
        engine: Engine,
        request: EngineRequest,
        sequences: list[Sequence],
        wake_engine: Callable[[], None],
        on_news: Callable[[], None],
    ) -> None:
        self._engine = engine
        self.request = request
        self._sequences = {sequence.choice: sequence for sequence in sequences}
        self._first = sequences[0]
        self._wake_engine = wake_engine
        self._on_news = on_news
        self._changed = asyncio.Event()
        self._has_news = False
        self.is_pausing = False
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
            return Inbound(self._engine, self.request, sequence, self._after_command)
        return None

    async def first_token(self) -> None:
        await self._until(lambda: self._first.samples)

    def cancel(self, choice: int) -> None:
        """It finishes as at a stop token."""
        if (sequence := self._sequences.get(choice)) and not sequence.finished:
            sequence.finish_reason = "stop"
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
        sequences, scores = list(self._sequences.values()), self._first.scores
        cursors, reported = dict.fromkeys(sequences, 0), None
        while cursors:
            self._has_news, may_be_stale = False, True
            for sequence, read in list(cursors.items()):
                if sequence.error:
                    raise sequence.error
                while self._scores_read < len(scores):
                    yield self._next_scores()
                samples = sequence.samples[read : read + _TOKENS_PER_EVENT]
                cursors[sequence] = read = read + len(samples)
                finish_reason = usage = None
                if read < len(sequence.samples):
                    self._has_news = True
                # One that ends at its first token still sees its handoff through.
                elif sequence.state is State.RELEASED and not sequence.error:
                    del cursors[sequence]
                    finish_reason = sequence.finish_reason
                if not (samples or finish_reason):
                    continue
                if may_be_stale or finish_reason:  # it is too dear to sum for each choice
                    may_be_stale, counters = False, [_counters(s) for s in sequences]
                    if counters != reported:
                        reported, usage = counters, self._usage()
                yield NewTokens(sequence.choice, samples, finish_reason, usage)
            if cursors and not self._has_news:
                yield None
        if not all(sequence.finished for sequence in sequences):
            yield Paused()

    def _exports(self) -> Iterator[Event | None]:
        sequence, announced = self._first, self.request.export.first_missing
        length, block_size = len(sequence.tokens), self._engine.info.config.block_size
        while announced < length or sequence.is_scoring or self._scores_read < len(sequence.scores):
            if sequence.error:
                raise sequence.error
            # Whole blocks, until the last: no block is read while it is being written.
            stop = sequence.computed
            stop -= 0 if stop == length else stop % block_size
            if self._scores_read < len(sequence.scores):
                yield self._next_scores()
            elif stop > announced:
                yield Computed(self._loan(Span(announced, stop)), sequence.logits, self._usage())
                announced = stop
            else:
                yield None

    def _loan(self, tokens: Span) -> Loan:
        extents = self._engine.scheduler.cache.export(self._first, tokens)
        return Loan(tokens.stop, extents, self._first.exact)

    def _next_scores(self) -> PromptScores:
        scores = self._first.scores[self._scores_read : self._scores_read + _TOKENS_PER_EVENT]
        self._scores_read += len(scores)
        return PromptScores(scores)

    def _usage(self) -> Usage:
        sequences, prompt_length = self._sequences.values(), len(self.request.prompt)
        return Usage(
            cached_tokens=self._first.cached_tokens or 0,
            borrowed_tokens=self._first.borrowed_tokens,
            recomputed_tokens=sum(
                max(0, prompt_length + len(given) - 1 - s.cached_tokens)
                for s in sequences
                if (given := self.request.choices[s.choice]) and s.cached_tokens is not None
            ),
            preemptions=sum(s.preemptions for s in sequences),
            drafted_tokens=summed(s.draft_counts.drafted for s in sequences),
            accepted_tokens=summed(s.draft_counts.accepted for s in sequences),
        )


def sequences_of(request: EngineRequest) -> list[Sequence]:
    """One for each choice. The first is the one to schedule, and has the others as siblings."""
    sequences = [
        Sequence(
            request.prompt + given,
            request.sampling,
            wanted_snapshot=request.export.snapshot,
            lendable=request.remote.lendable,
            namespace=request.namespace,
            priority=request.priority,
            resumed=request.resumed,
            prompt_length=len(request.prompt),
            choice=choice,
            grammar=request.grammar,
        )
        for choice, given in request.choices.items()
    ]
    # One may have ended with the last token that another worker sent.
    sequences.sort(key=lambda sequence: sequence.finished)
    for sequence in sequences:
        sequence.state = State.RELEASED if sequence.finished else State.WAITING
    first = sequences[0]
    first.siblings = [sequence for sequence in sequences[1:] if not sequence.finished]
    first.handoff, first.scoring = request.remote.handoff, request.prompt_logprobs
    return sequences


def _counters(sequence: Sequence) -> tuple[object, ...]:
    drafted = sequence.draft_counts.drafted
    return sequence.cached_tokens, sequence.borrowed_tokens, sequence.preemptions, drafted
