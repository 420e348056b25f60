"""What a source of drafts must offer."""

from typing import NamedTuple, Protocol

from splitserve.common.scheduler.speculation import DraftJob


class Offer(NamedTuple):
    most: int  # tokens
    kind: int = 0  # guesses of one kind are about equally good
    backlog: int = 0  # tokens that it would have to read first


class Proposer(Protocol):
    """Its methods run on the leader's compute thread."""

    prior: float  # the chance of a token being right, until that has been measured

    def read(self, jobs: list[DraftJob]) -> None:
        """Takes in what the step has computed of those prompts."""

    def offer(self, job: DraftJob, most: int) -> Offer:
        """Costs next to nothing."""

    def guess(self, jobs: list[DraftJob], depths: list[int]) -> list[list[int]]:
        """The next tokens of each. Any beyond its depth are not checked, only learnt from."""
