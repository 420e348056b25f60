"""Records how a request was served, for its `Route` and for its trace."""

import time

from splitserve.common.engine.events import Usage
from splitserve.common.engine.handle import RequestHandle
from splitserve.common.telemetry.scope import Stages
from splitserve.protos.v1.inference_pb2 import Route

_COMPUTING = "decode.prefill"


class RouteRecorder:
    def __init__(self, here: Route, prompt_length: int) -> None:
        self.route = Route(decode_worker=here.decode_worker, decode_dp_rank=here.decode_dp_rank)
        self._prompt_length = prompt_length
        self._stages = Stages("decode.wait")
        self._is_generating = False
        self._phase_started = time.perf_counter()

    def mark_admitted(self) -> None:
        self.route.timings.queue_ms = self._end_phase()
        if not self._is_generating:
            self._stages.begin(None)

    def mark_computing(self) -> None:
        """Whatever of the prompt no other worker has supplied."""
        if not (self._is_generating or self.route.HasField("prefill_worker")):
            self._stages.begin(_COMPUTING)

    def mark_handoff_failed(self) -> None:
        for field in ("prefill_worker", "prefill_dp_rank", "transport", "transferred_bytes"):
            self.route.ClearField(field)

    async def time_first_token(self, handle: RequestHandle) -> None:
        await handle.first_token()
        self._mark_generating()

    def _mark_generating(self) -> None:
        if self._is_generating:
            return
        self._is_generating, timings = True, self.route.timings
        was_computing = self._stages.current == _COMPUTING
        milliseconds = self._stages.begin("decode.generate")
        if was_computing:
            timings.prefill_queue_ms, timings.compute_ms = 0, milliseconds
        timings.prefill_ms = self._end_phase()

    def record_usage(self, usage: Usage) -> None:
        self._mark_generating()
        route = self.route
        route.computed_prompt_tokens = max(0, self._prompt_length - usage.cached_tokens)
        route.borrowed_prompt_tokens = min(usage.borrowed_tokens, self._prompt_length)
        route.preemptions, route.recomputed_tokens = usage.preemptions, usage.recomputed_tokens
        route.drafted_tokens[:] = usage.drafted_tokens
        route.accepted_tokens[:] = usage.accepted_tokens

    def close(self) -> None:
        self._stages.close()

    def _end_phase(self) -> float:
        started, self._phase_started = self._phase_started, time.perf_counter()
        return 1000 * (self._phase_started - started)
