"""Turns a sequence's progress into the messages of its stream."""

import time

from splitserve.common.engine.sequence import Sequence, State
from splitserve.common.rpc.messages import logprobs_to_proto
from splitserve.common.rpc.status import Context
from splitserve.protos.v1.decode_pb2 import DecodeResponse
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Route

_FINISH_REASONS = {"stop": FINISH_REASON_STOP, "length": FINISH_REASON_LENGTH}


class Reply:
    """There is no queue: a reader that lags gets all that it has missed in one message."""

    def __init__(self, context: Context, sequence: Sequence, worker_id: str, dp_rank: int) -> None:
        self.route = Route(decode_worker=worker_id, decode_dp_rank=dp_rank)
        self.ended = False
        self._context = context
        self._sequence = sequence
        self._sent = 0
        self._sent_route = Route()
        self._phase_started = time.perf_counter()

    def mark_admitted(self) -> None:
        self.route.timings.queue_ms = self._end_phase()

    def mark_prefilled_locally(self) -> None:
        for field in ("prefill_worker", "prefill_dp_rank", "transport", "transferred_bytes"):
            self.route.ClearField(field)

    def has_news(self) -> bool:
        return len(self._sequence.samples) > self._sent or self._sequence.state is State.RELEASED

    async def flush(self) -> None:
        sequence = self._sequence
        if sequence.error is not None:
            raise sequence.error
        if not self._sent:
            self.route.timings.prefill_ms = self._end_phase()
        samples = sequence.samples[self._sent :]
        self._sent += len(samples)
        response = DecodeResponse(
            token_ids=[sample.token for sample in samples], logprobs=logprobs_to_proto(samples)
        )
        # A sequence that ends at its first token still sees its handoff through.
        if sequence.finish_reason is not None and sequence.state is State.RELEASED:
            response.finish_reason = _FINISH_REASONS[sequence.finish_reason]
            self.ended = True

        self.route.computed_prompt_tokens = sequence.prompt_length - (sequence.cached_tokens or 0)
        self.route.borrowed_prompt_tokens = sequence.borrowed_tokens
        self.route.preemptions = sequence.preemptions
        if self.route != self._sent_route:
            self._sent_route.CopyFrom(self.route)
            response.route.CopyFrom(self.route)
        await self._context.write(response)

    def _end_phase(self) -> float:
        started, self._phase_started = self._phase_started, time.perf_counter()
        return 1000 * (self._phase_started - started)
