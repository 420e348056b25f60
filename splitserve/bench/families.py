"""`splitserve bench families`: hybrids, experts and a Gemma against `transformers` and any peers.

The models have random weights, so nothing is downloaded.
"""

import asyncio
import logging
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
import torch

from splitserve.bench.peers import contenders
from splitserve.bench.peers.race import COLUMNS, Row, Track
from splitserve.bench.peers.settings import FamiliesSettings, Family, RacedModel
from splitserve.bench.peers.speed import throughput_row, time_streams
from splitserve.common.base.errors import StartupError
from splitserve.common.base.extras import require_extra
from splitserve.figures import table

logger = logging.getLogger(__name__)

_PEER_BATCH = 2048  # for {batch}
_SMALL = {
    "vocab_size": 32000,
    "hidden_size": 768,
    "head_dim": 64,
    "num_attention_heads": 12,
    "num_key_value_heads": 4,
}
# The vocabulary has the size of SmolLM2's, whose tokenizer the peers' converters know.
_LARGE = {"vocab_size": 49152, "head_dim": 256, "tie_word_embeddings": True}
_MODELS: dict[Family, dict[str, Any]] = {
    "nemotron_h": _SMALL | {
        "hybrid_override_pattern": "M-M-M*-M-M-M*-M-M-M*-M-M-M*-", "intermediate_size": 3072,
        "mamba_num_heads": 24, "mamba_head_dim": 64, "ssm_state_size": 64, "n_groups": 2,
        "chunk_size": 64,
    },
    "qwen3_moe": _SMALL | {
        "num_hidden_layers": 10, "num_experts": 16, "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
    },
    "qwen3_5_text": _LARGE | {
        "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584,
        "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16,
    },
    "gemma3_text": _LARGE | {
        "num_hidden_layers": 18, "hidden_size": 1152, "intermediate_size": 6912,
        "num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512,
    },
}  # fmt: skip


async def compare_families(settings: FamiliesSettings) -> None:
    require_extra("bench", "this benchmark", "transformers")
    if settings.folder and not settings.folder.is_dir():
        raise StartupError(f"--folder must be a folder that exists, not {settings.folder}.")
    rows = []
    for family in settings.families:
        with tempfile.TemporaryDirectory() as temporary:
            folder = (settings.folder or Path(temporary)) / family
            parameters = await asyncio.to_thread(_save_random_model, family, folder)
            for row in [] if settings.save_only else await _race(family, folder, settings):
                rows.append([family, f"{parameters / 1e6:.0f}M", *row[:-1]])
                logger.info("%s", " | ".join(rows[-1]))
    if rows:
        print(f"\n{table(['Model', 'Parameters', *COLUMNS[:-1]], rows)}")


async def _race(family: Family, folder: Path, settings: FamiliesSettings) -> list[Row]:
    """A row for each peer, however slow it is."""
    model, track = RacedModel(model=str(folder)), Track(_MODELS[family]["vocab_size"])
    ours = contenders.aggregated(model)
    others = contenders.peers(settings.peer, (_PEER_BATCH,), model.model)
    others += [contenders.transformers(model)] * (not settings.no_transformers)
    async with track.running(field := [ours, *others]):
        measure = partial(time_streams, settings)
        rounds = [await track.round(field, measure) for _ in range(settings.rounds)]
    return [
        throughput_row(settings, {one: [times[one] for times in rounds] for one in (ours, other)})
        for other in others or [ours]
    ]


def _save_random_model(family: Family, folder: Path) -> int:
    """Unless it is there already. Returns its parameters."""
    import transformers

    sizes = _MODELS[family] | {"dtype": "bfloat16", "max_position_embeddings": 4096}
    config = transformers.AutoConfig.for_model(family, **sizes)
    is_saved = (folder / "tokenizer.json").exists()
    torch.manual_seed(0)
    with torch.device("meta" if is_saved else "cpu"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    if not is_saved:
        model.save_pretrained(folder)
        words = {str(n): n for n in range(config.vocab_size)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="0"))
        tokenizer.save(str(folder / "tokenizer.json"))
    return int(model.num_parameters())
