"""`ops` is the Triton kernels in the interpreter and, under `-m gpu`, on a real device."""

import dataclasses

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import interpreter_builder

from splitserve.kernels.ops import CPU
from splitserve.kernels.triton_ops import TritonOps
from splitserve.kernels.triton_ops.launcher import tensors_in
from splitserve.kernels.triton_ops.tuning import gpu_of

CUDA = torch.device("cuda", 0)
ON_A_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
]


class CheckedOps(TritonOps):
    """Takes and gives CPU tensors on any device, and starts every buffer as NaN or garbage."""

    bounds = None

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.launches = []

    def _workspace(self, *shape, dtype=torch.float32):
        poison = torch.nan if dtype.is_floating_point else 0x5A5A5A5A
        return super()._workspace(*shape, dtype=dtype).fill_(poison)

    def _run(self, launch):
        storages = [tensor.untyped_storage() for tensor in tensors_in(launch.arguments)]
        CheckedOps.bounds = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        self.launches.append(launch)
        try:
            super()._run(launch)
        finally:
            CheckedOps.bounds = None


class Courier:
    """Calls an op with copies of CPU tensors on its device, then brings back what it changed."""

    def __init__(self, ops):
        self._ops = ops

    def launched(self, kernel):
        """The arguments of each launch of that kernel so far, by name."""
        return [
            dict(zip(launch.kernel.arg_names, launch.arguments, strict=True))
            for launch in self._ops.launches
            if launch.kernel.__name__ == kernel
        ]

    def __getattr__(self, name):
        op = getattr(self._ops, name)
        if not callable(op) or name.startswith(("pack", "empty_")):
            return op

        def call(*args, **kwargs):
            copies = {}

            def send(tensor):
                if tensor.device.type != "cpu":
                    return tensor
                home = tensor.untyped_storage()
                if home.data_ptr() not in copies:
                    whole = torch.empty(0, dtype=torch.uint8).set_(home)
                    copies[home.data_ptr()] = whole, whole.to(self._ops.device, copy=True)
                away = torch.empty(0, dtype=tensor.dtype, device=self._ops.device)
                layout = tensor.storage_offset(), tensor.shape, tensor.stride()
                return away.set_(copies[home.data_ptr()][1].untyped_storage(), *layout)

            sent = {key: map_tensors(send, value) for key, value in kwargs.items()}
            result = op(*map_tensors(send, args), **sent)
            for whole, copy in copies.values():
                whole.copy_(copy)
            return map_tensors(torch.Tensor.cpu, result)

        return call


def map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map_tensors(function, item) for item in value)
    if dataclasses.is_dataclass(value):
        fields = (getattr(value, field.name) for field in dataclasses.fields(value))
        return type(value)(*(map_tensors(function, field) for field in fields))
    return value


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=ON_A_GPU)])
def device(request):
    return CPU if request.param == "interpreter" else CUDA


@pytest.fixture
def make_ops(device, monkeypatch):
    """Keywords other than these change the card that the ops believe they have."""

    def checked(access, mask_at):
        def check(pointers, *rest, **named):
            if bounds := CheckedOps.bounds:  # a trial has ops of its own
                addresses = pointers.data[rest[mask_at].data.astype(bool)]
                inside = [(addresses >= low) & (addresses < high) for low, high in bounds]
                assert np.any(inside, axis=0).all(), "a kernel left the memory that it was given"
            return access(pointers, *rest, **named)

        return check

    for name, mask_at in [("create_masked_load", 0), ("create_masked_store", 1)]:
        access = getattr(interpreter_builder, name)
        monkeypatch.setattr(interpreter_builder, name, checked(access, mask_at))

    def make(dtype=torch.float32, deterministic=False, libraries=(), **card):
        ops = CheckedOps(device, dtype, deterministic, dataclasses.replace(gpu_of(device), **card))
        ops.libraries = libraries
        return Courier(ops)

    return make


@pytest.fixture
def ops(make_ops):
    return make_ops()


@pytest.fixture
def invariant(make_ops):
    return make_ops(deterministic=True)
