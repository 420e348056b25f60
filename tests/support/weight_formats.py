"""Writes checkpoints in each quantised format. It shares no code with the readers.

A writer takes a matrix. It gives the tensors to save, and the floats that they stand for.
"""

import json
import re
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

from tests.support.checkpoints import copy_with, edited_weights, save_tiny_checkpoint

ALL = 10**6  # as a side of a block
E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def peaks(matrix, block):
    """Of each block, with headroom that varies so that a neighbour's scale cannot pass."""
    block = list(map(min, block, matrix.shape))
    found = functional.max_pool2d(matrix.abs()[None], block, ceil_mode=True)[0]
    return found * (1 + torch.rand_like(found))


def spread(values, block, like):
    rows, columns = (torch.arange(n) // side for n, side in zip(like.shape, block, strict=True))
    return values.float()[rows][:, columns]


def words(codes, bits):
    """Each row's codes in 32-bit words, the first in the lowest bits."""
    fields = functional.pad(codes.long(), (0, -codes.shape[1] % (32 // bits)))
    return (fields.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(dim=2).int()


def fp4_bytes(levels):
    codes = (levels[..., None] - E2M1).abs().argmin(dim=2)
    return (codes[:, ::2] + 16 * codes[:, 1::2]).byte(), E2M1[codes]


def exponents(matrix, largest):
    powers = (peaks(matrix, (1, 32)) / largest).log2().ceil()
    return (powers + 127).byte(), spread(2**powers, (1, 32), matrix)


def integers(matrix, bits, group, symmetric, act_order=False, dtype=torch.float16):
    """Unsigned codes and zero points, the scales, each input's group, and the floats."""
    middle, inputs = 2 ** (bits - 1), matrix.shape[1]
    groups = (torch.randperm(inputs) if act_order else torch.arange(inputs)) // group
    scales = (peaks(matrix, (1, group)) / middle).to(dtype)
    zeros = torch.full(scales.shape, middle)
    if not symmetric:
        zeros += torch.randint_like(zeros, -2, 3)
        zeros[:2, 0] = torch.tensor([0, 2**bits - 1])
    step, zero = scales.float()[:, groups], zeros[:, groups]
    codes = (matrix / step + zero).round().clamp(0, 2**bits - 1)
    return codes, zeros, scales, groups.int(), (codes - zero) * step


def fp8(matrix, block, name="weight_scale", shape=None, dtype=torch.float32):
    scales = (peaks(matrix, block) / 440).to(dtype)
    codes = (matrix / spread(scales, block, matrix)).to(E4M3)
    tensors = {"weight": codes, name: scales if shape is None else shape(scales)}
    tensors["input_scale"] = torch.rand([])
    return tensors, codes.float() * spread(scales, block, matrix)


def mxfp8(matrix):
    powers, scales = exponents(matrix, 448)
    codes = (matrix / scales).to(E4M3)
    return {"weight": codes, "weight_scale": powers}, codes.float() * scales


def mxfp4(matrix, codes="weight", scales="weight_scale"):
    powers, steps = exponents(matrix, 6)
    packed, levels = fp4_bytes(matrix / steps)
    packed = packed.unflatten(1, (-1, 16)) if codes == "weight_blocks" else packed
    return {codes: packed, scales: powers}, levels * steps


def nvfp4(matrix, by_modelopt):
    unit = 2 ** (peaks(matrix, (ALL, ALL))[0] / 6 / 200).log2().ceil()  # so 1 / unit is exact
    scales = (peaks(matrix, (1, 16)) / 6 / unit).to(E4M3)
    steps = spread(scales, (1, 16), matrix) * unit
    packed, levels = fp4_bytes(matrix / steps)
    tensors = {"weight_packed": packed, "weight_global_scale": 1 / unit}
    tensors["input_global_scale"] = torch.rand(1)
    if by_modelopt:
        tensors = {"weight": packed, "weight_scale_2": unit[0], "input_scale": torch.rand([])}
    return tensors | {"weight_scale": scales}, levels * steps


def awq(matrix, group=32):
    def interleaved(codes):
        return words(codes.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    codes, zeros, scales, _, floats = integers(matrix, 4, group, symmetric=False)
    return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, floats


def gptq(matrix, bits=4, group=32, sym=True, act_order=False, version=1):
    codes, zeros, scales, groups, floats = integers(matrix, bits, group, sym, act_order)
    return {
        "qweight": words(codes, bits).T,
        "qzeros": words(zeros.T - int(version == 1), bits),  # a -1 borrows, as in GPTQModel
        "scales": scales.T,
        "g_idx": groups,
        "bias": torch.zeros(len(matrix)).half(),  # as AutoGPTQ saves for a layer that has none
    }, floats


def compressed_integers(matrix, bits, group, symmetric=True, act_order=False, packed=True):
    found = integers(matrix, bits, group, symmetric, act_order, torch.bfloat16)
    codes, zeros, scales, groups, floats = found
    tensors = {"weight": (codes - 128).char(), "weight_zero_point": (zeros - 128).char()}
    if packed:
        tensors = {"weight_packed": words(codes, bits), "weight_shape": torch.tensor(matrix.shape)}
        tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
    tensors |= {"weight_g_idx": groups} if act_order else {}
    return tensors | {"weight_scale": scales}, floats


def compressed(*groups, **details):
    """Each group is its format and its weights' settings."""
    return {
        "quant_method": "compressed-tensors",
        "format": groups[0][0] if len(groups) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{n}": {"targets": ["Linear"], "format": format_, "weights": weights}
            for n, (format_, weights) in enumerate(groups)
        },
        "ignore": ["lm_head"],
        "sparsity_config": {},
        "transform_config": {},
    } | details


def modelopt(algorithm, **details):
    return {"quantization": {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8"} | details}


class Case(NamedTuple):
    details: dict
    writers: dict  # for the modules that match each pattern. The first match counts
    file: str = "config.json"


def everywhere(writer, **options):
    return {r"proj|_linear|\.w\d|indexer\.w[qk]": partial(writer, **options)}


_FP8, _GPTQ = {"quant_method": "fp8"}, {"quant_method": "gptq", "bits": 4, "group_size": 32}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
_INT8 = {"num_bits": 8, "type": "int", "strategy": "channel"}
_FLOAT8 = {"num_bits": 8, "type": "float", "strategy": "channel"}
_FLOAT4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
_NVFP4 = "nvfp4-pack-quantized", _FLOAT4 | {"strategy": "tensor_group", "group_size": 16}
_MODELOPT_FILE = "hf_quant_config.json"
_MIXED_LAYERS = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
CASES = {
    "fp8-block": Case(
        _FP8 | {"weight_block_size": [40, 24]},
        everywhere(fp8, block=(40, 24), name="weight_scale_inv", dtype=torch.bfloat16)),
    "fp8-channel": Case({"quant_method": "fbgemm_fp8"}, everywhere(fp8, block=(1, ALL))),
    "fp8-tensor": Case(
        _FP8 | {"activation_scheme": "static"},
        everywhere(fp8, block=(ALL, ALL), shape=torch.squeeze)),
    "mxfp4": Case(
        {"quant_method": "mxfp4"},
        {r"\.experts\.": partial(mxfp4, codes="weight_blocks", scales="weight_scales")}),
    "awq": Case({"quant_method": "awq", "group_size": 32, "version": "gemm"}, everywhere(awq)),
    "awq-older": Case(
        {"w_bit": 4, "q_group_size": -1, "version": "GEMM"},
        everywhere(awq, group=ALL), "quant_config.json"),
    "gptq": Case(_GPTQ | {"sym": True}, everywhere(gptq)),
    "gptq-act-order": Case(
        _GPTQ | {"sym": False, "desc_act": True}, everywhere(gptq, sym=False, act_order=True)),
    "gptq-v2": Case(
        _GPTQ | {"bits": 8, "group_size": 64, "sym": False, "checkpoint_format": "gptq_v2"},
        everywhere(gptq, bits=8, group=64, sym=False, version=2)),
    "gptq-older": Case(
        {"bits": 8, "group_size": -1, "desc_act": True},
        everywhere(gptq, bits=8, group=ALL, sym=False), "quantize_config.json"),
    "gptq-dynamic": Case(
        _GPTQ | {"sym": True, "dynamic": {"k_": {"bits": 8}, "o_": {"sym": False}, "-:v_": {}}},
        {"k_proj": partial(gptq, bits=8), "o_proj": partial(gptq, sym=False), "q_proj": gptq}),
    "w4a16": Case(
        compressed(("pack-quantized", _INT4 | {"actorder": "weight"})),
        everywhere(compressed_integers, bits=4, group=32)),
    "w4a16-act-order": Case(
        compressed(("pack-quantized", _INT4 | {"actorder": "group", "symmetric": False})),
        everywhere(compressed_integers, bits=4, group=32, symmetric=False, act_order=True)),
    "w8a8": Case(
        compressed(("int-quantized", _INT8)),
        everywhere(compressed_integers, bits=8, group=ALL, packed=False)),
    "compressed-mixed": Case(
        compressed(
            ("pack-quantized", _INT4),
            ("pack-quantized", _INT8 | {"symmetric": False}),
            ("int-quantized", _INT8 | {"symmetric": False}),
            ("float-quantized", _FLOAT8),
            ("float-quantized", _FLOAT8 | {"strategy": "block", "block_structure": [16, 64]}),
            _NVFP4),
        {"q_proj": partial(compressed_integers, bits=8, group=ALL, symmetric=False),
         "k_proj": partial(fp8, block=(16, 64)),
         "o_proj": partial(fp8, block=(1, ALL)),
         "gate_proj": partial(compressed_integers, bits=4, group=32),
         "up_proj": partial(nvfp4, by_modelopt=False),
         "down_proj": partial(
             compressed_integers, bits=8, group=ALL, symmetric=False, packed=False)}),
    "compressed-nvfp4": Case(compressed(_NVFP4), everywhere(nvfp4, by_modelopt=False)),
    "compressed-mxfp4": Case(
        compressed(("mxfp4-pack-quantized", _FLOAT4)), everywhere(mxfp4, codes="weight_packed")),
    "modelopt-mixed": Case(
        modelopt("MIXED_PRECISION", quantized_layers=_MIXED_LAYERS),
        {"[qo]_proj": partial(fp8, block=(ALL, ALL), shape=torch.squeeze),
         r"mlp.*proj|lm_head": partial(nvfp4, by_modelopt=True)},
        _MODELOPT_FILE),
    "modelopt-nvfp4": Case(
        {"quant_method": "modelopt", "quant_algo": "NVFP4"}, everywhere(nvfp4, by_modelopt=True)),
    "modelopt-block": Case(
        modelopt("FP8_PB_WO", group_size=32),
        everywhere(fp8, block=(32, 32), shape=lambda scales: scales[:, None, :, None]),
        _MODELOPT_FILE),
    "modelopt-mxfp8": Case(modelopt("MXFP8"), everywhere(mxfp8), _MODELOPT_FILE),
}  # fmt: skip


def quantise(source, folder, case):
    """Returns the quantised checkpoint, and its twin with the same values in floats."""
    details, writers, file = CASES[case]
    twin = copy_with(source, folder / "twin")
    if file == "config.json":
        target = copy_with(source, folder / case, quantization_config=details)
    else:
        (target := copy_with(source, folder / case)).joinpath(file).write_text(json.dumps(details))
    torch.manual_seed(0)
    with edited_weights(twin) as floats, edited_weights(target) as saved:
        for name, weight in floats.items():
            writer = next((writers[key] for key in writers if re.search(key, name)), None)
            if writer is None or weight.ndim < 2:
                continue
            parts, matrices = zip(*map(writer, weight.view(-1, *weight.shape[-2:])), strict=True)
            floats[name] = torch.stack(matrices).view_as(weight)
            del saved[name]
            for key in parts[0]:
                stack = torch.stack([part[key] for part in parts])
                stack = stack.clone(memory_format=torch.contiguous_format)
                saved.setdefault(beside(name, key), stack if weight.ndim == 3 else stack[0])
            if name.endswith("k_proj.weight"):
                saved[beside(name, "k_scale")] = torch.rand([])
    return target, twin


def beside(name, key):
    if name.endswith(".weight"):
        return name.removesuffix("weight") + key
    return name + (key.removeprefix("weight") if key.startswith("weight") else f"_{key}")


_SIZES = {
    "qwen3_moe": {"num_experts": 3, "moe_intermediate_size": 160, "mlp_only_layers": [0]},
    "gpt_oss": {"num_local_experts": 3, "intermediate_size": 96},
    "granitemoehybrid": {
        "num_local_experts": 3, "shared_intermediate_size": 96, "mamba_n_heads": 8,
        "layer_types": ["mamba", "attention"]},
    "deepseek_v3": {
        "n_routed_experts": 3, "n_group": 1, "topk_group": 1, "moe_intermediate_size": 96,
        "q_lora_rank": 64, "kv_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 16},
    "qwen3_next": {
        "num_hidden_layers": 3, "num_experts": 3, "moe_intermediate_size": 96, "head_dim": 16,
        "shared_expert_intermediate_size": 96, "linear_num_value_heads": 8,
        "linear_value_head_dim": 12, "linear_key_head_dim": 20},
    "nemotron_h": {
        "n_routed_experts": 3, "moe_intermediate_size": 96, "hybrid_override_pattern": "M*E-",
        "moe_shared_expert_intermediate_size": 96, "head_dim": 16, "mamba_num_heads": 8,
        "num_hidden_layers": 4},
    "deepseek_v4": {
        "compress_ratios": [128, 4], "n_routed_experts": 3, "moe_intermediate_size": 160,
        "q_lora_rank": 160},
}  # fmt: skip
_SIZES["glm_moe_dsa"] = _SIZES["deepseek_v3"] | {"indexer_types": ["full", "shared"]}


def save_quantisable(folder, family="qwen3_moe", **options):
    """Its sizes are whole groups, which no cut between ranks respects.

    Every expert is chosen, so that a rounding cannot change which are.
    """
    sizes = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}
    sizes |= {"num_experts_per_tok": 3} | _SIZES[family]
    return save_tiny_checkpoint(folder, family, **sizes | options)
