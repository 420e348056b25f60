"""A request, as the engine sees it: a token list and a count of tokens already computed."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from splitserve.common.errors import RequestError
from splitserve.common.sampling.params import Sample, SamplingParams


class State(Enum):
    WAITING = auto()  # holds no blocks
    RUNNING = auto()
    RECEIVING = auto()  # has its blocks, and another worker's state is being read into them
    BORROWING = auto()  # the same, for only the start of its prompt
    EXPORTING = auto()  # computed to the end, and kept for a reader
    RELEASED = auto()


@dataclass(slots=True)
class Slots:
    """The state slots that a sequence of a recurrent model holds. See `StateSlots`."""

    live: int  # its own, and overwritten by each step
    current: int  # has the state after the last scheduled token: `live`, a checkpoint, or NO_SLOT
    checkpoints: dict[int, int]  # by the count of tokens that they stand for
    planned: set[int]  # where in the prompt to take more
    reply_key: bytes = b""  # of the reply's latest checkpoint


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    # None computes the prompt for export, and samples nothing.
    sampling: SamplingParams | None
    # Whether to expect the prompt's state from another worker.
    handoff: Literal["never", "unless_cached", "always"] = "never"
    # After how many tokens the reader of a handoff would like a checkpoint of the state.
    wanted_checkpoint: int = 0
    lendable: int = 0  # how many of its tokens another worker is thought to have cached
    cache_salt: str = ""
    priority: int = 0  # lower goes first

    state: State = State.WAITING
    computed: int = 0
    scheduled: int = 0  # computed, or in a step in flight
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    slots: Slots | None = None
    exact: bool = True  # if not, its pages came through a narrower dtype and are not shared
    deadline: float | None = None  # for quarantined blocks to come free

    prompt_length: int = field(init=False)
    cached_tokens: int | None = None  # known once it has been admitted
    borrowed_tokens: int = 0
    sample_row: int = 0  # among the last chunks of its latest step
    arrival: int = 0
    preemptions: int = 0
    samples: list[Sample] = field(default_factory=list)
    logits: bytes = b""  # of an export's last position, as float32
    finish_reason: Literal["stop", "length"] | None = None
    error: RequestError | None = None

    def __post_init__(self) -> None:
        self.tokens = list(self.tokens)
        self.prompt_length = len(self.tokens)

    @property
    def in_flight(self) -> bool:
        return self.scheduled > self.computed

    @property
    def export_slots(self) -> list[int]:
        """Of the state after the prompt, and of the wanted checkpoint if it has one."""
        if self.slots is None:
            return []
        checkpoint = self.slots.checkpoints.get(self.wanted_checkpoint)
        return [self.slots.current] if checkpoint is None else [self.slots.current, checkpoint]

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    def append(self, sample: Sample | None) -> None:
        assert self.sampling is not None
        if sample is None:
            self.error = RequestError("the model's logits are NaN or infinite")
            return
        self.tokens.append(sample.token)
        self.samples.append(sample)
        if sample.token in self.sampling.stop_token_ids:
            self.finish_reason = "stop"
        elif len(self.samples) == self.sampling.max_tokens:
            self.finish_reason = "length"
