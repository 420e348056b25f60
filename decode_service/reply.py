"""Turns the progress of a request's choices into the messages of its stream."""

import time
from collections.abc import Iterator

from splitserve.common.scheduler.draft_counts import summed
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.telemetry.scope import Stages
from splitserve.common.wire.messages import TOKENS_PER_MESSAGE, logprobs_to_proto
from splitserve.protos.v1.decode_pb2 import DecodeResponse
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Route

WAITING, _COMPUTING, _GENERATING = "decode.wait", "decode.prefill", "decode.generate"
_FINISH_REASONS = {"stop": FINISH_REASON_STOP, "length": FINISH_REASON_LENGTH}


class Reply:
    """There is no queue: a reader that lags gets what it has missed in larger messages."""

    def __init__(
        self, choices: list[Sequence], first: Sequence, route: Route, stages: Stages
    ) -> None:
        """`first` is the choice that obtains the prompt."""
        self.route = route
        self._choices = choices
        self._first = first
        self._stages = stages
        self._given = [len(choice.tokens) for choice in choices]
        self._sent = dict.fromkeys(choices, 0)  # for those that have not ended
        self._scores_sent = 0
        self._sent_route = Route()
        self._phase_started = time.perf_counter()

    @property
    def ended(self) -> bool:
        """Everything has been sent, and every choice has finished or paused."""
        return not self._sent

    def mark_admitted(self) -> None:
        self.route.timings.queue_ms = self._end_phase()
        if self._stages.current == WAITING:
            self._stages.begin(None)

    def mark_computing(self) -> None:
        """Whatever of the prompt no other worker has supplied."""
        if self._stages.current is None and not self.route.HasField("prefill_worker"):
            self._stages.begin(_COMPUTING)

    def mark_handoff_failed(self) -> None:
        for field in ("prefill_worker", "prefill_dp_rank", "transport", "transferred_bytes"):
            self.route.ClearField(field)

    def has_news(self) -> bool:
        return len(self._first.scores) > self._scores_sent or any(
            len(choice.samples) > sent or choice.state is State.RELEASED
            for choice, sent in self._sent.items()
        )

    def news(self) -> Iterator[DecodeResponse]:
        scores, has_route = self._first.scores, False
        for choice in list(self._sent):
            if choice.error is not None:
                raise choice.error
            while part := scores[self._scores_sent : self._scores_sent + TOKENS_PER_MESSAGE]:
                self._scores_sent += len(part)
                yield DecodeResponse(prompt_logprobs=logprobs_to_proto(part))
            response = self._progress(choice)
            # The route sums over all the choices, which is too dear to repeat for each of them.
            if response.finish_reason or (response.token_ids and not has_route):
                self._add_route(response)
                has_route = True
            if response.token_ids or response.finish_reason:
                yield response

    def _progress(self, choice: Sequence) -> DecodeResponse:
        samples = choice.samples[self._sent[choice] : self._sent[choice] + TOKENS_PER_MESSAGE]
        self._sent[choice] += len(samples)
        response = DecodeResponse(
            choice=choice.choice,
            token_ids=[sample.token for sample in samples],
            logprobs=logprobs_to_proto(samples),
        )
        # A sequence that ends at its first token still sees its handoff through.
        is_over = choice.state is State.RELEASED and choice.error is None
        if is_over and self._sent[choice] == len(choice.samples):
            del self._sent[choice]
            if choice.finish_reason is not None:
                response.finish_reason = _FINISH_REASONS[choice.finish_reason]
        return response

    def _add_route(self, response: DecodeResponse) -> None:
        route, first = self.route, self._first
        if not route.timings.prefill_ms:
            was_computing = self._stages.current == _COMPUTING
            milliseconds = self._stages.begin(_GENERATING)
            if was_computing:
                route.timings.prefill_queue_ms, route.timings.compute_ms = 0, milliseconds
            route.timings.prefill_ms = self._end_phase()
        route.computed_prompt_tokens = max(0, first.prompt_length - (first.cached_tokens or 0))
        route.borrowed_prompt_tokens = min(first.borrowed_tokens, first.prompt_length)
        route.preemptions = sum(choice.preemptions for choice in self._choices)
        route.recomputed_tokens = sum(
            max(0, given - 1 - choice.cached_tokens)
            for choice, given in zip(self._choices, self._given, strict=True)
            if given > choice.prompt_length and choice.cached_tokens is not None
        )
        counts = [choice.speculation.counts for choice in self._choices]
        if any(one.drafted for one in counts):
            route.drafted_tokens[:] = summed(one.drafted for one in counts)
            route.accepted_tokens[:] = summed(one.accepted for one in counts)
        if route != self._sent_route:
            self._sent_route.CopyFrom(route)
            response.route.CopyFrom(route)

    def _end_phase(self) -> float:
        started, self._phase_started = self._phase_started, time.perf_counter()
        return 1000 * (self._phase_started - started)
