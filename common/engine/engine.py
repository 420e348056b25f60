"""The engine: a scheduler that decides and a runner that computes."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from splitserve.common.base.errors import RequestError
from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import CacheLayout, block_bytes, slot_bytes
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.cache.storage import Storage
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.device.gpu_memory import explaining_exhaustion, release_unused
from splitserve.common.runner.compute import ComputeThread
from splitserve.common.runner.runner import Runner
from splitserve.common.runner.warmup import rehearse
from splitserve.common.sampling.grammar import Vocabulary
from splitserve.common.sampling.params import Limits, Sample
from splitserve.common.sampling.sampler import sample_exported
from splitserve.common.scheduler.batching import Step
from splitserve.common.scheduler.scheduler import Scheduler
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.scheduler.step import Outcome, StepSize
from splitserve.common.speculation.drafter import Drafter
from splitserve.common.speculation.speculator import Speculator
from splitserve.kernels.ops import Ops

_DRAWS_AT_ONCE = 16  # each takes a row of memory

Drawn = list[Sample | None] | RequestError


@dataclass(frozen=True, slots=True)
class Engine:
    scheduler: Scheduler
    runner: Runner
    compute: ComputeThread
    ops: Ops
    storage: Storage
    vocabulary: Vocabulary
    layouts: list[CacheLayout]  # of every rank of a replica
    limits: Limits
    identity: Identity
    numerics: str  # engines that agree on this give bit-identical results
    speculator: Speculator | None = None
    drafter_fingerprint: bytes = b""  # engines that agree on this can use each other's draft pages

    @property
    def block_bytes(self) -> int:
        """Over all the ranks of a replica, as is `slot_bytes`."""
        return sum(map(block_bytes, self.layouts))

    @property
    def slot_bytes(self) -> int:
        return sum(map(slot_bytes, self.layouts))

    @property
    def runners(self) -> list[Runner]:
        """The target's, and any drafter's."""
        proposer = self.speculator and self.speculator.proposer
        return [self.runner, proposer.runner] if isinstance(proposer, Drafter) else [self.runner]

    def namespace(self, salt: str) -> CacheNamespace:
        return CacheNamespace(self.identity.fingerprint, salt)

    def add(self, sequence: Sequence) -> None:
        for choice in (sequence, *sequence.siblings):
            if choice is sequence or choice.generated:
                self.limits.check_prompt(choice.tokens)
        if sequence.sampling is not None:
            self.limits.check_sampling(sequence.tokens[: sequence.prompt_length], sequence.sampling)
        self.scheduler.add(sequence)

    def launch(self, step: Step, agreed: StepSize | None = None) -> Callable[[], list[Outcome]]:
        """On the compute thread. The result waits for the step."""
        started, chunks = time.perf_counter(), list(step.chunks.values())
        wait = self.runner.launch(chunks, step.asks, agreed)
        if (speculator := self.speculator) is None:
            return wait

        def finish() -> list[Outcome]:
            speculator.follow(step, outcomes := wait(), started)
            return outcomes

        if self.scheduler.config.overlapped:
            return finish
        outcomes = finish()  # here, or the drafter would meet a pipeline's next launch
        return lambda: outcomes

    def step(self) -> Step:
        """One whole step, for callers with nothing else to do meanwhile."""
        step = self.scheduler.next_step()
        self.storage.copy(self.scheduler.cache.take_copies())
        if step.chunks:
            self.scheduler.commit(step, self.launch(step)())
        for sequence in step.chunks:
            if sequence.state is State.DRAWING:
                drawers = sequence.drawers
                give(drawers, self.draw_aside(drawers, sequence.logits))
                self.scheduler.complete_draw(sequence)
        return step

    def draw_aside(self, drawers: list[Sequence], logits: bytes) -> Drawn:
        """A token for each from the same row, outside the steps. It blocks, and changes nothing."""
        picker, known = drawers[0].picker, len(drawers[0].tokens)
        assert picker is not None
        if not picker.params.max_tokens:
            return []
        try:
            mask = picker.guide.masks(known).result()[0] if picker.guide else None
        except RequestError as error:
            return error
        draw = picker.draw(known, mask=mask)
        samples: list[Sample | None] = []
        for part in Span(0, len(drawers)).pieces(_DRAWS_AT_ONCE):
            draws = [replace(draw, choice=drawers[number].choice) for number in part]
            samples += sample_exported(self.ops, self.storage.device, logits, draws)
        return samples

    def give_back_cache(self) -> None:
        """On the compute thread, as is `take_back_cache`, and with no block held."""
        self.storage.device.give_back(self.storage.memory)

    def take_back_cache(self) -> None:
        device = self.storage.device
        if not device.is_gpu:
            device.take_back(self.storage.memory)
            return
        # Destroying a graph frees cuBLAS's workspace for its stream, which all the graphs that were
        # captured there use. So the last old one, a drafter's too, goes before the first new one.
        device.fence()()
        for runner in self.runners:
            runner.drop_programs()
        release_unused()
        with explaining_exhaustion(device.where, "the cache", "Free the GPU before resuming."):
            device.take_back(self.storage.memory)
            for runner in self.runners:
                rehearse(runner, self.ops, runner.buckets.all)


def give(drawers: list[Sequence], drawn: Drawn) -> None:
    if isinstance(drawn, RequestError):
        drawers[0].error = drawn
    elif not drawn:  # only the prompt's scores were asked for
        for sequence in drawers:
            sequence.finish_reason = "length"
    else:
        for sequence, sample in zip(drawers, drawn, strict=True):
            sequence.extend([sample])
