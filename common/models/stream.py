"""The residual stream of one step, and the branches that read it and add to it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.common.spec.model import ModelSpec
from splitserve.kernels.ops import Batch, Ops, Pages


@dataclass(frozen=True, slots=True)
class PoolView:
    layers: list[Pages]  # of each of this rank's layers that keep a state there
    batch: int = 0  # which of a step's batches has the block table of its cache group


class Cache(NamedTuple):
    """One state of one layer, and the batch that has its cache group's block table."""

    pages: Pages
    batch: Batch


# From several residual streams, it gives what `Ops.read_streams` does.
Connection = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True, slots=True)
class ImageRows:
    """The rows of a step that stand for images."""

    marks: Tensor  # [rows] int32, 0 for text
    features: Tensor  # [rows, planes * hidden] float32. Those of text hold anything

    def over(self, ops: Ops, plane: int, width: int, others: Tensor | None = None) -> Tensor:
        """One plane of the features. The other rows are those of `others`, or else zeros."""
        out = ops.empty(len(self.marks), width, torch.float32)
        features = self.features[:, plane * width : (plane + 1) * width]
        ops.call_out(_choose, out, self.marks, features, *([] if others is None else [others]))
        return out

    def blanked(self, ops: Ops, tokens: Tensor, blank: int) -> Tensor:
        def fill(out: Tensor, tokens: Tensor, marks: Tensor) -> None:
            out.copy_(tokens).masked_fill_(marks != 0, blank)

        ops.call_out(fill, out := ops.empty(1, len(tokens), torch.int32)[0], tokens, self.marks)
        return out


def _choose(out: Tensor, marks: Tensor, features: Tensor, others: Tensor | float = 0.0) -> None:
    out.copy_(torch.where(marks[:, None] != 0, features, others))


@dataclass(frozen=True, slots=True)
class Branch:
    """A mixer or an MLP: it reads the normed residual stream, and its output is added to that."""

    norm: Tensor
    compute: Callable[[Tensor, "Stream"], Tensor]
    output_norm: Tensor | None = None
    sum_scale: float = 1.0  # of the stream, once the output is in it
    caches: bool = False  # whether it writes any state
    connection: Connection | None = None  # if there are several streams


@dataclass(slots=True)
class Stream:
    """A branch's output is added by the op that norms the next one's input."""

    ops: Ops
    spec: ModelSpec
    pools: dict[str, PoolView]
    batches: list[Batch]
    residual: Tensor  # [rows, residual_width] float32
    tokens: Tensor | None = None  # [rows], if any layer routes by them
    chosen: Tensor | None = None  # [rows, top_k], the entries that the latest indexer picked
    layer_inputs: Tensor | None = None  # [rows, layers * width]
    _output: Tensor | None = field(default=None, init=False)
    _mixing: Tensor | None = field(default=None, init=False)  # of the output into the streams
    _sum_scale: float = field(default=1.0, init=False)

    def run(self, branch: Branch) -> None:
        output = branch.compute(self.normed(branch.norm, branch.connection), self)
        if branch.output_norm is not None:
            output = self.ops.add_norm(None, output, branch.output_norm, self.spec.norm_eps)
        self._output, self._sum_scale = output, branch.sum_scale

    def normed(self, weight: Tensor, connection: Connection | None = None) -> Tensor:
        """Brings `residual` up to date."""
        output, self._output, spec = self._output, None, self.spec
        if connection:
            if output is not None and self._mixing is not None:
                self.ops.write_streams(self.residual, output, self._mixing)
            mixed, self._mixing = connection(self.residual)
            return self.ops.add_norm(None, mixed, weight, spec.norm_eps)
        scales = spec.branch_scale, self._sum_scale
        return self.ops.add_norm(output, self.residual, weight, spec.norm_eps, *scales)

    def add(self, output: Tensor, weight: Tensor) -> None:
        """As a branch's. `weight` is that of any norm."""
        self.normed(weight)
        self._output, self._sum_scale = output, 1.0

    def keep_rows(self, rows: Tensor, slots: Tensor, attends: bool) -> None:
        """They are the last few of each sequence, and then padding, whose `slots` are -1.

        Unless a later branch `attends`, the batches are right only in which rows are padding.
        """
        ops, batch = self.ops, self.batches[0]
        self.residual = ops.take_rows(self.residual, rows)
        self._output, self._mixing, self.layer_inputs = (
            None if x is None else ops.take_rows(x, rows)
            for x in (self._output, self._mixing, self.layer_inputs)
        )
        if self.tokens is not None:  # their bits, as the op takes floats
            bits = ops.take_rows(self.tokens.view(torch.float32)[:, None], rows)
            self.tokens = bits.view(torch.int32)[:, 0]
        positions, starts = batch.positions, batch.row_starts
        if attends:
            positions, starts = (ops.empty(1, len(x), torch.int32)[0] for x in (rows, starts))
            ops.call_out(_locate, positions, starts, rows, slots, batch.positions, batch.row_starts)
        self.batches = [
            replace(
                batch, positions=positions, slots=slots, row_starts=starts, plans={}, horizons=None
            )
            for batch in self.batches
        ]


def _locate(
    positions: Tensor,
    starts: Tensor,
    rows: Tensor,
    slots: Tensor,
    old_positions: Tensor,
    old_starts: Tensor,
) -> None:
    is_padding = slots < 0
    positions.copy_(old_positions.index_select(0, rows).masked_fill(is_padding, 0))
    starts.copy_(torch.searchsorted(rows.masked_fill(is_padding, len(old_positions)), old_starts))
