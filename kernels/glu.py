"""The gated activations, as the constants of one formula. Model specs name them, so no torch."""

import math
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Glu:
    """A gated linear unit. Of a gate g and a value v, it gives

    g * sigmoid(slope * g + cubic * g**3) * (v + offset)

    once g has been capped at `limit`, and v has been clamped to within `limit` of 0.
    """

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    offset: float = 0.0


SWIGLU = Glu()
# GELU in its tanh form, since (1 + tanh(y)) / 2 is sigmoid(2 * y).
GEGLU = Glu(slope=math.sqrt(8 / math.pi), cubic=0.044715 * math.sqrt(8 / math.pi))
