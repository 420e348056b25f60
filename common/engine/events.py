"""What an engine tells the submitter of a request."""

from typing import Literal

from msgspec import Struct

from splitserve.common.sampling.params import Sample
from splitserve.common.scheduler.cache_manager import Loan


class Usage(Struct, frozen=True):
    """So far, over all the choices."""

    cached_tokens: int
    borrowed_tokens: int
    recomputed_tokens: int  # of choices that began on another worker
    preemptions: int
    drafted_tokens: list[int]  # by position in a draft
    accepted_tokens: list[int]


class PromptScores(Struct, frozen=True):
    """Of the prompt's next tokens, from the second on."""

    scores: list[Sample]


class NewTokens(Struct, frozen=True, gc=False):
    choice: int
    samples: list[Sample]
    finish_reason: Literal["stop", "length"] | None
    usage: Usage | None  # whenever it may have changed


class Computed(Struct, frozen=True):
    """More of an export can be read."""

    loan: Loan
    logits: bytes  # of the last position, as float32, once that has been computed
    usage: Usage


class Paused(Struct):
    """Every token has been read, and the choices that have not finished are parked."""


Event = PromptScores | NewTokens | Computed | Paused
