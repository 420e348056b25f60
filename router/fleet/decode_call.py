"""One attempt at a request, on one replica of a decode worker."""

import asyncio
import contextlib
import secrets
from collections.abc import Iterable
from typing import TYPE_CHECKING

import grpc

from splitserve.common.base.errors import UnavailableError
from splitserve.common.rpc.status import error_from_status
from splitserve.common.wire.messages import ACCEPTED
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse, SteerRequest
from splitserve.router.core.errors import DeadlineError

if TYPE_CHECKING:
    from splitserve.router.fleet.replica import Replica

_STEER_SECONDS = 2
_BUFFERED_READ_SECONDS = 1


class DecodeCall:
    """Closing it cancels the work, and so does the end of `seconds`."""

    def __init__(self, replica: "Replica", request: DecodeRequest, seconds: float | None) -> None:
        self._replica = replica
        self._worker_id = replica.info.id
        self._id = request.call_id = secrets.token_hex(12)
        self._inbox = replica.decode_client.decode(request, seconds)
        self._call = self._inbox.call
        self._has_answered = False
        self._is_reading = False
        self._has_lost_its_worker = False
        replica.calls.add(self)

    @property
    def is_open(self) -> bool:
        return not (self._call.done() or self._has_lost_its_worker)

    async def read(self) -> DecodeResponse:
        """The caller knows from the messages when to stop, so an end is always an early one."""
        self._is_reading = True
        try:
            if self._has_lost_its_worker:
                async with asyncio.timeout(_BUFFERED_READ_SECONDS):
                    response = await self._inbox.read()
            else:
                response = await self._inbox.read()
        except TimeoutError:
            raise UnavailableError(f"lost {self._worker_id}") from None
        except grpc.aio.AioRpcError as error:
            # The worker's own timer may be the first to end the call, with another status.
            timed_out = error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            if timed_out or self._call.time_remaining() == 0:
                raise DeadlineError from None
            raise error_from_status(error, self._worker_id) from None
        except asyncio.CancelledError:
            # gRPC raises this for a cancelled call too, and not only for a cancelled task.
            task = asyncio.current_task()
            if self in self._replica.calls or (task is not None and task.cancelling()):
                raise
            raise UnavailableError(f"{self._worker_id} {self._replica.problem}") from None
        finally:
            self._is_reading = False
        if response is None:
            raise UnavailableError(f"lost {self._worker_id}: its stream ended early")
        self._has_answered = True
        return response

    async def was_accepted(self) -> bool:
        """Whether the worker began on it. Only for a call that has failed."""
        return self._has_answered or bool((await self._call.initial_metadata()).get(ACCEPTED[0]))

    async def steer(self, dismissed: Iterable[int] = (), pause: bool = False) -> None:
        """If the worker does not hear it, the stream shows why."""
        request = SteerRequest(call_id=self._id, dismissed=dismissed, pause=pause)
        with contextlib.suppress(grpc.aio.AioRpcError, grpc.aio.UsageError):
            await self._replica.decode_client.stub.Steer(request, timeout=_STEER_SECONDS)

    def lose_worker(self) -> None:
        """A call whose client lags may hold the rest of its reply, and gets to read that."""
        self._has_lost_its_worker = True
        if self._is_reading:
            self.close()

    def close(self) -> None:
        self._replica.calls.discard(self)
        self._inbox.close()
