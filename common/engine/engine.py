"""The engine: a scheduler that decides and a runner that computes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from splitserve.common.base.errors import InvalidRequestError, RequestError
from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import mark_error_as_seen, together
from splitserve.common.cache.storage import Storage
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.device.gpu_memory import explaining_exhaustion, release_unused
from splitserve.common.engine.image_features import ImageFeatures
from splitserve.common.engine.info import EngineInfo
from splitserve.common.engine.model_source import ModelSource, StagedWeights
from splitserve.common.models.adapters import StagedAdapter
from splitserve.common.models.decoder import Decoder
from splitserve.common.runner.compute import ComputeThread
from splitserve.common.runner.runner import Runner
from splitserve.common.runner.warmup import warm_up
from splitserve.common.sampling.params import Sample
from splitserve.common.sampling.sampler import sample_exported
from splitserve.common.scheduler.batching import Step
from splitserve.common.scheduler.scheduler import Scheduler
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.scheduler.step import ChunkOutput, StepSize
from splitserve.common.speculation.speculator import Speculator
from splitserve.kernels.ops import Ops

_DRAWS_AT_ONCE = 16  # each takes a row of memory

Sampled = list[Sample | None] | RequestError

_IMAGES_AT_ONCE = 4  # of one request, so that those of others get between them


@dataclass(frozen=True, slots=True)
class Engine:
    info: EngineInfo
    scheduler: Scheduler
    runner: Runner
    compute: ComputeThread
    ops: Ops
    storage: Storage
    source: ModelSource
    images: ImageFeatures
    speculator: Speculator | None = None

    @property
    def runners(self) -> list[Runner]:
        """The target's, and any drafter's."""
        return [self.runner, *(self.speculator.proposer.runners if self.speculator else ())]

    def add(self, sequence: Sequence) -> None:
        for choice in (sequence, *sequence.siblings):
            if choice is sequence or choice.generated:
                self.info.limits.check_prompt(choice.tokens)
        if params := sequence.request.sampling:
            self.info.limits.check_sampling(sequence.request.prompt, params)
        if sequence.request.images:
            if (vision := self.source.vision) is None:
                raise InvalidRequestError("messages", "this worker takes no images")
            if vision.two_way and sequence.request.prompt_logprobs is not None:
                rule = "cannot go with images, whose tokens see later ones in this model"
                raise InvalidRequestError("prompt_logprobs", rule)
        self.scheduler.add(sequence)

    async def encode(self, sequence: Sequence) -> None:
        """Gets the features that it lacks, and holds up no step."""
        lacking, namespace = sequence.images.lacking(sequence.computed), sequence.request.namespace
        try:
            for first in range(0, len(lacking), _IMAGES_AT_ONCE):
                some = {image.digest: image for image in lacking[first : first + _IMAGES_AT_ONCE]}
                features = await together(self.images.of(one, namespace) for one in some.values())
                sequence.images.features.update(zip(some, features, strict=True))
        except RequestError as error:
            sequence.output.error = error
        self.scheduler.complete_encoding(sequence)

    def launch(self, step: Step, agreed: StepSize | None = None) -> Callable[[], list[ChunkOutput]]:
        """On the compute thread. The result waits for the step."""
        started, chunks = time.perf_counter(), list(step.chunks.values())
        wait = self.runner.launch(chunks, step.logits_requests, agreed)
        if (speculator := self.speculator) is None:
            return wait

        def finish() -> list[ChunkOutput]:
            speculator.follow(step, outputs := wait(), started)
            return outputs

        if self.scheduler.config.overlapped:
            return finish
        outputs = finish()  # here, or the drafter would meet a pipeline's next launch
        return lambda: outputs

    def step(self) -> Step:
        """One whole step, for callers with nothing else to do meanwhile."""
        step = self.scheduler.next_step()
        while self.scheduler.to_encode:
            if (sequence := self.scheduler.to_encode.pop()).state is State.ENCODING:
                asyncio.run(self.encode(sequence))
        self.storage.copy(self.scheduler.cache.take_copies())
        if step.chunks:
            self.scheduler.commit(step, self.launch(step)())
        for sequence in step.chunks:
            if sequence.state is State.SAMPLING:
                choices = sequence.sharing_logits
                append_sampled(choices, self._sample_row(choices, sequence.output.logits))
                self.scheduler.complete_sampling(sequence)
        return step

    async def sample_aside(self, sequence: Sequence, logits: bytes) -> None:
        """Gives the choices that share those logits their next tokens, and holds up no step."""
        choices = sequence.sharing_logits
        if sequence.sampling_state and (grammar := sequence.sampling_state.grammar):
            # Here, so that a slow grammar does not tie up a thread that others need.
            await asyncio.wait([mask := asyncio.wrap_future(grammar.masks(len(sequence.tokens)))])
            mark_error_as_seen(mask)
        append_sampled(choices, await asyncio.to_thread(self._sample_row, choices, logits))

    def _sample_row(self, choices: list[Sequence], logits: bytes) -> Sampled:
        """A token for each from the same row. It blocks, and changes nothing."""
        state, known = choices[0].sampling_state, len(choices[0].tokens)
        assert state is not None
        if not state.params.max_tokens:
            return []
        try:
            mask = state.grammar.masks(known).result()[0] if state.grammar else None
            draw = state.draw(known, mask=mask)
        except RequestError as error:
            return error
        samples: list[Sample | None] = []
        for part in Span(0, len(choices)).pieces(_DRAWS_AT_ONCE):
            draws = [replace(draw, choice=choices[number].choice) for number in part]
            samples += sample_exported(
                self.ops, self.storage.device, logits, draws, self.info.routes
            )
        return samples

    def install_adapter(self, slot: int, staged: StagedAdapter) -> None:
        """On the compute thread."""
        if self.runner.adapters.install(slot, staged):
            self.runner.drop_programs()

    def switch_weights(self, staged: StagedWeights, identity: Identity) -> None:
        """On the compute thread, with no request open. A drafter keeps its own: it only guesses."""

        def load() -> Decoder:
            if staged.model:
                return staged.model
            release_unused()
            model, _ = self.source.load(staged.files)
            staged.confirm()
            return model

        self._drop_programs()
        self.runner.replace_model(load)
        self.info.identity = identity
        if self.storage.device.is_gpu and not self.storage.is_given_back:
            self._capture_programs()

    def give_back_cache(self) -> None:
        """On the compute thread, as is `take_back_cache`, and with no block held."""
        self.storage.device.give_back(self.storage.memory)
        self.storage.is_given_back = True

    def take_back_cache(self) -> None:
        device, self.storage.is_given_back = self.storage.device, False
        if not device.is_gpu:
            device.take_back(self.storage.memory)
            return
        self._drop_programs()
        release_unused()
        with explaining_exhaustion(device.where, "the cache", "Free the GPU before resuming."):
            device.take_back(self.storage.memory)
            self._capture_programs()

    def _drop_programs(self) -> None:
        # Destroying a graph frees cuBLAS's workspace for its stream, which all the graphs that were
        # captured there use. So the last old one, a drafter's too, goes before the first new one.
        self.storage.device.fence()()
        for runner in self.runners:
            runner.drop_programs()

    def _capture_programs(self) -> None:
        for runner in self.runners:
            warm_up(runner, self.ops, runner.buckets.all)


def append_sampled(choices: list[Sequence], sampled: Sampled) -> None:
    if isinstance(sampled, RequestError):
        choices[0].output.error = sampled
    elif not sampled:  # only the prompt's scores were asked for
        for sequence in choices:
            sequence.output.finish_reason = "length"
    else:
        for sequence, sample in zip(choices, sampled, strict=True):
            sequence.extend([sample])
