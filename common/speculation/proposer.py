"""What a way of drafting must implement."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from splitserve.common.runner.runner import Runner
from splitserve.common.scheduler.sequence import Sequence
from splitserve.common.scheduler.step import Chunk


@dataclass(slots=True)
class Context:
    """A sequence's tokens once a step has computed its chunk, before the scheduler has them all."""

    sequence: Sequence
    chunk: Chunk
    known: int  # how many of the sequence's own tokens count
    sampled: list[int] = field(default_factory=list)  # after those

    @property
    def length(self) -> int:
        return self.known + len(self.sampled)

    def since(self, start: int) -> list[int]:
        return self.sequence.tokens[start : self.known] + self.sampled[max(0, start - self.known) :]


class Estimate(NamedTuple):
    max_depth: int  # tokens that it could draft
    kind: int = 0  # drafts of one kind are about equally good
    backlog: int = 0  # tokens that it would have to prefill first


class Proposer(Protocol):
    """Its methods run on the leader's compute thread."""

    prior: float  # the chance of a token being right, until that has been measured
    runners: list[Runner]  # of its models. With any, it needs the device after a prompt's chunk

    def prefill(self, prompts: list[Context]) -> None:
        """Takes in what the step has computed of them."""

    def estimate(self, context: Context, max_depth: int) -> Estimate:
        """Costs next to nothing."""

    def propose(self, contexts: list[Context], depths: list[int]) -> list[list[int]]:
        """The next tokens of each. Any beyond its depth are not checked, only learnt from."""
