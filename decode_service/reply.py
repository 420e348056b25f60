"""Turns a request's events into the messages of its stream."""

import asyncio
import itertools
from collections.abc import Callable

from splitserve.common.engine.events import NewTokens, Paused, PromptScores
from splitserve.common.engine.handle import RequestHandle
from splitserve.common.wire.messages import logprobs_to_proto
from splitserve.common.worker.lifecycle import Lifecycle
from splitserve.decode_service.feed import Messages
from splitserve.decode_service.route import RouteRecorder
from splitserve.protos.v1.decode_pb2 import DecodeResponse
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_STOP, Route

_FINISH_REASONS = {"stop": FINISH_REASON_STOP, "length": FINISH_REASON_LENGTH}
_SECONDS_BETWEEN_NOTICES = 1
_TIMER_SLACK_SECONDS = 0.01


def reply_messages(
    handle: RequestHandle, recorder: RouteRecorder, lifecycle: Lifecycle, wake: Callable[[], None]
) -> Messages:
    """They end when every choice has finished. Once paused, they go on until the call ends."""
    route, sent_route = recorder.route, Route()
    clock, next_notice = asyncio.get_running_loop(), 0.0
    for event in handle.events():
        if isinstance(event, NewTokens):
            samples = event.samples
            response = DecodeResponse(choice=event.choice, token_ids=[s.token for s in samples])
            if samples and samples[0].logprob is not None:
                response.logprobs.extend(logprobs_to_proto(samples))
            if event.finish_reason:
                response.finish_reason = _FINISH_REASONS[event.finish_reason]
            if event.usage:
                recorder.record_usage(event.usage)
            if route != sent_route:
                sent_route.CopyFrom(route)
                response.route.CopyFrom(route)
            yield response
        elif isinstance(event, PromptScores):
            yield DecodeResponse(prompt_logprobs=logprobs_to_proto(event.scores))
        elif isinstance(event, Paused):
            yield DecodeResponse(paused=True)
            # The worker must outlast the move, but what it has parked is free to be evicted.
            yield from itertools.repeat(None)
        elif lifecycle.is_leaving and not handle.is_pausing and clock.time() >= next_notice:
            # It is repeated, as there may be another worker for the request by then.
            next_notice = clock.time() + _SECONDS_BETWEEN_NOTICES
            clock.call_later(_SECONDS_BETWEEN_NOTICES + _TIMER_SLACK_SECONDS, wake)
            yield DecodeResponse(leaving=True)
        else:
            yield None
