"""How a model sees, as data: from pixels through a vision transformer to rows of its prompt."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

TOWER, PROJECTOR = "vision_tower", "multi_modal_projector"  # the modules, however they were saved


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True, slots=True)
class Tiling:
    """What becomes of an image of some size."""

    sizes: tuple[Size, ...]  # it is resized to each in turn
    tile: int = 0  # if set, it is then cut into such squares, and the whole of it makes one more

    @property
    def tiles(self) -> list[Size]:
        """Each is encoded alone, and gives one run of tokens."""
        if not (side := self.tile):
            return [self.sizes[-1]]
        width, height = self.sizes[-1]
        return [Size(side, side)] * (width // side * (height // side) + 1)


@dataclass(frozen=True, slots=True)
class PixelSpec:
    resample: int  # Pillow's number for the filter
    scale: float
    mean: tuple[float, ...]  # of each channel, once scaled
    deviation: tuple[float, ...]


@dataclass(frozen=True, slots=True)
class Norm:
    module: str | None  # None has no weights
    kind: Literal["layer", "rms"] = "layer"
    offset: float = 0.0  # is added to the stored weights


@dataclass(frozen=True, slots=True)
class Dense:
    module: str
    outputs: int
    bias: bool = False
    gelu: bool = False  # the exact one follows
    transposed: bool = False  # `module` is a bare [inputs, outputs] tensor


@dataclass(frozen=True, slots=True)
class Merge:
    """The patches of each token become one row: side by side, or else as their mean, scaled."""

    mean_scale: float | None = None


@dataclass(frozen=True, slots=True)
class Standardise:
    mean: str
    scale: str


Projector = tuple[Norm | Dense | Merge | Standardise, ...]


@dataclass(frozen=True, slots=True)
class TowerLayerNames:
    """Within a layer. A tuple of matrices may be a single one that holds them end to end."""

    attention_norm: str = "layer_norm1"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_output: str = "self_attn.out_proj"
    mlp_norm: str = "layer_norm2"
    mlp_inputs: tuple[str, ...] = ("mlp.fc1",)  # of two, the first is a gate
    mlp_output: str = "mlp.fc2"
    output_norms: tuple[str, str] | None = None  # of the attention and of the MLP
    head_norms: tuple[str, str] | None = None  # of queries and keys. Values then get a bare one


@dataclass(frozen=True, slots=True)
class TowerSpec:
    width: int
    depth: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_width: int
    norm_eps: float
    patch: int  # pixels along its side
    merge: int  # patches along a token's side
    projector: Projector
    # How a patch finds its learned position in a table of `table_side` squared: the same place,
    # the bucket that it falls in, or between the nearest. "axes" has a table for x and one for y.
    positions: Literal["same", "buckets", "interpolated", "axes"]
    table_side: int
    table: str = "embeddings.position_embedding.weight"
    patch_module: str = "embeddings.patch_embedding"
    patch_axes: tuple[int, ...] = ()  # of its weights, if it is a convolution
    layers: str = "encoder.layers"
    names: TowerLayerNames = TowerLayerNames()
    norm: Literal["layer", "rms"] = "layer"
    bias: bool = True
    scale: float | None = None  # of the scores, if not 1 / sqrt(head_dim)
    # Half of the pairs turn with a patch's row and half with its column. "yx" pairs the halves of
    # a head. "xy" gives each half of a head to one axis.
    rope: Literal["yx", "xy"] | None = None
    rope_theta: float = 10000
    clipped: bool = False  # each of a layer's matrices has bounds for its inputs and outputs
    # Deep-stack features: after those layers, a projector for one of the text model's first ones.
    taps: tuple[tuple[int, Projector], ...] = ()


@dataclass(frozen=True, slots=True)
class VisionSpec:
    tower: TowerSpec
    pixels: PixelSpec
    tiling: Callable[[Size], Tiling]  # raises a ValueError for a size that it cannot take
    # The text that takes an image's place in a prompt, given the text of each token id.
    spelling: Callable[[Tiling, Callable[[int], str]], str]
    token: int  # holds the place of each row of features
    placeholder: int  # what a chat template writes for an image, and `spelling` replaces
    around: tuple[int, int] | None = None  # what the template writes before and after that
    # In which layers the tokens of a run see each other both ways, and the longest such run.
    two_way: Literal["windows", "all"] | None = None
    longest_run: int = 0
    rope_sections: tuple[int, ...] = ()  # the pairs that turn with time, with rows, with columns
    blank_token: int = 0  # what per-layer inputs look up for an image's rows

    def grids(self, tiling: Tiling) -> list[tuple[int, int]]:
        """The rows and the columns of each run of tokens."""
        side = self.tower.patch * self.tower.merge
        return [(tile.height // side, tile.width // side) for tile in tiling.tiles]

    @property
    def planes(self) -> int:
        """How many vectors of the text model's width each token has."""
        return 1 + len(self.tower.taps)
