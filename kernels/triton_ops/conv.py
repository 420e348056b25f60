"""The recurrent mixers' causal convolution.

One kernel copies each sequence's last inputs out of its slot. So the other may write any slot, and
its tiles of rows need not wait for each other.
"""

from typing import NamedTuple

import triton.language as tl
from torch import Tensor

from splitserve.kernels.ops import Batch, RecurrentState
from splitserve.kernels.triton_ops.language import (
    Rows,
    ceil_div,
    cells,
    device_function,
    kernel,
    load_wide,
    locate_tile,
    power_of_two,
    ragged_tiles,
    rows_of,
    silu,
)
from splitserve.kernels.triton_ops.launcher import Launcher


class Bands(NamedTuple):
    x: tl.tensor
    x_slot_stride: tl.tensor
    x_head_stride: tl.tensor
    bc: tl.tensor
    bc_slot_stride: tl.tensor
    bc_group_stride: tl.tensor
    bc_plane_stride: tl.tensor
    heads: tl.constexpr
    head_dim: tl.constexpr
    groups: tl.constexpr
    state_size: tl.constexpr


class ConvOps(Launcher):
    def causal_conv(
        self,
        xbc: Tensor,
        state: RecurrentState,
        batch: Batch,
        weight: Tensor,
        bias: Tensor | None,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        (rows, channels), taps, sequences = xbc.shape, len(weight), len(batch.state_sources)
        out, histories = self.empty(rows, channels), self._workspace(sequences, taps - 1, channels)
        sizes = state.heads, state.head_dim, state.groups, state.state_size
        x, bc = state.conv_x, state.conv_bc
        bands = Bands._make([x, *x.stride()[:2], bc, *bc.stride()[:3], *map(tl.constexpr, sizes)])
        shared = bands, histories, taps, channels

        width = min(power_of_two(channels), 512)
        grid = sequences, ceil_div(channels, width), taps - 1
        self._launch(gather_histories, grid, *shared, batch.state_sources, width)
        (input_gate, output_gate), tile_rows, tiles = gates or (None, None), 1, sequences
        if not batch.decode_only:
            tile_rows, width = 16, min(width, 128)
            tiles = ragged_tiles(rows, sequences, tile_rows)
        self._launch(
            convolve,
            (tiles, ceil_div(channels, width)),
            *shared,
            out=rows_of(out),
            xbc=rows_of(xbc),
            input_gate=rows_of(input_gate),
            output_gate=rows_of(output_gate),
            weight=weight,
            bias=bias,
            row_starts=batch.row_starts,
            targets=batch.state_targets,
            sequences=sequences,
            tile_rows=tile_rows,
            tile_channels=width,
        )
        return out


@device_function
def _kept(bands: Bands, slot: tl.tensor, tap: tl.tensor, channel: tl.tensor) -> tl.tensor:
    """Pointers to one of a slot's last inputs."""
    slot = slot.to(tl.int64)
    head, within = channel // bands.head_dim, channel % bands.head_dim
    x = slot * bands.x_slot_stride + (head * bands.x_head_stride + within + tap * bands.head_dim)
    kept = bands.x + x
    if bands.groups > 0:
        bc_channel = channel - bands.heads * bands.head_dim
        piece, within = bc_channel // bands.state_size, bc_channel % bands.state_size
        group, plane = piece % bands.groups, piece // bands.groups
        bc = group * bands.bc_group_stride + plane * bands.bc_plane_stride
        bc = slot * bands.bc_slot_stride + (bc + within + tap * bands.state_size)
        kept = tl.where(bc_channel < 0, kept, bands.bc + bc)
    return kept


@kernel("sources")
def gather_histories(
    bands: Bands,
    histories: tl.tensor,
    taps: tl.constexpr,
    channels: tl.constexpr,
    sources: tl.tensor,
    tile_channels: tl.constexpr,
) -> None:
    sequence, tap = tl.program_id(0).to(tl.int64), tl.program_id(2)
    channel = tl.program_id(1) * tile_channels + tl.arange(0, tile_channels)
    source, exists = tl.load(sources + sequence), channel < channels
    values = load_wide(_kept(bands, source, tap, channel), exists & (source >= 0))
    tl.store(histories + (sequence * (taps - 1) + tap) * channels + channel, values, exists)


@device_function
def _inputs(
    xbc: Rows,
    gate: Rows,
    history: Rows,
    first_row: tl.tensor,
    at: tl.tensor,
    channel: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    """`at` counts from the sequence's first row. `history` points just past its last input."""
    current = load_wide(cells(xbc, first_row + at, channel), mask & (at >= 0)[:, None])
    if gate is not None:
        current *= load_wide(cells(gate, first_row + at, channel), mask & (at >= 0)[:, None])
    earlier = load_wide(cells(history, at, channel), mask & (at < 0)[:, None])
    return tl.where((at >= 0)[:, None], current, earlier)


@kernel("row_starts", "targets", "sequences")
def convolve(
    bands: Bands,
    histories: tl.tensor,
    taps: tl.constexpr,
    channels: tl.constexpr,
    out: Rows,
    xbc: Rows,
    input_gate: Rows,
    output_gate: Rows,
    weight: tl.tensor,
    bias: tl.tensor,
    row_starts: tl.tensor,
    targets: tl.tensor,
    sequences: tl.tensor,
    tile_rows: tl.constexpr,
    tile_channels: tl.constexpr,
) -> None:
    if tile_rows == 1:
        sequence, first = tl.program_id(0), 0
    else:
        sequence, first = locate_tile(tl.program_id(0), row_starts, sequences, 1, tile_rows)
    first_row = tl.load(row_starts + sequence)
    rows = tl.load(row_starts + sequence + 1) - first_row
    if first >= rows:
        return
    at = first + tl.arange(0, tile_rows)
    channel = tl.program_id(1) * tile_channels + tl.arange(0, tile_channels)
    exists = (channel < channels)[None, :]
    mask = (at < rows)[:, None] & exists
    history = Rows(histories + (sequence + 1).to(tl.int64) * (taps - 1) * channels, channels)
    target = tl.load(targets + first_row + at, at < rows, other=-1)

    sums = tl.zeros([tile_rows, tile_channels], tl.float32)
    if bias is not None:
        sums += load_wide(bias + channel[None, :], exists)
    for tap in tl.static_range(taps):
        inputs = _inputs(xbc, input_gate, history, first_row, at + (tap + 1 - taps), channel, mask)
        sums = tl.fma(load_wide(weight + tap * channels + channel[None, :], exists), inputs, sums)
    if output_gate is None:
        sums = silu(sums)
    else:
        sums *= load_wide(cells(output_gate, first_row + at, channel), mask)
    tl.store(cells(out, first_row + at, channel), sums, mask)

    if tl.max(target) >= 0:
        mask &= (target >= 0)[:, None]
        for tap in tl.static_range(taps - 1):
            back = at + (tap + 2 - taps)
            inputs = _inputs(xbc, input_gate, history, first_row, back, channel, mask)
            tl.store(_kept(bands, target[:, None], tap, channel[None, :]), inputs, mask)
