"""`ops` is every build of the C kernels that can run here, really or emulated."""

import ctypes
import fcntl
import os
import struct
import subprocess
from collections import defaultdict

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


def compile_once(output, *command):
    """For all the processes of a parallel run."""
    with output.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            subprocess.run([*command, "-o", output, "-lm"], check=True)
    return output


def sixteen_lanes(folder):
    sources = [HARNESS / "sixteen_lanes.c", SOURCES / "library.c", SOURCES / "threads.c"]
    options = ["-O1", "-Wno-psabi", "-shared", "-fPIC"]
    library = compile_once(folder / "wide.so", require_program("cc"), *FLAGS, *sources, *options)
    return Library(str(library), threads=2, isa="portable")


def emulated_neon(folder):
    compiler, emulator = map(require_program, ["aarch64-linux-gnu-gcc", "qemu-aarch64"])
    sources = [HARNESS / "run_one_call.c", *SOURCES.glob("*.c")]
    program = compile_once(folder / "neon", compiler, *FLAGS, *sources, "-O3", "-static")
    return EmulatedLibrary([emulator, program, "neon"], folder / f"call-{os.getpid()}")


EMULATED = {"emulated-avx512_bf16": sixteen_lanes, "emulated-neon": emulated_neon}
# The Triton tests must load without the C library.
ISAS = Library(path, 1).supported_isas if (path := library_path()) else []


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")
    config.addinivalue_line("markers", "slow: long matrices and soaks")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """QEMU and Triton's interpreter are slow. So a test runs on them by default with each value of
    each parameter at least once, and its other combinations are marked `slow`.
    """
    matrices = defaultdict(dict)
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        is_interpreted = params.get("build") == "emulated-neon" or (
            isinstance(device := params.get("device"), str) and device == "interpreter"
        )
        if is_interpreted and not item.get_closest_marker("slow"):
            values = {(name, repr(value)) for name, value in params.items()}
            matrices[item.path, item.originalname][item] = values
    for cases in matrices.values():
        untried = set().union(*cases.values())
        while untried:
            untried -= cases.pop(max(cases, key=lambda case: len(cases[case] & untried)))
        for case in cases:
            case.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", params=[*ISAS, *EMULATED])
def build(request):
    return request.param


@pytest.fixture(scope="session")
def emulated(request, tmp_path_factory):
    ours = tmp_path_factory.getbasetemp()
    folder = ours.parent if hasattr(request.config, "workerinput") else ours
    return lambda build: EMULATED[build](folder)


@pytest.fixture(scope="session")
def ops(build, emulated):
    if build in EMULATED:
        return NativeOps(emulated(build))
    return NativeOps(Library(library_path(), threads=2, isa=build))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
