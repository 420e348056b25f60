"""Runs a step's chunks through the model. Nothing in a launch waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Protocol

import torch
from torch import Tensor

from splitserve.common.cache.storage import Storage
from splitserve.common.models.adapters import Adapters
from splitserve.common.models.decoder import Decoder
from splitserve.common.models.stream import PoolView
from splitserve.common.models.tower import Tower
from splitserve.common.parallel.collectives import Collectives
from splitserve.common.runner.image_inputs import ImageInputs
from splitserve.common.runner.inputs import Inputs
from splitserve.common.runner.readout import Readout
from splitserve.common.runner.shapes import Buckets, Shape, exact_shape
from splitserve.common.sampling.params import NO_ROUTES, Routes
from splitserve.common.scheduler.step import Chunk, ChunkOutput, LogitsRequest, StepSize
from splitserve.common.spec.vision import VisionSpec
from splitserve.kernels.ops import Batch, Ops

_CAPTURED_SHAPES = 256


class Model(Protocol):
    """Such as a `Decoder`."""

    ops: Ops
    collectives: Collectives

    def __call__(
        self,
        tokens: Tensor,
        pools: dict[str, PoolView],
        batches: list[Batch],
        logit_rows: Tensor,
        logit_slots: Tensor,
    ) -> Tensor: ...


@dataclass(frozen=True, slots=True)
class RunnerConfig:
    max_rows: int
    max_sequences: int
    max_logit_rows: int
    max_table_entries: int
    vocab_size: int
    padded: bool = False  # to buckets
    captured: bool = True
    overlapped: bool = False  # a step may take tokens from the one before it
    shares_experts: bool = False
    looks_back: bool = False  # the model needs `Batch.previous_slots`
    routes: Routes = NO_ROUTES
    vision: VisionSpec | None = None
    hidden_size: int = 0  # only that needs it


class Runner:
    def __init__(
        self,
        config: RunnerConfig,
        model: Model,
        storage: Storage,
        pools: dict[str, str] | None = None,
        adapters: Adapters | None = None,
    ) -> None:
        """`pools` has the storage's name for each of the model's pools, if those differ."""
        self.device = device = storage.device
        self.config = config
        self.adapters = adapters = adapters or Adapters(model.ops)
        self._model: Model = model
        own = {name: storage.pools[there] for name, there in (pools or {}).items()} or storage.pools
        paged = {p.group for p in own.values() if storage.layout[p.group].retention.paged}
        groups = sorted(paged) or [0]  # even without pages, slots tell rows from padding
        batches = {group: index for index, group in enumerate(groups)}
        self._pools = {
            name: PoolView(pool.pages_by_layer(), batches.get(pool.group, 0))
            for name, pool in own.items()
        }
        sizes = config.max_rows, config.max_sequences, config.max_table_entries
        block_size = storage.layout[0].block_size
        self._inputs = Inputs(device, block_size, groups, *sizes, config.looks_back)
        self._images = config.vision and ImageInputs(
            device, config.vision, config.hidden_size, config.max_rows
        )
        self._sampled = device.allocate(4 * config.max_logit_rows).view(torch.int32)
        # Or each CUDA graph would keep logits of its own.
        size = 4 * config.max_logit_rows * (config.vocab_size + config.routes.width) * device.is_gpu
        self._logits = device.allocate(size).view(torch.float32) if size else None
        self.buckets = Buckets(
            config.max_rows, config.max_sequences, config.max_logit_rows, bool(adapters.slots)
        )
        self._fit = self.buckets.fit if config.padded else exact_shape
        self._program = lru_cache(None if config.padded else _CAPTURED_SHAPES)(self._capture)
        self._previous: Readout | None = None

    @property
    def tower(self) -> Tower:
        assert isinstance(self._model, Decoder)
        assert self._model.tower is not None
        return self._model.tower

    def launch(
        self, chunks: list[Chunk], requests: list[LogitsRequest], agreed: StepSize | None = None
    ) -> Callable[[], list[ChunkOutput]]:
        """For a leader. The result waits for the step, and gives an output for each request."""
        readout = Readout(self._model.ops, self.device, requests, self.config.routes)
        tokens = readout.issue(self.forward(chunks, agreed), self._previous)
        if self.config.overlapped:
            self._previous = readout
            if tokens is not None:
                self._model.collectives.broadcast(self._sampled[: len(tokens)].copy_(tokens))
        return partial(_after, self.device.fence(), readout.outputs)

    def follow(self, chunks: list[Chunk], agreed: StepSize | None = None) -> None:
        """For the other ranks."""
        self.forward(chunks, agreed)
        if self.config.overlapped and (rows := sum(chunk.logit_rows for chunk in chunks)):
            self._model.collectives.broadcast(self._sampled[:rows])

    def drop_programs(self) -> None:
        """They have recorded the cache's address, and which matrices have adapters."""
        self._program.cache_clear()

    def replace_model(self, load: Callable[[], Decoder]) -> None:
        """The old one's memory is free by the time that `load` is called."""
        assert isinstance(self._model, Decoder)
        hook = self._model.on_hidden_states
        self.drop_programs()
        self.adapters.close()
        del self._model
        self._model = model = load()
        self.adapters, model.on_hidden_states = model.adapters, hook

    def forward(self, chunks: list[Chunk], agreed: StepSize | None = None) -> Tensor:
        """A leader gets the logits that the chunks need, and then those for any padding.

        `agreed` is the size of this step among the replicas that share experts.
        """
        shape = self._fit(chunks, agreed if self.config.shares_experts else None)
        return self.run_at(shape, chunks)

    def run_at(self, shape: Shape, chunks: list[Chunk]) -> Tensor:
        """With no chunks it changes no state, which is how a shape is captured ahead of its use."""
        self._inputs.write(chunks, shape, self._sampled)
        self._model.collectives.expert_rows = shape.expert_rows
        # Where all shapes are captured at start, one program serves steps with and without images.
        if self._images and (self.config.padded or self._images.are_needed(chunks)):
            self._images.write(chunks, shape.rows)
            return self._program(shape, self._images)()
        return self._program(shape)()

    def _capture(self, shape: Shape, images: ImageInputs | None = None) -> Callable[[], Tensor]:
        views = self._inputs.views(shape)
        rows, batches = images.views(shape.rows, views.batches) if images else (None, views.batches)
        arguments = views.tokens, self._pools, batches, views.logit_rows, views.logit_slots
        forward = plain = partial(self._model, *arguments, *[rows] * bool(rows))
        if shape.adapted:
            forward = partial(self._adapted, plain, *views.adapter_slots)
        if not self.config.captured:
            return forward
        return self._model.ops.capture(lambda: self._kept(forward()))

    def _adapted(self, forward: Callable[[], Tensor], rows: Tensor, logit_rows: Tensor) -> Tensor:
        with self.adapters.applied_to(rows, logit_rows):
            return forward()

    def _kept(self, logits: Tensor) -> Tensor:
        if self._logits is None:
            return logits
        return self._logits[: logits.numel()].view(logits.shape).copy_(logits)


def _after(wait: Callable[[], None], read: Callable[[], list[ChunkOutput]]) -> list[ChunkOutput]:
    wait()
    return read()
