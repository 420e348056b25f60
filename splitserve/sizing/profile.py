"""How long one worker's steps take. `splitserve bench steps` saves it as JSON."""

from bisect import bisect_left
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError, field_validator

from splitserve.common.base.errors import StartupError
from splitserve.common.config.settings import Amount, Count
from splitserve.common.scheduler.groups import GROUP_KINDS
from splitserve.common.scheduler.step import Chunk
from splitserve.common.spec.retention import FULL, RECURRENT
from splitserve.router.routing.types import GroupProfile

Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class StepProfile(BaseModel, frozen=True):
    version: Literal[1]
    model: str
    flags: dict[str, str | int | float | bool]  # that it was measured with, beyond tp and pp
    tp: Count
    pp: Count
    on_gpus: bool
    block_size: Count
    blocks: Count
    state_slots: NonNegativeInt
    max_length: Count
    max_batch_tokens: Count
    max_running: Count
    max_queue: NonNegativeInt
    token_bytes: NonNegativeInt
    state_bytes: NonNegativeInt
    # The sizes above are sums over these. Without them, it has no window.
    cache_groups: tuple[GroupProfile, ...] = ()

    # Of a step with that many generating requests, with no context.
    decode_steps: Annotated[list[tuple[Count, Amount]], Field(min_length=1)]
    per_context_token: Seconds  # that a generating request attends to
    per_prompt_token: Amount
    per_prompt_pair: Seconds  # of a prompt's token and an earlier one
    per_request: Seconds  # from a client to its worker and back
    per_handoff: Seconds
    read_bytes_per_second: Amount

    @field_validator("decode_steps")
    @classmethod
    def _in_order(cls, steps: list[tuple[int, float]]) -> list[tuple[int, float]]:
        return sorted(dict(steps).items())

    @field_validator("cache_groups")
    @classmethod
    def _can_be_simulated(cls, groups: tuple[GroupProfile, ...]) -> tuple[GroupProfile, ...]:
        if not all(group.retention.kind in GROUP_KINDS and group.blocks > 0 for group in groups):
            raise ValueError("each must be of a known kind, and have blocks")
        return groups

    @classmethod
    def read(cls, path: Path) -> "StepProfile":
        try:
            return cls.model_validate_json(path.read_text("utf-8-sig"))
        except ValidationError as error:
            first = error.errors()[0]
            problem = ": ".join([*map(str, first["loc"][:1]), first["msg"]])
        except (OSError, UnicodeError) as error:
            problem = str(error)
        raise StartupError(
            f"--profiles: cannot read {path} ({problem}). Make one with `splitserve bench steps`."
        )

    @property
    def ranks(self) -> int:
        return self.tp * self.pp

    @property
    def groups(self) -> tuple[GroupProfile, ...]:
        pages = GroupProfile(FULL, self.token_bytes, self.blocks)
        states = GroupProfile(RECURRENT, self.state_bytes, self.state_slots)
        return self.cache_groups or ((pages, states) if self.state_slots else (pages,))

    def seconds(self, chunks: Iterable[Chunk]) -> float:
        generating, attending, computing = 0, 0.0, 0.0
        for chunk in chunks:
            if (rows := len(chunk.tokens)) == 1:
                generating += 1
                attending += chunk.start * self.per_context_token
            else:
                pairs = rows * (chunk.start + rows / 2)
                computing += rows * self.per_prompt_token + pairs * self.per_prompt_pair
        # The weights are read once, so a prompt's arithmetic hides the time that that takes.
        alone = self._decode_step(1)
        return max(alone, computing) + self._decode_step(max(1, generating)) - alone + attending

    def _decode_step(self, requests: int) -> float:
        steps = self.decode_steps
        if len(steps) == 1 or requests <= steps[0][0]:
            return steps[0][1] * max(1, requests / steps[0][0])
        above = min(bisect_left(steps, (requests, 0)), len(steps) - 1)
        (fewer, shorter), (more, longer) = steps[above - 1 : above + 1]
        return shorter + max(0, longer - shorter) * (requests - fewer) / (more - fewer)
