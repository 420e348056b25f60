"""What a weight format must offer."""

from collections.abc import Callable, Collection
from typing import Any

from pydantic import BaseModel

from splitserve.common.base.spans import Cut

FLOATS = "F32", "BF16", "F16"

Tensor = Any  # torch's
# Gives that part of a tensor as it is stored. Refuses a dtype other than those.
ReadStored = Callable[[str, list[Cut], Collection[str]], Tensor]


class WeightFormat(BaseModel, frozen=True):
    """Plain floats. The fields of a subclass are the keys of its `quantization_config`."""

    @classmethod
    def is_declared(cls, key: str, details: dict[str, Any]) -> bool:
        """Whether config.json means this format when it has `details` under `key`."""
        return False

    def read(self, stored: ReadStored, name: str, cuts: list[Cut]) -> Tensor:
        """One rank's part of a tensor, in floats. It reads no bytes but those of that part."""
        return stored(name, cuts, FLOATS)
