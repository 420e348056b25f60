"""Tells that a replica has frozen, long before it counts as dead.

Time is counted in beats of the router's own loop, so a router that stalls blames no worker.
"""

from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

BEAT_SECONDS = 0.2
# Of silence, before it is asked for a sign of life. An idle one's reports come sooner than that.
_BUSY_BEATS, _IDLE_BEATS = 2, 8
_LATE_BEATS = 3  # without an answer. Its event loop answers at once, whatever it computes


class Pulse:
    def __init__(self, channel: grpc.aio.Channel, timeout: float) -> None:
        self._stub: Any = HealthStub(channel)
        self._timeout = timeout
        self._ping: grpc.aio.Call | None = None
        self._silent = self._unanswered = 0

    def hear(self) -> None:
        self._silent = self._unanswered = 0

    def beat(self, is_busy: bool) -> bool:
        """Whether it is late."""
        if self._ping is not None and self._ping.done():
            self._ping = None
            self.hear()
        self._silent += 1
        if self._ping is not None:
            self._unanswered += 1
        elif self._silent >= (_BUSY_BEATS if is_busy else _IDLE_BEATS):
            self._ping = self._stub.Check(HealthCheckRequest(), timeout=self._timeout)
        return self._unanswered >= _LATE_BEATS
