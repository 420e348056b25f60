"""Turns a step's logits into its outcomes. Nothing in `issue` waits for this step's arithmetic."""

import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import cache

from torch import Tensor

from splitserve.common.devices import Device
from splitserve.common.engine.step import Ask, Outcome
from splitserve.common.sampling.grammar import Guide, Mask
from splitserve.common.sampling.params import Sample, SamplingParams
from splitserve.common.sampling.picker import Draw
from splitserve.common.sampling.sampler import Samples
from splitserve.kernels.ops import Ops

# A choice whose mask takes longer than the forward pass and this is drawn aside, and misses steps.
_PATIENCE_SECONDS = 0.002


class Readout:
    def __init__(self, ops: Ops, device: Device, asks: list[Ask]) -> None:
        """Made before the forward pass, so that grammars do their work beside it."""
        self._ops = ops
        self._device = device
        self._asks = asks
        self._masks = {
            guide: guide.mask(ask.known)
            for ask in asks
            if ask.picker and (guide := ask.picker.guide)
        }
        self._exports: dict[int, Tensor] = {}  # by row
        self._samples: Samples | None = None
        self._done: Callable[[], None] = lambda: None
        self._read: list[Sample | None] | None = None

    def issue(self, logits: Tensor, previous: "Readout | None") -> Tensor | None:
        """Returns each row's token, on the device."""
        draws: list[Draw] = []
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for ask in self._asks:
            draws += [Draw(_greedy(ask.alternatives), 0, given=token) for token in ask.scored]
            if len(ask.scored) == ask.chunk.logit_rows:
                continue
            if (draw := self._draw(ask, previous, deadline)) is None:
                self._exports[len(draws)] = self._device.download(logits[len(draws)])
            draws.append(draw or Draw(_greedy(None), 0))
        if not draws:
            return None
        self._samples = Samples(self._ops, self._device, logits[: len(draws)], draws)
        self._done = self._device.fence()
        return self._samples.tokens

    def outcomes(self) -> list[Outcome]:
        samples, outcomes, row = self._rows(), [], 0
        for ask in self._asks:
            drawn, stop = row + len(ask.scored), row + ask.chunk.logit_rows
            if drawn < stop and drawn in self._exports:
                logits = self._exports[drawn].numpy().tobytes()
                outcomes.append(Outcome(samples[row:drawn], [], logits))
            else:
                outcomes.append(Outcome(samples[row:drawn], samples[drawn:stop]))
            row = stop
        return outcomes

    def _rows(self) -> list[Sample | None]:
        if self._read is None:
            self._done()
            self._read = self._samples.read() if self._samples else []
        return self._read

    def _draw(self, ask: Ask, previous: "Readout | None", deadline: float) -> Draw | None:
        if (picker := ask.picker) is None:
            return None
        mask = None
        if picker.guide:
            mask = _in_time(picker.guide, self._masks[picker.guide], deadline)
            if mask is None:
                return None
        pending = ask.chunk.tokens[ask.known - ask.chunk.start :]
        if pending and picker.params.has_penalties:
            # The device has this step's forward pass to get on with meanwhile.
            assert previous is not None
            sample = previous._rows()[-1 - pending[0]]
            pending = [sample.token if sample else 0]
        return picker.draw(ask.known, pending, mask)


def _in_time(guide: Guide, mask: Future[Mask], deadline: float) -> Mask | None:
    """A grammar's failure, too, is left for the draw aside to report."""
    if not guide.was_late:
        wait([mask], max(0, deadline - time.monotonic()))
    guide.was_late = not mask.done()
    return None if guide.was_late or mask.exception() else mask.result()


@cache
def _greedy(logprobs: int | None) -> SamplingParams:
    return SamplingParams(max_tokens=1, temperature=0, logprobs=logprobs)
