"""An architecture as data. A family turns its config into this, and the decoder runs it.

Weights are named as the family's published checkpoints name them. Within a layer, a name is
relative to that layer.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from typing import Literal

from splitserve.common.checkpoint.weight_formats import WeightFormat
from splitserve.common.spec.retention import (
    FULL,
    RECURRENT,
    Retention,
    chunked_window,
    sliding_window,
)
from splitserve.common.spec.rope import Rope
from splitserve.kernels.glu import SWIGLU, Glu

KV = "kv"
SSM = "ssm"
CONV_X = "conv_x"
CONV_BC = "conv_bc"
INDEX_KEYS = "index_keys"
COMPRESSED_KV = "compressed_kv"
HIDDEN_STATES = "draft_features"  # the pool with what a draft head reads of its target

Axes = list[tuple[str, int]]


@dataclass(frozen=True, slots=True)
class StateSpec:
    """Something that a mixer keeps: [heads or groups, planes, width].

    A paged state has that for each token. Any other has it once for a sequence, in float32.
    """

    heads: int
    groups: int
    per_group: bool  # which ranks replicate, where they outnumber the groups
    planes: int
    width: int
    retention: Retention = FULL
    tokens_per_entry: int = 1  # a compressed state has it once for each run of so many tokens
    exact: bool = False  # it is paged in float32, whatever `--kv-dtype` is


@dataclass(frozen=True, slots=True)
class QueryScaling:
    """A query is multiplied by 1 + beta * ln(1 + (position + offset) // period)."""

    beta: float
    period: int
    offset: int = 0


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    query_heads: int
    kv_heads: int
    head_dim: int
    rope: Rope | None
    interleaved: bool = False  # the rotation pairs neighbours, not the two halves
    scale: float | None = None  # of the scores, if not 1 / sqrt(head_dim)
    query_scaling: QueryScaling | None = None
    score_cap: float | None = None
    sinks: bool = False  # each head has a learned score that attends to nothing
    window: int | None = None
    chunked: bool = False  # a window starts at the latest multiple of its size, and does not slide
    first_position: int = 0  # that any query sees
    # With "qk", the key projection gives the values too. With "q", the layer caches nothing, and
    # reads the cache of the latest layer that has the same states.
    projections: Literal["qkv", "qk", "q"] = "qkv"
    gated: bool = False  # in q_proj each head is followed by a sigmoid gate for its output
    qkv_bias: bool = False
    output_bias: bool = False
    # RMS norms before the rotation: of each head, of all heads as one, or of each with no weights.
    qk_norm: Literal["head", "all", "weightless"] | None = None
    value_norm: bool = False  # of each head, with no weights. It needs a `qk_norm` of each head
    module: str = "self_attn"
    fused: str | None = None  # one module that holds the projections end to end
    output: str = "o_proj"
    norms: tuple[str, str] = ("q_norm", "k_norm")
    sinks_name: str = "sinks"
    value_dim: int | None = None  # if less than `head_dim`
    value_scale: float = 1.0
    blocks_by_head: bool = False  # a head's key and value may have been quantised as one matrix

    @property
    def states(self) -> dict[str, StateSpec]:
        kind = chunked_window if self.chunked else sliding_window
        retention = kind(self.window) if self.window else FULL
        return {KV: StateSpec(self.query_heads, self.kv_heads, True, 2, self.head_dim, retention)}

    def splittable(self) -> Axes:
        return [("query heads", self.query_heads)]


@dataclass(frozen=True, slots=True)
class CompressorSpec:
    """Pools each run of tokens into one cache entry, under the name `state`.

    The values and gates of an unfinished run wait in a sliding window, a row for each token. So a
    sequence can stop anywhere, and go on from there in any worker.
    """

    state: str
    tokens_per_entry: int
    width: int
    overlaps: bool  # an entry also pools the run before its own

    @property
    def inputs_state(self) -> str:
        return f"{self.state}_inputs"

    @property
    def input_width(self) -> int:
        return self.width * (1 + self.overlaps)

    def states(self, heads: int) -> dict[str, StateSpec]:
        run = self.tokens_per_entry
        window = sliding_window(run * (1 + self.overlaps))
        return {
            self.state: StateSpec(heads, 1, True, 1, self.width, tokens_per_entry=run),
            self.inputs_state: StateSpec(heads, 1, True, 2, self.input_width, window, exact=True),
        }


@dataclass(frozen=True, slots=True)
class IndexerSpec:
    """Scores a small key of each cache entry, to pick the `top_k` that attention reads."""

    heads: int
    head_dim: int
    top_k: int
    interleaved: bool  # the rotation pairs neighbours, not the two halves
    compressor: CompressorSpec | None = None  # of its keys
    reused: bool = False  # the layer has no indexer, and takes the choice of the layer before

    def states(self, heads: int) -> dict[str, StateSpec]:
        """Of a layer with that many query heads."""
        if self.compressor:
            return self.compressor.states(heads)
        return {} if self.reused else {INDEX_KEYS: StateSpec(heads, 1, True, 1, self.head_dim)}


@dataclass(frozen=True, slots=True)
class LatentAttentionSpec:
    """Every head's keys and values derive from one latent a token, and only that is cached."""

    query_heads: int
    query_rank: int | None
    latent_rank: int
    unrotated_dim: int  # of a query or key head, whose other part is `rotated_dim`
    rotated_dim: int
    value_dim: int
    rope: Rope | None
    interleaved: bool  # the rotation pairs neighbours, not the two halves
    scale: float
    norm_eps: float
    first_position: int = 0  # that any query sees
    bias: bool = False
    module: str = "self_attn"
    indexer: IndexerSpec | None = None

    @property
    def states(self) -> dict[str, StateSpec]:
        latents = StateSpec(self.query_heads, 1, True, 1, self.latent_rank + self.rotated_dim)
        return {KV: latents} | (self.indexer.states(self.query_heads) if self.indexer else {})

    def splittable(self) -> Axes:
        return [("query heads", self.query_heads)]


@dataclass(frozen=True, slots=True)
class CompressedAttentionSpec:
    """One softmax over a window of tokens, any compressed entries, and a sink for each head.

    All heads share one key, which is also the value. The rotation is therefore undone in their
    outputs, and each group of those is projected to `output_rank` before all are joined.
    """

    query_heads: int
    head_dim: int
    query_rank: int
    output_groups: int
    output_rank: int
    window: int
    rope: Rope  # of a head's trailing elements
    compressor: CompressorSpec | None = None
    indexer: IndexerSpec | None = None  # without one, all the compressed entries are read
    first_position: int = 0  # of the window's, that any query sees
    module: str = "attn"

    @property
    def states(self) -> dict[str, StateSpec]:
        heads = self.query_heads
        states = {KV: StateSpec(heads, 1, True, 1, self.head_dim, sliding_window(self.window))}
        for part in (self.compressor, self.indexer):
            states |= part.states(heads) if part else {}
        return states

    def splittable(self) -> Axes:
        return [("groups of attention heads", self.output_groups)]


def _recurrent_states(
    heads: int, groups: int, head_dim: int, state_size: int, taps: int
) -> dict[str, StateSpec]:
    """A matrix for each head, and the last inputs of the convolution in front of it."""
    return {
        SSM: StateSpec(heads, groups, False, 1, state_size * head_dim, RECURRENT),
        CONV_X: StateSpec(heads, groups, False, 1, (taps - 1) * head_dim, RECURRENT),
        CONV_BC: StateSpec(heads, groups, True, 2, (taps - 1) * state_size, RECURRENT),
    }


@dataclass(frozen=True, slots=True)
class MambaSpec:
    """Mamba-2. The heads of a group share their B and C, and their output is normed together."""

    heads: int
    groups: int
    head_dim: int
    state_size: int
    taps: int
    step_limits: tuple[float, float] = (0, math.inf)
    conv_bias: bool = True
    projection_bias: bool = False
    module: str = "mixer"

    @property
    def states(self) -> dict[str, StateSpec]:
        return _recurrent_states(self.heads, self.groups, self.head_dim, self.state_size, self.taps)

    def splittable(self) -> Axes:
        return [("Mamba heads", self.heads)]


@dataclass(frozen=True, slots=True)
class DeltaNetSpec:
    """Gated DeltaNet. Its values, keys and queries are kept as Mamba's x, B and C are."""

    value_heads: int
    key_heads: int  # each with its query, and shared by a group of value heads
    value_dim: int
    key_dim: int
    taps: int
    interleaved: bool = False  # two matrices hold all the projections, a key head at a time
    module: str = "linear_attn"

    @property
    def states(self) -> dict[str, StateSpec]:
        heads = self.value_heads, self.key_heads
        return _recurrent_states(*heads, self.value_dim, self.key_dim, self.taps)

    def splittable(self) -> Axes:
        return [("DeltaNet value heads", self.value_heads)]


@dataclass(frozen=True, slots=True)
class KimiDeltaSpec:
    """A DeltaNet in which each row of a head's state has its own decay."""

    heads: int
    head_dim: int
    taps: int
    module: str = "self_attn"

    @property
    def states(self) -> dict[str, StateSpec]:
        return _recurrent_states(self.heads, self.heads, self.head_dim, self.head_dim, self.taps)

    def splittable(self) -> Axes:
        return [("DeltaNet heads", self.heads)]


@dataclass(frozen=True, slots=True)
class ShortConvSpec:
    """A depthwise convolution between two gates. Runs of its channels take the place of heads."""

    channels: int
    taps: int
    bias: bool = False
    module: str = "conv"

    @property
    def head_dim(self) -> int:
        return math.gcd(self.channels, 64)

    @property
    def heads(self) -> int:
        return self.channels // self.head_dim

    @property
    def states(self) -> dict[str, StateSpec]:
        width = (self.taps - 1) * self.head_dim
        return {CONV_X: StateSpec(self.heads, self.heads, False, 1, width, RECURRENT)}

    def splittable(self) -> Axes:
        return [(f"runs of {self.head_dim} convolution channels", self.heads)]


@dataclass(frozen=True, slots=True)
class MlpSpec:
    width: int
    bias: bool = False
    activation: Glu | Literal["relu_squared"] = SWIGLU
    module: str = "mlp"
    inputs: tuple[str, ...] = ("gate_proj", "up_proj")  # one tensor may hold both, gate first
    output: str = "down_proj"

    @property
    def gated(self) -> bool:
        return isinstance(self.activation, Glu)

    def splittable(self) -> Axes:
        return [("MLP units", self.width)]


@dataclass(frozen=True, slots=True)
class RouterSpec:
    """The fields up to `module` mean what those of the kernels' `Routing` do."""

    experts: int
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    module: str = "mlp.gate"
    logit_bias: bool = False
    score_bias: str | None = None  # the tensor that is added to the scores, only to rank them
    expert_scales: str | None = None  # the tensor with a factor for each expert's weight
    table: str | None = None  # the tensor that lists each token's experts, if that is fixed


@dataclass(frozen=True, slots=True)
class BottleneckSpec:
    """Projections around the routed experts, which then work in a narrower space."""

    width: int
    bias: bool
    down: str
    up: str


@dataclass(frozen=True, slots=True)
class MoeSpec:
    """The experts' module holds one numbered module for each, or tensors that stack them all."""

    router: RouterSpec
    expert: MlpSpec
    shared: MlpSpec | None = None
    bottleneck: BottleneckSpec | None = None
    shared_gate: str | None = None  # the module whose sigmoid scales the shared expert
    weighs_inputs: bool = False  # the router's weights scale the experts' inputs, not their outputs
    # Of stacked experts only:
    transposed: bool = False  # they are published as [experts, inputs, outputs]
    interleaved: bool = False  # gates and values alternate

    def splittable(self) -> Axes:
        shared = self.shared.splittable() if self.shared else []
        return [("units in an expert", self.expert.width), *shared]


AnyAttentionSpec = AttentionSpec | LatentAttentionSpec | CompressedAttentionSpec
MixerSpec = AnyAttentionSpec | MambaSpec | DeltaNetSpec | KimiDeltaSpec | ShortConvSpec


@dataclass(frozen=True, slots=True)
class HyperSpec:
    """Hyper-connections: each branch reads a mix of several residual streams, and remixes them."""

    streams: int
    iterations: int
    eps: float
    mixer: str = "hc_attn"  # this and the next are relative to a layer
    mlp: str = "hc_ffn"


@dataclass(frozen=True, slots=True)
class ParallelMlpSpec:
    """A dense MLP beside a layer's experts. Each has its own norms, and their outputs are added."""

    dense: MlpSpec
    dense_output_norm: str
    router_scale: str  # the weights of the router's norm, times sqrt(hidden_size)
    experts_norm: str
    experts_output_norm: str


@dataclass(frozen=True, slots=True)
class LayerInputsSpec:
    """Each layer has an input of its own for a token, which a gated MLP adds after the layer's MLP.

    The input is the layer's part of a second embedding, plus its part of a projection of the first.
    """

    width: int
    vocab_size: int
    embedding: str
    projection: str
    norm: str
    gate: str  # this and the rest are relative to a layer
    output: str
    output_norm: str


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """A mixer moves information between positions and owns the layer's cached state."""

    mixer: MixerSpec | None
    mlp: MlpSpec | MoeSpec | None
    mixer_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    mixer_output_norm: str | None = None
    mlp_output_norm: str | None = None
    parallel_mlp: ParallelMlpSpec | None = None  # `mlp_norm` is then the dense one's
    scalar: str | None = None  # a weight that multiplies the residual stream as it leaves

    @property
    def routed(self) -> int:
        """How many experts a token goes to."""
        return self.mlp.router.top_k if isinstance(self.mlp, MoeSpec) else 0

    @property
    def routes_by_token(self) -> bool:
        return isinstance(self.mlp, MoeSpec) and bool(self.mlp.router.table)

    @property
    def reused_entries(self) -> int:
        """How many it takes from the choice of the layer before."""
        indexer = self.mixer.indexer if isinstance(self.mixer, LatentAttentionSpec) else None
        return indexer.top_k if indexer and indexer.reused else 0

    @property
    def shares_states(self) -> bool:
        return isinstance(self.mixer, AttentionSpec) and self.mixer.projections == "q"

    @property
    def states(self) -> dict[str, StateSpec]:
        """Those that it keeps."""
        return self.mixer.states if self.mixer and not self.shares_states else {}

    @property
    def parts(self) -> list[MixerSpec | MlpSpec | MoeSpec]:
        dense = self.parallel_mlp.dense if self.parallel_mlp else None
        return [part for part in (self.mixer, self.mlp, dense) if part]


def without_first_position(layers: tuple[LayerSpec, ...]) -> tuple[LayerSpec, ...]:
    """For a draft head: the first token has no hidden state before it, and so no entry."""
    return tuple(
        replace(layer, mixer=replace(layer.mixer, first_position=1))
        if isinstance(layer.mixer, AnyAttentionSpec)
        else layer
        for layer in layers
    )


@dataclass(frozen=True, slots=True)
class MtpSpec:
    """A checkpoint's first multi-token-prediction module. These names are not relative.

    Its layers start from `projection` of the normed embedding and hidden state, in that order.
    With hyper-connections, it projects the embedding alone, and `hidden_projection` each stream.
    """

    layers: tuple[LayerSpec, ...]
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str
    layers_module: str = "mtp.layers"
    first_layer: int = 0
    hidden_projection: str = ""
    final_connection: str = ""
    before_norm: bool = False  # a hidden state is the residual stream, and not its final norm


@dataclass(frozen=True, slots=True)
class ModelNames:
    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    first_layer: int = 0  # its number in that module
    final_norm: str = "model.norm"
    final_connection: str = "hc_head"  # which adds up the streams, if there are several
    head: str = "lm_head"
    # Patterns and their replacements, which turn other spellings into the published ones.
    aliases: tuple[tuple[str, str], ...] = ()
    # A weight that only a multi-token-prediction layer has. Those follow the model's own layers.
    draft_marker: str | None = None


@dataclass(frozen=True, slots=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    tied_embeddings: bool
    context: int
    dtype: str
    names: ModelNames = ModelNames()
    context_is_limit: bool = True  # otherwise it is only a default, and any length will run
    weight_format: WeightFormat = field(default_factory=WeightFormat)
    embedding_scale: float = 1.0
    branch_scale: float = 1.0  # of each mixer's and MLP's output
    logit_scale: float = 1.0
    mtp: MtpSpec | None = None  # only `--speculate mtp` loads it
    logit_cap: float | None = None
    norm_offset: float = 0.0  # is added to the stored weights of each norm
    layer_inputs: LayerInputsSpec | None = None
    # A worker with a longer context than this rotates every position otherwise. It is the default.
    short_context: int | None = None
    hyper: HyperSpec | None = None

    @property
    def residual_width(self) -> int:
        return self.hidden_size * (self.hyper.streams if self.hyper else 1)

    @property
    def experts(self) -> int:
        """In each mixture-of-experts layer. 0 if there is none."""
        mlps = (layer.mlp for layer in self.layers)
        return next((mlp.router.experts for mlp in mlps if isinstance(mlp, MoeSpec)), 0)

    @property
    def pools(self) -> dict[tuple[str, StateSpec], str]:
        """The name of the pool for each state. Layers share one if they keep it in the same way."""
        pools: dict[tuple[str, StateSpec], str] = {}
        for name, state in (pair for layer in self.layers for pair in layer.states.items()):
            earlier = sum(other == name for other, _ in pools)
            pools.setdefault((name, state), f"{name}.{earlier}" if earlier else name)
        return pools

    @property
    def retentions(self) -> list[Retention]:
        """Of its cache groups, in the order of their indices.

        The first keeps all tokens, even if no layer does: its keys say which prompts have been
        seen, and it is where a drafter's pages go. Those with block tables come before any without.
        """
        retentions = dict.fromkeys([FULL, *(state.retention for _, state in self.pools)])
        return sorted(retentions, key=lambda retention: not retention.paged)

    @property
    def stage_starts(self) -> list[int]:
        """The layers at which a pipeline stage may start. It must hold every cache it reads."""
        starts: list[int] = []
        keepers: dict[StateSpec, int] = {}
        for index, layer in enumerate(self.layers):
            starts.append(index)
            keepers |= dict.fromkeys(layer.states.values(), index)
            for state in layer.mixer.states.values() if layer.mixer else ():
                del starts[bisect_right(starts, keepers[state]) :]
        return starts

    def splittable(self) -> Axes:
        """The axes that tensor parallelism splits, and their lengths."""
        axes = [axis for layer in self.layers for part in layer.parts for axis in part.splittable()]
        return [*axes, ("tokens in its vocabulary", self.vocab_size)]


@dataclass(frozen=True, slots=True)
class DraftSpec:
    """A draft model, or the layers of a head that drafts from its target's hidden states."""

    model: ModelSpec
    vocab_size: int  # of its logits
    hidden_state_layers: tuple[int, ...] = ()  # a head reads the residual stream entering these
