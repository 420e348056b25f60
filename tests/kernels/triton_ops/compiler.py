"""Records the ops' launches on fake tensors, and compiles them for a card that is not here."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from unittest import mock

import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.backends.compiler import GPUTarget

from splitserve.kernels.triton_ops import TritonOps
from splitserve.kernels.triton_ops.libraries import AttentionLibrary
from splitserve.kernels.triton_ops.trial import Choice
from splitserve.kernels.triton_ops.tuning import GpuSpec
from tests.kernels.triton_ops.models import Step

# Processors, and the KiB of shared memory that one program may have.
CARDS = {80: (108, 163), 89: (142, 99), 90: (132, 227), 100: (148, 227)}


_SHAPES_ONLY = AttentionLibrary(
    "none", lambda call: call.queries.new_empty(*call.queries.shape[:2], call.values.shape[2])
)


class RecordingOps(TritonOps):
    libraries = (_SHAPES_ONLY,)

    def __init__(self, capability, dtype, deterministic):
        gpu = GpuSpec.with_capability(capability, CARDS[capability][0])
        super().__init__(torch.device("cuda", 0), dtype, deterministic, gpu)
        self.launches = []

    def _choice(self, queries, shape):
        """As if a library had won wherever one may."""
        return Choice(_SHAPES_ONLY, 768, "") if self._suits_libraries(shape) else None

    def _run(self, launch):
        super()._run(launch)
        self.launches.append(launch)


def record(model, capability, *size, dtype=torch.bfloat16, deterministic=False, **options):
    ops = RecordingOps(capability, dtype, deterministic)
    with FakeTensorMode():
        model(Step(ops, *size, **options))
    return ops.launches


@dataclass
class Pointer:
    """What Triton asks of a tensor. Allocations are aligned, so the offset decides."""

    dtype: torch.dtype
    offset: int

    def data_ptr(self):
        return self.offset


def with_pointers(argument):
    if isinstance(argument, torch.Tensor):
        return Pointer(argument.dtype, argument.storage_offset() * argument.itemsize)
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(map(with_pointers, argument))
    return argument


def prepare(launch, capability):
    """Goes the way of a real launch, so the kernel is specialised just as it would be."""
    driver = mock.Mock()
    driver.get_current_device.return_value = f"sm_{capability}"
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        arguments = map(with_pointers, launch.arguments)
        return launch.kernel.run(*arguments, grid=launch.grid, warmup=True, **launch.options)


def variant(launch, capability):
    """What Triton would key the compiled kernel by."""
    keys = []
    with mock.patch.object(launch.kernel, "_do_compile", lambda key, *_: keys.append(key)):
        compiled = prepare(launch, capability)
    cache = launch.kernel.device_caches[f"sm_{capability}"][0]
    [key] = keys or [key for key, kernel in cache.items() if kernel is compiled]
    return launch.kernel.__name__, key


@dataclass
class Binary:
    name: str
    shared_bytes: int
    registers: int
    spilled_bytes: int  # for each thread
    ptx: str
    sass: str
    ttgir: str

    @property
    def tensor_instructions(self):
        return set(re.findall(r"\b(mma\.sync|wgmma\.mma_async|tcgen05\.mma)\b", self.ptx))

    @property
    def decodes_through_memory(self):
        """Whether weights are rounded in another layout than the one that tensor cores read."""
        loop = self.ttgir.partition("scf.for")[2].rpartition("scf.yield")[0]
        return bool(re.search(r"arith.truncf.*128xb?f16, #blocked", loop))

    @property
    def spills_in_hot_loops(self):
        """Accesses to spilled registers, in the innermost loops that prefetch for tensor cores."""
        labels = {m[1]: m.start() for m in re.finditer(r"^(\.L_x_\d+):", self.sass, re.MULTILINE)}
        branches = re.finditer(r"BRA.*`\((\.L_x_\d+)\)", self.sass)
        loops = [self.sass[labels[branch[1]] : branch.end()] for branch in branches]
        hot = [loop for loop in loops if "MMA" in loop and "LDGSTS" in loop and "EXIT" not in loop]
        return len(re.findall(r"\b(LDL|STL)\b", min(hot, key=len, default="")))


def compile_launch(launch, capability):
    compiled = prepare(launch, capability)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        tools = triton.knobs.nvidia
        command = [tools.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.check_output(command, text=True)
        sass = ""
        if "STACK:0 " not in usage:  # slow, and wanted only for spills
            sass = subprocess.check_output(
                [tools.nvdisasm.path, "-c", file.name], text=True, stderr=subprocess.DEVNULL
            )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    name, ptx = launch.kernel.__name__, compiled.asm["ptx"]
    return Binary(
        name, compiled.metadata.shared, registers, stack, ptx, sass, compiled.asm["ttgir"]
    )
