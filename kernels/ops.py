"""The interface that every kernel back end implements. It knows tensors, not requests."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from splitserve.kernels.glu import Glu
from splitserve.kernels.quantised import Encoding, Factor, Quantised

MAX_HEAD_DIM = 1024  # the widest page that every back end must take
UNIT_LENGTH_EPS = 1e-6  # added to the squared length of a DeltaNet's query or key
CPU = torch.device("cpu")

T = TypeVar("T")
# What ops have worked out from some indices, for later calls with the same ones. A caller starts
# with an empty dict whenever the indices' contents may have changed.
Plans = dict[Hashable, Any]


def planned(plans: Plans | None, key: Hashable, make: Callable[[], T]) -> T:
    plans = {} if plans is None else plans
    if key not in plans:
        plans[key] = make()
    plan: T = plans[key]
    return plan


class UnsupportedError(Exception):
    """The back end cannot run here, or not at that shape and dtype. The message gives a fix."""


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """An [outputs, inputs] matrix, laid out as the back end that packed it likes."""

    data: Tensor
    bias: Tensor | None
    outputs: int
    inputs: int
    quantised: "PackedCodes | None" = None


@dataclass(frozen=True, slots=True)
class PackedStack:
    """`count` [outputs, inputs] matrices, one for each expert or head."""

    data: Tensor
    count: int
    outputs: int
    inputs: int
    quantised: "PackedCodes | None" = None
    bias: Tensor | None = None  # [count, outputs] float32. Only `expert_linear` takes one

    def check(self, weight: Tensor) -> None:
        if weight.shape != (self.outputs, self.inputs):
            raise ValueError(f"expected a {self.outputs} x {self.inputs} matrix: {weight.shape}")

    def only(self, bias: Tensor | None) -> PackedWeight:
        """Of a stack of one."""
        return PackedWeight(self.data[0], bias, self.outputs, self.inputs, self.quantised)


@dataclass(frozen=True, slots=True)
class PackedCodes:
    """How to read `data` that holds the codes of `Quantised` matrices, which explains the fields.

    Each tensor's first axis is the stack's.
    """

    encoding: Encoding
    zero: int
    columns: int
    scales: tuple[Factor, ...]
    offsets: tuple[Factor, ...]
    sources: Tensor | None  # [count, columns] int32

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.scales + self.offsets


@dataclass(frozen=True, slots=True)
class Pages:
    """Cached tokens. The first three dimensions may have any strides; the rest are contiguous.

    `data` is float32, bfloat16 or float16, or, with `scales`, float8_e4m3fn, float8_e5m2 or int8.
    A row's scale is its largest magnitude / the dtype's largest finite value, and it stores
    value / scale, rounded to nearest even. A row whose scale is 0 stores zeros, and a row that is
    not finite stores zeros under a NaN scale.

    In a compressed cache, entry e stands for the `tokens_per_entry` tokens up to position
    (e + 1) * tokens_per_entry - 1. It lies in that position's block, in the row that is the
    position's offset there // tokens_per_entry. So a block may have any number of tokens.
    """

    data: Tensor  # [blocks, heads, planes, block_size, width]
    scales: Tensor | None = None  # [blocks, heads, planes, block_size] float32
    tokens_per_entry: int = 1
    tokens_per_block: int | None = None  # if that is not the number of a page's rows

    @property
    def block_tokens(self) -> int:
        return self.tokens_per_block or self.data.shape[3]

    def check(self) -> None:
        if (self.scales is not None) != (self.data.itemsize == 1):
            verb = "need" if self.scales is None else "take no"
            raise ValueError(f"pages of {self.data.dtype} {verb} scales")

    def check_copy(self, slots: Tensor, target: "Pages", target_slots: Tensor) -> None:
        sizes = [(*side.data.shape[1:3], side.data.shape[4]) for side in (self, target)]
        if sizes[0] != sizes[1] or len(slots) != len(target_slots):
            raise ValueError("both sides of a copy need the same tokens, heads, planes and width")


@dataclass(frozen=True, slots=True)
class RecurrentState:
    """One layer's slots: float32, with any strides but a contiguous last dimension.

    That dimension crosses the wire, so its order is the same on every back end: `ssm` is
    [state_size, head_dim], and a conv band is its last inputs, oldest first, [taps - 1, channels].
    Head h reads the B and C of group h // (heads // groups).

    The names are Mamba's. In a DeltaNet, x, B and C are the values, the keys and the queries.
    """

    ssm: Tensor  # [slots, heads, state_size * head_dim]
    conv_x: Tensor  # [slots, heads, (taps - 1) * head_dim]
    conv_bc: Tensor  # [slots, groups, 2, (taps - 1) * state_size], B before C
    head_dim: int

    @staticmethod
    def of_conv(conv_x: Tensor, head_dim: int) -> "RecurrentState":
        """Of a convolution on its own: no groups, and a state size of 0."""
        ssm = conv_x[:, :, :0]
        return RecurrentState(ssm, conv_x, ssm[:, :0, None].expand(-1, -1, 2, -1), head_dim)

    @property
    def heads(self) -> int:
        return self.ssm.shape[1]

    @property
    def groups(self) -> int:
        return self.conv_bc.shape[1]

    @property
    def state_size(self) -> int:
        return self.ssm.shape[2] // self.head_dim


@dataclass(frozen=True, slots=True)
class Batch:
    """Where each row of a step belongs. All int32; a sequence's rows are adjacent and in order.

    Sequences may share a state source, which is read as it was before the op, and is left alone
    unless it is also a target. No two rows share a target.

    Padding sequences come last, have no rows and have state source -1. Padding rows come after
    `row_starts[-1]`, with position 0, slot -1 and state target -1. An op may give them any value.
    """

    positions: Tensor  # [rows]
    slots: Tensor  # [rows], block * block_size + offset in the block; -1 stores nothing
    row_starts: Tensor  # [sequences + 1]
    table_starts: Tensor  # [sequences], where each sequence's blocks begin in block_table
    block_table: Tensor  # a run of block ids for each sequence; other entries may hold anything
    state_sources: Tensor  # [sequences], the slot of the state before the first row; -1 for zeros
    state_targets: Tensor  # [rows], the slot that takes the state after this row; -1 for none
    decode_only: bool = False  # a promise that no sequence has more than one row
    previous_slots: Tensor | None = None  # [rows], of the position before, for models that ask
    plans: Plans | None = None  # shared by the layers of one forward pass
    # [rows], the last position that each row attends to, if not its own. It lies within the step's
    # rows of that sequence, and is no earlier than that of the row before.
    horizons: Tensor | None = None
    rotary_positions: Tensor | None = None  # [rows, 3], on the axes of a RoPE that has several


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """RMS norms for each head, applied before the rotation."""

    query: Tensor  # [head_dim]
    key: Tensor | None
    eps: float
    value: Tensor | None = None


@dataclass(frozen=True, slots=True)
class AppendOptions:
    # What `qkv` holds. With "qk", the keys are also the values, as they were before their norm and
    # rotation. With "q", nothing is stored.
    parts: Literal["qkv", "qk", "q"] = "qkv"
    # Between the two elements that turn together: 1 pairs neighbours. None is the number of pairs,
    # which pairs the halves of a head's leading part. Elements in no pair are left as they are.
    pair_distance: int | None = None
    query_scales: Tensor | None = None  # [positions], applied after the rotation
    value_padding: int = 0  # values are so much narrower than keys, and are stored with zeros

    def query_heads(self, qkv: Tensor, pages: Pages) -> int:
        _, kv_heads, _, _, head_dim = pages.data.shape
        width = qkv.shape[1] + kv_heads * self.value_padding
        return width // head_dim - (len(self.parts) - 1) * kv_heads

    def pairing(self, rotations: Tensor | None) -> tuple[int, int]:
        """The number of pairs, and the distance within one."""
        pairs = 0 if rotations is None else rotations.shape[1] // 2
        return pairs, self.pair_distance or pairs


@dataclass(frozen=True, slots=True)
class AttentionOptions:
    first_position: int = 0  # no row sees the positions before it
    chunked: bool = False  # a window starts at the latest multiple of its size, and does not slide
    score_cap: float | None = None  # a scaled score becomes cap * tanh(score / cap)
    sinks: Tensor | None = None  # [heads], a score that joins each softmax and has no value

    @property
    def is_plain(self) -> bool:
        return self.sinks is None and self == PLAIN_ATTENTION


PLAIN_APPEND, PLAIN_ATTENTION = AppendOptions(), AttentionOptions()


@dataclass(frozen=True, slots=True)
class Rotation:
    """Of the leading elements of each head, or the `trailing` ones."""

    table: Tensor  # [positions, 2 * pairs], as for `rope_append`
    interleaved: bool = False  # it pairs neighbours, not the two halves
    trailing: bool = False
    lag: int = 0  # a row turns as the position so far before its own does, or as position 0
    backwards: bool = False

    def pairing(self, head_dim: int) -> tuple[int, int, int]:
        """The number of pairs, the distance within one, and the elements before the first."""
        pairs = self.table.shape[1] // 2
        return pairs, 1 if self.interleaved else pairs, (head_dim - 2 * pairs) * self.trailing


@dataclass(frozen=True, slots=True)
class Entries:
    """What each row may read of its sequence's cache, which has one head and one plane.

    That is every entry from the `first` on whose tokens end at the row's position or before it.
    """

    pages: Pages
    batch: Batch
    first: int = 0
    window: int | None = None  # only so many of the latest
    chosen: Tensor | None = None  # only those that `select_entries` gave, from the same ones


@dataclass(frozen=True, slots=True)
class HyperWeights:
    """Of a hyper-connection between n residual streams and a branch. See `Ops.read_streams`."""

    streams: int
    scales: Tensor  # [2 * n + n * n], or [n] if nothing will be written back
    biases: Tensor
    iterations: int
    eps: float
    norm_eps: float


@dataclass(frozen=True, slots=True)
class LatentWeights:
    """Each head's W_UK and W_UV, as the absorbed form of latent attention multiplies by them."""

    into_latent: PackedStack  # [heads, rank, nope]
    out_of_latent: PackedStack  # [heads, value width, rank]

    @property
    def rank(self) -> int:
        return self.into_latent.outputs


@dataclass(frozen=True, slots=True)
class ScanWeights:
    dt_bias: Tensor  # [heads]
    a: Tensor  # [heads], -exp(A_log)
    d: Tensor  # [heads]
    dt_limits: tuple[float, float]


@dataclass(frozen=True, slots=True)
class DeltaWeights:
    dt_bias: Tensor  # [heads], or [heads * state_size] if each row of a state has its own decay
    a: Tensor  # [heads], -exp(A_log)
    norm: Tensor  # [heads, head_dim]
    eps: float
    sigmoid_gate: bool = False  # in place of SiLU

    @property
    def decays_by_row(self) -> bool:
        return len(self.dt_bias) > len(self.a)


@dataclass(frozen=True, slots=True)
class Routing:
    """How a row picks its experts. Every tie goes to the lower index.

    Experts are ranked by their logit, or by score + `bias` if there is a bias. They form `groups`
    equal runs, of which only the `top_groups` compete. A group is ranked by its best expert, as in
    DeepSeek-V2, or with a bias by the sum of its best two, as in V3.

    The winners' weights are their scores, divided by their sum + 1e-20 if `normalize`, times
    `scale` and their `expert_scales`. A softmax of the top k logits is "softmax" with `normalize`.
    """

    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"]
    normalize: bool
    scale: float = 1.0
    bias: Tensor | None = None  # [experts]
    groups: int = 1
    top_groups: int = 1
    expert_scales: Tensor | None = None  # [experts]
    table: Tensor | None = None  # [vocabulary, top_k] int32: each token's winners, none twice

    def check(self, experts: int) -> None:
        open_experts = experts // self.groups * self.top_groups
        if experts % self.groups or not self.top_k <= open_experts <= experts:
            raise ValueError(
                f"cannot pick {self.top_k} of {experts} experts "
                f"from {self.top_groups} of {self.groups} equal groups"
            )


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


@dataclass(frozen=True, slots=True)
class Replay:
    """What `Ops.capture` gives, on a back end that records."""

    steps: list[Callable[[], object]]
    result: Tensor
    compute: Callable[[], Tensor]  # holds the tensors whose addresses were recorded

    def __call__(self) -> Tensor:
        for step in self.steps:
            step()
        return self.result


class Ops(Protocol):
    """Matrices and pages keep their stored dtype. Other weights are float32 and contiguous.

    An activation is [rows, width], and may be a slice of another's columns. Ops take activations
    of any float dtype that they give, and give `activation_dtype` unless they say otherwise. Every
    op accepts zero rows. Every tensor is on `device`, but for those that are being packed.
    """

    name: str  # equal names give equal bits
    is_invariant: bool  # no output depends on which other rows, outputs or heads are computed
    device: torch.device
    activation_dtype: torch.dtype  # float32 on a CPU

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None
    ) -> PackedWeight:
        """Moves a matrix from the CPU to the device, in its own dtype or that one."""

    def empty_stack(self, count: int, outputs: int, inputs: int, dtype: torch.dtype) -> PackedStack:
        """Room for matrices, so that a loader need hold only one at a time."""

    def pack_into(self, stack: PackedStack, index: int, weight: Tensor) -> None:
        """Stores an [outputs, inputs] matrix, of any strides, in the stack's dtype."""

    def empty_quantised(self, count: int, outputs: int, like: Quantised) -> PackedStack:
        """Room for matrices of that kind. Only `linear`, `embed` and `expert_linear` take them.

        A product may round its activations to 8 bits, under scales that belong to one row.
        """

    def pack_rows(self, stack: PackedStack, index: int, rows: Tensor, part: Quantised) -> None:
        """Stores those outputs of one matrix, so that a loader need never hold all of it."""

    def empty(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """An uninitialised activation, such as `call_out` can fill."""

    def embed(self, ids: Tensor, table: PackedWeight, first: int = 0, scale: float = 1.0) -> Tensor:
        """The table's rows times `scale`, in float32, to start the residual.

        The table holds the ids from `first` on. Others give zeros.
        """

    def linear(self, x: Tensor, weight: PackedWeight, wide: bool = False) -> Tensor:
        """With `wide` the result is float32, as logits must be."""

    def head_linear(self, x: Tensor, stack: PackedStack) -> Tensor:
        """Multiplies each head by its own matrix, giving [rows, stack.count * stack.outputs].

        `x` holds `stack.count` equal heads, of which only the first `stack.inputs` columns count.
        """

    def add(self, x: Tensor, y: Tensor) -> Tensor: ...

    def concatenate(self, parts: list[Tensor]) -> Tensor:
        """Side by side."""

    def add_norm(
        self,
        x: Tensor | None,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        x_scale: float = 1.0,
        sum_scale: float = 1.0,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Adds `x * x_scale` into `residual`, in place, and returns the RMS norm of the sum.

        The sum is multiplied by `sum_scale` before it is stored. Without `x` it is a plain norm. A
        multiplier on the logits belongs in the last `weight`. With `bias` it is a layer norm, which
        first takes the mean away.
        """

    def head_squares(self, x: Tensor, head_dim: int) -> Tensor:
        """Each head's float32 sum of squares, [rows, heads], as `span_norm` takes them."""

    def sigmoid_gate(self, x: Tensor, gates: Tensor) -> Tensor:
        """x * sigmoid(gates)."""

    def soft_cap(self, logits: Tensor, cap: float) -> Tensor:
        """cap * tanh(logits / cap), in float32."""

    def glu(self, x: Tensor, unit: Glu) -> Tensor:
        """The first half of `x` holds the gates, and the second the values."""

    def relu_squared(self, x: Tensor) -> Tensor: ...

    def gelu(self, x: Tensor, exact: bool = False) -> Tensor:
        """In its tanh form, unless `exact`."""

    def take_rows(self, x: Tensor, indices: Tensor) -> Tensor:
        """In the dtype of `x`."""

    def rope_append(
        self,
        qkv: Tensor,
        pages: Pages,
        batch: Batch,
        rotations: Tensor | None,
        norms: HeadNorms | None,
        options: AppendOptions = PLAIN_APPEND,
    ) -> Tensor:
        """Stores the rotated keys in plane 0 and the values in plane 1; returns rotated queries.

        `rotations` is [positions, 2 * pairs]: each position's cosines, then its sines. With None,
        nothing is rotated.
        """

    def latent_append(
        self,
        queries: Tensor,  # [rows, heads * (nope + rope)]; only each head's rope part is read
        absorbed: Tensor,  # [rows, heads * rank], from `head_linear` of `queries` by W_UK
        latent: Tensor,  # [rows, rank + rope]
        pages: Pages,  # 1 head and 1 plane, rank + rope wide
        batch: Batch,
        rotations: Tensor | None,  # [positions, rope], as for `rope_append`
        norm: Tensor,  # [rank]
        eps: float,
    ) -> Tensor:
        """Stores each latent with its first part RMS-normed and its rope part rotated.

        Returns queries to match, [rows, heads * (rank + rope)]: each head's absorbed part, then its
        rotated rope part. They go to `latent_attention`.
        """

    def attention(
        self,
        queries: Tensor,
        pages: Pages,
        batch: Batch,
        scale: float,
        window: int | None,
        value_width: int | None = None,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Tensor:
        """Causal attention over the pages, which already hold this step's keys and values.

        Keys are the first plane. Values are the last, which may be the same one, cut to
        `value_width`. A key or value that is not finite spoils only the rows that may see it.
        The block table's entries that lie behind the window of a sequence's first row are stale,
        and are not followed.
        """

    def latent_attention(
        self,
        absorbed: Tensor,  # from `latent_append`
        queries: Tensor,  # as `latent_append` was given them
        pages: Pages,
        batch: Batch,
        scale: float,
        weights: LatentWeights,
        first_position: int = 0,  # as in `AttentionOptions`
    ) -> Tensor:
        """Each head's attended values, [rows, heads * value width].

        This is the absorbed form. A back end that is not batch-invariant may instead expand a
        sequence's latents to keys and values, and attend with `queries`.
        """
        options = AttentionOptions(first_position)
        attended = self.attention(absorbed, pages, batch, scale, None, weights.rank, options)
        return self.head_linear(attended, weights.out_of_latent)

    def rotate_heads(
        self,
        x: Tensor,
        head_dim: int,
        positions: Tensor,
        rotation: Rotation,
        norm: Tensor | None = None,  # [head_dim], of an RMS norm before the rotation
        eps: float = 0.0,
    ) -> Tensor: ...

    def append_entries(self, x: Tensor, pages: Pages, batch: Batch) -> None:
        """Stores each row that completes an entry. `x` holds the planes of the pages' one head."""

    def compress(self, pages: Pages, batch: Batch, bias: Tensor, width: int) -> Tensor:
        """A float32 entry, [rows, width], for each row that ends a run of len(bias) tokens.

        The float32 pages hold each token's values and gates as two planes, and `bias` is added to
        the gates by a token's place in its run. Each column of an entry is a mean of its tokens'
        values, weighted by the softmax of their gates. Other rows give zeros.

        In pages of twice that width, an entry takes the second half of its own run's columns, and
        also the first half of those of the run before.
        """

    def select_entries(
        self, queries: Tensor, weights: Tensor, keys: Entries, top_k: int, most: int
    ) -> Tensor:
        """The numbers of each row's `top_k` best entries, ascending and then -1, as int32.

        An entry's score is the sum over the heads of weight * relu(query . key), with `weights` of
        [rows, heads]. A tie goes to the earlier entry, and NaN counts as the lowest score. No
        sequence has more than `most` entries.
        """

    def sparse_attention(
        self,
        queries: Tensor,
        sources: Sequence[Entries],
        scale: float,
        value_width: int | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """One softmax over the entries of one or two caches of the same width and dtype.

        An entry is a key, and its first `value_width` columns are also the value. No other entry
        is read. `sinks` are those of `AttentionOptions`.
        """

    def read_streams(
        self, streams: Tensor, logits: Tensor, weights: HyperWeights
    ) -> tuple[Tensor, Tensor]:
        """A branch's float32 input from n residual streams, which lie side by side.

        `logits` are a product of the streams. They are divided by the streams' joint RMS, scaled
        and biased. The first n then give sigmoid + eps, by which the streams are added up.

        The rest become the second result, for `write_streams`: n gains of 2 * sigmoid, and an
        [n, n] matrix. That starts as each row's softmax + eps. Its columns and then its rows are
        divided by their sum + eps in turn, until the columns have had `iterations` turns.
        """

    def write_streams(self, streams: Tensor, output: Tensor, mixing: Tensor) -> None:
        """In place, stream j becomes gain[j] * output + the sum of matrix[i, j] * stream i."""

    def copy_tokens(
        self, source: Pages, source_slots: Tensor, target: Pages, target_slots: Tensor
    ) -> None:
        """Copies every head and plane of some tokens, between any block sizes and dtypes.

        Slots are int32, and no target slot comes twice but -1, which stores nothing. Equal dtypes
        copy exactly; others pass through float32 and are stored as `rope_append` stores them.
        """

    def causal_conv(
        self,
        xbc: Tensor,
        state: RecurrentState,
        batch: Batch,
        weight: Tensor,
        bias: Tensor | None,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """SiLU of a depthwise convolution along each sequence. Advances the conv bands.

        The channels are every head's x, every group's B, then every group's C. `weight` is
        [taps, channels], and its last tap meets the current row.

        Of two `gates`, shaped as `xbc`, the first multiplies the input and the second the output,
        which then gets no SiLU.
        """

    def scan(
        self,
        xbc: Tensor,  # from `causal_conv`
        dt: Tensor,  # [rows, heads]
        gate: Tensor,  # [rows, heads * head_dim]
        state: RecurrentState,
        batch: Batch,
        weights: ScanWeights,
    ) -> tuple[Tensor, Tensor]:
        """The Mamba-2 recurrence, one row after another. Advances `state.ssm`. For each head:

            step = clamp(softplus(dt + dt_bias), *dt_limits)
            ssm = ssm * exp(step * a) + outer(B, step * x)
            y = (C @ ssm + d * x) * silu(gate)

        Returns y, [rows, heads * head_dim], and each head's float32 sum of squares, [rows, heads].
        """

    def delta_rule(
        self,
        vkq: Tensor,  # from `causal_conv`
        dt: Tensor,  # [rows, len(weights.dt_bias)]
        beta: Tensor,  # [rows, heads]
        gate: Tensor,  # [rows, heads * head_dim]
        state: RecurrentState,
        batch: Batch,
        weights: DeltaWeights,
    ) -> Tensor:
        """Gated DeltaNet's recurrence, one row after another. Advances `state.ssm`.

        For each head, with k and q scaled to unit length:

            ssm = ssm * exp(softplus(dt + dt_bias) * a)
            ssm = ssm + outer(k, sigmoid(beta) * (v - k @ ssm))
            y = rms_norm(q @ ssm / sqrt(state_size)) * silu(gate)

        Returns y, [rows, heads * head_dim].
        """

    def span_norm(
        self, y: Tensor, squares: Tensor, weight: Tensor, eps: float, span: int, first: int = 0
    ) -> Tensor:
        """The RMS norm of `scan`'s y over each run of `span` heads, added in a fixed order.

        `weight` is [heads, head_dim]. `squares` holds whole runs, and so may have been gathered
        from several ranks: y's first head is its column `first`.
        """

    def route(
        self,
        logits: Tensor,
        routing: Routing,
        slots: Tensor | None = None,
        tokens: Tensor | None = None,  # [rows] int32, if the routing has a table
    ) -> tuple[Tensor, Tensor]:
        """Each row's int32 expert ids, ascending, and their float32 weights, both [rows, top_k].

        A row whose entry in `slots` is -1 is padding, and gets ids of -1 and weights of 0. A row
        with a logit that is not finite gets the first experts and weights of NaN.
        """

    def expert_linear(
        self, x: Tensor, stack: PackedStack, ids: Tensor, first: int = 0, plans: Plans | None = None
    ) -> Tensor:
        """One row for each of `ids` [rows, k], times that expert: [rows * k, stack.outputs].

        `x` has a row for each row of `ids`, or one for each id. The stack holds the experts from
        `first` on. Any other id costs nothing, and gives zeros without reading `x`. Calls with
        the same `ids` may share `plans`, and then one sort of the pairs by expert serves them all.
        """

    def combine(self, outputs: Tensor, weights: Tensor, shared: Tensor | None = None) -> Tensor:
        """Adds each row's k `outputs` times its `weights` [rows, k], in order, then `shared`."""

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        """Each row's token id, or -1 where its largest logit is NaN or infinite."""

    def log_sum_exp(self, logits: Tensor) -> Tensor: ...

    def call_out(self, function: Callable[..., object], *tensors: Tensor) -> None:
        """Runs `function(*tensors)`: any Python, such as a collective that fills them in place.

        Under `capture` it runs at this point of every replay, and may be given aliases.
        """

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A cheaper way to call `compute` again and again, on new contents of the same tensors.

        `compute` may only call these ops and take views. A result is valid until the next call
        of anything captured. On a GPU, capturing also runs `compute`, call-outs included.
        """
