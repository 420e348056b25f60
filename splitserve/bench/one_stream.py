"""`splitserve bench kernels`: the ops, and then a whole model that decodes one stream."""

import asyncio
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from splitserve.bench import kernels
from splitserve.bench.settings import LLAMA_8B, KernelsSettings
from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import alongside
from splitserve.common.config.settings import EngineSettings
from splitserve.common.device.device import choose_device
from splitserve.common.engine.engine import Engine
from splitserve.common.engine.events import NewTokens
from splitserve.common.engine.loading import load_engine
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler.request import EngineRequest
from splitserve.figures import table
from splitserve.kernels.backends import load_ops

_SMALL = {"num_hidden_layers": 2, "vocab_size": 8192}
_TINY = {"hidden_size": 256, "intermediate_size": 512}
_MEASURED_TOKENS = 128
_PROMPT_TOKENS = 128
_WARM_UP_TOKENS = 8
_TIMEOUT_SECONDS = 600


def measure_ops_and_model(settings: KernelsSettings) -> None:
    on_gpu = choose_device(EngineSettings(model="", device=settings.device), 0, Span(0, 1)).is_gpu
    device = "cuda" if on_gpu else "cpu"
    bandwidth = kernels.main(device, settings.quick)
    name, llama = "Llama 3 8B", LLAMA_8B
    if settings.quick or not on_gpu:
        name, llama = (
            "8B's shape, made small",
            LLAMA_8B | _SMALL | (_TINY if settings.quick else {}),
        )
    speed = _tokens_per_second(llama, device, 8 if settings.quick else _MEASURED_TOKENS)
    ops = load_ops(
        "auto", 1, torch.device(device, 0) if on_gpu else torch.device(device), dtype=torch.bfloat16
    )
    size = kernels.bytes_per_weight(ops) * _weights_per_token(llama)
    row = [name, f"{size / 1e9:.2f}", f"{speed:.1f}", f"{speed * size / bandwidth:.0%}", "75%"]
    header = ["One stream", "GB of weights", "Tokens/s", "Of bandwidth", "H100 target"]
    print(f"\n{table(header, [row])}")


def _weights_per_token(llama: dict[str, Any]) -> int:
    """Of the embedding, only one row is read."""
    hidden, heads = llama["hidden_size"], llama["num_attention_heads"]
    attention = 2 * hidden + 2 * hidden * llama["num_key_value_heads"] // heads
    layers = llama["num_hidden_layers"] * (attention + 3 * llama["intermediate_size"])
    return int(hidden * (layers + llama["vocab_size"]))


def _tokens_per_second(llama: dict[str, Any], device: str, tokens: int) -> float:
    """Through the engine loop that a worker runs, with random weights."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(llama))
        options = {"load_format": "random", "dtype": "bfloat16", "max_running": 1, "threads": 1}
        settings = {"model": folder, "device": device, "max_batch_tokens": _PROMPT_TOKENS}
        engine = load_engine(EngineSettings.model_validate(options | settings))
    return asyncio.run(_decode(engine, tokens))


async def _decode(engine: Engine, tokens: int) -> float:
    loop = EngineLoop(engine, _TIMEOUT_SECONDS, _TIMEOUT_SECONDS)
    params = SamplingParams(max_tokens=_WARM_UP_TOKENS + tokens, temperature=0)
    times: list[float] = []
    async with alongside(loop.run()):
        with loop.submit(EngineRequest(list(range(_PROMPT_TOKENS)), params)) as handle:
            async for event in handle:
                if isinstance(event, NewTokens):
                    times += [time.perf_counter()] * len(event.samples)
    return tokens / (times[-1] - times[_WARM_UP_TOKENS - 1])
