import json
import re

import pytest
import yaml

from splitserve.common.base.resources import GIB
from splitserve.common.cache.storage import Storage
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.config.settings import EngineSettings
from splitserve.common.device.gpu_memory import budget_from
from splitserve.plan import PlanSettings, describe_handoff
from splitserve.plan.memory import FIXED_BYTES, PlannedModel, WorkerMemory
from splitserve.plan.settings import gpu_bytes
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import make_engine
from tests.support.processes import run_command
from tests.support.programs import REPOSITORY

LLAMA_70B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "torch_dtype": "bfloat16",
}
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3", "vocab_size": 129280, "hidden_size": 7168,
    "intermediate_size": 18432, "num_hidden_layers": 61, "num_attention_heads": 128,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
    "v_head_dim": 128, "first_k_dense_replace": 3, "moe_intermediate_size": 2048,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
    "max_position_embeddings": 163840, "torch_dtype": "bfloat16",
}  # fmt: skip
DEEPSEEK_V32 = DEEPSEEK_V3 | {
    "model_type": "deepseek_v32", "index_head_dim": 128, "index_n_heads": 64, "index_topk": 2048,
}  # fmt: skip
MIXTRAL = LLAMA_70B | {
    "model_type": "mixtral", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_local_experts": 8,
}  # fmt: skip
BLOCK_FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
WHOLE_BYTES = 4096 * 80 * 8 * 2 * 128 * 2


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_70B))

    def plan(**flags):
        table = describe_handoff(PlanSettings(model=str(tmp_path), **flags)).split("\n\n")[1]
        return [line.split() for line in table.splitlines()[1:]]

    return plan


def test_a_70b_model_is_planned_from_its_config_alone(rows):
    *reads, total = rows(prefill_tp=4, prefill_pp=2, decode_tp=2)
    assert reads[0] == ["kv", "0", "0", "40-79", "0-1", f"{WHOLE_BYTES // 8:,}", "512"]
    assert [row[1:3] for row in reads if row[1] == "1"] == [["1", rank] for rank in "2367"]
    assert total == ["total", f"{WHOLE_BYTES:,}", "4,096"]


def test_replicated_heads_are_read_once_by_each_rank(rows):
    assert rows(decode_tp=16)[-1][1] == f"{2 * WHOLE_BYTES:,}"
    assert rows(prefill_tp=16)[-1][1] == f"{WHOLE_BYTES:,}"


def test_equal_layouts_take_from_one_descriptor_to_one_for_each_block(rows):
    assert rows()[-1] == ["total", f"{WHOLE_BYTES:,}", "1-256"]


@pytest.fixture
def saved(tmp_path):
    def save(config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return str(tmp_path)

    return save


def memory_of(model, **flags):
    settings = EngineSettings(model=str(model), **flags)
    return WorkerMemory(settings, PlannedModel.read(Checkpoint.locate(str(model))))


def sections(model, **flags):
    """The heading, the handoff, its notes, and each worker's memory."""
    return describe_handoff(PlanSettings(model=model, **flags)).split("\n\n")


def cells(section):
    return [line.split() for line in section.splitlines()[1:]]


@pytest.mark.parametrize(
    ("config", "parameters"),
    [(LLAMA_70B, 70_553_706_496), (MIXTRAL, 46_702_792_704), (DEEPSEEK_V3, 671_026_419_200)],
)
def test_published_models_have_their_known_sizes(saved, config, parameters):
    [rank] = memory_of(saved(config), dtype="float32", max_model_len=2).ranks
    assert 0 <= rank.weights // 4 - parameters < 400  # the rotations of two positions, and a few 1s


def test_a_long_handoff_to_many_replicas_is_summed_up(saved):
    layout = {"prefill_tp": 8, "prefill_pp": 2, "decode_dp": 32, "ep": True}
    _, handoff, notes, prefill, decode, _ = sections(
        saved(DEEPSEEK_V3 | BLOCK_FP8), tokens=128_000, **layout
    )
    layer = (512 + 64) * 2
    assert cells(handoff) == [
        ["kv", "0", "0-7", "31-60", "0", f"{128_000 * 30 * layer:,}", "8,000"],
        ["kv", "0", "8-15", "0-30", "0", f"{128_000 * 31 * layer:,}", "8,000"],
        ["total", f"{128_000 * 61 * layer:,}", "16,000"],
    ]
    assert re.search(r"planned its reads in [\d.]+ ms", notes)
    assert [(row[1], row[3]) for row in cells(prefill)[:-1]] == [
        ("0-7", f"{30 * layer:,}"),
        ("8-15", f"{31 * layer:,}"),
    ]
    assert [(row[0], row[3]) for row in cells(decode)[:-1]] == [("0-31", f"{61 * layer:,}")]


def test_replicas_with_more_experts_get_their_own_row(saved):
    more, fewer, _ = cells(sections(saved(MIXTRAL), dp=3, ep=True)[3])
    assert (more[0], fewer[0]) == ("0-1", "2")
    expert = 32 * 3 * 4096 * 14336 * 2 / GIB
    assert float(more[2]) - float(fewer[2]) == pytest.approx(expert, abs=0.01)


def test_each_side_is_told_whether_it_fits(saved):
    *_, prefill, decode = sections(saved(LLAMA_70B), gpu="H100", decode_tp=4)
    assert "does not fit in 90% of 79.6 GiB" in prefill
    assert "Raise --prefill-tp or --prefill-pp" in prefill
    left, tokens = float(cells(decode)[0][-1]), re.search(r"caches ([\d,]+) tokens", decode)[1]
    expected = left * GIB / (80 * 2 * 2 * 128 * 2)
    assert int(tokens.replace(",", "")) == pytest.approx(expected, rel=1e-3)
    assert "too few" not in decode


def test_smaller_weights_fit_and_a_prompt_may_not(saved):
    flags = {"gpu": "48", "quantize": "int4", "tokens": 100_000}
    decode = sections(saved(LLAMA_70B | {"max_position_embeddings": 131072}), **flags)[-1]
    assert "It fits in 90% of 48.0 GiB" in decode
    assert "too few for the prompt of 100,000 tokens" in decode


@pytest.mark.parametrize("family", ["gemma2", "nemotron_h", "deepseek_v32", "deepseek_v4"])
def test_the_cache_is_sized_as_a_worker_sizes_it(tmp_path, family):
    folder, batch = save_tiny_checkpoint(tmp_path, family), {"max_running": 128}
    memory, budget = memory_of(folder, gpu_memory_utilization=1, **batch), 3 << 20
    [spare] = memory.fit(GIB).spare.values()
    fit = memory.fit(GIB - spare + budget)
    engine = make_engine(folder, kv_cache_gb=budget / GIB, overlap_steps="on", **batch)
    assert memory.block_bytes == engine.info.group_bytes
    assert fit.blocks == [pool.total for pool in engine.scheduler.cache.pools]


def test_what_a_worker_sets_aside_is_set_aside():
    margin = GIB - budget_from(GIB, GIB, weights=0, activations=0, utilization=1)
    assert margin + Storage([], []).memory.nbytes == FIXED_BYTES


@pytest.mark.parametrize("gpu", ["h101", "0", "nan", "1e99"])
def test_an_unknown_gpu_is_refused_with_the_known_ones(saved, gpu):
    result = run_command("plan", saved(LLAMA_70B), "--gpu", gpu)
    assert result.returncode
    assert re.fullmatch(r"error: --gpu cannot be .* GiB, or one of .*h100.*\n", result.stderr)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_the_charts_frontier_example_fits_its_gpus(saved, role):
    values = yaml.safe_load((REPOSITORY / "helm/examples/deepseek-v3.2-rdma.yaml").read_text())
    worker = values[role]
    flags = {name.replace("-", "_"): value for name, value in worker["flags"].items()}
    del flags["transport"]
    flags |= {name: worker[name] for name in ("tp", "pp", "dp") if name in worker}
    memory = memory_of(saved(DEEPSEEK_V32 | BLOCK_FP8), **flags)
    assert len(memory.ranks) == worker["nodes"] * worker["gpus"]
    assert worker["podSpec"]["nodeSelector"]["nvidia.com/gpu.product"] == "NVIDIA-H200"
    blocks = memory.fit(gpu_bytes("h200")).blocks
    assert blocks[0] * 16 >= 4 * DEEPSEEK_V32["max_position_embeddings"]
