"""What each rank of a worker holds on its GPU, and how much cache that leaves room for."""

from dataclasses import dataclass
from typing import Self

from splitserve.common.base.dtypes import DTYPES
from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import STAGING_BYTES, CacheLayout, group_bytes
from splitserve.common.checkpoint.config import parse_config
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.config.settings import EngineSettings
from splitserve.common.scheduler.batch_limits import BatchLimits, gpu_limits
from splitserve.common.scheduler.groups.base import StepLimits
from splitserve.common.scheduler.sizing import (
    cache_layouts,
    context_length,
    pool_sizes,
    weight_dtype,
)
from splitserve.common.scheduler.step import SPARE_LOGIT_ROWS
from splitserve.common.spec.model import ModelSpec
from splitserve.common.spec.registry import read_spec
from splitserve.common.spec.retention import Retention
from splitserve.common.spec.topology import Partition
from splitserve.common.spec.towers import TOWERS, read_vision
from splitserve.common.spec.vision import VisionSpec
from splitserve.plan.matrices import MatrixFormats
from splitserve.plan.weights import RankWeights

# The staging buffers, and what a worker sets aside for CUDA, NCCL and UCX.
FIXED_BYTES = 8 * STAGING_BYTES + (512 << 20)
_STREAM_COPIES = 2  # in float32, beside the residual stream: its norm, and a branch's output
_LOGIT_COPIES = 2


@dataclass(frozen=True, slots=True)
class PlannedModel:
    spec: ModelSpec
    vision: VisionSpec | None
    formats: MatrixFormats

    @classmethod
    def read(cls, checkpoint: Checkpoint, language_model_only: bool = False) -> Self:
        config = checkpoint.read_json("config.json")
        spec, vision = read_spec(config), read_vision(checkpoint, language_model_only)
        schema = TOWERS.get(str(config.get("model_type")))
        # A config that was copied by itself has lost its image processor, which has no weights.
        is_alone = not (vision or checkpoint.file("tokenizer.json").is_file())
        if is_alone and schema and config.get("vision_config") and not language_model_only:
            vision = parse_config(
                schema, config | {"preprocessor_config": {}}, "config.json"
            ).spec()
        return cls(spec, vision, MatrixFormats(checkpoint, spec.weight_format))


@dataclass(frozen=True, slots=True)
class RankMemory:
    """In bytes."""

    weights: int
    blocks: tuple[int, ...]  # its part of a block of each cache group
    activations: int  # of one token, at the widest point of a step


@dataclass(frozen=True, slots=True)
class Fit:
    batch: BatchLimits
    working: dict[RankMemory, int]  # the bytes for steps and buffers, which are an estimate
    spare: dict[RankMemory, int]  # what is left for the cache, which may be less than nothing
    blocks: list[int] | None  # of each group in a replica. None if the worker would not start


class WorkerMemory:
    def __init__(self, settings: EngineSettings, model: PlannedModel) -> None:
        self._settings, self._model = settings, model
        self._context = context_length(settings, model.spec)
        self._layouts: list[CacheLayout] = cache_layouts(settings, model.spec)
        self.retentions: list[Retention] = [group.retention for group in self._layouts[0]]
        self.block_bytes = group_bytes(self._layouts)  # of each group, over a replica
        self.ranks: list[RankMemory] = []
        counted: dict[tuple[int, int], RankMemory] = {}
        for partition in settings.topology.partitions:
            # Replicas differ only in how many experts they have.
            key = partition.rank_in_replica, len(partition.experts(model.spec.experts))
            if key not in counted:
                counted[key] = self._count(partition)
            self.ranks.append(counted[key])

    def _count(self, partition: Partition) -> RankMemory:
        settings, model = self._settings, self._model
        held = RankWeights(model.spec, partition, self._context, settings.deterministic)
        held.add_decoder()
        if model.vision and not partition.rank_in_replica:
            held.add_tower(model.vision.tower)
        dtype = weight_dtype(settings, model.spec)
        matrices = sum(model.formats.bytes(m, dtype, settings.quantize) for m in held.matrices)
        widest = max(m.rows * (len(m.inputs) + m.fused * m.outputs) for m in held.matrices)
        streams = model.spec.residual_width + _STREAM_COPIES * model.spec.hidden_size
        return RankMemory(
            weights=matrices + 4 * held.floats,
            blocks=tuple(group.block_bytes for group in self._layouts[partition.rank_in_replica]),
            activations=widest * DTYPES[dtype].bytes + 4 * streams,
        )

    def fit(self, gpu_bytes: int) -> Fit:
        """Sizes the steps and the cache as `load_engine` does on GPUs of that size."""
        settings, vision = self._settings, self._model.vision
        share = int(gpu_bytes * settings.gpu_memory_utilization)
        least = share - max(rank.weights for rank in self.ranks)
        batch = gpu_limits(gpu_bytes, least).overridden_by(settings)
        tokens = min(batch.tokens, batch.requests * self._context)
        logits = (
            _LOGIT_COPIES * 4 * (batch.requests + SPARE_LOGIT_ROWS) * self._model.spec.vocab_size
        )
        # Twice, as CUDA graphs have a pool of their own.
        working = {r: 2 * max(tokens * r.activations, logits) + FIXED_BYTES for r in self.ranks}
        spare = {rank: share - rank.weights - working[rank] for rank in working}
        if min(spare.values()) <= 0:
            return Fit(batch, working, spare, None)
        run = vision.longest_run if vision else 0
        limits = StepLimits(settings.block_size, batch.tokens, max(2, settings.pp), run)
        numbers = {rank: number for number, rank in enumerate(self.ranks)}
        try:
            affordable = [
                pool_sizes(
                    settings,
                    self._layouts,
                    Span(number, number + 1),
                    limits,
                    batch.requests,
                    self._context,
                    spare[rank],
                )
                for rank, number in numbers.items()
            ]
        except StartupError:  # not even a block and the fewest states
            return Fit(batch, working, spare, None)
        return Fit(batch, working, spare, list(map(min, zip(*affordable, strict=True))))
