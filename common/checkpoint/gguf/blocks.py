"""Parses ggml's blocks, exactly, into `Quantised`. numpy is quick at moving runs of bytes."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitserve.kernels.quantised import Encoding, Factor, Quantised

Array = NDArray[Any]

# A "V16" is a run of 16 bytes: see `_unpack`.
_SCALE, _MIN, _STEPS = ("scale", "f2"), ("min", "f2"), ("steps", "u4", (3,))
_LAYOUTS: dict[str, list[Any]] = {
    "Q4_0": [_SCALE, ("low", "V16")],
    "Q4_1": [_SCALE, _MIN, ("low", "V16")],
    "Q5_0": [_SCALE, ("fifth", "V4"), ("low", "V16")],
    "Q5_1": [_SCALE, _MIN, ("fifth", "V4"), ("low", "V16")],
    "Q8_0": [_SCALE, ("codes", "V32")],
    "Q4_K": [_SCALE, _MIN, _STEPS, ("low", "V32", (4,))],
    "Q5_K": [_SCALE, _MIN, _STEPS, ("high", "V32"), ("low", "V32", (4,))],
    "Q6_K": [("low", "V64", (2,)), ("high", "V32", (2,)), ("steps", "V16"), _SCALE],
    "MXFP4": [("scale", "u1"), ("low", "V16")],
}
_EACH_BYTE = 0x0101010101010101


def parse_blocks(kind: str, data: Tensor) -> Quantised:
    """From [rows, blocks, bytes in a block]."""
    blocks = data.numpy().view(np.dtype(_LAYOUTS[kind]))[..., 0]
    codes = torch.from_numpy(_codes(kind, blocks))
    scale = _factor(blocks["scale"], codes.shape[1] // blocks.shape[1])
    if kind == "MXFP4":
        exponents = scale.values.view(torch.float8_e8m0fnu)
        return Quantised("fp4", codes, (Factor(exponents, scale.size),))
    bits = int(kind[1])
    encoding: Encoding = f"int{bits}"  # type: ignore[assignment]
    if kind.endswith("_0"):
        return Quantised(encoding, codes, (scale,), zero=1 << bits - 1)
    if kind.endswith("_1"):
        return Quantised(encoding, codes, (scale,), (_factor(-blocks["min"], 32),))
    if kind == "Q6_K":
        steps = _factor(blocks["steps"].copy().view(np.int8), 16)
        return Quantised(encoding, codes, (steps, scale), zero=32)
    steps, depths = (_factor(values, 32) for values in _six_bit_pairs(blocks["steps"]))
    return Quantised(encoding, codes, (steps, scale), (depths, _factor(blocks["min"], 256)))


def _codes(kind: str, blocks: Array) -> Array:
    """[rows, columns], a byte each."""
    if kind == "Q8_0":
        codes: Array = blocks["codes"].copy().view(np.uint8)
        codes ^= 0x80  # adds 128
        return codes
    codes = _unpack(blocks["low"], 4)
    if kind in ("Q5_0", "Q5_1"):
        high = np.unpackbits(blocks["fifth"].copy().view(np.uint8), axis=1, bitorder="little")
    elif kind in ("Q5_K", "Q6_K"):
        high = _unpack(blocks["high"], int(kind[1]) - 4)
    else:
        return codes
    words = high.view(np.uint64)
    words <<= 4
    codes |= high
    return codes


def _unpack(runs: Array, bits: int) -> Array:
    """A run gives the lowest `bits` of each of its bytes, then the next lowest, and so on."""
    words = runs.copy().view(np.uint64)
    unpacked = np.empty((*runs.shape, 8 // bits), runs.dtype)
    for index in range(8 // bits):
        unpacked[..., index] = (words & _EACH_BYTE * (2**bits - 1)).view(runs.dtype)
        words >>= bits
    return unpacked.view(np.uint8).reshape(len(runs), -1)


def _six_bit_pairs(words: Array) -> list[Array]:
    """Eight steps and eight depths.

    The first four of each have a word, whose spare bits top up the third word's nibbles.
    """
    *firsts, nibbles = (words[..., n].copy() for n in range(3))
    pairs = []
    for index, first in enumerate(firsts):
        last = nibbles >> 4 * index & 0x0F0F0F0F | first >> 2 & 0x30303030
        pairs.append(np.stack([first & 0x3F3F3F3F, last], axis=-1).view(np.int8))
    return pairs


def _factor(values: Array, size: int) -> Factor:
    return Factor(torch.from_numpy(values.reshape(len(values), -1).copy()), size)
