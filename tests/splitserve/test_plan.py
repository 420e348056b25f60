import json

import pytest

from splitserve.plan import PlanSettings, describe_handoff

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
