"""Loads the C library and speaks its calling convention (csrc/calls.h)."""

import ctypes
import importlib.util
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from ctypes import c_char_p, c_int64, c_void_p
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

PANEL = 16
PANEL_GROUP = 4
DTYPE_IDS = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.float8_e4m3fn: 3,
    torch.float8_e5m2: 4,
    torch.int8: 5,
    torch.float8_e8m0fnu: 6,
}

OP_PREFIX = "native::"

Field = Tensor | int | float | None

_naming_ops = ContextVar("naming_ops", default=False)


@contextmanager
def naming_ops() -> Iterator[None]:
    """Makes a trip into C for each op, under its name. A profiler cannot see into a program."""
    token = _naming_ops.set(True)
    try:
        yield
    finally:
        _naming_ops.reset(token)


@dataclass(frozen=True, slots=True)
class Call:
    op: int
    args: bytes


def library_path() -> str | None:
    """None if the package was installed without a C compiler."""
    spec = importlib.util.find_spec("splitserve.kernels._native")
    return spec.origin if spec else None


class Library:
    """A plain shared library, so it needs no Python headers, and ctypes releases the GIL."""

    def __init__(self, path: str, threads: int, isa: str | None = None) -> None:
        self._c = ctypes.CDLL(path)
        self._c.splitserve_isa_name.argtypes = [c_int64]
        self._c.splitserve_isa_name.restype = c_char_p
        self._c.splitserve_op_id.argtypes = [c_char_p, c_int64]
        self._c.splitserve_op_id.restype = c_int64
        self._c.splitserve_run.argtypes = [c_int64, c_int64, c_void_p, c_int64]
        self._c.splitserve_run.restype = None
        names = itertools.takewhile(bool, map(self._c.splitserve_isa_name, itertools.count()))
        self.supported_isas: list[str] = [name.decode() for name in names]
        self.isa = isa or self.supported_isas[0]
        self._run = partial(self._c.splitserve_run, self.supported_isas.index(self.isa), threads)
        self._op_names: dict[int, str] = {}

    def encode(self, op: str, fields: Iterable[Field]) -> Call:
        """A tensor becomes its address, so the caller keeps it alive while the call is used."""
        values = [f.data_ptr() if isinstance(f, Tensor) else 0 if f is None else f for f in fields]
        args = struct.pack("".join("d" if type(v) is float else "q" for v in values), *values)
        op_id = self._c.splitserve_op_id(op.encode(), len(args))
        if op_id < 0:
            raise RuntimeError(f"the C kernels are out of date ({op}). Reinstall splitserve.")
        self._op_names[op_id] = op
        return Call(op_id, args)

    def link(self, calls: Sequence[Call]) -> Callable[[], None]:
        """A function that runs all the calls in order, in one trip into C."""
        table_words = 2 * len(calls)
        args = b"".join(call.args for call in calls)
        program = (c_int64 * (table_words + len(args) // 8))()
        address = ctypes.addressof(program) + 8 * table_words
        ctypes.memmove(address, args, len(args))
        for index, call in enumerate(calls):
            program[2 * index : 2 * index + 2] = [call.op, address]
            address += len(call.args)
        return partial(self._execute, program, len(calls))

    def _execute(self, program: "ctypes.Array[c_int64]", count: int) -> None:
        if not _naming_ops.get():
            self._run(program, count)
            return
        for index in range(count):
            with torch.profiler.record_function(OP_PREFIX + self._op_names[program[2 * index]]):
                self._run(ctypes.byref(program, 16 * index), 1)
