"""Describes a quantised matrix's tensors as data, so that one reader serves every format."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Cut, Span, whole
from splitserve.common.checkpoint.weight_formats.base import FLOATS, StoredModule, WeightFormat
from splitserve.common.checkpoint.weight_formats.grids import ALL, Grid, as_bytes
from splitserve.kernels.quantised import BITS, SMALLEST_GROUP, Encoding, Factor, Quantised, Tensor

E4M3 = ("F8_E4M3",)
E8M0 = "F8_E8M0", "U8"
INTEGERS: dict[int, Encoding] = {4: "int4", 8: "int8"}

# The kernels and the KV cache find a scale for each token, so they need no calibrated ones.
_UNUSED = re.compile(
    r"[._](input|output|act|activation|prob|q|k|v|kv)_(scale|global_scale|zero_point)$"
    r"|\.(k_bias|v_bias|weight_shape)$"
)


def _group_width(size: int) -> int:
    if size != -1 and not (0 < size < ALL and size % SMALLEST_GROUP == 0):
        raise ValueError(f"it must be a multiple of {SMALLEST_GROUP}, or -1 for whole rows")
    return ALL if size == -1 else size


GroupWidth = Annotated[int, AfterValidator(_group_width)]


@dataclass(frozen=True, slots=True)
class Scheme:
    """A weight is (its code - its zero point) * its scale * the global scale."""

    encoding: Encoding
    codes: Grid
    scales: Grid
    global_scale: Grid | None = None
    global_divides: bool = False
    zero_points: Grid | None = None  # the middle code, if there are none
    symmetric: bool = False  # though it has zero points: they must all be the middle code
    groups: Grid | None = None  # of each input. They are optional, unless in `act_order`
    act_order: bool = False

    @property
    def name(self) -> str:
        """Such as "int4-1x128z", for a scale and a zero point in each block of 1 by 128."""
        block = "x".join(
            "n" if n == ALL else str(n) for n in (self.scales.height, self.scales.width)
        )
        return f"{self.encoding}-{block}" + "z" * bool(self.zero_points and not self.symmetric)

    def misfit(self, module: StoredModule, outputs: int, inputs: int) -> tuple[int, ...]:
        """Least for the scheme that explains the most of the module's tensors."""
        factors = [grid for grid in (self.scales, self.global_scale, self.zero_points) if grid]
        misfits = [grid.misfit(module, outputs, inputs) for grid in (self.codes, *factors)]
        return misfits[0], sum(misfits), -len(misfits)

    def read(self, module: StoredModule, outputs: Cut, inputs: Cut) -> Quantised:
        size, groups = self.scales.width, self._groups_in_act_order(module, inputs)
        columns, scaled = inputs, whole(inputs.of)
        if groups is None and size != ALL:
            columns = scaled = Cut(
                Span(inputs.widened(size).span.start, inputs.span.stop), inputs.of
            )
        stored = self.codes.read(module, outputs, columns)
        codes = as_bytes(stored) ^ 0x80 if self.codes.dtypes == ("I8",) else as_bytes(stored)
        scales = [Factor(self.scales.read(module, outputs, scaled), size)]
        if self.global_scale:
            unit = self.global_scale.read(module, outputs, scaled).float()
            scales.append(Factor(1 / unit if self.global_divides else unit))
        middle = 2 ** (BITS[self.encoding] - 1) if self.encoding in INTEGERS.values() else 0
        zeros = self._zero_points_less(middle, module, outputs, scaled)
        offsets = () if zeros is None else (Factor(zeros, size), scales[0])
        matrix = Quantised(self.encoding, codes, tuple(scales), offsets, middle)
        if groups is not None:
            return matrix.regroup(groups)
        return matrix.keep(inputs.span.start - columns.span.start, len(inputs))

    def _zero_points_less(
        self, middle: int, module: StoredModule, outputs: Cut, inputs: Cut
    ) -> Tensor | None:
        if (grid := self.zero_points) is None:
            return None
        zeros = grid.read(module, outputs, inputs)
        if grid.packed:
            zeros = (zeros.short() - middle).char()
        if self.symmetric and zeros.any():
            raise StartupError(
                f"{module.name}.{grid.tensor} has zero points other than {middle}, though the "
                "config says that it is symmetric. Check its sym and its checkpoint_format."
            )
        return None if self.symmetric else zeros

    def _groups_in_act_order(self, module: StoredModule, inputs: Cut) -> NDArray[Any] | None:
        """Of each of those inputs. None if every group is a run of inputs."""
        grid, size = self.groups, self.scales.width
        act_order = self.act_order and size < inputs.of
        if grid is None or not (act_order or module.dtype(grid.tensor)):
            return None
        groups: NDArray[Any] = module.read(grid.tensor, [inputs.of], grid.dtypes).numpy()
        in_order = np.arange(inputs.of) // size
        if not act_order and np.array_equal(groups, in_order):
            return None
        if not np.array_equal(np.sort(groups), in_order):
            raise StartupError(
                f"{module.name}.{grid.tensor} does not put {min(size, inputs.of)} inputs in each "
                "group, as the config implies. Use the config.json that the weights came with."
            )
        return groups[inputs.span.start : inputs.span.stop]


class SchemeFormat(WeightFormat, frozen=True):
    """A format whose config says which schemes occur.

    Which of them a module has, if any, shows in its tensors. That is surer than the config's lists
    of targets and exceptions, which name modules as some release of `transformers` held them.
    """

    method: ClassVar[str]

    def list_schemes(self) -> list[Scheme]:
        """Of two that fit a module equally well, the earlier is taken."""
        raise NotImplementedError

    @cached_property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(self.list_schemes()))

    @classmethod
    def is_declared(cls, key: str, details: dict[str, Any]) -> bool:
        return str(details.get("quant_method")).lower() == cls.method

    @property
    def name(self) -> str:
        return "+".join([self.method, *sorted({scheme.name for scheme in self.schemes})])

    def holds(self, module: StoredModule) -> bool:
        dtypes = {module.dtype(scheme.codes.tensor) for scheme in self.schemes}
        return bool(dtypes - {None, *FLOATS})

    def has_no_use_for(self, tensor: str) -> bool:
        return bool(_UNUSED.search(tensor))

    def read(self, module: StoredModule, outputs: Cut, inputs: Cut) -> Quantised:
        """If no scheme fits, the nearest says which tensor is wrong."""
        scheme = min(self.schemes, key=lambda scheme: scheme.misfit(module, outputs.of, inputs.of))
        return scheme.read(module, outputs, inputs)


def fp8_scheme(height: int, width: int, scales: str = "weight_scale") -> Scheme:
    return Scheme("fp8", Grid("weight", E4M3), Grid(scales, (*FLOATS, *E8M0), height, width))


def fp4_codes(tensor: str, run: int = 1) -> Grid:
    return Grid(tensor, ("U8",), width=2, packed="inputs", bits=4, run=run)
