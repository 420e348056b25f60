"""The bytes of a matrix on a GPU, in the format that the checkpoint and `--quantize` give it.

A worker learns a module's format from its tensors. Here the config's lists of modules must do.
"""

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

from splitserve.common.base.dtypes import DTYPES
from splitserve.common.base.spans import Cut
from splitserve.common.cache.layout import blocks_for
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.weight_formats import (
    QUANTISATION_KEYS,
    WeightFormat,
    read_weight_format,
)
from splitserve.common.checkpoint.weight_formats.fp8 import FP4_EXPERTS
from splitserve.common.checkpoint.weight_formats.grids import ALL
from splitserve.common.checkpoint.weight_formats.schemes import E4M3, E8M0, Scheme, SchemeFormat
from splitserve.kernels.quantised import BITS

_UNIT = 128  # the Triton kernels pad a row of codes to a multiple of this
_MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_EXCLUDING = "ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers"


@dataclass(frozen=True, slots=True)
class Matrix:
    """One rank's part of a module, or of that module in each of `count` experts or heads."""

    module: str
    outputs: int
    inputs: Cut
    # `--quantize` gives "sensitive" ones and the two tables finer levels, and spares "as_stored"
    # ones. In any checkpoint, "floats" are held in `--dtype` and "exact" ones in float32.
    kind: Literal["plain", "sensitive", "embedding", "head", "as_stored", "floats", "exact"] = (
        "plain"
    )
    count: int = 1
    rows: int = 1  # that it multiplies for each token of a step
    fused: int = 1  # how many such matrices one product computes

    @property
    def is_table(self) -> bool:
        return self.kind in ("embedding", "head")


class _Codes(NamedTuple):
    bits: int
    factors: tuple[tuple[int, int], ...]  # of each scale and offset: its bytes, and its columns
    block: int = 1  # a rank reads from the start of such a run of columns
    whole_blocks: bool = False  # and to the end of one
    act_order: bool = False

    def bytes(self, outputs: int, inputs: Cut) -> int:
        span, factors = inputs.widened(self.block).span, self.factors
        columns = (span.stop if self.whole_blocks else inputs.span.stop) - span.start
        is_reordered = self.act_order and self.block < inputs.of
        if is_reordered and len(inputs) < inputs.of:  # as `Quantised.regroup` pads uneven groups
            size = 32 if self.block % 32 == 0 else 16
            columns = (len(inputs) + blocks_for(inputs.of, self.block) * (size - 1)) // size * size
            factors = tuple((item, size) for item, _ in factors)
        padded = blocks_for(columns, _UNIT) * _UNIT
        row = padded * self.bits // 8 + sum(item * blocks_for(padded, n) for item, n in factors)
        return outputs * row + 4 * padded * (is_reordered or columns != len(inputs))


_IN_GROUPS = ((1, 64), (4, ALL)) * 2
_QUANTISED = {
    "int4": _Codes(4, _IN_GROUPS),
    "int8": _Codes(8, ((4, ALL),)),
    "fp8": _Codes(8, ((4, ALL),)),
}
_INT4_BITS = {"sensitive": 5, "embedding": 6, "head": 6}
_K_QUANT = ((1, 32), (2, 256)) * 2
_GGUF = {
    **{f"Q{bits}_0": _Codes(bits, ((2, 32),), 32, True) for bits in (4, 5, 8)},
    **{f"Q{bits}_1": _Codes(bits, ((2, 32),) * 2, 32, True) for bits in (4, 5)},
    **{f"Q{bits}_K": _Codes(bits, _K_QUANT, 256, True) for bits in (4, 5)},
    "Q6_K": _Codes(6, ((1, 16), (2, 256)), 256, True),
    "MXFP4": _Codes(4, ((1, 32),), 32, True),
}


class MatrixFormats:
    def __init__(self, checkpoint: Checkpoint, weight_format: WeightFormat) -> None:
        config = checkpoint.read_json("config.json")
        places = [config, config.get("text_config") or {}]
        found = (place.get(key) for place in places for key in reversed(QUANTISATION_KEYS))
        self._details: dict[str, Any] = next(filter(None, found), {})
        self._format = weight_format
        files = checkpoint.gguf.files if checkpoint.gguf else []
        entries = (pair for file in files for pair in file.entries.items())
        self._gguf_types = {_as_stacked(name): entry.dtype for name, entry in entries}
        schemes = weight_format.schemes if isinstance(weight_format, SchemeFormat) else []
        self._rules = list(self._read_rules(schemes)) if schemes else []
        self._stored = cache(self._find_stored)

    def bytes(self, matrix: Matrix, dtype: str, quantize: str) -> int:
        codes = None
        if matrix.kind not in ("floats", "exact"):
            codes = self._stored(matrix.module, matrix.kind)
            if codes is None and matrix.kind != "as_stored":
                codes = _QUANTISED.get(quantize)
                if codes and quantize == "int4":
                    codes = codes._replace(bits=_INT4_BITS.get(matrix.kind, 4))
        if codes:
            return matrix.count * codes.bytes(matrix.outputs, matrix.inputs)
        item = DTYPES["float32" if matrix.kind == "exact" else dtype].bytes
        return matrix.count * matrix.outputs * len(matrix.inputs) * item

    def _find_stored(self, module: str, kind: str) -> _Codes | None:
        """None if the checkpoint has it in floats."""
        if self._gguf_types:
            return _GGUF.get(self._gguf_types.get(_as_stacked(f"{module}.weight"), ""))
        if kind == "embedding" or (
            self._format.name.startswith("mxfp4") and ".experts." not in module
        ):
            return None
        for modules, codes in self._rules:
            # Quantisers leave the head alone unless they are told otherwise.
            if modules.has(module) or (modules.is_all and kind != "head"):
                return codes
        return None

    def _read_rules(self, schemes: list[Scheme]) -> Iterator[tuple["_Modules", _Codes | None]]:
        """The first that covers a module counts."""
        details = self._details

        def changed(**changes: Any) -> _Codes | None:
            return _first_codes(read_weight_format({"quantization_config": details | changes}))

        def as_read(codes: _Codes | None) -> _Codes | None:
            """Of schemes whose tensors look alike, a worker takes the first."""
            for other in map(_codes_of, schemes):
                if codes and (other.bits, other.block) == (codes.bits, codes.block):
                    return other._replace(act_order=codes.act_order)
            return codes

        method = getattr(self._format, "method", None)
        # What ModelOpt leaves out of an FP8 checkpoint stays in FP8.
        if not (method == "modelopt" and details.get("weight_block_size")):
            yield _Modules(name for key in _EXCLUDING for name in _names(details.get(key))), None
        match method:
            case "compressed-tensors":
                groups = (details.get("config_groups") or {}).values()
                for group in sorted(groups, key=lambda one: _Modules(_targets(one)).is_all):
                    yield _Modules(_targets(group)), changed(config_groups={"only": group})
            case "modelopt" if layers := details.get("quantized_layers"):
                alike: dict[tuple[str, int | None], list[str]] = {}
                for name, layer in layers.items():
                    alike.setdefault((layer["quant_algo"], layer.get("group_size")), []).append(
                        name
                    )
                for (algorithm, size), names in alike.items():
                    codes = changed(quant_algo=algorithm, group_size=size, quantized_layers={})
                    yield _Modules(names), codes
                if details.get("quant_algo") != "MIXED_PRECISION" or details.get(
                    "weight_block_size"
                ):
                    rest = {"quant_algo": None} if details.get("weight_block_size") else {}
                    yield _Modules(["Linear"]), changed(quantized_layers={}, **rest)
            case "gptq":
                plain: dict[str, Any] = {"dynamic": {}}
                for pattern, changes in (details.get("dynamic") or {}).items():
                    codes = None if pattern.startswith("-:") else changed(**changes | plain)
                    yield _Modules(["re:.*" + re.sub(r"^[-+]:", "", pattern)]), as_read(codes)
                head = ["lm_head"] * bool(details.get("lm_head"))
                yield _Modules(["Linear", *head]), as_read(changed(**plain))
            case _:
                if FP4_EXPERTS in schemes:
                    yield _Modules(["experts"]), _codes_of(FP4_EXPERTS)
                yield _Modules(["Linear"]), _codes_of(schemes[0])


class _Modules:
    """A list in a config: dotted parts of names, globs, and regular expressions after "re:"."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names = set(entries)
        self.is_all = "Linear" in self._names
        self._patterns = [
            _compiled(name[3:] if name.startswith("re:") else fnmatch.translate(name))
            for name in self._names
            if name.startswith("re:") or "*" in name
        ]

    def has(self, module: str) -> bool:
        # Beside a tower, tools give the text model either prefix.
        inside = re.sub(r"^model\.", "model.language_model.", module)
        for spelling in {module, inside, f"language_model.{module}"}:
            parts = spelling.split(".")
            stops = range(1, len(parts) + 1)
            if any(".".join(parts[a:b]) in self._names for b in stops for a in range(b)):
                return True
            parents = [".".join(parts[:stop]) for stop in stops]
            if any(pattern.match(name) for pattern in self._patterns for name in parents):
                return True
        return False


def _as_stacked(name: str) -> str:
    """One spelling for a layer's experts, of which a GGUF file has a stack."""
    name = re.sub(r"\w+\.experts(\.0)?\.", "experts.", name)
    return re.sub(r"(?<=experts\.)w[123]", lambda match: _MIXTRAL_NAMES[match[0]], name)


def _compiled(pattern: str) -> re.Pattern[str]:
    """A worker never reads these lists, so a faulty entry is no reason to refuse the model."""
    try:
        return re.compile(pattern)
    except re.error:
        return re.compile(re.escape(pattern))


def _names(listed: object) -> list[str]:
    return list(map(str, listed)) if isinstance(listed, list) else []


def _targets(group: Mapping[str, Any]) -> list[str]:
    return _names(group.get("targets")) or ["Linear"]


def _first_codes(weight_format: WeightFormat) -> _Codes | None:
    schemes = weight_format.schemes if isinstance(weight_format, SchemeFormat) else []
    return _codes_of(schemes[0]) if schemes else None


def _codes_of(scheme: Scheme) -> _Codes:
    """Each output gets its own copy of a block's scale.

    No config gives the dtype of float scales. Tools save 32 bits for floats and 16 for integers.
    """
    size, is_float = scheme.scales.width, scheme.encoding.startswith("fp")
    is_exponent = scheme.scales.dtypes == E8M0 or (
        is_float and (scheme.scales.height, size) == (1, 32)
    )
    scale = 1 if is_exponent or scheme.scales.dtypes == E4M3 else 4 if is_float else 2
    factors = [(scale, size)] + [(4, ALL)] * bool(scheme.global_scale)
    if scheme.zero_points and not scheme.symmetric:
        factors += [(1, size), (scale, size)]
    block, is_grouped = (1, False) if size == ALL else (size, True)
    act_order = scheme.act_order and is_grouped
    return _Codes(BITS[scheme.encoding], tuple(factors), block, act_order=act_order)
