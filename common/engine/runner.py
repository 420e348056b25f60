"""Runs a step's chunks through the model. Nothing in a launch waits for the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial

import torch
from torch import Tensor

from splitserve.common.cache.storage import Storage
from splitserve.common.engine.inputs import Inputs
from splitserve.common.engine.shapes import Buckets, ExactShapes, Shape
from splitserve.common.engine.step import Chunk, Outcome, StepSize
from splitserve.common.models.decoder import Decoder
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.sampling.sampler import Samples

_CAPTURED_SHAPES = 256
_EXPORT = SamplingParams(max_tokens=1, temperature=0)  # its sample goes unused


@dataclass(frozen=True, slots=True)
class RunnerConfig:
    max_rows: int
    max_sequences: int
    max_table_entries: int
    padded: bool = False  # to buckets
    captured: bool = True
    overlapped: bool = False  # a step may take tokens from the one before it
    shares_experts: bool = False


class Runner:
    def __init__(self, config: RunnerConfig, model: Decoder, storage: Storage) -> None:
        self.device = device = storage.device
        self._config = config
        self._model = model
        self._pages = {name: pool.pages_by_layer() for name, pool in storage.pools.items()}
        block_size = storage.kv.layout.block_size
        self._inputs = Inputs(device, block_size, config.max_rows, config.max_table_entries)
        self._sampled = device.allocate(4 * config.max_sequences).view(torch.int32)
        self.buckets = Buckets(config.max_rows, config.max_sequences)
        self._shapes = self.buckets if config.padded else ExactShapes()
        self._program = lru_cache(None if config.padded else _CAPTURED_SHAPES)(self._capture)

    def launch(
        self, chunks: list[Chunk], agreed: StepSize | None = None
    ) -> Callable[[], list[Outcome]]:
        """For a leader. The result waits for the step, and gives an outcome for each last chunk."""
        last = [chunk for chunk in chunks if chunk.is_last]
        logits = self.forward(chunks, agreed)[: len(last)]
        if not last:
            return partial(_after, self.device.fence(), list)
        rows = [(chunk.sampling or _EXPORT, chunk.stop) for chunk in last]
        samples = Samples(self._model.ops, self.device, logits, rows)
        exports = {n: self.device.download(logits[n]) for n, c in enumerate(last) if not c.sampling}
        if self._config.overlapped:
            self._model.collectives.broadcast(self._sampled[: len(last)].copy_(samples.tokens))

        def outcomes() -> list[Outcome]:
            return [
                exports[row].numpy().tobytes() if row in exports else sample
                for row, sample in enumerate(samples.read())
            ]

        return partial(_after, self.device.fence(), outcomes)

    def follow(self, chunks: list[Chunk], agreed: StepSize | None = None) -> None:
        """For the other ranks."""
        self.forward(chunks, agreed)
        if self._config.overlapped and (last := sum(chunk.is_last for chunk in chunks)):
            self._model.collectives.broadcast(self._sampled[:last])

    def forward(self, chunks: list[Chunk], agreed: StepSize | None = None) -> Tensor:
        """A leader gets logits for the last chunks, and then for any padding.

        `agreed` is the size of this step among the replicas that share experts.
        """
        shape = self._shapes.fit(chunks, agreed if self._config.shares_experts else None)
        return self.run_at(shape, chunks)

    def run_at(self, shape: Shape, chunks: list[Chunk]) -> Tensor:
        """With no chunks it changes no state, which is how a shape is captured ahead of its use."""
        self._inputs.write(chunks, shape, self._sampled)
        self._model.collectives.expert_rows = shape.expert_rows
        return self._program(shape)()

    def _capture(self, shape: Shape) -> Callable[[], Tensor]:
        views = self._inputs.views(shape)
        forward = partial(
            self._model, views.tokens, self._pages, views.batch, views.logit_rows, views.logit_slots
        )
        return self._model.ops.capture(forward) if self._config.captured else forward


def _after(wait: Callable[[], None], read: Callable[[], list[Outcome]]) -> list[Outcome]:
    wait()
    return read()
