"""An architecture as data. A family turns its config into this, and the decoder runs it."""

from dataclasses import dataclass

from splitserve.common.models.rope import Rope

KV = "kv"


@dataclass(frozen=True, slots=True)
class StateSpec:
    """Something that a mixer keeps: [heads or groups, planes, width].

    The state named `KV` has that for every token, in blocks. Any other has it once for a sequence,
    in a float32 slot. All the layers that keep a state of one name keep it in one shape.
    """

    heads: int
    groups: int
    per_group: bool  # which ranks replicate, where they outnumber the groups
    planes: int
    width: int


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    query_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False

    @property
    def states(self) -> dict[str, StateSpec]:
        return {KV: StateSpec(self.query_heads, self.kv_heads, True, 2, self.head_dim)}


@dataclass(frozen=True, slots=True)
class MlpSpec:
    width: int
    bias: bool = False


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """A mixer moves information between positions and owns the layer's cached state."""

    mixer: AttentionSpec
    mlp: MlpSpec

    @property
    def states(self) -> dict[str, StateSpec]:
        return self.mixer.states


@dataclass(frozen=True, slots=True)
class ModelSpec:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float
    rope: Rope
    tied_embeddings: bool
    context: int
    dtype: str

    @property
    def experts(self) -> int:
        """In each mixture-of-experts layer. 0 if there is none."""
        return 0

    def splittable(self) -> list[tuple[str, int]]:
        """The axes that tensor parallelism splits, and their lengths."""
        axes = [("query heads", layer.mixer.query_heads) for layer in self.layers]
        axes += [("MLP units", layer.mlp.width) for layer in self.layers]
        return [*axes, ("tokens in its vocabulary", self.vocab_size)]
