"""Turns a step's logits into its outcomes. Nothing in `issue` waits for this step's arithmetic."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import cache

from torch import Tensor

from splitserve.common.device.device import Device
from splitserve.common.sampling.grammar import Guide, Mask
from splitserve.common.sampling.params import Sample, SamplingParams
from splitserve.common.sampling.picker import Draw
from splitserve.common.sampling.sampler import Samples
from splitserve.common.scheduler.step import Ask, Outcome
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
            guide: guide.masks(ask.known, _drafts(ask))
            for ask in asks
            if ask.picker and (guide := ask.picker.guide)
        }
        self._drawn: list[int] = []  # for each ask, how many of its rows were drawn from
        self._exports: dict[int, Tensor] = {}  # by row
        self._samples: Samples | None = None
        self._done: Callable[[], None] = lambda: None
        self._read: list[Sample | None] | None = None

    def issue(self, logits: Tensor, previous: "Readout | None") -> Tensor | None:
        """Returns each row's token, on the device."""
        draws: list[Draw] = []
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for ask in self._asks:
            if (picker := ask.picker) and ask.chunk.logit_rows == 1 and picker.needs_no_tokens:
                draws.append(picker.draw_at(ask.chunk.stop))  # as nearly all are
                self._drawn.append(1)
                continue
            draws += [Draw(_greedy(ask.alternatives), 0, given=token) for token in ask.scored]
            rows = ask.chunk.logit_rows - len(ask.scored)
            own = self._draws(ask, previous, deadline) if rows else []
            if rows and not own:
                self._exports[len(draws)] = self._device.download(logits[len(draws)])
            self._drawn.append(len(own))
            draws += own + [Draw(_greedy(None), 0)] * (rows - len(own))
        if not draws:
            return None
        self._samples = Samples(self._ops, self._device, logits[: len(draws)], draws)
        self._done = self._device.fence()
        return self._samples.tokens

    def outcomes(self) -> list[Outcome]:
        samples, outcomes, row = self._rows(), [], 0
        for ask, count in zip(self._asks, self._drawn, strict=True):
            drawn, stop = row + len(ask.scored), row + ask.chunk.logit_rows
            if count == stop - row == 1:
                outcomes.append(Outcome((), (samples[row],)))
            elif drawn < stop and drawn in self._exports:
                logits = self._exports[drawn].numpy().tobytes()
                outcomes.append(Outcome(samples[row:drawn], [], logits))
            else:
                kept = _verified(samples[drawn : drawn + count], _drafts(ask))
                outcomes.append(Outcome(samples[row:drawn], kept))
            row = stop
        return outcomes

    def _rows(self) -> list[Sample | None]:
        if self._read is None:
            self._done()
            self._read = self._samples.read() if self._samples else []
        return self._read

    def _draws(self, ask: Ask, previous: "Readout | None", deadline: float) -> list[Draw]:
        """For as many of its rows as can matter. With none, the first row is exported."""
        if (picker := ask.picker) is None:
            return []
        masks: Sequence[Mask | None] = [None] * (1 + ask.chunk.drafts)
        if picker.guide:
            masks = _in_time(picker.guide, self._masks[picker.guide], deadline)
        pending = ask.chunk.tokens[ask.known - ask.chunk.start :]
        if ask.chunk.drafts:
            return [picker.draw(ask.known, pending[:n], mask) for n, mask in enumerate(masks)]
        if pending and picker.params.has_penalties:
            # The device has this step's forward pass to get on with meanwhile.
            assert previous is not None
            sample = previous._rows()[-1 - pending[0]]
            pending = [sample.token if sample else 0]
        return [picker.draw(ask.known, pending, mask) for mask in masks[:1]]


def _drafts(ask: Ask) -> Sequence[int]:
    return ask.chunk.tokens[len(ask.chunk.tokens) - ask.chunk.drafts :]


def _verified(samples: list[Sample | None], drafts: Sequence[int]) -> list[Sample | None]:
    """A row counts only if every draft before it is the token that was drawn in its place."""
    for place, (sample, draft) in enumerate(zip(samples, drafts, strict=False)):
        if sample is None or sample.token != draft:
            return samples[: place + 1]
    return samples


def _in_time(guide: Guide, masks: Future[list[Mask]], deadline: float) -> list[Mask]:
    """A grammar's failure, too, is left for the draw aside to report."""
    if not guide.was_late:
        wait([masks], max(0, deadline - time.monotonic()))
    guide.was_late = not masks.done()
    return [] if guide.was_late or masks.exception() else masks.result()


@cache
def _greedy(logprobs: int | None) -> SamplingParams:
    return SamplingParams(max_tokens=1, temperature=0, logprobs=logprobs)
