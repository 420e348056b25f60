"""Hyper-connections, which join a branch to several residual streams. A program takes one row."""

import torch
import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import HyperWeights
from splitserve.kernels.triton_ops.language import (
    INFINITY,
    Rows,
    ceil_div,
    device_function,
    kernel,
    load_wide,
    power_of_two,
    rows_of,
    sigmoid,
)
from splitserve.kernels.triton_ops.launcher import Launcher

_COLUMNS = tl.constexpr(512)  # of every stream, at once


class StreamOps(Launcher):
    def read_streams(
        self, streams: Tensor, logits: Tensor, weights: HyperWeights
    ) -> tuple[Tensor, Tensor]:
        (rows, mixes), n = logits.shape, weights.streams
        width = streams.shape[1] // n
        out, mixing = (self.empty(rows, size, torch.float32) for size in (width, mixes - n))
        self._launch(
            mix_streams,
            (rows,),
            out=out,
            mixing=mixing if mixes > n else None,
            streams=rows_of(streams),
            logits=rows_of(logits),
            scales=weights.scales,
            biases=weights.biases,
            eps=float(weights.eps),
            norm_eps=float(weights.norm_eps),
            iterations=weights.iterations,
            n=n,
            padded_n=power_of_two(n),
            width=width,
        )
        return out, mixing

    def write_streams(self, streams: Tensor, output: Tensor, mixing: Tensor) -> None:
        rows, width = output.shape
        n, grid = streams.shape[1] // width, (rows, ceil_div(width, _COLUMNS.value))
        arguments = map(rows_of, (streams, output, mixing))
        self._launch(remix_streams, grid, *arguments, n, power_of_two(n), width)


@device_function
def _logits(
    own: tl.tensor,
    scale: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    scaled = load_wide(own + at, mask) * scale * load_wide(scales + at, mask)
    return scaled + load_wide(biases + at, mask)


@kernel()
def mix_streams(
    out: tl.tensor,
    mixing: tl.tensor,
    streams: Rows,
    logits: Rows,
    scales: tl.tensor,
    biases: tl.tensor,
    eps: tl.tensor,
    norm_eps: tl.tensor,
    iterations: tl.constexpr,
    n: tl.constexpr,
    padded_n: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row, i, lane = tl.program_id(0).to(tl.int64), tl.arange(0, padded_n), tl.arange(0, _COLUMNS)
    starts = streams.data + row * streams.stride + (i * width)[:, None] + lane[None, :]
    own, squares = logits.data + row * logits.stride, tl.zeros([padded_n, _COLUMNS], tl.float32)
    for first in range(0, width, _COLUMNS):
        values = load_wide(starts + first, (i < n)[:, None] & (first + lane < width)[None, :])
        squares += values * values
    scale = tl.rsqrt(tl.sum(squares) / (n * width) + norm_eps)
    shares = sigmoid(_logits(own, scale, scales, biases, i, i < n)) + eps
    for first in range(0, width, _COLUMNS):
        values = load_wide(starts + first, (i < n)[:, None] & (first + lane < width)[None, :])
        mixed = tl.sum(values * shares[:, None], 0)
        tl.store(out + row * width + first + lane, mixed, first + lane < width)

    if mixing is not None:
        mixing += row * (n + n * n)
        tl.store(mixing + i, 2 * sigmoid(_logits(own, scale, scales, biases, n + i, i < n)), i < n)
        cell, exists = n + i[:, None] * n + i[None, :], (i < n)[:, None] & (i < n)[None, :]
        matrix = _logits(own, scale, scales, biases, n + cell, exists)
        matrix = tl.where((i < n)[None, :], matrix, -INFINITY)
        matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
        matrix = tl.where(exists, matrix / tl.sum(matrix, 1)[:, None] + eps, 0.0)
        matrix /= tl.sum(matrix, 0)[None, :] + eps
        for _ in range(iterations - 1):
            matrix /= tl.sum(matrix, 1)[:, None] + eps
            matrix /= tl.sum(matrix, 0)[None, :] + eps
        tl.store(mixing + cell, matrix, exists)


@kernel()
def remix_streams(
    streams: Rows,
    output: Rows,
    mixing: Rows,
    n: tl.constexpr,
    padded_n: tl.constexpr,
    width: tl.constexpr,
) -> None:
    row, j = tl.program_id(0).to(tl.int64), tl.arange(0, padded_n)[:, None]
    column = (tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    own, gains = streams.data + row * streams.stride + column, mixing.data + row * mixing.stride + j
    added = load_wide(output.data + row * output.stride + column, column < width)
    sums = load_wide(gains, j < n) * added
    for i in tl.static_range(n):
        sums += load_wide(gains + n + i * n, j < n) * load_wide(own + i * width, column < width)
    tl.debug_barrier()  # other threads of this program may still be reading what it overwrites
    tl.store(own + j * width, sums, (j < n) & (column < width))
