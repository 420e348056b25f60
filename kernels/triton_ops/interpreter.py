"""Runs a kernel on CPU tensors in Triton's interpreter, with its faults corrected.

TRITON_INTERPRET is not used. It works only if set before anything imports Triton, which torch may
do at any time, and then nothing in the process can be compiled.
"""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter

# NumPy lacks these. The interpreter holds them as integers, multiplies them as integers, and
# rounds to them wrongly.
_NARROW_FLOATS = {
    "bf16": (torch.bfloat16, torch.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
    "fp8e5": (torch.float8_e5m2, torch.uint8),
}
_one_at_a_time = threading.Lock()  # the interpreter's state is global
_patch_tensor_as_shipped = interpreter._patch_lang_tensor


def interpret(kernel: triton.JITFunction, grid: tuple[int, ...], *arguments: object) -> None:
    builder = interpreter.interpreter_builder
    with _one_at_a_time, np.errstate(all="ignore"), ExitStack() as patches:
        for owner, name, replacement in [
            (triton.JITFunction, "__call__", _call_device_function),
            (builder, "cast_impl", _cast),
            (builder, "create_fp_to_fp", _cast),
            (builder, "create_dot", _dot),
            (builder, "create_splat", _splat),
            (interpreter, "_patch_lang_tensor", _patch_tensor),
        ]:
            patches.enter_context(patch.object(owner, name, replacement))
        # Triton's own device functions reach the language through another module than ours do.
        patches.callback(interpreter._patch_lang(tl.zeros.fn).restore)
        _interpreted(kernel.fn)[grid](*arguments)


@cache
def _interpreted(function: Callable[..., Any]) -> Any:
    return interpreter.InterpretedFunction(function)


def _call_device_function(function: triton.JITFunction, *args: object, **kwargs: object) -> Any:
    return _interpreted(function.fn).rewrite()(*args, **kwargs)


def _patch_tensor(tensor: type, scope: Any) -> None:
    """Triton 3.6 makes loop bounds with a conversion that NumPy 2.4 removed."""
    _patch_tensor_as_shipped(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _splat(block: tl.block_type, scalar: interpreter.TensorHandle) -> Any:
    """The interpreter's own turns the result of a comparison into the type that was compared."""
    return interpreter.TensorHandle(np.full(block.shape, scalar.data), scalar.dtype.scalar)


def _values(handle: interpreter.TensorHandle) -> NDArray[Any]:
    if narrow := _NARROW_FLOATS.get(handle.dtype.scalar.name):
        return torch.from_numpy(handle.data.copy()).view(narrow[0]).float().numpy()
    return np.asarray(handle.data)


def _cast(handle: interpreter.TensorHandle, target: tl.dtype, _rounding: object = None) -> Any:
    values = _values(handle)
    if narrow := _NARROW_FLOATS.get(target.scalar.name):
        values = torch.from_numpy(values.astype(np.float32)).to(narrow[0]).view(narrow[1]).numpy()
    return interpreter.TensorHandle(values.astype(interpreter._get_np_dtype(target)), target.scalar)


def _dot(a: Any, b: Any, sums: Any, *_precision: object) -> Any:
    """In float64, so that the order in which BLAS adds does not show."""
    product = np.matmul(_values(a), _values(b), dtype=np.float64)
    return interpreter.TensorHandle((product + sums.data).astype(np.float32), tl.float32)
