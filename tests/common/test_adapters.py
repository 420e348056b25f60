"""Adapters in an engine, against `peft`."""

import itertools
import json
import shutil
from functools import cache

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.adapter import ADAPTER_WEIGHTS, AdapterFiles
from splitserve.common.sampling.params import SamplingParams
from tests.support.adapters import AdaptedOracle, generate_with, install
from tests.support.checkpoints import TINY
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.ranks import STOPS, TOKENS, logits_at_stops
from tests.support.workers import assert_close_outputs, outputs_of_sequences

GREEDY = SamplingParams(max_tokens=6, temperature=0, logprobs=0)
REQUESTS = [(random_prompt(length, length), GREEDY) for length in (3, 20, 37)]
slow = pytest.mark.slow


def families(*by_default):
    return [one if one in by_default else pytest.param(one, marks=slow) for one in TINY]


@pytest.fixture(scope="module")
def adapted(models, tmp_path_factory):
    @cache
    def make(family, seed=0, **options):
        folder = tmp_path_factory.mktemp("adapter")
        return AdaptedOracle(models.target(family), folder, seed, **options)

    return make


def assert_matches_peft(logits, oracle):
    expected = oracle.logprobs(TOKENS)[[stop - 1 for stop in STOPS]]
    assert_close(logits.log_softmax(dim=1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "family",
    families("llama", "deepseek_v3", "nemotron_h", "qwen3_5_moe_text", "gpt_oss", "llama4_text"),
)
def test_every_linear_layer_matches_peft_with_the_same_bits_on_any_ranks(models, adapted, family):
    folder, oracle = models.target(family), adapted(family)
    assert install(make_engine(folder), 0, oracle.adapter) == []
    whole = logits_at_stops(folder, adapter=oracle.adapter)
    assert_matches_peft(whole, oracle)
    assert (whole - logits_at_stops(folder)).abs().max() > 0.1
    assert torch.equal(logits_at_stops(folder, adapter=oracle.adapter, tp=3, pp=2), whole)
    assert_matches_peft(logits_at_stops(folder, "torch", oracle.adapter, tp=2), oracle)


@pytest.mark.parametrize("family", ["deepseek_v3", pytest.param("qwen3_5_moe_text", marks=slow)])
def test_the_triton_kernels_match_peft(models, adapted, family):
    oracle, requests = adapted(family), [(random_prompt(0, 5), SamplingParams(2, 0, logprobs=0))]
    engine = make_engine(models.target(family), kernels="triton", max_loras=2, max_running=2)
    install(engine, 1, oracle.adapter)
    both = generate_with(engine, [(*requests[0], oracle.adapter, 1), (*requests[0], None, -1)])
    plain = outputs_of_sequences(generate(make_engine(models.target(family)), requests))
    assert_close_outputs(outputs_of_sequences(both), oracle.outputs(requests) + plain)


def test_ranks_and_alphas_that_differ_by_layer_and_rslora_match_peft(models, tmp_path):
    options = {
        "target_modules": ["q_proj", "v_proj", "down_proj"],
        "layers_to_transform": [0, 2],
        "rank_pattern": {"v_proj": 7, r"^model\.layers\.2\.mlp\.down_proj": 16},
        "alpha_pattern": {"layers.0.self_attn.q_proj": 3, "v_proj": 20},
        "use_rslora": True,
    }
    oracle = AdaptedOracle(folder := models.target("qwen3"), tmp_path, **options)
    assert_matches_peft(logits_at_stops(folder, adapter=oracle.adapter), oracle)


def test_experts_that_are_adapted_one_by_one_give_the_same_bits(models, adapted, tmp_path):
    """As `peft` saves them under `transformers` 4, which has a module for each."""
    stacked = adapted("qwen3_5_moe_text")
    shutil.copytree(stacked.folder, tmp_path, dirs_exist_ok=True)
    tensors, count = {}, TINY["qwen3_5_moe_text"]["num_experts"]
    for name, tensor in safetensors.torch.load_file(tmp_path / ADAPTER_WEIGHTS).items():
        prefix, found, rest = name.partition(".experts.")
        parts = ["gate_proj", "up_proj"] if "base_layer" in rest else ["down_proj"]
        for expert, (n, part) in itertools.product(range(count), enumerate(parts * bool(found))):
            is_a = "lora_A" in rest
            own = (
                tensor.chunk(count)[expert]
                if is_a
                else tensor[:, expert::count].chunk(len(parts))[n]
            )
            key = f"{prefix}.experts.{expert}.{part}.lora_{'A' if is_a else 'B'}.weight"
            tensors[key] = own.contiguous().clone()
        tensors |= {} if found else {name: tensor}
    safetensors.torch.save_file(tensors, tmp_path / ADAPTER_WEIGHTS)
    adapters = stacked.adapter, AdapterFiles.locate(str(tmp_path)).identify()
    folder = models.target("qwen3_5_moe_text")
    assert torch.equal(*(logits_at_stops(folder, adapter=one) for one in adapters))


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"quantize": "int4", "dtype": "bfloat16", "pad_steps": True, "overlap_steps": "on"},
        {"speculate": "ngram", "speculate_always": True},
    ],
    ids=["", "quantised and padded", "speculating"],
)
def test_bits_do_not_depend_on_the_batch_the_slot_or_the_largest_rank(
    models, adapted, family, settings
):
    folder = models.target(family)
    narrow = adapted(family, 1, r=2, target_modules=("o_proj",), target_parameters=())
    adapters = [None, narrow.adapter, adapted(family).adapter]
    alone = []
    for adapter in adapters:
        engine = make_engine(folder, **settings, max_lora_rank=8, max_loras=int(bool(adapter)))
        if adapter:
            install(engine, 0, adapter)
        each = [generate_with(engine, [(*r, adapter, 0 if adapter else -1)])[0] for r in REQUESTS]
        alone += outputs_of_sequences(each)
    assert len({str(output) for output in alone}) == len(alone)

    engine, slots = (
        make_engine(folder, **settings, max_lora_rank=40, max_batch_tokens=29),
        [-1, 5, 2],
    )
    mixed = [(*r, *placed) for placed in zip(adapters, slots, strict=True) for r in REQUESTS]
    # A program is captured before most matrices have slots, and the narrow one replaces a full one.
    install(engine, 5, adapters[1])
    generate_with(engine, mixed[3:6])
    for slot, adapter in (5, adapters[2]), (2, adapters[2]), (5, adapters[1]):
        install(engine, slot, adapter)
    cold, warm = (generate_with(engine, mixed) for _ in range(2))
    assert outputs_of_sequences(cold) == outputs_of_sequences(warm) == alone
    assert [bool(one.counters.cached_tokens) for one in cold[2::3]] == [False, True, False]
    assert all(one.counters.cached_tokens for one in warm[2::3])


@pytest.mark.parametrize("kind", ["draft", "eagle3"])
def test_a_drafter_changes_no_bit(models, adapted, kind):
    outputs, adapter = [], adapted("llama").adapter
    for settings in {}, {"speculate": models.flag(kind), "speculate_always": True}:
        install(engine := make_engine(models.target("llama"), **settings), 0, adapter)
        outputs.append(outputs_of_sequences(generate_with(engine, [(*REQUESTS[2], adapter, 0)])))
    assert outputs[0] == outputs[1]


def edited(oracle, folder, config=(), tensors=lambda tensors: None):
    shutil.copytree(oracle.folder, folder, dirs_exist_ok=True)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(config)))
    tensors(loaded := safetensors.torch.load((folder / ADAPTER_WEIGHTS).read_bytes()))
    safetensors.torch.save_file(loaded, folder / ADAPTER_WEIGHTS)
    return str(folder)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("init_lora_weights", "pissa"),
        ("alora_invocation_tokens", [1, 2]),
        ("trainable_token_indices", [5]),
        ("peft_type", "IA3"),
        ("peft_type", None),
        ("task_type", "SEQ_CLS"),
        ("a_future_variant", {"on": True}),
        ("lora_alpha", "much"),
        ("alpha_pattern", {"(": 1}),
        ("alpha_pattern", {"a{99999999999999999999}": 1}),
    ],
)
def test_a_config_that_asks_for_more_is_refused_by_its_key(adapted, tmp_path, key, value):
    with pytest.raises(StartupError, match=key):
        AdapterFiles.locate(edited(adapted("llama"), tmp_path, {key: value}))


Q = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda t: t.pop(f"{Q}.lora_B.weight"), "q_proj lacks a lora_A and a lora_B"),
        (lambda t: t[f"{Q}.lora_A.weight"].fill_(torch.nan), "q_proj.lora_A.weight holds values"),
        (lambda t: t.update({f"{Q}.lora_A.weight": torch.ones(4, 9)}), r"q_proj as \d+ x 9, and"),
        (lambda t: t.update({f"{Q}.lora_embedding_A": torch.ones(4, 9)}), "lora_embedding_A, and"),
        (lambda t: t.clear(), "adapts no matrix"),
        (lambda t: t.update({Q: torch.ones(4, 9).to(torch.float8_e8m0fnu)}), "F8_E8M0|it holds"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(models, adapted, tmp_path, change, named):
    adapter = AdapterFiles.locate(edited(adapted("llama"), tmp_path, tensors=change)).identify()
    with pytest.raises(StartupError, match=named):
        install(make_engine(models.target("llama")), 0, adapter)


def test_a_rank_above_the_limit_names_the_flag(models, adapted):
    with pytest.raises(StartupError, match=r"has rank 4\. .* --max-lora-rank 4"):
        install(make_engine(models.target("llama"), max_lora_rank=3), 0, adapted("llama").adapter)


def test_modules_without_slots_are_left_unread(models, adapted):
    engine = make_engine(models.target("llama"), lora_target_modules="q_proj,down_proj")
    unread = {name.rpartition(".")[2] for name in install(engine, 0, adapted("llama").adapter)}
    assert unread == {"o_proj", "gate_proj", "up_proj", "lm_head"}
    with pytest.raises(StartupError, match=r"cannot have q_prj\. Use any of down_proj, gate_proj"):
        make_engine(models.target("llama"), lora_target_modules="q_prj")


def test_the_digest_covers_what_is_computed_and_a_changed_file_is_refused(
    models, adapted, tmp_path
):
    oracle, engine = adapted("llama"), make_engine(models.target("llama"))
    moved = AdapterFiles.locate(edited(oracle, tmp_path)).identify()
    same = AdapterFiles.locate(edited(oracle, tmp_path, {"lora_dropout": 0.5})).identify()
    assert same == moved
    for change in (
        {"config": {"lora_alpha": 9}},
        {"tensors": lambda t: t[f"{Q}.lora_A.weight"].neg_()},
    ):
        assert AdapterFiles.locate(edited(oracle, tmp_path, **change)).identify() != moved
        with pytest.raises(StartupError, match="has changed since it was added"):
            install(engine, 0, moved)


def test_pickles_cut_files_and_other_paths_are_refused(adapted, tmp_path):
    weights = tmp_path / ADAPTER_WEIGHTS
    with pytest.raises(StartupError, match=r"has no adapter_config\.json"):
        AdapterFiles.locate(str(tmp_path))
    edited(adapted("llama"), tmp_path)
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(StartupError, match="truncated"):
        AdapterFiles.locate(str(tmp_path))
    weights.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(StartupError, match="pickled"):
        AdapterFiles.locate(str(tmp_path))
    for missing in str(tmp_path / "missing"), "~no-such-user/adapter":
        with pytest.raises(StartupError, match="neither a folder nor a hub id"):
            AdapterFiles.locate(missing)
