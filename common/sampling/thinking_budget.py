"""Closes a reply's thinking once it has had its tokens."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

_OTHER_TEXT = b"\0"


@dataclass(frozen=True, slots=True)
class ThinkingBudget:
    """Markers are found by their bytes, as a model may split one into tokens in many ways."""

    tokens: int
    opener: bytes  # what a reply that thinks begins with. Empty if the prompt has begun to think
    closer: bytes
    closing_token_ids: tuple[int, ...]  # forced when the budget is spent. They spell the closer
    spellings: Mapping[int, bytes]  # of the tokens that can be part of a marker


class ThinkingProgress(NamedTuple):
    """Where some tokens have left the thinking."""

    budget: ThinkingBudget
    phase: Literal["opening", "thinking", "over"]
    text: bytes = b""  # the latest, as far back as a marker may have begun
    spent: int = 0
    closed: int = 0  # how many of the closing tokens it ends in

    @classmethod
    def start(cls, budget: ThinkingBudget) -> "ThinkingProgress":
        return cls(budget, "opening" if budget.opener else "thinking")

    @property
    def forced_token(self) -> int | None:
        is_due = self.phase == "thinking" and self.spent >= self.budget.tokens
        return self.budget.closing_token_ids[self.closed] if is_due else None

    def after(self, tokens: Iterable[int]) -> "ThinkingProgress":
        progress = self
        for token in tokens:
            if progress.phase == "over":
                break
            progress = progress._step(token)
        return progress

    def _step(self, token: int) -> "ThinkingProgress":
        budget = self.budget
        text = self.text + budget.spellings.get(token, _OTHER_TEXT)
        if self.phase == "opening":
            if (text := text.lstrip()).startswith(budget.opener):
                return ThinkingProgress(budget, "thinking")
            return ThinkingProgress(
                budget, "opening" if budget.opener.startswith(text) else "over", text
            )
        closing = budget.closing_token_ids
        closed = self.closed + 1 if token == closing[self.closed] else int(token == closing[0])
        if budget.closer in text or closed == len(closing):
            return ThinkingProgress(budget, "over")
        latest = text[-len(budget.closer) :]
        return ThinkingProgress(budget, "thinking", latest, self.spent + 1, closed)
