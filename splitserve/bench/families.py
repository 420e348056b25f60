"""`splitserve bench families`: a hybrid and a mixture of experts against `transformers`.

Both have about 150M random parameters, so nothing is downloaded.
"""

import asyncio
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch

from splitserve.bench.peers import COLUMNS, describe_workload, import_transformers, race
from splitserve.bench.settings import PeersSettings, WorkloadSettings
from splitserve.figures import table

_VOCAB_SIZE = 32000
_SHARED = {"vocab_size": _VOCAB_SIZE, "hidden_size": 768, "head_dim": 64, "dtype": "bfloat16"}
_ATTENTION = {"num_attention_heads": 12, "num_key_value_heads": 4, "max_position_embeddings": 4096}
_MODELS: dict[str, dict[str, Any]] = {
    "nemotron_h": {
        "hybrid_override_pattern": "M-M-M*-M-M-M*-M-M-M*-M-M-M*-",
        "intermediate_size": 3072,
        "mamba_num_heads": 24,
        "mamba_head_dim": 64,
        "ssm_state_size": 64,
        "n_groups": 2,
        "chunk_size": 64,
    },
    "qwen3_moe": {
        "num_hidden_layers": 10,
        "num_experts": 16,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
    },
}


async def compare_families(workload: WorkloadSettings) -> None:
    rows = []
    for family in _MODELS:
        with tempfile.TemporaryDirectory() as folder:
            parameters = await asyncio.to_thread(_save_random_model, family, Path(folder))
            settings = PeersSettings(model=folder, **workload.model_dump())
            [row] = await race(settings, [workload.streams])
        rows.append([family, f"{parameters / 1e6:.0f}M", *row])
    print(f"\n{describe_workload(workload)}\n")
    print(table(["Model", "Parameters", *COLUMNS], rows))


def _save_random_model(family: str, folder: Path) -> int:
    transformers = import_transformers()
    config = transformers.AutoConfig.for_model(family, **_SHARED | _ATTENTION | _MODELS[family])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(n): n for n in range(_VOCAB_SIZE)}, unk_token="0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return int(model.num_parameters())
