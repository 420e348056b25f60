"""`splitserve bench sparse`: a decode step of sparse latent attention, against a dense one.

The model is the first layer of DeepSeek-V3.2, with random weights and a random cache. Its MLP has
as many weights as the experts that a token meets in a later layer.
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

from splitserve.bench.settings import KernelsSettings
from splitserve.common.base.resources import GIB
from splitserve.common.config.settings import EngineSettings
from splitserve.common.engine.engine import Engine
from splitserve.common.engine.loading import load_engine
from splitserve.common.scheduler.step import Chunk
from splitserve.figures import spread, table

_LAYER = {
    "vocab_size": 1024,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 1,
    "num_attention_heads": 128,
    "max_position_embeddings": 163840,
    "index_topk": 2048,
}
_QUICK = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "index_topk": 16}
_STREAMS = 1, 4, 16
_TOP_KS_OF_CONTEXT = 16
_TOKEN_BYTES = 2 * (576 + 128)
_ROUNDS = 7


def compare_with_dense(settings: KernelsSettings) -> None:
    config, device = _LAYER | (_QUICK if settings.quick else {}), settings.device
    context, rows = _TOP_KS_OF_CONTEXT * config["index_topk"], []
    engines = [_load(config, family, device, context) for family in ("deepseek_v3", "deepseek_v32")]
    size = engines[0].info.config.block_size
    for streams in _STREAMS:
        tables = [list(range(n, context // size * streams, streams)) for n in range(streams)]
        chunks = [Chunk([n], context - 1, (blocks,), 1) for n, blocks in enumerate(tables)]
        # In turns, so that each evicts the other's weights. The first round captures the step.
        _, *rounds = ([_milliseconds(one, chunks) for one in engines] for _ in range(1 + _ROUNDS))
        dense, sparse = zip(*rounds, strict=True)
        ratio = statistics.median(dense) / statistics.median(sparse)
        rows.append(
            [streams, context, spread(dense, ".1f"), spread(sparse, ".1f"), f"{ratio:.1f}x"]
        )
    print(f"{engines[0].info.numerics}\n")
    print(table(["Streams", "Context", "Dense ms", "Sparse ms", "Speed-up"], rows))


def _load(config: dict[str, int], family: str, device: str, context: int) -> Engine:
    streams = max(_STREAMS)
    settings = {
        "device": device,
        "load_format": "random",
        "dtype": "bfloat16",
        "threads": 1,
        "max_model_len": context,
        "max_running": streams,
        "max_batch_tokens": streams,
        "kv_cache_gb": streams * context * _TOKEN_BYTES / GIB,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"model_type": family, **config}))
        engine = load_engine(EngineSettings.model_validate(settings | {"model": folder}))
    # Equal keys would tie, and the indexer would then pick neighbours, which are quicker to read.
    for pool in engine.storage.pools.values():
        pool.pages_by_layer()[0].data.uniform_(-1, 1)
    return engine


def _milliseconds(engine: Engine, chunks: list[Chunk]) -> float:
    started = time.perf_counter()
    engine.runner.forward(chunks)
    engine.runner.device.fence()()
    return 1000 * (time.perf_counter() - started)
