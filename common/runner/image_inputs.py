"""What a step knows of images. Like its other inputs, it lies where a captured program finds it."""

from dataclasses import replace
from itertools import accumulate, compress

import numpy as np
import torch

from splitserve.common.base.spans import Span
from splitserve.common.device.device import Device
from splitserve.common.models.stream import ImageRows
from splitserve.common.scheduler.step import Chunk
from splitserve.common.spec.vision import VisionSpec
from splitserve.kernels.ops import Batch

_FIELDS = 5  # whether a row is an image's, its horizon, and its three rotary positions


class ImageInputs:
    def __init__(self, device: Device, vision: VisionSpec, width: int, max_rows: int) -> None:
        self._device, self._vision = device, vision
        self._integers = device.allocate(4 * _FIELDS * max_rows).view(torch.int32)
        features = device.allocate(4 * max_rows * vision.planes * width).view(torch.float32)
        self._features = features.view(max_rows, -1)

    def are_needed(self, chunks: list[Chunk]) -> bool:
        has_axes = bool(self._vision.rope_sections)
        return any(chunk.images or (has_axes and chunk.shift) for chunk in chunks)

    def views(self, rows: int, batches: list[Batch]) -> tuple[ImageRows, list[Batch]]:
        fields, vision = self._integers[: _FIELDS * rows].view(_FIELDS, rows), self._vision
        horizons = fields[1] if vision.two_way else None
        axes = fields[2:].T if vision.rope_sections else None
        batches = [replace(b, horizons=horizons, rotary_positions=axes) for b in batches]
        return ImageRows(fields[0], self._features[:rows]), batches

    def write(self, chunks: list[Chunk], rows: int) -> None:
        fields = np.zeros((_FIELDS, rows), np.int32)
        lengths = [len(chunk.tokens) for chunk in chunks]
        *firsts, used = accumulate(lengths, initial=0)
        offsets = [chunk.start - first for chunk, first in zip(chunks, firsts, strict=True)]
        fields[1:, :used] = np.arange(used) + np.repeat(offsets, lengths)
        fields[2:, :used] += np.repeat(np.array([c.shift for c in chunks], np.int32), lengths)
        for chunk, first in compress(zip(chunks, firsts, strict=True), (c.images for c in chunks)):
            whole, shift = Span(chunk.start, chunk.stop), chunk.shift
            own = fields[:, first : first + len(whole)]
            for run, features in chunk.images:
                at = (part := run.span & whole).within(whole)
                cells = np.divmod(np.arange(part.start, part.stop) - run.start, run.columns)
                own[0, at], own[1, at], own[2:, at] = 1, run.span.stop - 1, run.start + shift
                own[3:, at] += np.stack(cells)
                own[2:, at.stop :] += run.shift
                shift += run.shift
                values = np.frombuffer(bytearray(features), np.float32).reshape(len(part), -1)
                self._features[first + at.start : first + at.stop] = self._device.upload(values)
        self._integers[: fields.size].copy_(self._device.upload(fields.ravel()))
