"""An architecture as data. A family turns its config into this, and the decoder runs it."""

from dataclasses import dataclass

from splitserve.common.models.rope import Rope


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    query_heads: int
    kv_heads: int
    head_dim: int
    window: int | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    head_norms: bool = False


@dataclass(frozen=True, slots=True)
class MlpSpec:
    width: int
    bias: bool = False


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """A mixer moves information between positions and owns the layer's cached state."""

    mixer: AttentionSpec
    mlp: MlpSpec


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

    def splittable(self) -> list[tuple[str, int]]:
        """The axes that tensor parallelism splits, and their lengths."""
        axes = [("query heads", layer.mixer.query_heads) for layer in self.layers]
        axes += [("MLP units", layer.mlp.width) for layer in self.layers]
        return [*axes, ("tokens in its vocabulary", self.vocab_size)]
