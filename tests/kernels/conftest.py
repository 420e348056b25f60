"""`ops` is every build of the C kernels that can run here, really or emulated."""

import ctypes
import struct
import subprocess
from functools import cache

import pytest
import torch

from splitserve.kernels.host_memory import alias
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
        for start, stop in regions_spanned_by(f for f in fields if has_elements(f)):
            placed.append((start, stop, len(memory)))
            memory += ctypes.string_at(start, stop - start) + bytes((start - stop) % 64)
        for field, (value,) in zip(fields, struct.iter_unpack("q", call.args), strict=True):
            if has_elements(field):
                [value] = [
                    at + value - start for start, stop, at in placed if start <= value < stop
                ]
            words += [value, has_elements(field)]
        struct.pack_into(f"{len(words)}q", memory, 0, *words)
        self._file.write_bytes(memory)
        subprocess.run([*self._command, self._file], check=True)
        memory = self._file.read_bytes()
        for start, stop, at in placed:
            ctypes.memmove(start, memory[at : at + stop - start], stop - start)


def has_elements(field):
    return isinstance(field, torch.Tensor) and field.numel() > 0


def regions_spanned_by(tensors):
    """Address ranges, merged where tensors interleave, as a page's data and scales do."""
    regions = []
    for tensor in sorted(tensors, key=torch.Tensor.data_ptr):
        start = tensor.data_ptr()
        stop = start + alias(tensor).untyped_storage().nbytes()
        if regions and start < regions[-1][1]:
            regions[-1][1] = max(regions[-1][1], stop)
        else:
            regions.append([start, stop])
    return regions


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
# The Triton tests must load without the C library.
ISAS = Library(path, 1).supported_isas if (path := library_path()) else []


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")


@pytest.fixture(scope="session", params=[*ISAS, *EMULATED])
def build(request):
    return request.param


@pytest.fixture(scope="session")
def emulated(tmp_path_factory):
    """Compiles each once, though files that run side by side come back to it."""
    return cache(lambda build: EMULATED[build](tmp_path_factory.mktemp(build)))


@pytest.fixture(scope="session")
def ops(build, emulated):
    if build in EMULATED:
        return NativeOps(emulated(build))
    return NativeOps(Library(library_path(), threads=2, isa=build))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
