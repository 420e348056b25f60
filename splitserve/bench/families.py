"""`splitserve bench families`: a hybrid and a mixture of experts against `transformers`.

Both have about 150M random parameters, so nothing is downloaded.
"""

import asyncio
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch

from splitserve.bench.peers import contenders
from splitserve.bench.peers.race import COLUMNS, Track
from splitserve.bench.peers.settings import RacedModel
from splitserve.bench.peers.speed import throughput
from splitserve.bench.settings import WorkloadSettings
from splitserve.common.base.extras import require_extra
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
    require_extra("bench", "this benchmark", "transformers")
    rows, track = [], Track(_VOCAB_SIZE)
    for family in _MODELS:
        with tempfile.TemporaryDirectory() as folder:
            parameters = await asyncio.to_thread(_save_random_model, family, Path(folder))
            model = RacedModel(model=folder)
            field = [contenders.aggregated(model), contenders.transformers(model)]
            async with track.running(field):
                row = await throughput(track, field, workload)
        rows.append([family, f"{parameters / 1e6:.0f}M", *row[:-1]])
    print(f"\n{table(['Model', 'Parameters', *COLUMNS[:-1]], rows)}")


def _save_random_model(family: str, folder: Path) -> int:
    import transformers

    config = transformers.AutoConfig.for_model(family, **_SHARED | _ATTENTION | _MODELS[family])
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({str(n): n for n in range(_VOCAB_SIZE)}, unk_token="0")
    tokenizers.Tokenizer(words).save(str(folder / "tokenizer.json"))
    return int(model.num_parameters())
