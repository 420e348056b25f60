"""Every family, split over ranks that are threads of this process and joined by real groups."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
from torch import distributed
from torch.testing import assert_close

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Cut, Span
from splitserve.common.checkpoint.weight_formats.block_fp8 import BlockFp8
from splitserve.common.checkpoint.weights import Weights
from splitserve.common.config.settings import EngineSettings
from splitserve.common.engine.loading import load_engine
from splitserve.common.parallel import collectives
from splitserve.common.parallel.experts import SummedExchange
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.scheduler.step import NO_SLOT, Chunk, StepSize
from splitserve.common.spec.registry import read_spec
from splitserve.common.spec.topology import Topology
from tests.support.checkpoints import (
    TINY,
    copy_with,
    edited_weights,
    quantise_to_fp8,
    save_tiny_checkpoint,
)
from tests.support.engines import make_engine, random_prompt
from tests.support.oracle import Oracle

MODELS = {
    "mixtral": ("mixtral", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "deepseek_v3": ("deepseek_v3", {"attention_bias": True}),
    "mamba2": ("mamba2", {"use_bias": True, "tie_word_embeddings": True}),
    "nemotron_h": ("nemotron_h", {}),
    # Of three stages, the first and the last have no mixer at all.
    "nemotron_h-bottleneck": ("nemotron_h", {
        "hybrid_override_pattern": "-EM*E-", "moe_latent_size": 30, "mlp_bias": True,
        "n_groups": 3}),
    "granite": ("granitemoehybrid", {}),
}  # fmt: skip
TOKENS = random_prompt(0, 24)
STOPS = [2, 21, 22, 23, 24]  # under a conv's taps, across a block, then single tokens
BLOCK = 16, 24  # no rank's slice of anything aligns to it


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(model):
        family, options = MODELS[model]
        return save_tiny_checkpoint(tmp_path_factory.mktemp(model), family, **options)

    return save


def logits_at_stops(folder, kernels="native", **degrees):
    """[len(STOPS), vocab], from the first replica. Any other has steps with no rows."""
    settings = EngineSettings(
        device="cpu", model=str(folder), kv_cache_gb=0.01, threads=1, kernels=kernels, **degrees
    )
    topology, store = settings.topology, distributed.HashStore()

    def run(partition):
        mesh = Mesh(partition, Span(0, topology.size), "127.0.0.1", store, 30, 30)
        runner, logits = load_engine(settings, mesh).runner, []
        for start, stop in zip([0, *STOPS], STOPS, strict=False):
            source = 0 if start else NO_SLOT
            chunk = Chunk(TOKENS[start:stop], start, ([1, 0],), 1, source, ((stop, 0),))
            size = StepSize(stop - start, 1, 0)
            logits.append(runner.forward([] if partition.replica else [chunk], size)[:1].clone())
        mesh.exchange("finished", None, None)  # a stage may still be sending
        return torch.cat(logits)

    with ThreadPoolExecutor(topology.size) as threads:
        leader, *_ = threads.map(run, topology.partitions)
    return leader


def assert_matches_transformers(logits, folder):
    expected = Oracle(folder).logprobs(TOKENS)[[stop - 1 for stop in STOPS]]
    assert_close(logits.log_softmax(dim=1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("tp", "pp", "kernels"), [(2, 1, "native"), (3, 2, "native"), (4, 1, "native"), (3, 1, "torch")]
)
def test_columns_match_transformers(saved, model, tp, pp, kernels):
    assert_matches_transformers(logits_at_stops(saved(model), kernels, tp=tp, pp=pp), saved(model))


@pytest.mark.parametrize("model", MODELS)
def test_stages_change_no_bit(saved, model):
    whole = logits_at_stops(saved(model))
    for pp in (2, 3):
        assert torch.equal(logits_at_stops(saved(model), pp=pp), whole)


@pytest.mark.parametrize("model", [model for model in MODELS if model != "mamba2"])
def test_experts_on_an_idle_replica_change_no_bit(saved, model):
    dealt = logits_at_stops(saved(model), tp=2, dp=2, ep=True)
    assert torch.equal(dealt, logits_at_stops(saved(model), tp=2))


@pytest.mark.parametrize(
    ("model", "dp", "padded"),
    [("deepseek_v3", 3, True), ("nemotron_h-bottleneck", 2, False), ("qwen3_moe", 2, True)],
)
def test_a_gpus_exchange_returns_one_row_for_a_token(saved, monkeypatch, model, dp, padded):
    returned, return_all = set(), SummedExchange._return_all

    def counting(exchange, results):
        returned.add(len(results) // dp)
        return return_all(exchange, results)

    monkeypatch.setattr(SummedExchange, "_return_all", counting)
    for exact in ("CompactExchange", "PaddedExchange"):
        monkeypatch.setattr(collectives, exact, SummedExchange)
    logits = logits_at_stops(saved(model), dp=dp, ep=True, pad_steps=padded)
    assert_close(logits, logits_at_stops(saved(model)), atol=1e-4, rtol=0)
    assert returned == ({16, 32} if padded else {1, 2, 19})


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("mamba2", {}, "7 Mamba heads, and this model has 6"),
        ("deepseek_v3", {}, "7 query heads, and this model has 6"),
        ("qwen3_moe", {"moe_intermediate_size": 5}, "7 units in an expert, and this model has 5"),
    ],
)
def test_more_columns_than_an_axis_is_long_are_refused(family, changes, named):
    config = TINY[family] | {"model_type": family, "vocab_size": 99, "hidden_size": 72} | changes
    with pytest.raises(StartupError, match=named):
        Topology(tp=7).check(read_spec(config))


@pytest.mark.parametrize(
    ("family", "options", "scale_dtype"),
    [
        ("qwen3", {}, torch.bfloat16),
        ("deepseek_v3", {}, torch.float32),
        ("nemotron_h", {}, torch.float32),
        ("granitemoehybrid", {}, torch.float32),
        ("mixtral", {"published_names": False}, torch.float32),
    ],
)
def test_fp8_equals_its_dequantised_twin(tmp_path, family, options, scale_dtype):
    plain = save_tiny_checkpoint(tmp_path / "plain", family, **options)
    fp8 = quantise_to_fp8(plain, tmp_path / "fp8", BLOCK, scale_dtype)
    assert_matches_transformers(logits_at_stops(fp8), plain)
    layout = {"tp": 3, "dtype": "bfloat16"}
    assert torch.equal(logits_at_stops(fp8, **layout), logits_at_stops(plain, **layout))


@pytest.fixture
def fp8_llama(tiny, tmp_path):
    return quantise_to_fp8(copy_with(tiny, tmp_path / "plain"), tmp_path / "fp8", BLOCK)


def test_a_slice_of_fp8_reads_only_its_bytes_and_the_scales_that_cover_it(fp8_llama):
    read = []
    weights = Weights([fp8_llama / "model.safetensors"], read.append)
    weights.set_format((), BlockFp8(weight_block_size=BLOCK))
    weights.read("model.layers.0.mlp.up_proj.weight", Cut(Span(15, 33), 101), Cut(Span(24, 49), 72))
    assert read == [18 * 25, 3 * 2 * 4]


def test_fp8_that_does_not_fit_its_config_is_refused(fp8_llama, tmp_path):
    with pytest.raises(StartupError, match=r"F8_E4M3.*quantization_config"):
        make_engine(copy_with(fp8_llama, tmp_path / "undeclared", quantization_config=None))
    other_blocks = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    with pytest.raises(StartupError, match=r"weight_scale_inv has shape \[5, 3\].*\[1, 1\]"):
        make_engine(copy_with(fp8_llama, tmp_path / "other", quantization_config=other_blocks))
    name = "model.layers.1.mlp.up_proj.weight"
    with edited_weights(fp8_llama) as tensors:
        tensors[name] = tensors[name].bfloat16()  # cast, but never scaled
    with pytest.raises(StartupError, match=f"hold {name}_scale_inv"):
        make_engine(fp8_llama)
