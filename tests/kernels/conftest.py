"""`ops` is every build of the C kernels that can run here, really or emulated."""

import struct
import subprocess

import pytest
import torch

from splitserve.kernels.library import Library, library_path
from splitserve.kernels.native import NativeOps
from tests.support.programs import REPOSITORY, require_program

SOURCES = REPOSITORY / "kernels/csrc"
HARNESS = REPOSITORY / "tests/kernels/csrc"
FLAGS = ["-std=gnu11", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", f"-I{SOURCES}"]
HEADER_BYTES = 1024


class EmulatedLibrary(Library):
    """Copies a call's tensors into a file, has another program run it, and copies them back."""

    def __init__(self, command, file):
        super().__init__(library_path(), threads=1)
        self._command, self._file = command, file

    def encode(self, op, fields):
        fields = list(fields)
        return super().encode(op, fields), fields

    def link(self, calls):
        [(call, fields)] = calls
        return lambda: self._run_elsewhere(call, fields)

    def _run_elsewhere(self, call, fields):
        words, memory, placed = [call.op, len(fields)], bytearray(HEADER_BYTES), []
        for field, (value,) in zip(fields, struct.iter_unpack("q", call.args), strict=True):
            if isinstance(field, torch.Tensor):
                storage = bytes_spanned_by(field)
                words += [len(memory), True]
                placed.append((len(memory), storage))
                memory += storage.tobytes() + bytes(-len(storage) % 64)
            else:
                words += [value, False]
        struct.pack_into(f"{len(words)}q", memory, 0, *words)
        self._file.write_bytes(memory)
        subprocess.run([*self._command, self._file], check=True)
        memory = memoryview(self._file.read_bytes())
        for offset, storage in placed:
            storage[:] = memory[offset : offset + len(storage)]


def bytes_spanned_by(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([last + 1 if tensor.numel() else 0], [1]).view(torch.uint8).numpy()


def sixteen_lanes(folder):
    sources = [HARNESS / "sixteen_lanes.c", SOURCES / "library.c", SOURCES / "threads.c"]
    options = ["-O1", "-Wno-psabi", "-shared", "-fPIC", "-o", folder / "wide.so", "-lm"]
    subprocess.run([require_program("cc"), *FLAGS, *sources, *options], check=True)
    return Library(str(folder / "wide.so"), threads=2, isa="portable")


def emulated_neon(folder):
    compiler, emulator = map(require_program, ["aarch64-linux-gnu-gcc", "qemu-aarch64"])
    sources = [HARNESS / "run_one_call.c", *SOURCES.glob("*.c")]
    options = ["-O3", "-static", "-o", folder / "run", "-lm"]
    subprocess.run([compiler, *FLAGS, *sources, *options], check=True)
    return EmulatedLibrary([emulator, folder / "run", "neon"], folder / "call")


EMULATED = {"emulated-avx512_bf16": sixteen_lanes, "emulated-neon": emulated_neon}


@pytest.fixture(scope="session", params=[*Library(library_path(), 1).supported_isas, *EMULATED])
def build(request):
    return request.param


@pytest.fixture(scope="session")
def ops(build, tmp_path_factory):
    if build in EMULATED:
        return NativeOps(EMULATED[build](tmp_path_factory.mktemp(build)))
    return NativeOps(Library(library_path(), threads=2, isa=build))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
