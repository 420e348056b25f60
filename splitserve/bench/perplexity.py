"""`splitserve bench perplexity`: what quantised weights and KV dtypes cost in accuracy."""

import gc
import logging
import math
import tempfile
from collections.abc import Iterable, Iterator
from pydoc_data.topics import topics
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splitserve.bench.model_size import ModelSize
from splitserve.bench.settings import PerplexitySettings
from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import blocks_for
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.config.settings import EngineSettings
from splitserve.common.engine.loading import load_engine
from splitserve.common.scheduler.step import SPARE_LOGIT_ROWS, Chunk
from splitserve.figures import table
from splitserve.router.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_REFERENCE = "bfloat16"
_COLUMNS = ["Variant", "Perplexity", "Against the first", "KL divergence", "Weights, MiB"]


def measure_perplexity(settings: PerplexitySettings) -> None:
    windows, variants = _windows(settings), _variants(settings)
    sizes = {name: ModelSize.of(options) for name, options in variants.items()}
    for name, size in sizes.items():
        if size.spec.vocab_size != sizes[_REFERENCE].spec.vocab_size:
            raise StartupError(f"--checkpoint {name} has another vocabulary. Give the same model.")
    rows: list[list[str]] = []
    perplexities = []
    # On a disk, because the distributions can be far larger than the model.
    with tempfile.TemporaryFile() as reference:
        for name, options in variants.items():
            predictions = _predictions(options, windows, settings.skip_tokens)
            losses, divergences = _score(predictions, reference, is_reference=not rows)
            perplexities.append(perplexity := math.exp(losses.mean()))
            error = divergences.std(correction=0) / math.sqrt(len(divergences))
            kl = f"{divergences.mean():.5f} ± {error:.5f}" if rows else ""
            change = f"{perplexity / perplexities[0] - 1:+.2%}"
            mib = f"{sizes[name].weight_bytes / 2**20:.0f}"
            rows.append([name, f"{perplexity:.3f}", change, kl, mib])
            logger.info("%s", " | ".join(rows[-1]))
            gc.collect()  # the engine, before the next one loads
    print(f"\n{settings.model}, {len(windows)} windows of {settings.tokens} tokens.\n")
    print(table(_COLUMNS, rows))


def _variants(settings: PerplexitySettings) -> dict[str, EngineSettings]:
    kv_dtypes, modes = settings.kv_dtypes, settings.quantize
    if not (kv_dtypes or modes or settings.checkpoint):
        kv_dtypes, modes = ("float32", "int8", "fp8_e4m3", "fp8_e5m2"), ("int8",)
    changes: dict[str, dict[str, Any]] = {_REFERENCE: {}}
    changes |= {f"--kv-dtype {dtype}": {"kv_dtype": dtype} for dtype in kv_dtypes}
    changes |= {f"--quantize {mode}": {"quantize": mode} for mode in modes}
    changes |= {other: {"model": other, "revision": None} for other in settings.checkpoint}
    shared = settings.model_dump(include={"model", "revision"})
    shared |= {"kv_dtype": _REFERENCE, "max_running": 1}
    shared |= {"max_model_len": settings.tokens, "max_batch_tokens": settings.tokens}
    return {name: EngineSettings.model_validate(shared | own) for name, own in changes.items()}


def _windows(settings: PerplexitySettings) -> list[list[int]]:
    try:
        text = (
            settings.text.read_text("utf-8-sig")
            if settings.text
            else "".join(dict.fromkeys(topics.values()))
        )
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot read --text ({error}). Give a UTF-8 text file.") from None
    ids = Tokenizer.load(Checkpoint.locate(settings.model, settings.revision)).encode(text, False)
    stride = settings.stride or max(len(ids) // settings.windows, settings.tokens)
    if (settings.windows - 1) * stride + settings.tokens > len(ids):
        raise StartupError(f"the text has only {len(ids)} tokens. Lower --windows or --tokens.")
    return [ids[n * stride :][: settings.tokens] for n in range(settings.windows)]


def _predictions(
    options: EngineSettings, windows: list[list[int]], skipped: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Logprobs [rows, vocab], and the tokens that came. Attention reads the quantised cache."""
    engine, length = load_engine(options), len(windows[0])
    cache, count = engine.scheduler.cache, blocks_for(length, options.block_size)
    if cache.slots:
        raise StartupError("this takes only models without recurrent layers.")
    if any(pool.total < count for pool in cache.pools):
        raise StartupError("a window does not fit in memory. Lower --tokens.")
    tables = tuple(pool.allocate(count) for pool in cache.pools)
    for window in windows:
        for piece in Span(0, length - 1).pieces(SPARE_LOGIT_ROWS):
            following = window[max(piece.start, skipped) + 1 : piece.stop + 1]
            chunk = Chunk(window[piece.start : piece.stop], piece.start, tables, len(following))
            logits = engine.runner.forward([chunk])[: len(following)]
            if following:
                yield logits.log_softmax(dim=1).cpu(), torch.tensor(following)


def _score(
    predictions: Iterable[tuple[Tensor, Tensor]], reference: IO[bytes], is_reference: bool
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and its distribution's divergence from the one in the file."""
    reference.seek(0)
    losses, divergences = [], []
    for logprobs, tokens in predictions:
        losses.append(functional.nll_loss(logprobs, tokens, reduction="none"))
        if is_reference:
            np.save(reference, logprobs.half().numpy())
            divergences.append(torch.zeros(len(tokens)))
            continue
        # Normalising again leaves only the square of what half precision has rounded off.
        wanted = torch.from_numpy(np.load(reference)).float().log_softmax(dim=1)
        terms = functional.kl_div(logprobs, wanted, reduction="none", log_target=True)
        divergences.append(terms.sum(dim=1))
    return torch.cat(losses), torch.cat(divergences)
