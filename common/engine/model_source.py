"""Loads a rank's part of a model: at start, and again whenever its weights are updated."""

from dataclasses import dataclass, fields, replace

import torch

from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import GIB, free_memory
from splitserve.common.checkpoint.files import Checkpoint, total_bytes
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.checkpoint.random_weights import RandomWeights
from splitserve.common.checkpoint.weights import Weights
from splitserve.common.config.settings import EngineSettings
from splitserve.common.device.gpu_memory import SHARING_HINT, explaining_exhaustion
from splitserve.common.models.adapters import Adapters
from splitserve.common.models.decoder import Decoder
from splitserve.common.models.loader import Loader
from splitserve.common.parallel.collectives import Collectives
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.scheduler.sizing import context_length, weight_dtype
from splitserve.common.spec.model import ModelSpec
from splitserve.common.spec.registry import read_spec
from splitserve.common.telemetry.progress import Progress
from splitserve.kernels.ops import Ops
from splitserve.kernels.reference import TorchOps

# A trainer may save in another dtype and without the layers that only draft.
_MAY_DIFFER = "dtype", "mtp"
_ROOM_FOR_COPIES = 3  # a node's other workers may be loading theirs, and a file may be narrower


@dataclass(frozen=True, slots=True)
class StagedWeights:
    checkpoint: Checkpoint
    identity: Identity | None  # only a node's first rank reads every byte
    model: Decoder | None  # unless there is no room for it beside the present one


@dataclass(frozen=True, slots=True)
class ModelSource:
    settings: EngineSettings
    mesh: Mesh
    spec: ModelSpec
    ops: Ops
    collectives: Collectives
    taps: tuple[int, ...]

    def load(self, checkpoint: Checkpoint | None) -> tuple[Decoder, Loader]:
        """Without a checkpoint, the weights are random."""
        settings, ops = self.settings, self.ops
        weights: Weights = RandomWeights(ops.device)
        what = "its part of the weights"
        if checkpoint:
            files = checkpoint.weight_files()
            share = total_bytes(files) // settings.topology.replica_size
            progress = Progress("Loading weights", share)
            weights = Weights(files, progress.advance if self.mesh.rank == 0 else lambda _: None)
            what += f", {share / GIB:.1f} GiB as stored"
        fix = "Raise --tp or --pp" + ", or use --quantize int8" * (settings.quantize == "none")
        with explaining_exhaustion(ops.device, what, f"{fix}. {SHARING_HINT}"):
            model = Decoder(loader := self._loader(weights), self.spec, self.taps)
        if ops.device.type != "cpu":
            fix = "Lower --max-loras or --max-lora-rank, or give --lora-target-modules."
            with explaining_exhaustion(ops.device, "the adapters' slots", fix):
                model.adapters.allocate_all()
        return model, loader

    def stage(self, source: str, present: Identity) -> StagedWeights:
        """On any thread, while the present weights serve. Any failure is only the update's."""
        try:
            checkpoint = Checkpoint.locate(source)
            self._check_spec(read_spec(checkpoint.read_json("config.json")))
            identity, files = None, checkpoint.weight_files()
            if self.mesh.rank == self.mesh.local_ranks.start:
                weights = identify(self.settings, self.spec, checkpoint, True).weights
                identity = replace(present, weights=weights)
            copies = _ROOM_FOR_COPIES * self.settings.dp * total_bytes(files)
            if self.ops.device.type == "cpu" and copies < free_memory():
                return StagedWeights(checkpoint, identity, self.load(checkpoint)[0])
            # On the meta device it checks every name and shape, and keeps no value.
            rehearsal = self._loader(Weights(files, lambda _: None)).without_adapters()
            ops = TorchOps(torch.device("meta"))
            Decoder(replace(rehearsal, ops=ops, quantize="none"), self.spec, self.taps)
            return StagedWeights(checkpoint, identity, None)
        except StartupError:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise StartupError(f"{source} cannot be read ({problem}).") from error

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
            Adapters(ops, dtype, *sizes, spec.names.aliases),
        )
        return Loader(weights, ops, dtype, *parts, context, settings.quantize)

    def _check_spec(self, other: ModelSpec) -> None:
        for name in (field.name for field in fields(other) if field.name not in _MAY_DIFFER):
            if getattr(other, name) != getattr(self.spec, name):
                raise StartupError(
                    f"its config.json describes another model, which differs in its {name}. "
                    "Start new workers to serve that."
                )


def identify(
    settings: EngineSettings, spec: ModelSpec, checkpoint: Checkpoint, with_weights: bool
) -> Identity:
    identity = Identity.of(checkpoint, with_weights)
    is_long = spec.short_context and context_length(settings, spec) > spec.short_context
    return identity.with_long_rotations() if is_long else identity
