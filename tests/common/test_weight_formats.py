"""Each quantised format against its twin, which has the same weights in floats."""

import json
import re
import subprocess
import sys
from functools import cache

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Cut, Span
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.identity import config_digest
from splitserve.common.checkpoint.weight_formats import read_weight_format
from splitserve.common.checkpoint.weights import Weights
from splitserve.common.sampling.params import SamplingParams
from tests.support.checkpoints import copy_with, edited_weights
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.oracle import Oracle
from tests.support.ranks import STOPS, TOKENS, assert_matches_transformers, logits_at_stops
from tests.support.weight_formats import CASES, beside, compressed, quantise, save_quantisable
from tests.support.workers import Workers, assert_all_handed_off, outputs, outputs_of_sequences

MODELS = {
    "separate": ("qwen3_moe", {}),
    "stacked": ("qwen3_moe", {"published_names": False}),
    "granite": ("granitemoehybrid", {}),
    "deepseek": ("deepseek_v3", {}),
    "sparse": ("glm_moe_dsa", {}),
    "nemotron": ("nemotron_h", {}),
    "delta": ("qwen3_next", {}),
}
REQUESTS = [
    (random_prompt(length, length), SamplingParams(max_tokens=4, temperature=0, logprobs=0))
    for length in (1, 37, 70)
]
ONE_OF_EACH = "fp8-block", "mxfp4", "awq", "gptq-act-order", "compressed-mixed", "modelopt-mixed"
UP = "model.layers.0.mlp.up_proj"


def cases(*by_default):
    slow = pytest.mark.slow
    return [case if case in by_default else pytest.param(case, marks=slow) for case in CASES]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def plain(model):
        family, options = MODELS[model]
        return save_quantisable(tmp_path_factory.mktemp(model), family, **options)

    @cache
    def save(case, model=None):
        model = model or ("stacked" if case == "mxfp4" else "separate")
        return quantise(plain(model), tmp_path_factory.mktemp(case), case)

    return save


def format_of(folder):
    return read_weight_format(Checkpoint(folder).read_json("config.json"))


def weights_of(folder, on_read=lambda _: None):
    weights = Weights([folder / "model.safetensors"], on_read)
    weights.set_format((), format_of(folder))
    return weights


@pytest.mark.parametrize("case", CASES)
def test_any_part_of_a_matrix_is_exactly_what_was_saved(saved, case):
    folder, twin = saved(case)
    weights, checked = weights_of(folder), 0
    for name, floats in safetensors.torch.load_file(twin / "model.safetensors").items():
        name = re.sub("_proj$", "_proj.weight", name)
        if not weights.is_quantised(name):
            continue
        checked += 1
        *stack, outputs, inputs = floats.shape
        layer, floats = ([Cut(Span(1, 2), *stack)], floats[1:2]) if stack else ([], floats)
        for rows, columns in [
            (Span(0, outputs), Span(0, inputs)),
            (Span(13, outputs - 3), Span(37, inputs - 5)),
            (Span(9, 10), Span(64, 65)),
        ]:
            part = weights.read(name, *layer, Cut(rows, outputs), Cut(columns, inputs))
            expected = floats[..., rows.start : rows.stop, columns.start : columns.stop]
            assert torch.equal(part, expected), name
    assert checked >= 2


@pytest.mark.parametrize("case", cases(*ONE_OF_EACH))
def test_dense_layers_and_experts_match_transformers_on_any_ranks(saved, case):
    folder, twin = saved(case)
    assert_matches_transformers(logits_at_stops(folder, "torch", tp=3), twin)
    # Activations that are rounded to 8 bits are off by about 0.5% in each product.
    expected = Oracle(twin).logprobs(TOKENS)[[stop - 1 for stop in STOPS]]
    tolerance = 1e-3 if "fp8" in case else 0.25
    logits = logits_at_stops(folder)
    assert_close(logits.log_softmax(dim=1), expected, atol=tolerance, rtol=0)
    assert torch.equal(logits_at_stops(folder, tp=3), logits)


@pytest.mark.parametrize(
    ("case", "model"),
    [
        ("fp8-block", "deepseek"),
        ("fp8-tensor", "stacked"),
        ("gptq-act-order", "granite"),
        ("modelopt-nvfp4", "nemotron"),
        ("fp8-block", "delta"),
        ("fp8-block", "sparse"),
        ("modelopt-nvfp4", "sparse"),
        pytest.param("awq", "delta", marks=pytest.mark.slow),
        *(
            pytest.param(case, model, marks=pytest.mark.slow)
            for case in ("fp8-channel", "w4a16-act-order", "compressed-nvfp4", "modelopt-mxfp8")
            for model in ("stacked", "granite", "deepseek", "nemotron", "delta")
        ),
    ],
)
def test_stacked_experts_latents_and_recurrent_layers_match_transformers(saved, case, model):
    folder, twin = saved(case, model)
    assert_matches_transformers(logits_at_stops(folder, "torch", tp=2), twin)


@pytest.mark.parametrize("case", ["mxfp4", "modelopt-nvfp4"])
def test_experts_that_are_stacked_transposed_match_transformers(tmp_path, case):
    """MXFP4 has the outputs first. ModelOpt keeps the floats' order, and one global scale."""
    twin = save_quantisable(tmp_path / "twin", "gpt_oss")
    folder = copy_with(twin, tmp_path / case, quantization_config=CASES[case].details)
    with edited_weights(twin) as floats, edited_weights(folder) as tensors:
        for name in [name for name in floats if name.endswith("_proj")]:
            stack = tensors.pop(name).mT  # [experts, outputs, inputs]
            [write] = CASES[case].writers.values()
            parts, rounded = write(stack.flatten(0, 1))
            floats[name] = rounded.view(stack.shape).mT.contiguous()
            for key, part in parts.items():
                stacked = part.unflatten(0, stack.shape[:2]) if part.ndim else part
                is_turned = part.ndim and case != "mxfp4"
                tensors[beside(name, key)] = stacked.mT.contiguous() if is_turned else stacked
            if case == "mxfp4":
                theirs = convert_moe_packed_tensors(*(tensors[beside(name, key)] for key in parts))
                assert torch.equal(theirs.float(), floats[name])
    assert_matches_transformers(logits_at_stops(folder, "torch", tp=2), twin)
    assert_close(logits_at_stops(folder), logits_at_stops(twin), atol=0.2, rtol=0)


@pytest.mark.parametrize("case", cases(*ONE_OF_EACH))
def test_the_bits_are_the_same_alone_batched_and_cached(saved, case):
    folder, _ = saved(case)
    engine = make_engine(folder, max_batch_tokens=50)
    batched, cached = (generate(engine, REQUESTS) for _ in range(2))
    assert [sequence.counters.cached_tokens for sequence in cached] == [0, 32, 64]
    engine = make_engine(folder)
    alone = outputs_of_sequences([generate(engine, [request])[0] for request in REQUESTS])
    assert outputs_of_sequences(batched) == outputs_of_sequences(cached) == alone


@pytest.mark.parametrize("case", cases("modelopt-mixed"))
def test_the_bits_are_the_same_when_handed_off(saved, case):
    folder, _ = saved(case)
    with Workers(folder) as start:
        prefill, decode = start("prefill"), start("decode")
        replies = decode.generate(REQUESTS[1:], prefill)
    assert_all_handed_off(replies)
    assert outputs(replies) == outputs_of_sequences(generate(make_engine(folder), REQUESTS[1:]))


def test_formats_have_numerics_classes_of_their_own(saved):
    names = {case: format_of(saved(case)[0]).name for case in CASES}
    del names["fp8-channel"]  # its config is that of a scale for the tensor
    assert len({"", *names.values()}) == 1 + len(names)
    assert "/awq+int4-1x32z" in make_engine(saved("awq")[0]).info.numerics


def test_a_file_beside_the_config_is_part_of_the_models_identity(saved):
    folder, twin = saved("gptq-older")
    assert (folder / "config.json").read_text() == (twin / "config.json").read_text()
    assert config_digest(Checkpoint(folder)) != config_digest(Checkpoint(twin))


def test_a_rank_reads_only_its_codes_and_the_scales_that_cover_them(saved):
    read = []
    weights = weights_of(saved("fp8-block")[0], read.append)
    weights.read(f"{UP}.weight", Cut(Span(35, 85), 160), Cut(Span(24, 49), 96))
    assert read == [50 * 25, 3 * 2 * 2]


def test_a_format_needs_no_torch():
    program = "import sys, splitserve.common.spec.registry; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-P", "-c", program], check=True)


def test_a_quantised_cache_alone_leaves_the_weights_in_floats(tiny, tmp_path):
    details = {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    folder = copy_with(tiny, tmp_path / "model", quantization_config=details)
    with edited_weights(folder) as tensors:
        tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    assert torch.equal(logits_at_stops(folder), logits_at_stops(tiny))


@pytest.mark.parametrize(
    ("case", "tensor", "change", "said"),
    [
        ("fp8-block", "weight_scale_inv", lambda t: t[1:], r"has shape \[3, 4\].*\[4, 4\]"),
        ("fp8-block", "weight", lambda t: t.bfloat16(), "_scale_inv, which the config has no use"),
        ("awq", "qzeros", None, ""),
        ("awq", "qweight", lambda t: t.T, r"has shape \[20, 96\].*\[96, 20\]"),
        ("gptq", "qzeros", lambda t: t + 1, "has zero points other than 8"),
        ("gptq", "bias", lambda t: t + 1, "which the config has no use for"),
        ("gptq-act-order", "g_idx", lambda t: t + 1, "does not put 32 inputs in each group"),
        ("gptq-act-order", "g_idx", None, ""),
        ("w4a16", "weight_packed", lambda t: t.long(), "is stored as I64"),
        ("w8a8", "weight_zero_point", lambda t: t + 1, "which the config has no use for"),
        ("modelopt-mixed", "weight_scale_2", None, ""),
        ("modelopt-mixed", "pre_quant_scale", lambda _: torch.ones(96), "has no use for"),
    ],
)
def test_a_tensor_that_belies_the_config_is_named(saved, tmp_path, case, tensor, change, said):
    folder, name = copy_with(saved(case)[0], tmp_path / "model"), f"{UP}.{tensor}"
    with edited_weights(folder) as tensors:
        stored = tensors.pop(name, None)
        if change:
            tensors[name] = change(stored).contiguous()
    with pytest.raises(StartupError, match=f"{name}.*{said}"):
        make_engine(folder)


def test_quantised_weights_under_a_plain_config_are_refused(saved, tmp_path):
    folder = copy_with(saved("fp8-block")[0], tmp_path / "model", quantization_config=None)
    with pytest.raises(StartupError, match=r"q_proj\.weight is stored as F8_E4M3"):
        make_engine(folder)


def test_a_file_that_is_cut_short_names_the_tensor(saved, tmp_path):
    path = copy_with(saved("awq")[0], tmp_path / "model") / "model.safetensors"
    content = path.read_bytes()
    length = int.from_bytes(content[:8], "little")
    start, _ = json.loads(content[8 : 8 + length])[f"{UP}.qweight"]["data_offsets"]
    path.write_bytes(content[: 8 + length + start + 100])
    with pytest.raises(StartupError, match=f"truncated.*before the end of {UP}.qweight"):
        make_engine(path.parent)


def packed(**weights):
    return compressed(("pack-quantized", weights))


@pytest.mark.parametrize(
    ("details", "said"),
    [
        ({"quant_method": "fp8", "expert_dtype": "fp6"}, "expert_dtype, 'fp6'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "awq", "group_size": 8}, "group_size, 8: .* multiple of 16"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend, 'llm-awq'"),
        ({"quant_method": "gptq"}, "lacks bits"),
        ({"quant_method": "gptq", "bits": 4, "format": "marlin"}, "format, 'marlin'"),
        ({"quant_method": "gptq", "bits": 4, "adapter": {"rank": 8}}, "sets adapter"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"a": {"bits": 2}}}, "dynamic.a.bits, 2"),
        (packed(num_bits=3), "weights.num_bits, 3"),
        (packed(type="float", symmetric=False), "floats must be symmetric"),
        (packed() | {"transform_config": {"config_groups": {"R4": {}}}}, "sets transform_config"),
        (packed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        (compressed(("dense", {"num_bits": 4})), "yet to be quantised"),
        ({"quant_algo": "NVFP4_AWQ"}, "quant_algo, 'NVFP4_AWQ'"),
        ({"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale"),
        ({"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "IQ1_S"}}},
            "quantized_layers.a.quant_algo, 'IQ1_S'",
        ),
    ],
)
def test_a_setting_that_is_not_served_is_refused_from_the_config(details, said):
    with pytest.raises(StartupError, match=said):
        read_weight_format({"quantization_config": details})
