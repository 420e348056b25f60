"""What the scheduler and the speculator know of a sequence's drafts. It touches no tensor."""

from dataclasses import dataclass, field

from splitserve.common.sampling.picker import Picker
from splitserve.common.scheduler.draft_counts import DraftCounts
from splitserve.common.scheduler.draft_odds import Odds


@dataclass(slots=True)
class Speculation:
    """The speculator changes it at the end of a step, and the scheduler while it is in none."""

    cached: int = 0  # the drafter's pages are good for this many positions
    guess: list[int] = field(default_factory=list)  # of the tokens after the first `guessed_at`
    guessed_at: int = 0
    depth: int = 0  # how much of the guess is worth checking
    kind: int = 0  # of the guess, as `Offer` has it
    text: str = ""  # the tokens as characters, for lookups
    odds: Odds = field(default_factory=Odds)
    counts: DraftCounts = field(default_factory=DraftCounts)
    drawn: int = 0  # the latest token, which a step that runs ahead was scheduled without
    noted_blocks: int = 0  # of which the prefix cache knows that the drafter's pages are good

    def drafts_after(self, known: int) -> list[int]:
        return self.guess[: self.depth] if self.guessed_at == known else []


@dataclass(slots=True)
class DraftJob:
    """What the speculator may do for a sequence, once the step has computed its chunk."""

    state: Speculation
    tokens: list[int]  # the sequence's own list, which only grows
    known: int  # how many of those count
    blocks: list[int]
    ask: int | None = None  # its place among the step's asks, if the step draws a token for it
    # The rest is for a sequence that is generating.
    picker: Picker | None = None
    runs_ahead: bool = False  # on the token after the known ones
    room: int = 0  # the next step's chunk must end by this position
    end: int = 0  # and every chunk by this one
    fresh: list[int] = field(default_factory=list)  # the tokens drawn after the known ones

    @property
    def length(self) -> int:
        return self.known + len(self.fresh)

    def since(self, start: int) -> list[int]:
        return self.tokens[start : self.known] + self.fresh[max(0, start - self.known) :]
