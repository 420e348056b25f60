"""The interface that every kernel back end implements. It knows tensors, not requests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

MAX_HEAD_DIM = 256


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """An [outputs, inputs] matrix, laid out as the back end that packed it likes."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int


@dataclass(frozen=True, slots=True)
class Batch:
    """Where each row of a step belongs. All int32; a sequence's rows are adjacent and in order."""

    positions: Tensor  # [rows]
    slots: Tensor  # [rows], block * block_size + offset in the block
    row_starts: Tensor  # [sequences + 1]
    table_starts: Tensor  # [sequences], where each sequence's blocks begin in block_table
    block_table: Tensor  # the sequences' block ids, end to end


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """RMS norms for each query and key head, applied before the rotation."""

    query: Tensor  # [head_dim]
    key: Tensor  # [head_dim]
    eps: float


@dataclass(frozen=True, slots=True)
class Draws:
    """How to sample each row.

    A token's weight is exp((logit - max) / temperature). Top-k, then top-p, raise a floor under
    the weights, and tokens tied at the floor all stay. The winner has the largest weight / E,
    where E is an exponential variate that depends on the row's key and the token id alone.
    """

    temperature: Tensor  # [rows] float32, 0 for greedy
    top_k: Tensor  # [rows] int32, 0 for all
    top_p: Tensor  # [rows] float32
    keys: Tensor  # [rows] int64


class Ops(Protocol):
    """Activations and norm weights are float32; matrices and pages keep their stored dtype.

    Pages are one layer's [blocks, kv_heads, 2, block_size, head_dim], keys before values.
    """

    name: str

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> PackedWeight: ...

    def embed(self, ids: Tensor, table: PackedWeight) -> Tensor: ...

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor: ...

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` into `residual`, in place, and returns the RMS norm of the sum."""

    def gated_silu(self, x: Tensor) -> Tensor:
        """silu(first half) * second half."""

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor: ...

    def rope_append(
        self, qkv: Tensor, pages: Tensor, batch: Batch, rotations: Tensor, norms: HeadNorms | None
    ) -> Tensor:
        """Stores the rotated keys and the values in their slots; returns the rotated queries.

        `rotations` is [positions, head_dim]: each position's cosines, then its sines.
        """

    def attention(
        self, queries: Tensor, pages: Tensor, batch: Batch, scale: float, window: int | None
    ) -> Tensor:
        """Causal attention over the pages, which already hold this step's keys and values."""

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """Each row's token id, or -1 where its largest logit is NaN or infinite."""

    def log_sum_exp(self, logits: Tensor) -> Tensor: ...

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A cheaper way to call `compute` again and again, on new contents of the same tensors.

        `compute` may only call these ops and take views. A result is valid until the next call
        of anything captured.
        """
