"""The engine: a scheduler that decides and a runner that computes, built from settings."""

import hashlib
import logging
import time
from dataclasses import dataclass

import torch

from splitserve.common.cache.layout import blocks_for
from splitserve.common.cache.pool import BlockPool
from splitserve.common.cache.storage import KvStorage
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.weights import Weights
from splitserve.common.engine.runner import Runner
from splitserve.common.engine.scheduler import Scheduler, SchedulerConfig, Step
from splitserve.common.engine.sequence import Sequence
from splitserve.common.engine.sizing import GIB, cache_layout, context_length, pool_blocks
from splitserve.common.errors import StartupError
from splitserve.common.models.decoder import Decoder
from splitserve.common.models.loader import Loader
from splitserve.common.models.registry import read_spec
from splitserve.common.resources import available_cores, free_memory
from splitserve.common.sampling.params import Limits
from splitserve.common.settings import EngineSettings
from splitserve.common.telemetry.progress import Progress
from splitserve.kernels.backends import KernelsMissingError, load_ops
from splitserve.kernels.ops import Ops

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Engine:
    scheduler: Scheduler
    runner: Runner
    ops: Ops
    storage: KvStorage
    limits: Limits
    config_digest: bytes
    fingerprint: bytes

    @property
    def numerics(self) -> str:
        """Engines that agree on this give bit-identical results."""
        return f"{self.ops.name}/{self.storage.layout.dtype}"

    def add(self, sequence: Sequence) -> None:
        self.limits.check_prompt(sequence.tokens)
        if sequence.sampling is not None:
            self.limits.check_sampling(sequence.tokens, sequence.sampling)
        self.scheduler.add(sequence)

    def step(self) -> Step:
        """One whole step, for callers with nothing else to do meanwhile."""
        step = self.scheduler.next_step()
        if step.chunks:
            self.scheduler.commit(step, self.runner.run(list(step.chunks.values())))
        return step


def load_engine(settings: EngineSettings) -> Engine:
    started = time.monotonic()
    checkpoint = Checkpoint.locate(settings.model, settings.revision)
    spec = read_spec(checkpoint.read_json("config.json"))
    layout = cache_layout(settings, spec)
    context = context_length(settings, spec)
    threads = settings.threads or available_cores()
    try:
        ops = load_ops(settings.kernels, threads)
    except KernelsMissingError as error:
        raise StartupError(f"--kernels native: {error}") from None

    files = checkpoint.weight_files()
    progress = Progress("Loading weights", sum(path.stat().st_size for path in files))
    weights = Weights(files, progress.advance)
    model = Decoder(Loader(weights, ops, getattr(torch, layout.dtype)), spec, context)
    config_digest = checkpoint.config_digest()
    fingerprint = hashlib.sha256(config_digest + weights.digest()).digest()

    blocks = pool_blocks(settings, layout, context, free_memory())
    try:
        storage = KvStorage(layout, blocks)
    except (OSError, OverflowError):
        raise StartupError(
            "the system cannot reserve that much memory for the KV cache. Lower --kv-cache-gb."
        ) from None
    config = SchedulerConfig(
        block_size=settings.block_size,
        max_batch_tokens=settings.max_batch_tokens,
        max_running=settings.max_running,
        max_queue=settings.max_queue,
        root_key=fingerprint,
    )
    max_rows = min(settings.max_batch_tokens, settings.max_running * context)
    max_table_entries = min(settings.max_running, blocks) * blocks_for(context, layout.block_size)
    engine = Engine(
        scheduler=Scheduler(config, BlockPool(blocks)),
        runner=Runner(ops, model, storage, max_rows, max_table_entries),
        ops=ops,
        storage=storage,
        limits=Limits(spec.vocab_size, context, blocks * layout.block_size),
        config_digest=config_digest,
        fingerprint=fingerprint,
    )
    logger.info(
        "Loaded in %.1f s: %s, threads: %d, KV cache: %d tokens (%.2f GiB)",
        time.monotonic() - started,
        engine.numerics,
        threads,
        engine.limits.pool_tokens,
        storage.memory.nbytes / GIB,
    )
    return engine
