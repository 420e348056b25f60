"""The engine: a scheduler that decides and a runner that computes, built from settings."""

import logging
import time
from dataclasses import dataclass

import torch

from splitserve.common.cache.layout import CacheLayout, blocks_for, slot_bytes
from splitserve.common.cache.storage import Storage
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.checkpoint.weights import Weights
from splitserve.common.engine.runner import Runner
from splitserve.common.engine.scheduler import Scheduler, SchedulerConfig, Step
from splitserve.common.engine.sequence import Sequence
from splitserve.common.engine.sizing import (
    GIB,
    cache_layouts,
    check_cache_fits,
    context_length,
    pool_sizes,
    weight_dtype,
)
from splitserve.common.errors import StartupError
from splitserve.common.models.decoder import Decoder
from splitserve.common.models.loader import Loader
from splitserve.common.models.registry import read_spec
from splitserve.common.models.spec import KV
from splitserve.common.parallel.collectives import Collectives
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.resources import available_cores, free_memory, share_cores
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
    storage: Storage
    layouts: list[CacheLayout]  # of every rank of a replica
    limits: Limits
    identity: Identity
    numerics: str  # engines that agree on this give bit-identical results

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


def load_engine(settings: EngineSettings, mesh: Mesh | None = None) -> Engine:
    """Every rank of a worker calls this at once. Only leaders go on to use the scheduler."""
    started, mesh = time.monotonic(), mesh or Mesh()
    assert mesh.partition.topology == settings.topology
    checkpoint = Checkpoint.locate(settings.model, settings.revision)
    spec = read_spec(checkpoint.read_json("config.json"))
    settings.topology.check(spec)
    layouts = cache_layouts(settings, spec)
    check_cache_fits(settings, layouts)
    context = context_length(settings, spec)
    threads = settings.threads or available_cores()
    own_threads = share_cores(threads, [1] * len(mesh.neighbours))[
        mesh.rank - mesh.neighbours.start
    ]
    try:
        ops = load_ops(settings.kernels, own_threads)
    except KernelsMissingError as error:
        raise StartupError(f"--kernels native: {error}") from None

    identity = _agree_on_model(mesh, checkpoint, ops)
    dtype = weight_dtype(settings, spec)
    loader = _loader(mesh, checkpoint, ops, dtype)
    model = Decoder(loader, spec, context)
    mesh.exchange("loaded", None, None)  # free memory is known once all have their weights
    affordable = pool_sizes(settings, layouts, mesh.neighbours, context, free_memory())
    blocks, slots = map(min, zip(*mesh.exchange("sizes", affordable, tuple[int, int]), strict=True))
    try:
        storage = Storage(layouts[mesh.partition.rank_in_replica], blocks, slots)
    except (OSError, OverflowError):
        raise StartupError(
            "the system cannot reserve that much memory for the KV cache. Lower --kv-cache-gb."
        ) from None
    config = SchedulerConfig(
        block_size=settings.block_size,
        max_batch_tokens=settings.max_batch_tokens,
        max_running=settings.max_running,
        max_queue=settings.max_queue,
        fingerprint=identity.fingerprint,
        stages=settings.pp,
    )
    max_rows = min(settings.max_batch_tokens, settings.max_running * context)
    max_table_entries = min(settings.max_running, blocks) * blocks_for(context, settings.block_size)
    engine = Engine(
        scheduler=Scheduler(config, blocks, slots),
        runner=Runner(ops, model, loader.collectives, storage, max_rows, max_table_entries),
        ops=ops,
        storage=storage,
        layouts=layouts,
        limits=Limits(spec.vocab_size, context, blocks * settings.block_size),
        identity=identity,
        numerics=_numerics(ops, dtype, storage.kv.layout.dtype, settings.tp),
    )
    if mesh.rank == 0:
        logger.info(
            "Loaded in %.1f s: %s, ranks: %d, threads: %d, KV cache: %d tokens (%.2f GiB)%s",
            time.monotonic() - started,
            engine.numerics,
            settings.topology.size,
            threads,
            engine.limits.pool_tokens,
            blocks * sum(layout[KV].block_bytes for layout in layouts) / GIB,
            f", states: {slots} ({slots * sum(map(slot_bytes, layouts)) / GIB:.2f} GiB)"
            * bool(slots),
        )
    return engine


def _agree_on_model(mesh: Mesh, checkpoint: Checkpoint, ops: Ops) -> Identity:
    """Each node has its own files and its own CPU, and its first rank speaks for it."""
    own = Identity.of(checkpoint) if mesh.rank == mesh.neighbours.start else None
    all_ranks = mesh.exchange("model", (own, ops.name), tuple[Identity | None, str])
    leaders, kernels = all_ranks[0]
    assert leaders is not None
    for rank, (identity, name) in enumerate(all_ranks):
        if identity is not None and identity != leaders:
            raise StartupError(
                f"ranks 0 and {rank} differ in their {identity.differences(leaders)}. "
                "Give every node the same checkpoint."
            )
        if name != kernels:
            raise StartupError(
                f"rank 0 has the {kernels} kernels and rank {rank} has {name}. "
                "Run a worker on nodes of one kind."
            )
    return leaders


def _loader(mesh: Mesh, checkpoint: Checkpoint, ops: Ops, dtype: str) -> Loader:
    files = checkpoint.weight_files()
    share = sum(path.stat().st_size for path in files) // mesh.partition.topology.replica_size
    progress = Progress("Loading weights", share)
    weights = Weights(files, progress.advance if mesh.rank == 0 else lambda _: None)
    return Loader(weights, ops, getattr(torch, dtype), mesh.partition, Collectives(ops, mesh))


def _numerics(ops: Ops, dtype: str, kv_dtype: str, tp: int) -> str:
    """Stages and blocks change no sum, so they are not part of it."""
    parts = [ops.name, dtype, f"kv-{kv_dtype}" * (kv_dtype != dtype), f"tp{tp}" * (tp > 1)]
    return "/".join(filter(None, parts))
