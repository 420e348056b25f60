"""Decides whether a call that has broken is made again, from where it was."""

import time
from dataclasses import dataclass
from math import inf
from typing import Any

import grpc

from splitserve.client.requests import Call
from splitserve.common.rpc.status import ACCEPTED, REFUSED
from splitserve.protos.v1.inference_pb2 import GenerateRequest, GenerateResponse

PAUSE_SECONDS = 0.1  # before another call
# Without a response between them, or a request that kills routers could take them all down.
_MOST_LOSSES = 4
_LOST = grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED


@dataclass(slots=True)
class _Outage:
    ends_at: float
    losses: int = 0


class Resumption:
    def __init__(self, call: Call, timeout: float | None, patience: float) -> None:
        """It looks for a router for `patience` seconds after each break."""
        self._request = call.request
        self._deadline = time.monotonic() + (call.timeout or timeout or inf)
        self._patience = patience
        self._last: GenerateResponse | None = None
        self._outage: _Outage | None = None
        self._has_retried = False

    @property
    def is_complete(self) -> bool:
        return self._last is not None and self._last.HasField("route")

    def next_call(self) -> tuple[GenerateRequest, float | None]:
        if self._last is not None:
            self._request.resume_point = self._last.resume_point
        left = max(self._deadline - time.monotonic(), 1e-3)
        return self._request, None if left == inf else left

    def note(self, response: GenerateResponse) -> None:
        self._last, self._outage = response, None

    def goes_on(self, status: Any) -> bool:
        """After the call has failed with that `grpc.RpcError`."""
        if self._last is not None and not self._last.resume_point:
            return False
        is_refused = REFUSED[0] in dict(tuple(status.trailing_metadata() or ()))
        was_accepted = ACCEPTED[0] in dict(tuple(status.initial_metadata() or ()))
        if status.code() in _LOST and was_accepted and not is_refused:
            self._outage = self._outage or _Outage(time.monotonic() + self._patience)
            self._outage.losses += 1
        elif self._outage is None:
            # Once, for a connection that was dead before the call.
            has_retried, self._has_retried = self._has_retried, True
            return status.code() in _LOST and not (is_refused or has_retried)
        # A router that has only just started, or taken over another's streams, may refuse at first.
        elif status.code() not in (*_LOST, grpc.StatusCode.RESOURCE_EXHAUSTED):
            return False
        return self._outage.losses < _MOST_LOSSES and time.monotonic() < self._outage.ends_at
