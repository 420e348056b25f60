"""The interface that every kernel back end implements. It knows tensors, not requests."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

MAX_HEAD_DIM = 1024


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """An [outputs, inputs] matrix, laid out as the back end that packed it likes."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int


@dataclass(frozen=True, slots=True)
class Pages:
    """Cached tokens. The first three dimensions may have any strides; the rest are contiguous.

    `data` is float32, bfloat16 or float16, or, with `scales`, float8_e4m3fn, float8_e5m2 or int8.
    A row's scale is its largest magnitude / the dtype's largest finite value, and it stores
    value / scale, rounded to nearest even. A row whose scale is 0 stores zeros, and a row that is
    not finite stores zeros under a NaN scale.
    """

    data: Tensor  # [blocks, heads, planes, block_size, width]
    scales: Tensor | None = None  # [blocks, heads, planes, block_size] float32


@dataclass(frozen=True, slots=True)
class Batch:
    """Where each row of a step belongs. All int32; a sequence's rows are adjacent and in order."""

    positions: Tensor  # [rows]
    slots: Tensor  # [rows], block * block_size + offset in the block; -1 stores nothing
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

    A layer's pages have two planes: keys, then values. Every op accepts zero rows.
    """

    name: str

    def pack(self, weight: Tensor, bias: Tensor | None = None) -> PackedWeight: ...

    def empty(self, rows: int, width: int) -> Tensor:
        """An uninitialised activation, such as `call_out` can fill."""

    def embed(self, ids: Tensor, table: PackedWeight, first: int = 0) -> Tensor:
        """The table holds the ids from `first` on. Any other id gives a row of zeros."""

    def linear(self, x: Tensor, weight: PackedWeight) -> Tensor: ...

    def add_norm(self, x: Tensor | None, residual: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Adds `x` into `residual`, in place, and returns the RMS norm of the sum."""

    def gated_silu(self, x: Tensor) -> Tensor:
        """silu(first half) * second half."""

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor: ...

    def rope_append(
        self, qkv: Tensor, pages: Pages, batch: Batch, rotations: Tensor, norms: HeadNorms | None
    ) -> Tensor:
        """Stores the rotated keys and the values in their slots; returns the rotated queries.

        `rotations` is [positions, head_dim]: each position's cosines, then its sines.
        """

    def attention(
        self, queries: Tensor, pages: Pages, batch: Batch, scale: float, window: int | None
    ) -> Tensor:
        """Causal attention over the pages, which already hold this step's keys and values.

        A key or value that is not finite spoils only the rows that may see it.
        """

    def copy_tokens(
        self, source: Pages, source_slots: Tensor, target: Pages, target_slots: Tensor
    ) -> None:
        """Copies every head and plane of some tokens, between any block sizes and dtypes.

        Slots are int32, and no target slot comes twice. Equal dtypes copy exactly; others pass
        through float32 and are stored as `rope_append` stores them.
        """

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """Each row's token id, or -1 where its largest logit is NaN or infinite."""

    def log_sum_exp(self, logits: Tensor) -> Tensor: ...

    def call_out(self, function: Callable[..., None], *tensors: Tensor) -> None:
        """Runs `function(*tensors)`: any Python, such as a collective that fills them in place.

        Under `capture` it runs at this point of every replay, and may be given aliases.
        """

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A cheaper way to call `compute` again and again, on new contents of the same tensors.

        `compute` may only call these ops and take views. A result is valid until the next call
        of anything captured.
        """
