"""Every kernel, compiled for each card with the arguments that real models launch it with."""

import importlib
import os
import pkgutil
from functools import partial

import pytest
import torch
import triton
from torch._subclasses.fake_tensor import FakeTensorMode

from splitserve.kernels import triton_ops
from splitserve.kernels.backends import load_ops
from splitserve.kernels.ops import UnsupportedError
from tests.kernels.triton_ops import models
from tests.kernels.triton_ops.compiler import CARDS, compile_launch, record, variant

SPARSE_MODELS = [models.deepseek_v32, models.deepseek_v4]
MODELS = [
    models.llama_8b,
    models.deepseek_v3,
    models.nemotron_h_8b,
    models.qwen3_30b_a3b,
    models.quantised_layer,
    models.delta_net,
    models.gated_attention,
    models.gemma4,
    models.vision_tower,
    *SPARSE_MODELS,
]
OTHER_SHAPES = {
    "nemotron-h-56b": models.nemotron_h_56b,
    "deepseek-v3-tp8": partial(models.deepseek_v3, heads=16),
    "deepseek-v3-tp4": partial(models.latent_attention, heads=32),
    "other-mixtures": models.other_mixtures,
    "mistral-window": partial(models.attention, heads=32, kv_heads=8, head_dim=128, window=4096),
    "attention-options": models.attention_options,
    "kimi-linear": models.kimi_linear,
    "mimo-v2-flash": models.mimo_v2_flash,
    "lfm2": models.short_conv,
    "smollm": partial(models.attention, heads=9, kv_heads=3, head_dim=64),
    "heads-of-256": partial(models.attention, heads=16, kv_heads=8, head_dim=256),
}
ON_TENSOR_CORES = {
    "attend",
    "multiply_heads",
    "multiply_experts",
    "multiply_codes",
    "expand_latents",
    "scan_chunks",
    "invert_chunks",
    "delta_chunks",
    "rank_entries",
    "attend_entries",
}
ON_PAGES = {
    "attend",
    "append_heads",
    "append_latents",
    "copy_rows",
    "unpage_rows",
    "store_entries",
    "rank_entries",
    "attend_entries",
    "expand_latents",
}
NEWEST_INSTRUCTION = {80: "mma.sync", 89: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma"}
# A few values may wait in memory while a loop runs, but none may be fetched in its every round.
MOST_SPILLED_BYTES = 256
PREFILL = 8192, 8  # rows, sequences

every_card = pytest.mark.parametrize("card", CARDS)


@pytest.fixture(scope="module", autouse=True)
def private_compiler_cache(tmp_path_factory):
    with triton.knobs.cache.scope():
        if "TRITON_CACHE_DIR" not in os.environ:
            triton.knobs.cache.dir = str(tmp_path_factory.mktemp("triton"))
        yield


def check(launches, card, spills_allowed=False):
    faults = []
    for launch in {variant(launch, card): launch for launch in launches}.values():
        binary = compile_launch(launch, card)
        named = dict(zip(launch.kernel.arg_names, launch.arguments, strict=True))
        tile = {name: size for name, size in named.items() if name.startswith("tile_")}
        found = {
            f"{binary.shared_bytes} bytes of shared memory": binary.shared_bytes
            > 1024 * CARDS[card][1],
            "no tensor cores": binary.name in ON_TENSOR_CORES and not binary.tensor_instructions,
        }
        if not spills_allowed:
            found[f"{binary.spilled_bytes} bytes spilled"] = (
                binary.spilled_bytes > MOST_SPILLED_BYTES
            )
            found[f"{binary.spills_in_hot_loops} spills in a hot loop"] = binary.spills_in_hot_loops
            # The newest instructions take 64 rows or more.
            rows = named.get("tile_queries") or named.get("tile_rows") or named.get("chunk")
            if named.get("codes"):
                rows = named.get("tile_outputs", 0) * named.get("folds", 1)
                found["weights decoded into shared memory"] = binary.decodes_through_memory
            if binary.name in ON_TENSOR_CORES and rows >= 64:
                found["old tensor cores"] = (
                    NEWEST_INSTRUCTION[card] not in binary.tensor_instructions
                )
        sizes = [size for size in tile.values() if isinstance(size, int)]
        faults += [f"{binary.name} {sizes}: {fault}" for fault, present in found.items() if present]
    assert not faults, "\n".join(faults)


def test_the_models_leave_no_kernel_out():
    names = [module.name for module in pkgutil.iter_modules(triton_ops.__path__)]
    modules = [importlib.import_module(f"{triton_ops.__name__}.{name}") for name in names]
    functions = {f for m in modules for f in vars(m).values() if isinstance(f, triton.JITFunction)}
    kernels = {f.__name__ for f in functions if "@kernel(" in "".join(f.raw_src)}
    launched = {launch.kernel.__name__ for m in MODELS for launch in record(m, 90, *PREFILL)}
    assert kernels == launched
    assert kernels > ON_TENSOR_CORES


def test_each_kernel_compiles_within_an_h100():
    """As the first of the models that uses it launches it."""
    launches = [launch for model in MODELS for launch in record(model, 90, *PREFILL)]
    check({launch.kernel.__name__: launch for launch in reversed(launches)}.values(), 90)


@pytest.mark.slow
@pytest.mark.parametrize("card", [80, 90, 100])
def test_a_mixed_step_compiles_within_the_card(card):
    check([launch for model in MODELS for launch in record(model, card, *PREFILL)], card)


@pytest.mark.parametrize("model", [models.short_conv, models.vision_tower])
def test_a_gated_convolution_and_a_vision_tower_compile(model):
    check(record(model, 90, 4, 4), 90)


@pytest.mark.parametrize("model", [models.gemma4, models.attention_options])
def test_wide_heads_and_each_option_compile_for_a_decode_step(model):
    launches = record(model, 90, 4, 4)
    check([launch for launch in launches if launch.kernel.__name__ in ON_PAGES], 90)


def test_ampere_compiles_e4m3_pages_without_the_type():
    def step(step):
        models.rope_append(step, 32, 8)
        models.attention(step, 32, 8, 128)

    check(record(step, 80, 4, 4, kv_dtype=torch.float8_e4m3fn), 80)


@pytest.mark.parametrize(("card", "kind"), [(80, "fp8"), (90, "int4")])
def test_one_stream_of_quantised_weights_compiles_and_fills_the_card(card, kind):
    [launch] = record(partial(models.quantised_linear, kind=kind), card, 1, 1)
    assert launch.grid[0] > CARDS[card][0]
    check([launch], card)


@pytest.mark.slow
@every_card
@pytest.mark.parametrize("kind", models.QUANTISED)
def test_every_quantised_kind_compiles_within_the_card(card, kind):
    layer = partial(models.quantised_layer, kind=kind, reordered=kind == "awq")
    check([launch for size in [(1, 1), PREFILL] for launch in record(layer, card, *size)], card)


@pytest.mark.slow
@every_card
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_size_of_step_compiles_within_the_card(card, deterministic):
    sizes = [(1, 1), (32, 32), (256, 256), (512, 3), (1024, 3), (4096, 3), (16384, 3)]
    launches = [
        launch
        for model in [*MODELS, *OTHER_SHAPES.values()]
        for size in sizes
        for launch in record(model, card, *size, deterministic=deterministic)
    ]
    check(launches, card)


@pytest.mark.slow
@every_card
@pytest.mark.parametrize("kv_dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.int8], ids=str)
def test_quantised_pages_compile_within_the_card(card, kv_dtype):
    some = [models.llama_8b, models.deepseek_v3, models.gemma4, *SPARSE_MODELS]
    launches = [each for model in some for each in record(model, card, *PREFILL, kv_dtype=kv_dtype)]
    check([launch for launch in launches if launch.kernel.__name__ in ON_PAGES], card)


@pytest.mark.slow
@every_card
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_other_dtypes_fit_in_shared_memory(card, dtype):
    for model in [
        *MODELS[:3],
        models.quantised_layer,
        models.delta_net,
        models.gemma4,
        *SPARSE_MODELS,
    ]:
        has_latents = model in (models.deepseek_v3, models.deepseek_v32)
        if (card, dtype) == (89, torch.float32) and has_latents:
            with pytest.raises(UnsupportedError, match="16-bit --dtype"):
                record(model, card, *PREFILL, dtype=dtype, kv_dtype=dtype)
            continue
        launches = record(model, card, *PREFILL, dtype=dtype, kv_dtype=dtype)
        large = [launch for launch in launches if launch.kernel.__name__ in ON_TENSOR_CORES]
        check(large, card, spills_allowed=True)


@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_steps_of_powers_of_two_compile_all_that_any_step_needs(deterministic):
    def variants(sizes, offset):
        return {
            variant(launch, 90)
            for model in MODELS
            for size in sizes
            for launch in record(model, 90, *size, deterministic=deterministic, offset=offset)
        }

    warm = [(2**n, 2**n) for n in range(9)] + [(2**n, 1) for n in range(1, 14)]
    assert variants([(3, 3), (48, 48), (200, 200), (17, 5), (700, 33)], 1) <= variants(warm, 0)


def test_a_cpu_tensor_in_a_fake_step_is_refused():
    with FakeTensorMode():
        ops = load_ops("auto", 1, torch.device("cuda", 0), dtype=torch.bfloat16)
        x = ops.empty(4, 8)
        assert ops.capture(lambda: ops.add(x, x))().device.type == "cuda"
        with pytest.raises(ValueError, match=r"was given a \[8\] tensor on cpu"):
            ops.add_norm(None, x, torch.ones(8), 1e-5)
