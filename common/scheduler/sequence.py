"""A choice of a request, as the engine sees it: a token list and a count of tokens computed."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Final, Literal

from splitserve.common.base.errors import RequestError
from splitserve.common.sampling.params import Sample
from splitserve.common.sampling.state import SamplingState
from splitserve.common.scheduler.images import SequenceImages
from splitserve.common.scheduler.request import EngineRequest, RemoteState
from splitserve.common.telemetry.draft_counts import DraftCounts


class State(Enum):
    AWAITING_FORK = auto()  # waits for the first choice of its request to compute their prompt
    WAITING = auto()  # holds no blocks
    RUNNING = auto()
    RECEIVING = auto()  # has its blocks, and another worker's state is being read into them
    BORROWING = auto()  # the same, for only the start of its tokens
    ENCODING = auto()  # has its blocks, and waits for the features of its images
    SAMPLING = auto()  # computed to the end, and its next token is being sampled outside the steps
    EXPORTING = auto()  # computed to the end, and kept for a reader
    RELEASED = auto()


@dataclass(slots=True)
class Output:
    """What it has yielded here. The lists only grow, so a reader needs only a cursor."""

    scores: list[Sample] = field(default_factory=list)  # of the prompt, from its second token
    samples: list[Sample] = field(default_factory=list)
    logits: bytes = b""  # of the last position while it is sampling or exporting, as float32
    finish_reason: Literal["stop", "length"] | None = None
    error: RequestError | None = None


@dataclass(slots=True)
class CacheState:
    """What it holds in the cache, and looks for there. See `CacheManager`."""

    # Its block table in each paged cache group. They only grow, and in place. See `block_tables`.
    tables: tuple[list[int], ...] = ()
    room: int = 0  # the position at which the shortest of them ends
    keys: list[bytes] = field(default_factory=list)
    exact: bool = True  # if not, its pages came through a narrower dtype and are not shared
    parked_at: int = 0  # the cache may have its state after this many tokens
    wanted_snapshot: int = 0  # by the reader of a handoff, as in `ExportOptions`


@dataclass(slots=True)
class Queueing:
    """What `fairness` goes by, beside its priority and its arrival."""

    choices: int = 1  # that its request came with
    expected_tokens: int = 0  # what it would take to compute or to hold, judged while it waits
    overtaken_by: int = 0  # tokens that were admitted while it headed the queue


@dataclass(slots=True)
class Counters:
    cached_tokens: int | None = None  # known once it has been admitted
    borrowed_tokens: int = 0
    preemptions: int = 0
    drafts: DraftCounts = field(default_factory=DraftCounts)


class Sequence:
    """Only the engine and its scheduler may change one."""

    def __init__(self, request: EngineRequest, choice: int = 0) -> None:
        self.request: Final = request
        self.choice: Final = choice
        self.tenant: Final = request.share.tenant
        self.priority: Final = request.priority
        self.prompt_length: Final = len(request.prompt)
        self.tokens: Final = request.prompt + request.choices[choice]
        self.output: Final = Output()
        self.cache: Final = CacheState(wanted_snapshot=request.export.snapshot)
        self.queueing: Final = Queueing()
        self.counters: Final = Counters()
        self.images: Final = SequenceImages(request.images)
        self.shift: Final = self.images.shift_at(self.prompt_length)

        self.state = State.WAITING
        self.arrival = 0  # the same for all the choices of a request
        self.computed = 0
        self.scheduled = 0  # computed, or in a step in flight
        self.sample_row = 0  # among the logits of its latest step
        self.pausing = False  # it is to be parked and released, for another worker to go on with
        self.remote = request.remote  # for its next admission
        self.siblings: list[Sequence] = []  # the choices that are yet to fork from it

        self._scores_prompt = request.prompt_logprobs is not None
        self.sampling_state: SamplingState | None = None
        self.last_position = 0  # of the longest reply's last token, which is never computed
        if params := request.sampling:
            self.sampling_state = SamplingState(
                params, self.tokens, self.prompt_length, choice, request.grammar
            )
            self.last_position = self.prompt_length + params.max_tokens - 1
            self._stop_tokens = params.stop_token_ids
        if self.generated:
            self.cache.parked_at = len(self.tokens) - 1
            self._check_for_end()

    @classmethod
    def for_choices(cls, request: EngineRequest) -> list["Sequence"]:
        """The first obtains the prompt, and is the one to schedule. The rest are its siblings."""
        first, *others = sorted(
            (cls(request, choice) for choice in request.choices), key=lambda one: one.finished
        )
        for sibling in others:
            sibling.state, sibling._scores_prompt = State.AWAITING_FORK, False
            sibling.remote = RemoteState(lendable=request.remote.lendable)
        # One may have ended with the last token that another worker sent.
        for sequence in (first, *others):
            if sequence.finished:
                sequence.state = State.RELEASED
        first.siblings = [sibling for sibling in others if not sibling.finished]
        return [first, *others]

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def in_flight(self) -> bool:
        return self.scheduled > self.computed

    @property
    def is_scoring(self) -> bool:
        return self._scores_prompt and len(self.output.scores) < self.prompt_length - 1

    @property
    def sharing_logits(self) -> list["Sequence"]:
        """The choices whose next token comes from the logits after this one's tokens."""
        same = (s for s in self.siblings if not s.generated and not self.generated)
        return [self, *(sibling for sibling in same if sibling.state is State.AWAITING_FORK)]

    @property
    def finished(self) -> bool:
        return self.output.finish_reason is not None or self.output.error is not None

    def score(self, first: int, scores: Iterable[Sample | None]) -> None:
        """Takes those of the tokens after position `first`. Some may be known already."""
        for score in itertools.islice(scores, len(self.output.scores) - first, None):
            if score is None:
                self.output.error = _broken_logits()
                return
            self.output.scores.append(score)

    def extend(self, samples: Iterable[Sample | None]) -> None:
        """As far as it goes on. None stands for broken logits."""
        output = self.output
        for sample in samples:
            if output.finish_reason or output.error:
                return
            if sample is None:
                output.error = _broken_logits()
                return
            self.tokens.append(token := sample.token)
            output.samples.append(sample)
            if token in self._stop_tokens or len(self.tokens) > self.last_position:
                self._check_for_end()

    def _check_for_end(self) -> None:
        if self.tokens[-1] in self._stop_tokens:
            self.output.finish_reason = "stop"
        elif len(self.tokens) > self.last_position:
            self.output.finish_reason = "length"


def _broken_logits() -> RequestError:
    return RequestError("the model's logits are NaN or infinite")
