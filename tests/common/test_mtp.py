"""A checkpoint's own multi-token-prediction layers, with `transformers` as their oracle."""

import json
import re

import pytest
import torch
from torch.testing import assert_close
from transformers.modeling_layers import MtpModel

from splitserve.common.base.errors import StartupError
from splitserve.common.sampling.params import SamplingParams
from tests.support.checkpoints import copy_with, edited_weights
from tests.support.eagle import task_text, train
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.mtp import LAYOUTS, WithMtp
from tests.support.speculation import head_logits
from tests.support.weight_formats import quantise, save_quantisable

STEPS = 3
TEXT = random_prompt("mtp", 75)
TRITON = {"kernels": "triton", "pad_steps": True, "block_size": 6}
slow = pytest.mark.slow


def tolerance(family):
    """Qwen's norms have gains of 2 here, and the oracle's own logits move by 6e-4 in float64."""
    return 1e-3 if family.startswith("qwen") else 1e-4


def accepted_share(folder, requests):
    engine = make_engine(folder, speculate="mtp", speculate_always=True, speculate_tokens=STEPS)
    counts = [sequence.counters.drafts for sequence in generate(engine, requests)]
    return sum(sum(c.accepted) for c in counts) / sum(sum(c.drafted) for c in counts)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {"block_size": 5, "max_batch_tokens": 20}) for family in LAYOUTS),
        ("deepseek_v3", {"kernels": "torch", "pad_steps": True}),
        *(pytest.param(family, TRITON, marks=slow) for family in ("deepseek_v3", "qwen3_next")),
    ],
)
def test_logits_match_those_of_transformers(models, family, settings):
    model = models.with_mtp(family)
    engine = make_engine(model.folder, speculate="mtp", max_running=2, **settings)
    text = TEXT[:12] if settings is TRITON else TEXT  # its interpreter is slow
    logits, _ = head_logits(engine, text, STEPS)
    assert_close(logits, model.draft_logits(text, STEPS), atol=tolerance(family), rtol=0)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_transformers_drafts_the_same_from_the_same_file(models, monkeypatch, family):
    model = models.with_mtp(family)
    target, ids = model.target, torch.tensor([TEXT])
    monkeypatch.setattr(target, "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.3.*"])
    with torch.no_grad():
        hidden, positions = target.model(ids[:, :-1]).last_hidden_state, torch.arange(1, len(TEXT))
        theirs = MtpModel.from_pretrained(target)(ids[:, 1:], hidden, None, positions[None], None)
    ours, _ = head_logits(make_engine(model.folder, speculate="mtp"), TEXT, 1)
    assert_close(ours, theirs[1][0], atol=1e-4, rtol=0)


def test_a_prefix_hit_serves_a_prompt_that_goes_on_differently(models):
    model = models.with_mtp("deepseek_v3")
    engine = make_engine(model.folder, speculate="mtp")
    generate(engine, [(TEXT, SamplingParams(max_tokens=1))])
    other = TEXT[:48] + random_prompt("other", 8)
    logits, cached = head_logits(engine, other, STEPS)
    assert cached == 48
    assert_close(logits, model.draft_logits(other, STEPS), atol=1e-4, rtol=0)


def test_the_embedding_and_the_head_are_the_targets_own(models):
    engine = make_engine(models.with_mtp("nemotron_h").folder, speculate="mtp")
    target, head = (runner._model.whole_tables for runner in engine.runners)
    assert len(head) == 2
    assert head == target


def test_a_tied_embedding_serves_as_the_head_too(tmp_path):
    model = WithMtp(tmp_path, "qwen3_5", tie_word_embeddings=True)
    engine = make_engine(model.folder, speculate="mtp")
    assert len(engine.runners[1]._model.whole_tables) == 1
    logits, _ = head_logits(engine, TEXT, STEPS)
    assert_close(logits, model.draft_logits(TEXT, STEPS), atol=tolerance("qwen3_5"), rtol=0)


def test_layers_that_compute_what_the_target_does_are_mostly_right(tmp_path):
    """They see the same embeddings, except for the first token's."""
    model = WithMtp(tmp_path, "deepseek_v3", **LAYOUTS["deepseek_v3"].block)
    requests = [(random_prompt(n, 90), SamplingParams(30, 0.7 * n, seed=n)) for n in range(3)]
    assert accepted_share(model.folder, requests) < 0.3

    with edited_weights(model.folder) as weights, torch.no_grad():
        table = weights["model.embed_tokens.weight"]
        table /= table.square().mean(1, keepdim=True).sqrt()
        model.block.load_state_dict(model.target.state_dict())
        model.module.enorm.weight.fill_(1)
        model.module.eh_proj.weight.copy_(torch.eye(72, 144))
    model.save()
    assert accepted_share(model.folder, requests) > 0.75


@slow
def test_layers_that_were_trained_with_the_target_are_mostly_right(tmp_path):
    """A token follows from the two before it. Only the hidden state can tell them the older one."""
    options = {"num_hidden_layers": 2, "first_k_dense_replace": 2}
    model = WithMtp(tmp_path, "deepseek_v3", **options)
    model.block.model.layers[0].self_attn.o_proj.weight.requires_grad_(False).zero_()

    def loss(tokens):
        hidden, total = model.target.model(tokens, use_cache=False).last_hidden_state, 0
        for ahead in range(1, 2 + STEPS):
            hidden = hidden[:, :-1]
            logits = model.target.lm_head(hidden)
            total += torch.nn.functional.cross_entropy(logits.mT, tokens[:, ahead:])
            hidden = model.next_hidden(tokens[:, ahead:], hidden)
        return total

    train(torch.nn.ModuleList([model.target, model.module]), 500, (12, 24), loss)
    model.target.save_pretrained(model.folder)
    model.save()
    requests = [(task_text(-n, 6), SamplingParams(18, temperature=0)) for n in range(1, 30)]
    print(f"accepted: {(share := accepted_share(model.folder, requests)):.0%}")
    assert share > 0.7


@pytest.mark.parametrize(
    ("family", "case"),
    [("deepseek_v3", "fp8-block"), ("nemotron_h", "modelopt-nvfp4")],
)
def test_they_are_read_in_the_checkpoints_format(tmp_path, family, case):
    model = WithMtp(tmp_path, family, save_quantisable)
    quantised, twin = quantise(model.folder, tmp_path, case)
    with edited_weights(quantised) as weights:
        assert any(re.match(r"(mtp|model\.layers\.2)\..*experts.*scale", name) for name in weights)
    ours, exact = (
        head_logits(make_engine(folder, speculate="mtp", kernels="torch"), TEXT, STEPS)[0]
        for folder in (quantised, twin)
    )
    assert_close(ours, exact, atol=1e-4, rtol=0)


def test_random_weights_need_only_the_config(models):
    engine = make_engine(models.target("deepseek_v3"), speculate="mtp", load_format="random")
    assert head_logits(engine, TEXT, STEPS)[0].isfinite().all()


def test_a_checkpoint_that_cannot_draft_is_refused_with_the_reason(models, tmp_path):
    hybrid, stripped = models.with_mtp("nemotron_h").folder, models.target("deepseek_v3")
    recurrent = copy_with(hybrid, tmp_path / "recurrent", mtp_layers_block_type=["mamba"])
    sharded = copy_with(stripped, tmp_path / "sharded")
    (sharded / "model.safetensors").unlink()  # the index is enough
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    for folder, reason in [
        (models.target("llama"), "declares no multi-token-prediction layers"),
        (models.target("nemotron_h"), "declares no multi-token-prediction layers"),
        (stripped, r"saved without .* lacks model\.layers\.3\.enorm\.weight"),
        (sharded, "saved without"),
        (recurrent, "recurrent states could not be taken back"),
    ]:
        with pytest.raises(StartupError, match=f"^--speculate mtp: .*{reason}"):
            make_engine(folder, speculate="mtp")
