"""Sorts steps into phases by prefill's share of their tokens, and picks those to profile."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from splitserve.common.base.errors import StartupError
from splitserve.common.scheduler.batching import Step
from splitserve.common.scheduler.sequence import Sequence
from splitserve.common.scheduler.step import Chunk

PHASES = "prefill_only", "prefill_heavy", "balanced", "decode_heavy", "decode_only"


def phase_of(prefill_tokens: int, decode_tokens: int) -> str | None:
    """None between the bands, so that the phases differ clearly."""
    if not decode_tokens:
        return "prefill_only" if prefill_tokens else None
    if not prefill_tokens:
        return "decode_only"
    share = prefill_tokens / (prefill_tokens + decode_tokens)
    if share >= 0.9:
        return "prefill_heavy"
    if 0.4 <= share <= 0.6:
        return "balanced"
    return "decode_heavy" if share <= 0.2 else None


@dataclass(frozen=True, slots=True)
class ChunkSummary:
    """One sequence's part in a step."""

    is_prefill: bool
    tokens: int
    context: int  # tokens before those
    drafts: int

    @classmethod
    def of(cls, sequence: Sequence, chunk: Chunk) -> "ChunkSummary":
        # After a preemption or a failover, a reply is computed again like a prompt.
        is_prefill = chunk.start < sequence.prompt_length or len(chunk.tokens) - chunk.drafts > 1
        return cls(is_prefill, len(chunk.tokens), chunk.start, chunk.drafts)


@dataclass(frozen=True, slots=True)
class ProfiledStep:
    """A step that every rank of the replica is to record."""

    folder: str  # of the capture
    phase: str
    prefill_tokens: int
    decode_tokens: int
    rows: list[ChunkSummary]
    is_last: bool  # of its phase


class ProfileCapture:
    """On a replica's leader, as only it decides."""

    def __init__(self, folder: Path, steps: int) -> None:
        self._folder = folder
        self._wanted = dict.fromkeys(PHASES, steps)

    @property
    def is_complete(self) -> bool:
        return not any(self._wanted.values())

    def pick(self, step: Step) -> ProfiledStep | None:
        rows = [ChunkSummary.of(sequence, chunk) for sequence, chunk in step.chunks.items()]
        prefill = sum(row.tokens for row in rows if row.is_prefill)
        decode = sum(row.tokens for row in rows) - prefill
        if (phase := phase_of(prefill, decode)) is None or not self._wanted[phase]:
            return None
        self._wanted[phase] -= 1
        is_last = not self._wanted[phase]
        return ProfiledStep(str(self._folder), phase, prefill, decode, rows, is_last)


def check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise StartupError(
            f"cannot write to {folder} ({error.strerror}). Change --profile-dir."
        ) from None
