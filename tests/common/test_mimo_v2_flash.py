"""MiMo-V2-Flash's FP8 weights, as they are published."""

import pytest
import torch

from splitserve.common.base.errors import StartupError
from tests.support.checkpoints import copy_with, edited_weights, save_tiny_checkpoint
from tests.support.engines import make_engine
from tests.support.ranks import assert_matches_transformers, logits_at_stops
from tests.support.weight_formats import fp8

# As with 192, 128 and 128, a key takes a block and a half.
KEY, VALUE, BLOCK, RANKS = 24, 16, (16, 32), 2
SCALES = "weight_scale_inv"


def quantised_by_rank(keys, values):
    """Each rank's keys and values are one matrix, whose codes and scales are then taken apart."""
    ranks = []
    for key, value in zip(keys.chunk(RANKS), values.chunk(RANKS), strict=True):
        tensors, floats = fp8(torch.cat([key, value]), BLOCK, SCALES)
        edges = len(key), -(-len(key) // BLOCK[0]), len(key)
        parts = zip((tensors["weight"], tensors[SCALES], floats), edges, strict=True)
        ranks.append([half for part, edge in parts for half in part.tensor_split([edge])])
    joined = [torch.cat(parts) for parts in zip(*ranks, strict=True)]
    return {"k_proj": joined[::2], "v_proj": joined[1::2]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A rank has one KV head in the global layer, and two in the others."""
    parent, sizes = tmp_path_factory.mktemp("mimo"), {"head_dim": KEY, "v_head_dim": VALUE}
    twin = save_tiny_checkpoint(parent / "twin", "mimo_v2_flash", num_key_value_heads=2, **sizes)
    details = {"quant_method": "fp8", "weight_block_size": BLOCK}
    folder = copy_with(twin, parent / "model", quantization_config=details)
    with edited_weights(twin) as floats, edited_weights(folder) as tensors:
        for at in (f"model.layers.{layer}.self_attn" for layer in range(3)):
            pair = quantised_by_rank(floats[f"{at}.k_proj.weight"], floats[f"{at}.v_proj.weight"])
            for module, (codes, scales, values) in pair.items():
                tensors |= {f"{at}.{module}.weight": codes, f"{at}.{module}.{SCALES}": scales}
                floats[f"{at}.{module}.weight"] = values
    return folder, twin


def test_a_block_of_scales_may_run_from_a_key_into_its_value(saved):
    folder, twin = saved
    assert_matches_transformers(logits := logits_at_stops(folder), twin)
    assert torch.equal(logits_at_stops(folder, tp=4), logits)


def test_values_that_lack_their_share_of_the_blocks_are_refused(saved, tmp_path):
    folder, name = copy_with(saved[0], tmp_path / "m"), f"model.layers.0.self_attn.v_proj.{SCALES}"
    with edited_weights(folder) as tensors:
        tensors[name] = tensors[name].repeat(2, 1)
    with pytest.raises(StartupError, match=f"{name} has shape"):
        make_engine(folder)
