"""Loads a rank's part of a model: at start, and again whenever its weights are updated."""

import contextlib
from dataclasses import dataclass, fields, replace
from pathlib import Path

import torch
from torch import Tensor

from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import GIB, free_memory
from splitserve.common.checkpoint.cached import file_version
from splitserve.common.checkpoint.files import Checkpoint, WeightFile, total_bytes
from splitserve.common.checkpoint.identity import Identity, weights_digest
from splitserve.common.checkpoint.random_weights import RandomWeights
from splitserve.common.checkpoint.tensor_files import OfferedFile
from splitserve.common.checkpoint.weights import Weights
from splitserve.common.config.settings import EngineSettings
from splitserve.common.device.gpu_memory import SHARING_HINT, explaining_exhaustion
from splitserve.common.models.adapters import Adapters
from splitserve.common.models.decoder import Decoder
from splitserve.common.models.loader import Loader
from splitserve.common.models.tower import Tower
from splitserve.common.parallel.collectives import Collectives
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.scheduler.sizing import context_length, weight_dtype
from splitserve.common.spec.model import ModelSpec
from splitserve.common.spec.registry import read_spec
from splitserve.common.spec.vision import VisionSpec
from splitserve.common.telemetry.progress import Progress
from splitserve.kernels.ops import Ops
from splitserve.kernels.reference import TorchOps

Files = list[WeightFile] | OfferedFile

# A trainer may save in another dtype and without the layers that only draft.
_MAY_DIFFER = "dtype", "mtp"


@dataclass(frozen=True, slots=True)
class StagedWeights:
    files: Files
    versions: list[list[int]]  # of the local files, before any of their bytes were read
    identity: Identity | None = None  # only a node's first rank reads every byte
    model: Decoder | None = None  # unless there is no room for it beside the present one

    def confirm(self) -> None:
        """Raises unless the source is still there, and is what the identity stands for."""
        if not isinstance(self.files, list):
            return self.files.confirm()
        with contextlib.suppress(OSError):
            if _versions(self.files) == self.versions:
                return None
        raise StartupError("its files were changed or removed during the update.")


@dataclass(frozen=True, slots=True)
class ModelSource:
    settings: EngineSettings
    mesh: Mesh
    spec: ModelSpec
    ops: Ops
    collectives: Collectives
    taps: tuple[int, ...]
    vision: VisionSpec | None = None

    def load(self, files: Files | None) -> tuple[Decoder, Loader]:
        """Without files, the weights are random."""
        settings, ops = self.settings, self.ops
        weights: Weights = RandomWeights(ops.device)
        what = "its part of the weights"
        if files is not None:
            share = _size_of(files) // settings.topology.replica_size
            progress = Progress("Loading weights", share)
            weights = Weights(files, progress.advance if self.mesh.rank == 0 else lambda _: None)
            what += f", {share / GIB:.1f} GiB as stored"
        fix = "Raise --tp or --pp" + ", or use --quantize int8" * (settings.quantize == "none")
        with explaining_exhaustion(ops.device, what, f"{fix}. {SHARING_HINT}"):
            model = self._model(loader := self._loader(weights))
        if ops.device.type != "cpu":
            fix = "Lower --max-loras or --max-lora-rank, or give --lora-target-modules."
            with explaining_exhaustion(ops.device, "the adapters' slots", fix):
                model.adapters.allocate_all()
        return model, loader

    def stage(self, source: str | OfferedFile, present: Identity) -> StagedWeights:
        """On any thread, while the present weights serve. Any failure is only the update's."""
        try:
            staged = StagedWeights(files := self._open(source), _versions(files))
            if digest := self._digest(files):
                identity = as_served(self.settings, self.spec, replace(present, weights=digest))
                staged = replace(staged, identity=identity)
            if self._has_room_for(files):
                staged = replace(staged, model=self.load(files)[0])
            else:  # on the meta device it checks every name and shape, and keeps no value
                rehearsal = self._loader(Weights(files, lambda _: None)).without_adapters()
                ops = TorchOps(torch.device("meta"))
                self._model(replace(rehearsal, ops=ops, quantize="none"))
            staged.confirm()
            return staged
        except StartupError:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise StartupError(f"the weights cannot be read ({problem}).") from error

    def _model(self, loader: Loader) -> Decoder:
        model = Decoder(loader, self.spec, self.taps)
        if self.vision and not self.mesh.partition.rank_in_replica:
            model.tower = Tower(loader, self.vision, self.spec)
        return model

    def _open(self, source: str | OfferedFile) -> Files:
        if not isinstance(source, str):
            return source
        checkpoint = Checkpoint.locate(source)
        self._check_spec(read_spec(checkpoint.read_json("config.json")))
        return checkpoint.weight_files()

    def _digest(self, files: Files) -> bytes:
        """Empty unless it is for this rank to work out."""
        if not isinstance(files, list):
            return files.digest
        return weights_digest(files) if self.mesh.rank == self.mesh.local_ranks.start else b""

    def _has_room_for(self, files: Files) -> bool:
        """Within this worker's share of free memory, as the node's others are asking too."""
        settings, widening = (
            self.settings,
            1 + (weight_dtype(self.settings, self.spec) == "float32"),
        )
        share = free_memory() * settings.cpu_memory_utilization
        return self.ops.device.type == "cpu" and settings.dp * widening * _size_of(files) < share

    def _loader(self, weights: Weights) -> Loader:
        settings, spec, ops = self.settings, self.spec, self.ops
        dtype, context = (
            getattr(torch, weight_dtype(settings, spec)),
            context_length(settings, spec),
        )
        slots = settings.with_adapter_slots(ops.device.type == "cpu").max_loras or 0
        sizes = slots, settings.max_lora_rank, settings.lora_target_modules
        parts = (
            self.mesh.partition,
            self.collectives,
            Adapters(ops, dtype, *sizes, spec.names.aliases, sees=self.vision is not None),
        )
        routes: list[Tensor] | None = [] if settings.enable_return_routed_experts else None
        return Loader(weights, ops, dtype, *parts, context, settings.quantize, routes, self.vision)

    def _check_spec(self, other: ModelSpec) -> None:
        for name in (field.name for field in fields(other) if field.name not in _MAY_DIFFER):
            if getattr(other, name) != getattr(self.spec, name):
                raise StartupError(
                    f"its config.json describes another model, which differs in its {name}. "
                    "Start new workers to serve that."
                )


def _versions(files: Files) -> list[list[int]]:
    return (
        [file_version(f) for f in files if isinstance(f, Path)] if isinstance(files, list) else []
    )


def _size_of(files: Files) -> int:
    if isinstance(files, list):
        return total_bytes(files)
    return sum(len(entry.bytes) for entry in files.entries.values())


def as_served(settings: EngineSettings, spec: ModelSpec, identity: Identity) -> Identity:
    is_long = spec.short_context and context_length(settings, spec) > spec.short_context
    return identity.with_long_rotations() if is_long else identity
