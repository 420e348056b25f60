"""Builds an engine from settings."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import GIB, available_cores, free_memory, share_cores
from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import CacheLayout, blocks_for
from splitserve.common.cache.storage import Storage
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.config.settings import EngineSettings
from splitserve.common.device.device import Device, choose_device
from splitserve.common.device.gpu_memory import (
    cache_budget,
    explaining_exhaustion,
    release_unused,
    total_and_spare,
)
from splitserve.common.engine.engine import Engine
from splitserve.common.engine.image_features import ImageFeatures
from splitserve.common.engine.info import EngineInfo
from splitserve.common.engine.model_source import ModelSource, as_served
from splitserve.common.models.adapters import Adapters
from splitserve.common.models.decoder import Decoder
from splitserve.common.parallel.collectives import Collectives
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.runner.compute import ComputeThread
from splitserve.common.runner.runner import Runner, RunnerConfig
from splitserve.common.runner.warmup import warm_up
from splitserve.common.sampling.grammar import Vocabulary
from splitserve.common.sampling.params import NO_ROUTES, Limits, Routes
from splitserve.common.scheduler.batch_limits import CPU_LIMITS, BatchLimits, gpu_limits
from splitserve.common.scheduler.cache_manager import CacheManager, GroupSize
from splitserve.common.scheduler.groups.base import StepLimits
from splitserve.common.scheduler.scheduler import Scheduler, SchedulerConfig
from splitserve.common.scheduler.sizing import (
    check_cache_fits,
    context_length,
    kv_dtype,
    pool_sizes,
    weight_dtype,
    with_host_tier,
)
from splitserve.common.scheduler.step import SPARE_LOGIT_ROWS
from splitserve.common.spec.model import ModelSpec
from splitserve.common.spec.registry import read_spec
from splitserve.common.spec.towers import read_vision
from splitserve.common.speculation.loading import LoadedDraft, make_speculator
from splitserve.common.speculation.methods import layouts_with_draft, locate_draft
from splitserve.kernels.backends import load_ops
from splitserve.kernels.ops import Ops, UnsupportedError

logger = logging.getLogger(__name__)


def load_engine(settings: EngineSettings, mesh: Mesh | None = None) -> Engine:
    """Every rank of a worker calls this at once. Only leaders go on to use the scheduler."""
    started, mesh = time.monotonic(), mesh or Mesh()
    assert mesh.partition.topology == settings.topology
    checkpoint = Checkpoint.locate(settings.model, settings.revision)
    spec = read_spec(checkpoint.read_json("config.json"))
    settings.topology.check(spec)
    vision = read_vision(checkpoint, settings.language_model_only)
    routes = _routes(settings, spec)
    draft = locate_draft(settings, checkpoint, spec)
    layouts = layouts_with_draft(settings, spec, draft)
    check_cache_fits(settings, layouts)
    context = context_length(settings, spec)
    device = choose_device(settings, mesh.rank, mesh.local_ranks)
    overlapped, graphs = _overlaps_steps(settings, device), _uses_graphs(settings, device)
    fix = "Stop what else uses it, or choose another with --first-gpu."
    with explaining_exhaustion(device.where, "another process", fix):
        device.activate()
        ops = load_rank_ops(settings, mesh, device, spec)
    identity = _agree_on_model(settings, mesh, checkpoint, spec, ops)

    collectives = Collectives(ops, mesh, settings.pad_steps or device.is_gpu)
    taps = draft.spec.hidden_state_layers if draft else ()
    source = ModelSource(settings, mesh, spec, ops, collectives, taps, vision)
    files = None if settings.load_format == "random" else checkpoint.weight_files()
    model, loader = source.load(files)
    _check_lora_targets(settings, mesh, model.adapters)
    batch = _agree_on_batch(settings, mesh, device)
    if (longest_run := vision.longest_run if vision else 0) > batch.tokens:
        raise StartupError(
            f"this model must compute the {longest_run} tokens of an image in one step. "
            "Raise --max-batch-tokens to that, or use --language-model-only."
        )
    config = RunnerConfig(
        max_rows=min(batch.tokens, batch.requests * context),
        max_sequences=batch.requests,
        max_logit_rows=batch.requests + SPARE_LOGIT_ROWS,
        max_table_entries=batch.requests * blocks_for(context, settings.block_size),
        vocab_size=spec.vocab_size,
        padded=graphs or settings.pad_steps,
        captured=graphs or not device.is_gpu,
        overlapped=overlapped,
        shares_experts=settings.ep,
        vision=vision,
        hidden_size=spec.hidden_size,
        routes=routes,
    )
    leads, drafter, speculator = not mesh.partition.rank_in_replica, None, None
    if draft and leads:
        drafter = LoadedDraft(settings, draft, model, loader, config.max_rows)
    del loader  # and with it whatever was fetched ahead
    layout = layouts[mesh.partition.rank_in_replica]
    mesh.exchange("loaded", None, None)  # free memory is known once all have their weights
    if device.is_gpu:
        budget = _gpu_budget(settings, config, model, layout, device)
        release_unused()
        sharers = Span(mesh.rank, mesh.rank + 1)
    else:
        budget, sharers = int(free_memory() * settings.cpu_memory_utilization), mesh.local_ranks
    depth = 2 if overlapped else settings.pp
    limits = StepLimits(settings.block_size, batch.tokens, depth, longest_run)
    affordable = pool_sizes(settings, layouts, sharers, limits, batch.requests, context, budget)
    blocks = list(map(min, zip(*mesh.exchange("sizes", affordable, list[int]), strict=True)))

    sizes = with_host_tier(settings, layouts, blocks)
    fix = f"Lower {'--kv-cache-gb' if settings.kv_cache_gb else '--gpu-memory-utilization'}."
    storage = _allocate(layout, sizes, device, fix if device.is_gpu else "Lower --kv-cache-gb.")
    cache = CacheManager(sizes, limits)
    with explaining_exhaustion(device.where, "a step's buffers", fix):
        runner = Runner(config, model, storage, adapters=model.adapters)
        if settings.speculate and leads:
            speculator = make_speculator(settings, drafter, config, storage, cache)
    info = EngineInfo(
        config=_scheduler_config(settings, batch, overlapped),
        vocabulary=Vocabulary(checkpoint.file("tokenizer.json").parent, spec.vocab_size),
        layouts=layouts,
        kv_dtype=kv_dtype(settings, spec),
        limits=Limits(spec.vocab_size, context, cache.longest_request),
        identity=identity,
        numerics=_numerics(ops, settings, spec),
        routes=routes,
        adapter_slots=model.adapters.slots,
        image_token_bytes=4 * vision.planes * spec.hidden_size if vision else 0,
        drafter_fingerprint=drafter.fingerprint if drafter else b"",
    )
    compute = ComputeThread(storage)
    # A GPU has one stream for its work. A CPU's steps go on beside a tower, with fewer threads.
    submit = compute.submit if device.is_gpu else ThreadPoolExecutor(1, "tower").submit
    image_limits = int(settings.image_cache_gb * GIB), settings.step_timeout
    engine = Engine(
        info=info,
        scheduler=Scheduler(info.config, cache, speculator),
        runner=runner,
        compute=compute,
        images=ImageFeatures(partial(getattr, runner, "tower"), submit, *image_limits),
        ops=ops,
        storage=storage,
        source=source,
        speculator=speculator,
    )
    for runner in engine.runners if device.is_gpu else ():
        with explaining_exhaustion(device.where, "the graphs", fix):
            warm_up(runner, ops, runner.buckets.all, report=mesh.rank == 0)
    if mesh.rank == 0:
        _report(engine, settings, time.monotonic() - started)
    return engine


def _routes(settings: EngineSettings, spec: ModelSpec) -> Routes:
    if not settings.enable_return_routed_experts:
        return NO_ROUTES
    if not spec.experts:
        raise StartupError("--enable-return-routed-experts needs a model with experts. Drop it.")
    counts = [layer.routed for layer in spec.layers if layer.routed]
    return Routes(len(counts), counts[0])


def load_rank_ops(settings: EngineSettings, mesh: Mesh, device: Device, spec: ModelSpec) -> Ops:
    if settings.deterministic and settings.kernels == "torch":
        raise StartupError("--kernels torch is not batch-invariant. Drop it, or --deterministic.")
    shares = share_cores(settings.threads or available_cores(), [1] * len(mesh.local_ranks))
    threads, dtype = shares[mesh.rank - mesh.local_ranks.start], weight_dtype(settings, spec)
    try:
        return load_ops(
            settings.kernels, threads, device.where, settings.deterministic, getattr(torch, dtype)
        )
    except UnsupportedError as error:
        raise StartupError(f"--kernels {settings.kernels}: {error}") from None


def _agree_on_model(
    settings: EngineSettings, mesh: Mesh, checkpoint: Checkpoint, spec: ModelSpec, ops: Ops
) -> Identity:
    """Each node has its own files and its own processors, and its first rank speaks for it."""
    own = None
    if mesh.rank == mesh.local_ranks.start:
        own = as_served(settings, spec, Identity.of(checkpoint, settings.load_format != "random"))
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


def _check_lora_targets(settings: EngineSettings, mesh: Mesh, adapters: Adapters) -> None:
    if settings.lora_target_modules:
        known = set[str]().union(*mesh.exchange("modules", adapters.known_modules, set[str]))
        if unknown := set(settings.lora_target_modules) - known:
            raise StartupError(
                f"--lora-target-modules cannot have {min(unknown)}. "
                f"Use any of {', '.join(sorted(known))}."
            )


def _overlaps_steps(settings: EngineSettings, device: Device) -> bool:
    if settings.overlap_steps == "on" and settings.pp > 1:
        raise StartupError("a pipeline's steps overlap already. Drop --overlap-steps on, or --pp.")
    overlap = {"auto": device.is_gpu and settings.pp == 1, "on": True, "off": False}
    return overlap[settings.overlap_steps]


def _uses_graphs(settings: EngineSettings, device: Device) -> bool:
    return device.is_gpu and not settings.no_cuda_graphs and settings.kernels != "torch"


def _agree_on_batch(settings: EngineSettings, mesh: Mesh, device: Device) -> BatchLimits:
    """Once the weights are loaded. The rank with the least memory sets the defaults for all."""
    own = CPU_LIMITS
    if device.is_gpu:
        own = gpu_limits(*total_and_spare(device.where, settings.gpu_memory_utilization))
    return min(mesh.exchange("batch", own, BatchLimits)).overridden_by(settings)


def _scheduler_config(
    settings: EngineSettings, batch: BatchLimits, overlapped: bool
) -> SchedulerConfig:
    return SchedulerConfig(
        block_size=settings.block_size,
        max_batch_tokens=batch.tokens,
        max_running=batch.requests,
        max_queue=settings.max_queue,
        stages=settings.pp,
        overlapped=overlapped,
    )


def _allocate(layout: CacheLayout, sizes: list[GroupSize], device: Device, fix: str) -> Storage:
    total = sum(size.blocks * group.block_bytes for size, group in zip(sizes, layout, strict=True))
    what = f"a cache of {total / GIB:.1f} GiB"
    try:
        with explaining_exhaustion(device.where, what, fix):
            storage = Storage(layout, [size.blocks for size in sizes], device)
        if sizes[0].host_blocks:
            what, fix = "the host tier", "Lower --host-cache-gb."
            storage.add_host_tier([size.host_blocks for size in sizes])
    except (OSError, OverflowError, RuntimeError):
        raise StartupError(f"the system cannot reserve {what}. {fix}") from None
    return storage


def _gpu_budget(
    settings: EngineSettings, config: RunnerConfig, model: Decoder, layout: CacheLayout, gpu: Device
) -> int:
    with explaining_exhaustion(gpu.where, "a step", "Lower --max-batch-tokens or --max-running."):
        # Its storage is nearly all staging buffers, which are thus counted too.
        storage = Storage(layout, [1] * len(layout), gpu)
        trial = Runner(replace(config, captured=False), model, storage, adapters=model.adapters)
        largest = {shape.decode_only: shape for shape in reversed(trial.buckets.all)}
        largest_step = partial(warm_up, trial, model.ops, [largest[False], largest[True]])
        return cache_budget(gpu.where, settings.gpu_memory_utilization, largest_step)


def _numerics(ops: Ops, settings: EngineSettings, spec: ModelSpec) -> str:
    """Stages, replicas and blocks change no sum, so they are not part of it."""
    dtype, pages = weight_dtype(settings, spec), kv_dtype(settings, spec)
    parts = [ops.name, dtype, f"kv-{pages}" * (pages != dtype)]
    parts += [
        spec.weight_format.name,
        f"weights-{settings.quantize}" * (settings.quantize != "none"),
    ]
    parts += [f"tp{settings.tp}" * (settings.tp > 1 and not ops.is_invariant)]
    return "/".join(filter(None, parts))


def _report(engine: Engine, settings: EngineSettings, seconds: float) -> None:
    sizes = []
    for group, cost in zip(engine.scheduler.cache.groups, engine.info.group_bytes, strict=True):
        count, lookback = group.pool.total, group.retention.lookback
        what = "KV cache" if lookback is None else f"KV cache for windows of {lookback + 1}"
        what = f"{what}: {count * settings.block_size} tokens"
        what = what if group.retention.paged else f"states: {count}"
        sizes += [f"{what} ({count * cost / GIB:.2f} GiB)"] * bool(cost)
    logger.info(
        "Loaded in %.1f s: %s, ranks: %d, threads: %d, a step: %d tokens and %d requests, %s",
        seconds,
        engine.info.numerics,
        settings.topology.size,
        settings.threads or available_cores(),
        engine.scheduler.config.max_batch_tokens,
        engine.scheduler.config.max_running,
        ", ".join(sizes),
    )
