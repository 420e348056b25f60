"""A choice of a request, as the engine sees it: a token list and a count of tokens computed."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from splitserve.common.base.errors import RequestError
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.sampling.grammar import Grammar
from splitserve.common.sampling.params import Sample, SamplingParams
from splitserve.common.sampling.picker import Picker
from splitserve.common.scheduler.draft_counts import DraftCounts


class State(Enum):
    UNBORN = auto()  # waits for the first choice of its request to compute their prompt
    WAITING = auto()  # holds no blocks
    RUNNING = auto()
    RECEIVING = auto()  # has its blocks, and another worker's state is being read into them
    BORROWING = auto()  # the same, for only the start of its tokens
    DRAWING = auto()  # computed to the end, and its next token is being drawn outside the steps
    EXPORTING = auto()  # computed to the end, and kept for a reader
    RELEASED = auto()


@dataclass(eq=False, slots=True, weakref_slot=True)
class Sequence:
    tokens: list[int]
    # None computes the prompt for export, and samples nothing.
    sampling: SamplingParams | None
    # Whether to expect the prompt's state from another worker.
    handoff: Literal["never", "unless_cached", "always"] = "never"
    # After how many tokens the reader of a handoff would like a snapshot of the state.
    wanted_snapshot: int = 0
    lendable: int = 0  # how many of its tokens another worker is thought to have cached
    namespace: CacheNamespace = field(default_factory=CacheNamespace)
    priority: int = 0  # lower goes first
    resumed: bool = False  # from another worker, which puts it ahead of any priority
    prompt_length: int = 0  # default: all of `tokens`. The rest were generated
    choice: int = 0
    grammar: Grammar | None = None
    scoring: int | None = None  # if set, the prompt is scored, with this many alternatives
    siblings: list["Sequence"] = field(default_factory=list)  # the choices that are unborn

    state: State = State.WAITING
    computed: int = 0
    scheduled: int = 0  # computed, or in a step in flight
    # Its block table in each paged cache group. They only grow, and in place. See `block_tables`.
    tables: tuple[list[int], ...] = ()
    room: int = 0  # the position at which the shortest of them ends
    keys: list[bytes] = field(default_factory=list)
    exact: bool = True  # if not, its pages came through a narrower dtype and are not shared
    pausing: bool = False  # it is to be parked and released, for another worker to go on with
    parked_at: int = 0  # the cache may have its state after this many tokens

    cached_tokens: int | None = None  # known once it has been admitted
    borrowed_tokens: int = 0
    sample_row: int = 0  # among the logits of its latest step
    arrival: int = 0  # the same for all the choices of a request
    choices: int = 1  # how many those are
    expected_tokens: int = 0  # what it would take to compute or to hold, judged while it waits
    overtaken_by: int = 0  # tokens that were admitted while it headed the queue
    preemptions: int = 0
    picker: Picker | None = field(init=False, default=None)
    # Of the longest reply's last token, which is never computed.
    last_position: int = field(init=False, default=0)
    _stop_tokens: frozenset[int] = field(init=False, default=frozenset())
    draft_counts: DraftCounts = field(default_factory=DraftCounts)
    scores: list[Sample] = field(default_factory=list)  # of the prompt, from its second token
    samples: list[Sample] = field(default_factory=list)  # that were drawn here
    logits: bytes = b""  # of the last position while it is drawing or exporting, as float32
    finish_reason: Literal["stop", "length"] | None = None
    error: RequestError | None = None

    def __post_init__(self) -> None:
        self.tokens = list(self.tokens)
        self.prompt_length = self.prompt_length or len(self.tokens)
        if self.sampling is None:
            return
        self.scoring = self.sampling.prompt_logprobs
        self._stop_tokens = self.sampling.stop_token_ids
        self.last_position = self.prompt_length + self.sampling.max_tokens - 1
        self.picker = Picker(
            self.sampling, self.tokens, self.prompt_length, self.choice, self.grammar
        )
        if self.generated:
            self.parked_at = len(self.tokens) - 1
            self._check_for_end()

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def in_flight(self) -> bool:
        return self.scheduled > self.computed

    @property
    def is_scoring(self) -> bool:
        return self.scoring is not None and len(self.scores) < self.prompt_length - 1

    @property
    def drawers(self) -> list["Sequence"]:
        """The choices whose next token comes from the logits after this one's tokens."""
        same = (s for s in self.siblings if not s.generated and not self.generated)
        return [self, *(sibling for sibling in same if sibling.state is State.UNBORN)]

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def score(self, first: int, scores: Iterable[Sample | None]) -> None:
        """Takes those of the tokens after position `first`. Some may be known already."""
        for score in itertools.islice(scores, len(self.scores) - first, None):
            if score is None:
                self.error = _broken_logits()
                return
            self.scores.append(score)

    def extend(self, samples: Iterable[Sample | None]) -> None:
        """As far as it goes on. None stands for broken logits."""
        for sample in samples:
            if self.finish_reason or self.error:
                return
            if sample is None:
                self.error = _broken_logits()
                return
            self.tokens.append(token := sample.token)
            self.samples.append(sample)
            if token in self._stop_tokens or len(self.tokens) > self.last_position:
                self._check_for_end()

    def _check_for_end(self) -> None:
        if self.tokens[-1] in self._stop_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) > self.last_position:
            self.finish_reason = "length"


def _broken_logits() -> RequestError:
    return RequestError("the model's logits are NaN or infinite")
