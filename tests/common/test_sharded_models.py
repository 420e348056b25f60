"""Every family, split over ranks that are threads of this process and joined by real groups."""

from functools import cache

import pytest
import torch
from torch.testing import assert_close

from splitserve.common.base.errors import StartupError
from splitserve.common.parallel import collectives
from splitserve.common.parallel.experts import SummedExchange
from splitserve.common.spec.registry import read_spec
from splitserve.common.spec.topology import Topology
from splitserve.kernels.native import NativeOps
from tests.support.checkpoints import (
    TINY,
    save_tiny_checkpoint,
)
from tests.support.ranks import assert_matches_transformers, logits_at_stops

MODELS = {
    "mixtral": ("mixtral", {}),
    "qwen3_moe": ("qwen3_moe", {}),
    "deepseek_v3": ("deepseek_v3", {"attention_bias": True}),
    "glm_moe_dsa": ("glm_moe_dsa", {}),
    "deepseek_v4": ("deepseek_v4", {}),
    "gpt_oss": ("gpt_oss", {}),
    "minimax_m2": ("minimax_m2", {}),
    "mamba2": ("mamba2", {"use_bias": True, "tie_word_embeddings": True}),
    "nemotron_h": ("nemotron_h", {}),
    # Of three stages, the first and the last have no mixer at all.
    "nemotron_h-bottleneck": ("nemotron_h", {
        "hybrid_override_pattern": "-EM*E-", "moe_latent_size": 30, "mlp_bias": True,
        "n_groups": 3}),
    "gemma4": ("gemma4_text", {}),
    "granite": ("granitemoehybrid", {}),
}  # fmt: skip


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(model):
        family, options = MODELS[model]
        return save_tiny_checkpoint(tmp_path_factory.mktemp(model), family, **options)

    return save


@pytest.mark.parametrize("model", MODELS)
def test_columns_change_no_bit(saved, model):
    whole = logits_at_stops(saved(model))
    assert_matches_transformers(whole, saved(model))
    for tp, pp in (2, 1), (3, 2), (4, 1):
        assert torch.equal(logits_at_stops(saved(model), tp=tp, pp=pp), whole)


@pytest.mark.parametrize("model", MODELS)
def test_columns_that_add_up_their_products_match_transformers(saved, model):
    assert_matches_transformers(logits_at_stops(saved(model), "torch", tp=3), saved(model))


def test_a_gpus_gathers_change_no_bit(saved, monkeypatch):
    """They go through the process group, which takes only parts of one size."""
    monkeypatch.setattr(collectives, "Links", lambda mesh: None)
    assert torch.equal(*(logits_at_stops(saved("minimax_m2"), tp=tp) for tp in (1, 4)))


@pytest.mark.parametrize(
    ("family", "options", "tp"),
    [
        ("qwen3_next", {}, 3),  # the columns share out one key head's values, and not the other's
        ("kimi_linear", {}, 4),
        ("lfm2", {"conv_bias": True}, 4),
        pytest.param("qwen3_next", {"linear_num_key_heads": 3}, 2, marks=pytest.mark.slow),
        pytest.param("qwen3_5", {}, 4, marks=pytest.mark.slow),
        pytest.param("qwen3_5_moe", {}, 3, marks=pytest.mark.slow),
    ],
)
def test_columns_of_delta_nets_and_convolutions_change_no_bit(tmp_path, family, options, tp):
    folder = save_tiny_checkpoint(tmp_path, family, **options)
    assert torch.equal(logits_at_stops(folder, tp=tp), logits_at_stops(folder))
    assert_matches_transformers(logits_at_stops(folder, "torch", tp=tp), folder)


@pytest.mark.parametrize("model", MODELS)
def test_stages_change_no_bit(saved, model):
    whole = logits_at_stops(saved(model))
    for pp in (2, 3):
        assert torch.equal(logits_at_stops(saved(model), pp=pp), whole)


@pytest.mark.parametrize("model", [model for model in MODELS if model != "mamba2"])
def test_experts_on_an_idle_replica_change_no_bit(saved, model):
    dealt = logits_at_stops(saved(model), tp=2, dp=2, ep=True)
    assert torch.equal(dealt, logits_at_stops(saved(model)))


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
    monkeypatch.setattr(NativeOps, "is_invariant", False)
    logits = logits_at_stops(saved(model), dp=dp, ep=True, pad_steps=padded)
    assert_close(logits, logits_at_stops(saved(model)), atol=1e-4, rtol=0)
    assert returned == ({16, 32} if padded else {1, 2, 19})


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("mamba2", {}, "7 Mamba heads, and this model has 6"),
        (
            "qwen3_5_text",
            {"num_attention_heads": 8},
            "7 DeltaNet value heads, and this model has 6",
        ),
        ("deepseek_v3", {}, "7 query heads, and this model has 6"),
        (
            "deepseek_v4",
            {},
            "7 groups of attention heads, and this model has 5. Use --tp 5 or less",
        ),
        ("qwen3_moe", {"moe_intermediate_size": 5}, "7 units in an expert, and this model has 5"),
    ],
)
def test_more_columns_than_an_axis_is_long_are_refused(family, changes, named):
    config = TINY[family] | {"model_type": family, "vocab_size": 99, "hidden_size": 72} | changes
    with pytest.raises(StartupError, match=named):
        Topology(tp=7).check(read_spec(config))
