"""Runs a request's `Failover` against real workers and the clock."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Iterable
from dataclasses import replace
from typing import NamedTuple, Protocol

from splitserve.common.base.errors import OverloadedError, RequestError, UnavailableError
from splitserve.common.telemetry.tracing import TraceSpan
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse
from splitserve.router.core.errors import StoppingError
from splitserve.router.core.settings import FleetSettings
from splitserve.router.pipeline.dispatch_request import DispatchRequest
from splitserve.router.pipeline.failover import (
    Action,
    Available,
    EndAttempt,
    Failover,
    Place,
    ReleaseDonor,
    Steer,
    Wait,
)
from splitserve.router.routing.dispatcher import Dispatcher, ReplicaState, Reservation
from splitserve.router.routing.hashes import BlockHashes

logger = logging.getLogger(__name__)

_LONG_PROMPT = 2048  # tokens. Hashing more would hold up the streams


class WorkerCall(Protocol):
    """To one decode worker. Closing it cancels the work."""

    @property
    def is_open(self) -> bool: ...
    async def read(self) -> DecodeResponse: ...
    async def was_accepted(self) -> bool: ...
    async def steer(self, dismissed: Iterable[int], pause: bool) -> None: ...
    def close(self) -> None: ...


class Workers(Protocol):
    """All that a request sees of a model's fleet."""

    settings: FleetSettings
    dispatcher: Dispatcher
    is_closed: bool

    def available(self) -> Available: ...
    def unavailable(self) -> UnavailableError: ...
    async def reported_within(self, seconds: float) -> bool: ...
    def call(self, to: ReplicaState, body: DecodeRequest, seconds: float | None) -> WorkerCall: ...
    def encoder_for(self, digest: bytes, weights: bytes) -> str: ...
    def note_leaving(self, replica: ReplicaState) -> None: ...


class _Attempt(NamedTuple):
    call: WorkerCall
    reservation: Reservation
    span: TraceSpan
    lead: int  # the choice that obtains the prompt's state


class FailoverDriver:
    def __init__(self, request: DispatchRequest, workers: Workers) -> None:
        self._request = request
        self._workers = workers
        self._failover = Failover(request, workers.settings)
        self._attempt: _Attempt | None = None
        self._donor: WorkerCall | None = None

    def dismiss(self, choice: int) -> None:
        self._failover.on_dismiss(choice)

    async def responses(self) -> AsyncGenerator[DecodeResponse, None]:
        failover, workers = self._failover, self._workers
        actions, open_choices = failover.actions, failover.progress.outputs
        try:
            while open_choices:
                if actions:
                    await self._perform(actions.popleft())
                    continue
                assert self._attempt is not None
                call, reservation, _, lead = self._attempt
                try:
                    response = await call.read()
                except (OverloadedError, UnavailableError) as error:
                    if workers.is_closed:  # the router ended the call, and no worker has failed
                        raise StoppingError from None
                    failover.on_call_failed(error, await call.was_accepted())
                    continue
                if response.leaving:
                    workers.note_leaving(reservation.decode)
                    failover.on_leaving(workers.available())
                elif failover.on_response(response):
                    if response.choice == lead:
                        reservation.advance(response.token_ids[:], time.monotonic())
                    yield response
        finally:
            self._end_attempt(EndAttempt())
            self._release_donor()

    async def _perform(self, action: Action) -> None:
        match action:
            case Place():
                await self._place()
            case Wait(seconds):
                self._failover.on_wait_over(await self._workers.reported_within(seconds))
            case Steer(dismissed, pause):
                assert self._attempt is not None
                await self._attempt.call.steer(dismissed, pause)
            case EndAttempt():
                self._end_attempt(action)
            case ReleaseDonor():
                self._release_donor()
            case RequestError():
                raise action

    async def _place(self) -> None:
        failover, workers, progress = self._failover, self._workers, self._failover.progress
        tokens = self._request.prompt + progress.outputs[progress.lead]
        blocks = BlockHashes(tokens, failover.namespace(workers.available()), self._request.images)
        if len(tokens) > _LONG_PROMPT:
            sizes = {replica.profile.block_size for replica in workers.available().ready}
            await asyncio.to_thread(lambda: list(map(blocks.reusable, sizes)))
        # A request that moves needs neither a prefill worker nor a lender of the router's choosing.
        from_donor = progress.has_begun and self._donor is not None and self._donor.is_open
        rules = replace(workers.dispatcher.rules, disagg="never") if from_donor else None
        now = time.monotonic()
        for lengths, replicas in failover.candidates(workers.available()):
            if reservation := workers.dispatcher.dispatch(lengths, blocks, replicas, now, rules):
                if self._request.only_if_idle and not reservation.decision.finds_idle_workers:
                    reservation.close(now)
                    raise OverloadedError("the workers are busy")
                message = failover.on_placed(reservation.decode, reservation.decision, from_donor)
                return self._begin_attempt(reservation, message)
        if workers.is_closed:
            raise StoppingError
        return failover.on_no_worker(now, workers.unavailable(), workers.available())

    def _begin_attempt(self, reservation: Reservation, message: DecodeRequest) -> None:
        span = self._request.timeline.attempt(reservation.decode.profile.worker_id)
        message.trace.update(span.carrier())
        for image in message.images:
            weights = reservation.decode.profile.weights
            image.encoder = self._workers.encoder_for(image.digest, weights)
        deadline = self._request.deadline
        seconds = None if deadline is None else deadline - time.monotonic()
        try:
            call = self._workers.call(reservation.decode, message, seconds)
        except BaseException:
            reservation.close(time.monotonic())
            raise
        self._attempt = _Attempt(call, reservation, span, self._failover.progress.lead)

    def _end_attempt(self, end: EndAttempt) -> None:
        if self._attempt is None:
            return
        (call, reservation, span, _), self._attempt = self._attempt, None
        if end.error:
            span.fail(str(end.error))
            logger.debug("An attempt at %s has failed: %s", self._request.id, end.error)
        span.end()
        if end.move:
            self._request.timeline.moved(end.move, reservation.decode.profile.worker_id)
        if end.move == "migration":
            self._donor = call
        else:
            call.close()
        reservation.close(now := time.monotonic())
        if isinstance(end.error, OverloadedError):
            reservation.decode.report_full(now)

    def _release_donor(self) -> None:
        if self._donor is not None:
            self._donor.close()
        self._donor = None
