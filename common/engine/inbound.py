"""All that the reader of a transfer may do to the sequence that it fills."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.cache.extent import Extent
from splitserve.common.engine.engine import Engine, append_sampled
from splitserve.common.sampling.params import Sample
from splitserve.common.scheduler.request import RemoteState
from splitserve.common.scheduler.sequence import Sequence, State


class Inbound:
    """A sequence that has its blocks, and runs no step until `complete` or `abandon`."""

    def __init__(self, engine: Engine, sequence: Sequence, changed: Callable[[], None]) -> None:
        self.request = sequence.request
        self.is_handoff = sequence.state is State.RECEIVING  # or a lender has only its start
        self.tokens = list(sequence.tokens)
        self.start = sequence.computed  # it lacks the state from here on
        self.wanted_snapshot = sequence.cache.wanted_snapshot
        self._engine = engine
        self._scheduler = engine.scheduler
        self._sequence, self._counters = sequence, sequence.counters
        self._changed = changed

    @property
    def needs_scores(self) -> bool:
        return self._sequence.is_scoring

    @contextmanager
    def reserve(self, tokens: Span, end: int, offered: list[Extent]) -> Iterator[list[Extent]]:
        """Where to read each group's offer, in a transfer that goes on until `end`.

        The blocks stay pinned even if the request ends.
        """
        cache = self._scheduler.cache
        try:
            with cache.pinned(extents := cache.receive(self._sequence, tokens, end, offered)):
                yield extents
        finally:
            self._changed()

    def deliver_scores(self, first: int, scores: list[Sample]) -> None:
        """Those of the prompt's tokens after position `first`."""
        self._sequence.score(first, scores)
        self._changed()

    async def deliver_logits(self, logits: bytes, cached: int, borrowed: int) -> None:
        """Samples the next tokens. The counts are of the tokens that the owner did not compute."""
        info = self._engine.info
        if len(logits) < (size := 4 * info.limits.vocab_size):
            raise HandoffError(f"the owner sent {len(logits)} bytes of logits")
        # Only one of the two may record its experts. An id of -1 stands for none.
        logits = logits[: (size := size + 4 * info.routes.width)].ljust(size, b"\xff")
        if self.needs_scores:
            raise HandoffError("the owner did not score the prompt")
        self._counters.cached_tokens = min(cached, len(self.tokens))
        self._counters.borrowed_tokens = min(borrowed, len(self.tokens))
        await self._engine.sample_aside(self._sequence, logits)
        self._changed()

    def complete(self, stop: int, exact: bool) -> None:
        """The owner has confirmed its lease, so the state up to `stop` counts as computed."""
        if not self.is_handoff:
            self._counters.cached_tokens, self._counters.borrowed_tokens = stop, stop - self.start
        self._scheduler.complete_handoff(self._sequence, stop, exact)
        self._changed()

    def complete_scoring(self) -> None:
        """For a request that wants no token, and so no state."""
        self._counters.cached_tokens = 0
        append_sampled(self._sequence.sharing_logits, [])
        self._scheduler.release(self._sequence)
        self._changed()

    def abandon(self, retry: bool = False) -> None:
        """It is admitted again: to another handoff if it is to retry, or else to be computed."""
        self._sequence.remote = RemoteState("always" if retry else "never")
        self._scheduler.abandon_handoff(self._sequence)
        self._changed()
