"""Random quantised matrices of every kind that a checkpoint can give."""

import numpy as np
import torch

from splitserve.kernels.quantised import BITS, WHOLE_ROW, Factor, Quantised

_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_K_QUANT = [(torch.int8, 32), (torch.float16, 256)]
# The encoding, its zero, and the dtype and size of each scale and each offset.
KINDS = {
    "q4_0": ("int4", 8, [(torch.float16, 32)], []),
    "q5_k": ("int5", 0, _K_QUANT, _K_QUANT),
    "q6_k": ("int6", 32, [(torch.int8, 16), (torch.float16, 256)], []),
    "awq": ("int4", 0, [(torch.bfloat16, 128)], [(torch.int8, 128), (torch.bfloat16, 128)]),
    "w8a8": ("int8", 128, [(torch.float32, WHOLE_ROW)], []),
    "nvfp4": ("fp4", 0, [(_E4M3, 16), (torch.float32, WHOLE_ROW)], []),
    "mxfp4": ("fp4", 0, [(_E8M0, 32)], []),
    "block_fp8": ("fp8", 0, [(torch.float32, 128)], []),
}


def random_quantised(kind, outputs, columns):
    """Its weights are at most about 1."""
    encoding, zero, scales, offsets = KINDS[kind]
    codes = torch.randint(2 ** BITS[encoding], (outputs, columns), dtype=torch.uint8)
    if encoding == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # NaN
    unit = 2.0 ** -BITS[encoding] / (16 if len(scales) > 1 else 1)

    def factor(dtype, size):
        shape = outputs, -(-columns // size)
        if dtype in (torch.int8, _E4M3):
            return Factor(torch.randint(-15, 16, shape).to(dtype), size)
        return Factor(((0.2 + torch.rand(shape)) * unit).to(dtype), size)

    factors = [tuple(factor(*one) for one in part) for part in (scales, offsets)]
    return Quantised(encoding, codes, *factors, zero)


def in_act_order(matrix, inputs):
    """As a rank has it that holds so many of the columns, which belong to random groups."""
    groups = (torch.randperm(matrix.codes.shape[1]) // matrix.group)[:inputs].numpy()
    own = matrix.with_factors(lambda factor: factor, codes=matrix.codes[:, :inputs])
    return own.regroup(groups.astype(np.int32))


def quantised_stack(ops, matrices):
    """Each is packed in two uneven parts, as a loader does."""
    outputs = len(matrices[0].codes)
    stack = ops.empty_quantised(len(matrices), outputs, matrices[0])
    for index, matrix in enumerate(matrices):
        for rows in torch.randperm(outputs).tensor_split([outputs // 3]):
            ops.pack_rows(stack, index, rows, matrix[rows])
    return stack


def on_the_grid(rows, inputs):
    """Activations that 8 bits hold exactly, in any block of any 16 of them that is not shuffled."""
    levels = torch.randint(-127, 128, (rows, inputs)).float()
    levels[:, ::16] = 127
    return levels * 2.0 ** torch.randint(-9, -5, (rows, 1))
