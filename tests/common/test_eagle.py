"""The EAGLE-3 head, with the `speculators` package as its oracle."""

import pytest
import torch
from torch.testing import assert_close

from splitserve.common.base.errors import StartupError
from splitserve.common.sampling.params import SamplingParams
from tests.support.checkpoints import VOCAB_SIZE, edited_weights, save_tiny_checkpoint
from tests.support.eagle import DRAFT_IDS, draft_logits, make_head, save_head
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.speculation import head_logits

STEPS = 4
TEXT = random_prompt("eagle", 75)
TRITON = {"kernels": "triton", "pad_steps": True, "block_size": 6}
ONE_LAYER_SLIDES = {
    "use_sliding_window": True,
    "sliding_window": 100,
    "layer_types": ["sliding_attention", "full_attention"],
}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("target"), "llama", num_hidden_layers=7)


def their_logits(head, model, text, ids=DRAFT_IDS):
    steps = draft_logits(head, model, torch.tensor([text]), STEPS)
    rows = torch.stack([logits[0, len(text) - STEPS - 1] for logits in steps]).detach()
    return torch.full((STEPS, VOCAB_SIZE), -torch.inf).index_copy_(1, ids, rows)


@pytest.mark.parametrize(
    ("layout", "options", "settings"),
    [
        ("original", {}, {}),
        ("original", {"eagle_aux_hidden_state_layer_ids": [7, 0]}, {"kernels": "torch"}),
        ("speculators", {"norm_before_residual": True}, {"block_size": 5, "pad_steps": True}),
        ("speculators", {"family": "qwen3", "fc_norm": True, "norm_output": True}, {}),
        ("speculators", {"layers": 2, "norm_before_fc": True}, {"max_batch_tokens": 20}),
        ("speculators", {"family": "qwen3", "layers": 2, "layer_config": ONE_LAYER_SLIDES}, {}),
        ("speculators", {"ids": torch.arange(VOCAB_SIZE)}, {}),
        ("speculators", {"norm_before_residual": True}, TRITON),
    ],
)
def test_logits_match_those_of_speculators(target, tmp_path, layout, options, settings):
    head, model = make_head(target, **options)
    folder = save_head(head, tmp_path, layout)
    engine = make_engine(target, speculate=f"eagle3:{folder}", max_running=2, **settings)
    text = TEXT[:12] if settings is TRITON else TEXT  # its interpreter is slow
    expected = their_logits(head, model, text, options.get("ids", DRAFT_IDS))
    assert_close(head_logits(engine, text, STEPS)[0], expected, atol=1e-4, rtol=0)


def test_a_prefix_hit_serves_a_prompt_that_goes_on_differently(target, tmp_path):
    head, model = make_head(target)
    engine = make_engine(target, speculate=f"eagle3:{save_head(head, tmp_path)}")
    generate(engine, [(TEXT, SamplingParams(max_tokens=1))])
    other = TEXT[:48] + random_prompt("other", 8)
    logits, cached = head_logits(engine, other, STEPS)
    assert cached == 48
    assert_close(logits, their_logits(head, model, other), atol=1e-4, rtol=0)


@pytest.mark.parametrize("own", ["missing", "zero", "identical", "different"])
def test_the_embedding_is_shared_unless_the_head_has_its_own(target, tmp_path, own):
    head, model = make_head(target)
    if own == "different":
        head.embed_tokens.weight.normal_()
    with edited_weights(save_head(head, tmp_path)) as weights:
        if own == "zero":
            weights["embed_tokens.weight"] = torch.zeros_like(weights["embed_tokens.weight"])
        elif own == "missing":
            del weights["embed_tokens.weight"]
    engine = make_engine(target, speculate=f"eagle3:{tmp_path}")
    ours, theirs = (runner._model for runner in reversed(engine.runners))
    assert (ours.embedding in theirs.whole_tables.values()) == (own != "different")
    assert_close(
        head_logits(engine, TEXT, STEPS)[0], their_logits(head, model, TEXT), atol=1e-4, rtol=0
    )


def test_a_head_without_an_output_layer_takes_its_rows_of_the_targets(target, tmp_path):
    head, model = make_head(target)
    head.lm_head.weight.copy_(model.lm_head.weight.detach()[DRAFT_IDS])
    with edited_weights(save_head(head, tmp_path)) as weights:
        del weights["lm_head.weight"]
    engine = make_engine(target, speculate=f"eagle3:{tmp_path}")
    assert_close(
        head_logits(engine, TEXT, STEPS)[0], their_logits(head, model, TEXT), atol=1e-4, rtol=0
    )


def test_a_head_for_another_target_is_refused_with_both_values(target, tmp_path):
    folder = save_head(
        make_head(target, eagle_aux_hidden_state_layer_ids=[1, 6])[0], tmp_path / "h"
    )
    wider = save_tiny_checkpoint(tmp_path / "wider", "llama", hidden_size=96, num_hidden_layers=7)
    with pytest.raises(StartupError, match="hidden size is 72, and the target's is 96"):
        make_engine(wider, speculate=f"eagle3:{folder}")
    with pytest.raises(StartupError, match=r"layers \[1, 6\], and the target has 3"):
        make_engine(save_tiny_checkpoint(tmp_path / "short", "llama"), speculate=f"eagle3:{folder}")
    with edited_weights(folder) as weights:
        weights["d2t"] = weights["d2t"] + 9
    with pytest.raises(StartupError, match="d2t does not map"):
        make_engine(target, speculate=f"eagle3:{folder}")
