"""What a weight format must offer."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

from pydantic import BaseModel

from splitserve.common.base.spans import Cut
from splitserve.kernels.quantised import Quantised, Tensor

FLOATS = "F32", "BF16", "F16"


class StoredModule(Protocol):
    """The tensors of one linear layer, such as its "weight" and its "weight_scale"."""

    @property
    def name(self) -> str: ...

    def dtype(self, tensor: str) -> str | None:
        """As safetensors names it. None if there is no such tensor."""

    def shape(self, tensor: str) -> list[int] | None: ...

    def read(self, tensor: str, axes: Sequence[int | Cut], dtypes: Collection[str]) -> Tensor:
        """That part, as it is stored. Refuses, by name, any other shape or dtype."""


class WeightFormat(BaseModel, frozen=True):
    """Plain floats. The fields of a subclass are the keys of its `quantization_config`."""

    @classmethod
    def is_declared(cls, key: str, details: dict[str, Any]) -> bool:
        """Whether config.json means this format when it has `details` under `key`."""
        return False

    @property
    def name(self) -> str:
        """Its part of a worker's numerics class."""
        return ""

    def holds(self, module: StoredModule) -> bool:
        """Whether that module's matrix is quantised. If not, it is read as floats."""
        return False

    def has_no_use_for(self, tensor: str) -> bool:
        """Whether a tensor of that whole name may go unread. Any other stops the start."""
        return False

    def read(self, module: StoredModule, outputs: Cut, inputs: Cut) -> Quantised:
        """That part of a matrix that it `holds`."""
        raise NotImplementedError
