"""Runs calls into C at once, or records them for replay."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from splitserve.kernels.host_memory import ActivationPool, Slabs, alias
from splitserve.kernels.library import Call, Field, Library
from splitserve.kernels.ops import CPU, Replay


@dataclass(slots=True)
class _Recording:
    allocate: Callable[[int, int], Tensor]
    steps: list[Callable[[], object]] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # since the last step

    def end_segment(self, library: Library) -> None:
        if self.calls:
            self.steps.append(library.link(self.calls))
            self.calls = []


class _ThreadState(threading.local):
    recording: _Recording | None = None


class Caller:
    device = CPU
    activation_dtype = torch.float32

    def __init__(self, library: Library) -> None:
        self.name = f"native-{library.isa}"
        self._library = library
        self._weights = Slabs()
        self._activations = ActivationPool()
        self._thread = _ThreadState()

    def empty(self, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype, recording = dtype or torch.float32, self._thread.recording
        if recording is None or not rows * width:
            return torch.empty(rows, width, dtype=dtype)
        words = recording.allocate(1, 2 * -(-rows * width * dtype.itemsize // 8))
        return words.view(dtype)[0, : rows * width].view(rows, width)

    def call_out(self, function: Callable[..., object], *tensors: Tensor) -> None:
        if recording := self._thread.recording:
            recording.end_segment(self._library)
            recording.steps.append(partial(function, *map(alias, tensors)))
        else:
            function(*tensors)

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        self._thread.recording = recording = _Recording(self._activations.allocator())
        try:
            result = compute()
        finally:
            self._thread.recording = None
        recording.end_segment(self._library)
        return Replay(recording.steps, result, compute)

    def _call(self, op: str, **fields: Field) -> None:
        """The fields come in the order of the op's struct."""
        call = self._library.encode(op, fields.values())
        if recording := self._thread.recording:
            recording.calls.append(call)
        else:
            self._library.link([call])()


def row_fields(**activations: Tensor | None) -> dict[str, Field]:
    """A `strided_rows` for each."""
    fields: dict[str, Field] = {}
    for name, rows in activations.items():
        fields |= {name: rows, f"{name}_stride": 0 if rows is None else rows.stride(0)}
    return fields
