"""Turns a step's logits into its outputs. Nothing in `issue` waits for this step's arithmetic."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import cache

from torch import Tensor

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.device.device import Device
from splitserve.common.sampling.grammar import GrammarState, Mask
from splitserve.common.sampling.params import Routes, Sample, SamplingParams
from splitserve.common.sampling.sampler import PendingSamples
from splitserve.common.sampling.state import Draw
from splitserve.common.scheduler.step import ChunkOutput, LogitsRequest
from splitserve.kernels.ops import Ops

# A choice whose mask takes longer than the forward pass and this is drawn aside, and misses steps.
_PATIENCE_SECONDS = 0.002


class Readout:
    def __init__(
        self, ops: Ops, device: Device, requests: list[LogitsRequest], routes: Routes
    ) -> None:
        """Made before the forward pass, so that grammars do their work beside it."""
        self._ops = ops
        self._device = device
        self._requests = requests
        self._routes = routes
        self._masks = {
            grammar: grammar.masks(request.known, _drafts(request))
            for request in requests
            if request.sampling_state and (grammar := request.sampling_state.grammar)
        }
        self._drawn: list[int] = []  # for each request, how many of its rows were drawn from
        self._exports: dict[int, Tensor] = {}  # by row
        self._samples: PendingSamples | None = None
        self._done: Callable[[], None] = lambda: None
        self._read: list[Sample | None] | None = None

    def issue(self, logits: Tensor, previous: "Readout | None") -> Tensor | None:
        """Returns each row's token, on the device."""
        draws: list[Draw] = []
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for request in self._requests:
            state, chunk = request.sampling_state, request.chunk
            if state and chunk.logit_rows == 1 and state.ignores_history:
                draws.append(state.draw_at(chunk.stop))  # as nearly all are
                self._drawn.append(1)
                continue
            scoring = _greedy(request.alternatives)
            draws += [Draw(scoring, 0, scored_token=token) for token in request.scored]
            rows = chunk.logit_rows - len(request.scored)
            own = self._draws(request, previous, deadline) if rows else []
            if rows and not own:
                self._exports[len(draws)] = self._device.download(logits[len(draws)])
            self._drawn.append(len(own))
            draws += own + [Draw(_greedy(None), 0)] * (rows - len(own))
        if not draws:
            return None
        self._samples = PendingSamples(
            self._ops, self._device, logits[: len(draws)], draws, self._routes
        )
        self._done = self._device.fence()
        return self._samples.tokens

    def outputs(self) -> list[ChunkOutput]:
        samples, outputs, row = self._rows(), [], 0
        for request, count in zip(self._requests, self._drawn, strict=True):
            drawn, stop = row + len(request.scored), row + request.chunk.logit_rows
            if count == stop - row == 1:
                outputs.append(ChunkOutput((), (samples[row],)))
            elif drawn < stop and drawn in self._exports:
                logits = self._exports[drawn].numpy().tobytes()
                outputs.append(ChunkOutput(samples[row:drawn], [], logits))
            else:
                kept = _verified(samples[drawn : drawn + count], _drafts(request))
                outputs.append(ChunkOutput(samples[row:drawn], kept))
            row = stop
        return outputs

    def _rows(self) -> list[Sample | None]:
        if self._read is None:
            self._done()
            self._read = self._samples.read() if self._samples else []
        return self._read

    def _draws(
        self, request: LogitsRequest, previous: "Readout | None", deadline: float
    ) -> list[Draw]:
        """For as many of its rows as can matter. With none, the first row is exported."""
        if (state := request.sampling_state) is None:
            return []
        masks: Sequence[Mask | None] = [None] * (1 + request.chunk.drafts)
        if state.grammar:
            masks = _in_time(state.grammar, self._masks[state.grammar], deadline)
        pending = request.chunk.tokens[request.known - request.chunk.start :]
        if pending and state.reads_last_token and not request.chunk.drafts:
            # The device has this step's forward pass to get on with meanwhile.
            assert previous is not None
            sample = previous._rows()[-1 - pending[0]]
            pending = [sample.token if sample else 0]
        draws: list[Draw] = []
        before_drafts = len(pending) - request.chunk.drafts
        # A row with no token to draw is left for the draw aside to report, if it is reached.
        with contextlib.suppress(InvalidRequestError):
            for drafts, mask in enumerate(masks):
                draws.append(state.draw(request.known, pending[: before_drafts + drafts], mask))
        return draws


def _drafts(request: LogitsRequest) -> Sequence[int]:
    return request.chunk.tokens[len(request.chunk.tokens) - request.chunk.drafts :]


def _verified(samples: list[Sample | None], drafts: Sequence[int]) -> list[Sample | None]:
    """A row counts only if every draft before it is the token that was drawn in its place."""
    for place, (sample, draft) in enumerate(zip(samples, drafts, strict=False)):
        if sample is None or sample.token != draft:
            return samples[: place + 1]
    return samples


def _in_time(grammar: GrammarState, masks: Future[list[Mask]], deadline: float) -> list[Mask]:
    """A grammar's failure, too, is left for the draw aside to report."""
    if not grammar.was_late:
        wait([masks], max(0, deadline - time.monotonic()))
    grammar.was_late = not masks.done()
    return [] if grammar.was_late or masks.exception() else masks.result()


@cache
def _greedy(logprobs: int | None) -> SamplingParams:
    return SamplingParams(max_tokens=1, temperature=0, logprobs=logprobs)
