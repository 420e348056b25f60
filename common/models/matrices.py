"""Packs a checkpoint's matrices for the ops, each in the format that it is stored in.

Modules that one product would compute, such as a query, a key and a value, may differ in format.
So each function gives a list: a part for each run of modules that are alike.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Cut, Span, whole
from splitserve.common.models.loader import Loader, Rows, each_band
from splitserve.kernels.ops import PackedStack, PackedWeight
from splitserve.kernels.quantised import Quantised
from splitserve.kernels.quantisers import QUANTISERS

FOR_SENSITIVE = {"int4": "int5"}
_PIECE_VALUES = 1 << 19  # quantised at a time. It bounds the memory, and they stay in the cache
_GPU_PIECE_VALUES = 1 << 24  # there a piece costs dozens of launches, however small it is


def row_pieces(rows: Cut, inputs: int, on_gpu: bool = False) -> list[Cut]:
    values = _GPU_PIECE_VALUES if on_gpu else _PIECE_VALUES
    return [Cut(span, rows.of) for span in rows.span.pieces(max(1, values // inputs))]


@dataclass(frozen=True, slots=True)
class Source:
    """Where to read one matrix: those rows of each module, end to end."""

    load: Loader
    outputs: Mapping[str, Rows]
    inputs: int | Cut
    layer: Cut | None = None  # if each module's tensor is a stack

    @property
    def height(self) -> int:
        return sum(len(band) for _, band in each_band(self.outputs))

    def floats(self) -> Tensor:
        """They last until the next call, on any source."""
        return self.load.read(self.outputs, "weight", self.inputs, layer=self.layer, briefly=True)

    def sample(self) -> Quantised | None:
        """Its first row, unless that is to stay in floats."""
        module, band = each_band(self.outputs)[0]
        return self._quantised(module, Cut(Span(band.span.start, band.span.start + 1), band.of))

    def pieces(self) -> Iterator[Quantised | None]:
        on_gpu = self.load.ops.device.type == "cuda"
        for module, band in each_band(self.outputs):
            for rows in row_pieces(band, len(whole(self.inputs)), on_gpu):
                yield self._quantised(module, rows)

    def _quantised(self, module: str, rows: Cut) -> Quantised | None:
        load, stack = self.load, [] if self.layer is None else [self.layer]
        if load.weights.is_quantised(name := f"{load.prefix}{module}.weight"):
            return load.weights.read_quantised(name, *stack, rows, self.inputs)
        if load.quantize == "none":
            return None
        floats = replace(self, outputs={module: rows}).floats()
        finer = FOR_SENSITIVE if module in load.sensitive else {}
        return QUANTISERS[finer.get(load.quantize, load.quantize)](floats.to(load.ops.device))


def load_weights(source: Source, bias: Tensor | None, order: Tensor | None) -> list[PackedWeight]:
    """`order` picks the rows of a single module. `bias` is in that order already."""
    load, weights, start = source.load, [], 0
    for [part] in _runs([source]):
        height = part.height if order is None else len(order)
        own, start = None if bias is None else bias[start : start + height], start + height
        if (like := part.sample()) is None:
            matrix = part.floats()[slice(None) if order is None else order]
            weights.append(load.ops.pack(matrix, own, load.dtype))
        else:
            stack = _quantised_stack([part], like, order)
            weights.append(stack.only(None if own is None else load.place(own)))
    return weights


def load_stacks(sources: list[Source], order: Tensor | None) -> list[PackedStack]:
    rows = slice(None) if order is None else order
    return [
        float_stack(run[0].load, len(run), (source.floats()[rows] for source in run))
        if (like := run[0].sample()) is None
        else _quantised_stack(run, like, order)
        for run in _runs(sources)
    ]


def float_stack(load: Loader, count: int, matrices: Iterable[Tensor]) -> PackedStack:
    """It holds only one unpacked matrix at a time."""
    for index, matrix in enumerate(matrices):
        if not index:
            stack = load.ops.empty_stack(count, len(matrix), matrix.shape[1], load.dtype)
        load.ops.pack_into(stack, index, matrix)
    return stack


def _runs(sources: list[Source]) -> Iterator[list[Source]]:
    """The sources, cut down to each run of modules that can be stacked in every one of them."""

    def likeness(module: str) -> list[object]:
        samples = [replace(s, outputs={module: s.outputs[module]}).sample() for s in sources]
        kinds = [sample and sample.kind for sample in samples]
        for source, kind in zip(sources, kinds, strict=True):
            if kind != kinds[0]:
                raise StartupError(
                    f"{source.load.prefix}{module} is not stored as {sources[0].load.prefix}"
                    f"{module} is. Use a checkpoint whose experts in a layer are quantised alike."
                )
        return [kinds[0], *(s.sources.tobytes() for s in samples if s and s.sources is not None)]

    for _, run in itertools.groupby(sources[0].outputs, likeness):
        modules = list(run)
        yield [
            replace(s, outputs={module: s.outputs[module] for module in modules}) for s in sources
        ]


def _quantised_stack(sources: list[Source], like: Quantised, order: Tensor | None) -> PackedStack:
    ops, height = sources[0].load.ops, sources[0].height if order is None else len(order)
    stack = ops.empty_quantised(len(sources), height, like)
    for index, source in enumerate(sources):
        start = 0
        for piece in filter(None, source.pieces()):
            stop = start + len(piece.codes)
            if order is None:
                ops.pack_rows(stack, index, torch.arange(start, stop), piece)
            else:
                [rows] = torch.where((order >= start) & (order < stop))
                ops.pack_rows(stack, index, rows, piece[order[rows] - start])
            start = stop
    return stack
