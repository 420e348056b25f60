"""Rotary position embeddings: each scaling is a config schema that yields its frequencies."""

import contextlib
import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from splitserve.common.base.errors import StartupError

Frequencies = NDArray[np.float64]

_POSITIONS_AT_ONCE = 512  # bounds the float64 temporaries of a long context


class _Unscaled(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    rope_theta: Annotated[float, Field(gt=1)]
    partial_rotary_factor: Annotated[float, Field(gt=0, le=1)] = 1

    def rotated_dim(self, head_dim: int) -> int:
        """How many of a head's elements turn. Unless a scaling says otherwise, they come first."""
        return int(head_dim * self.partial_rotary_factor)

    def pair_distance(self, head_dim: int) -> int:
        """From an element to the one that it turns with."""
        return self.rotated_dim(head_dim) // 2

    def check(self, head_dim: int) -> None:
        if (width := self.rotated_dim(head_dim)) % 2 or not width:
            raise ValueError(f"partial_rotary_factor * head_dim must be even, and is {width}")

    def frequencies(self, head_dim: int) -> Frequencies:
        """Radians per position, for each pair that turns."""
        pairs = np.arange(self.rotated_dim(head_dim) // 2)
        return self._rescale(np.power(self.rope_theta, -pairs / self.pair_distance(head_dim)))

    def _rescale(self, plain: Frequencies) -> Frequencies:
        return plain

    def amplitude(self) -> float:
        return 1.0

    def whole_head_amplitude(self) -> float:
        """What DeepSeek multiplies queries and keys by, their unrotated parts included."""
        return 1.0

    def context(self, configured: int) -> int:
        return configured

    def short_context(self) -> int | None:
        return None

    def for_context(self, context: int) -> Self:
        return self


class DefaultRope(_Unscaled):
    # Dynamic scaling sets in only past the configured context, which is never exceeded here: it
    # would change the rotation of keys that are already cached. M-RoPE's three axes all have the
    # same position in text.
    rope_type: Literal["default", "dynamic", "mrope"]


class LinearRope(_Unscaled):
    rope_type: Literal["linear"]
    factor: PositiveFloat

    def _rescale(self, plain: Frequencies) -> Frequencies:
        return plain / self.factor


class ProportionalRope(_Unscaled):
    """The pairs and frequencies of a whole head, of which only the fastest turn."""

    rope_type: Literal["proportional"]
    factor: PositiveFloat = 1

    def rotated_dim(self, head_dim: int) -> int:
        return super().rotated_dim(head_dim) // 2 * 2

    def pair_distance(self, head_dim: int) -> int:
        return head_dim // 2

    def _rescale(self, plain: Frequencies) -> Frequencies:
        return plain / self.factor


class Llama3Rope(_Unscaled):
    rope_type: Literal["llama3"]
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_max_position_embeddings: PositiveInt

    def _rescale(self, plain: Frequencies) -> Frequencies:
        turns = plain * self.original_max_position_embeddings / math.tau
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        return _blend(plain, kept, self.factor)


class FactorsRope(_Unscaled):
    """A divisor for each pair. It is how a GGUF file gives Llama 3's scaling."""

    rope_type: Literal["factors"]
    factors: tuple[PositiveFloat, ...]

    def _rescale(self, plain: Frequencies) -> Frequencies:
        if len(self.factors) != len(plain):
            raise StartupError(
                f"rope_parameters must have {len(plain)} factors. Repair the config."
            )
        return plain / self.factors


class LongRope(_Unscaled):
    """A divisor for each pair in short contexts, and another in long ones.

    `transformers` changes over when a sequence outgrows the original context, and computes all of
    it again. Here a worker's context decides, so that a cached key never depends on later tokens.
    """

    rope_type: Literal["longrope"]
    short_factor: tuple[PositiveFloat, ...]
    long_factor: tuple[PositiveFloat, ...]
    factor: PositiveFloat
    original_max_position_embeddings: Annotated[int, Field(gt=1)]
    attention_factor: PositiveFloat | None = None
    short_mscale: None = None
    long_mscale: None = None

    def check(self, head_dim: int) -> None:
        super().check(head_dim)
        pairs = self.rotated_dim(head_dim) // 2
        if not len(self.short_factor) == len(self.long_factor) == pairs:
            raise ValueError(f"short_factor and long_factor must each have {pairs} entries")

    def _rescale(self, plain: Frequencies) -> Frequencies:
        return plain / self.short_factor

    def amplitude(self) -> float:
        growth = math.log(max(self.factor, 1), self.original_max_position_embeddings)
        return self.attention_factor or math.sqrt(1 + growth)

    def short_context(self) -> int:
        return self.original_max_position_embeddings

    def for_context(self, context: int) -> Self:
        is_long = context > self.short_context()
        return self.model_copy(update={"short_factor": self.long_factor}) if is_long else self


class YarnRope(_Unscaled):
    rope_type: Literal["yarn"]
    factor: Annotated[float, Field(ge=1)]
    original_max_position_embeddings: PositiveInt
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def _rescale(self, plain: Frequencies) -> Frequencies:
        pairs = len(plain)
        fast, slow = (
            pairs * math.log(self.original_max_position_embeddings / math.tau / n, self.rope_theta)
            for n in (self.beta_fast, self.beta_slow)
        )  # the pairs that turn that many times in the original context
        if self.truncate:
            fast, slow = math.floor(fast), math.ceil(slow)
        fast, slow = max(fast, 0), min(slow, 2 * pairs - 1)
        kept = np.interp(np.arange(pairs), [fast, max(slow, fast + 1e-3)], [1, 0])
        return _blend(plain, kept, self.factor)

    def amplitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(self.factor)
        if self.mscale and self.mscale_all_dim:
            return (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return 1 + growth

    def whole_head_amplitude(self) -> float:
        return 1 + 0.1 * math.log(self.factor) * (self.mscale_all_dim or 0)

    def context(self, configured: int) -> int:
        # Qwen's instructions add the scaling and leave max_position_embeddings as it was.
        return max(configured, int(self.original_max_position_embeddings * self.factor))


Rope = Annotated[
    DefaultRope | LinearRope | ProportionalRope | Llama3Rope | LongRope | YarnRope | FactorsRope,
    Field(discriminator="rope_type"),
]


def read_rope(given: dict[str, Any], defaults: dict[str, Any], longest: Any) -> dict[str, Any]:
    """The fields of a `Rope`, from any spelling. `longest` is `max_position_embeddings`."""
    rope = {"rope_type": given.get("type", "default"), "original_max_position_embeddings": longest}
    rope |= {key: value for key, value in (defaults | given).items() if value is not None}
    original = rope["original_max_position_embeddings"]
    if rope["rope_type"] in ("yarn", "longrope") and "factor" not in rope:
        with contextlib.suppress(TypeError, ArithmeticError):  # the schema then names the key
            rope["factor"] = longest / original
    return rope


def _blend(plain: Frequencies, kept: Frequencies, factor: float) -> Frequencies:
    return plain * (kept + (1 - kept) / factor)


def rotation_table(rope: Rope, head_dim: int, positions: int) -> NDArray[np.float32]:
    """[positions, rotated_dim]: each position's cosines, then its sines."""
    # The angles are rounded to float32, as they were in training.
    frequencies = rope.for_context(positions).frequencies(head_dim).astype(np.float32)
    table = np.empty((positions, 2 * len(frequencies)), np.float32)
    for start in range(0, positions, _POSITIONS_AT_ONCE):
        rows = np.arange(start, min(start + _POSITIONS_AT_ONCE, positions))
        angles = np.outer(rows.astype(np.float32), frequencies).astype(np.float64)
        table[rows] = np.hstack([np.cos(angles), np.sin(angles)]) * rope.amplitude()
    return table
