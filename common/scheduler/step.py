"""One step's work, as plain values.

Those that are made for every token are structs of tuples, which the garbage collector ignores.
Lists would soon bring on a full collection, which stalls every stream for a tenth of a second.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from splitserve.common.base.images import Run
from splitserve.common.sampling.params import Sample
from splitserve.common.sampling.state import SamplingState

NO_SLOT = -1
# Rows of logits that a step may have beside one for each sequence. It bounds their memory.
SPARE_LOGIT_ROWS = 128

RunFeatures = tuple[Run, bytes]  # of those of its tokens that are in the chunk


class Chunk(Struct, frozen=True, gc=False, array_like=True):
    """The next tokens of one sequence. A rank needs nothing else to compute them."""

    tokens: Sequence[int]  # or -1 - n for the token drawn from row n of the previous step's logits
    start: int
    tables: tuple[list[int], ...]  # its blocks in each paged cache group
    logit_rows: int  # how many of its last rows need logits
    state_source: int = NO_SLOT  # the slot with the recurrent state at `start`
    state_targets: tuple[tuple[int, int], ...] = ()  # (tokens computed, the slot for that state)
    drafts: int = 0  # how many of its last tokens are guesses
    adapter_slot: int = NO_SLOT
    shift: int = 0  # the sum of `Run.shift` over the runs that end before it
    images: tuple[RunFeatures, ...] = ()

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class LogitsRequest(Struct, frozen=True, gc=False):
    """What the leader makes of a chunk's rows of logits."""

    chunk: Chunk
    known: int  # how many tokens the sequence had. Any later ones in the chunk are not yet certain
    sampling_state: SamplingState | None  # for the rows that score nothing. None exports them
    scored: tuple[int, ...] = ()  # the prompt tokens that the first rows predict
    alternatives: int = 0  # to each of those


class ChunkOutput(Struct, frozen=True, gc=False):
    """The answer to a `LogitsRequest`. None stands for broken logits."""

    scores: Sequence[Sample | None]
    samples: Sequence[Sample | None]  # one, and one more for each draft that was right
    logits: bytes = b""  # as float32, of a row that was not drawn from


@dataclass(frozen=True, slots=True)
class StepSize:
    tokens: int = 0
    prefills: int = 0  # chunks of several tokens
    decodes: int = 0  # chunks of one

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "StepSize":
        lengths = [len(chunk.tokens) for chunk in chunks]
        return cls(sum(lengths), len(lengths) - lengths.count(1), lengths.count(1))
