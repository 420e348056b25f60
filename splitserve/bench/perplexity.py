"""`splitserve bench perplexity`: what each KV dtype, and int8 weights, cost in accuracy."""

import logging
import math
from pydoc_data.topics import topics
from typing import Literal

import torch

from splitserve.bench.settings import PerplexitySettings
from splitserve.common.base.errors import StartupError
from splitserve.common.cache.layout import blocks_for
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.config.settings import EngineSettings, KvDtype
from splitserve.common.engine.loading import load_engine
from splitserve.common.scheduler.step import Chunk
from splitserve.figures import table
from splitserve.router.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_KV_DTYPES: list[KvDtype] = ["bfloat16", "float32", "int8", "fp8_e4m3", "fp8_e5m2"]


def measure_perplexity(settings: PerplexitySettings) -> None:
    windows = _windows(settings)
    figures: dict[str, float] = {}
    for dtype in _KV_DTYPES:
        figures[dtype] = _perplexity(settings, dtype, windows)
        logger.info("%s: %.3f", dtype, figures[dtype])
    figures["bfloat16, with int8 weights"] = _perplexity(settings, "bfloat16", windows, "int8")
    print(f"\n{settings.model}, {len(windows)} windows of {settings.tokens} tokens.\n")
    rows = [
        [d, f"{value:.3f}", f"{value / figures['bfloat16'] - 1:+.2%}"]
        for d, value in figures.items()
    ]
    print(table(["KV dtype", "Perplexity", "Against bfloat16"], rows))


def _windows(settings: PerplexitySettings) -> list[list[int]]:
    """Spread evenly over the text."""
    try:
        text = (
            settings.text.read_text("utf-8-sig")
            if settings.text
            else "".join(dict.fromkeys(topics.values()))
        )
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read --text ({error}). Give a UTF-8 text file.") from None
    ids = Tokenizer.load(Checkpoint.locate(settings.model, settings.revision)).encode(text, False)
    if (stride := len(ids) // settings.windows) < settings.tokens:
        raise StartupError(f"the text has only {len(ids)} tokens. Lower --windows or --tokens.")
    return [ids[n * stride :][: settings.tokens] for n in range(settings.windows)]


def _perplexity(
    settings: PerplexitySettings,
    dtype: KvDtype,
    windows: list[list[int]],
    quantize: Literal["none", "int8"] = "none",
) -> float:
    """The windows are decoded side by side, each being fed its own next token."""
    options = EngineSettings(
        model=settings.model,
        revision=settings.revision,
        kv_dtype=dtype,
        quantize=quantize,
        max_model_len=settings.tokens,
        max_running=len(windows),
        max_batch_tokens=len(windows),
    )
    engine, loss = load_engine(options), 0.0
    cache, count = engine.scheduler.cache, blocks_for(settings.tokens, options.block_size)
    if cache.slots:
        raise StartupError("this compares KV dtypes, and takes only models without Mamba layers.")
    if any(pool.total < count * len(windows) for pool in cache.pools):
        raise StartupError("the windows do not fit in memory. Lower --windows or --tokens.")
    tables = [tuple(pool.allocate(count) for pool in cache.pools) for _ in windows]
    for at in range(settings.tokens - 1):
        chunks = [Chunk([w[at]], at, b, 1) for w, b in zip(windows, tables, strict=True)]
        following = torch.tensor([window[at + 1] for window in windows])
        loss += torch.nn.functional.cross_entropy(engine.runner.forward(chunks), following).item()
    return math.exp(loss / (settings.tokens - 1))
