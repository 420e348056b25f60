"""One step's work, as plain values: a runner needs nothing else, and shares nothing."""

from dataclasses import dataclass

from splitserve.common.sampling.params import Sample, SamplingParams

NO_SLOT = -1


@dataclass(frozen=True, slots=True)
class Chunk:
    """The next tokens of one sequence."""

    tokens: list[int]  # or [-1 - n] for the n-th token that the step before it samples
    start: int
    blocks: list[int]
    is_last: bool  # it reaches the end of the sequence, so its last row needs logits
    sampling: SamplingParams | None
    state_source: int = NO_SLOT  # the slot with the recurrent state at `start`
    state_targets: tuple[tuple[int, int], ...] = ()  # (tokens computed, the slot for that state)

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


@dataclass(frozen=True, slots=True)
class StepSize:
    tokens: int = 0
    prefills: int = 0  # chunks of several tokens
    decodes: int = 0  # chunks of one

    @classmethod
    def of(cls, chunks: list[Chunk]) -> "StepSize":
        lengths = [len(chunk.tokens) for chunk in chunks]
        return cls(sum(lengths), len(lengths) - lengths.count(1), lengths.count(1))


# What a last chunk yields: a sample (None if the logits were broken), or an export's logits.
Outcome = Sample | bytes | None
