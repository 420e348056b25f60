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
from splitserve.router.pipeline.dispatch_request import DispatchRequest, TranscriptRef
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
_UNREAD_REVIEWS = 5  # in a row, after which a client counts as not reading
_REPLAYED_IN_A_TURN = 256


class WorkerCall(Protocol):
    """To one decode worker. Closing it cancels the work."""

    @property
    def is_open(self) -> bool: ...
    async def read(self) -> DecodeResponse: ...
    async def was_accepted(self) -> bool: ...
    async def steer(self, dismissed: Iterable[int], pause: bool) -> None: ...
    def close(self, problem: str = ...) -> None: ...


class Workers(Protocol):
    """All that a request sees of a model's fleet."""

    settings: FleetSettings
    dispatcher: Dispatcher
    is_closed: bool
    drivers: set["FailoverDriver"]

    def available(self) -> Available: ...
    def unavailable(self) -> UnavailableError: ...
    async def reported_within(self, seconds: float) -> bool: ...
    def call(self, to: ReplicaState, body: DecodeRequest, seconds: float | None) -> WorkerCall: ...
    async def transcript(
        self, ref: TranscriptRef
    ) -> tuple[ReplicaState, list[DecodeResponse]] | None: ...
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
        self._unread_reviews: int | None = None  # while a response waits for the client

    def dismiss(self, choice: int) -> None:
        self._failover.on_dismiss(choice)

    def review(self) -> None:
        """Every beat, while some worker is late or leaving. `responses` may be waiting for either
        end, so this only closes calls, and the request moves once what has arrived is read.
        """
        if self._unread_reviews is not None:
            self._unread_reviews += 1
        if is_unread := (self._unread_reviews or 0) > _UNREAD_REVIEWS:
            self._release_donor()
        if self._attempt is None or not self._failover.progress.outputs:
            return
        (call, reservation, *_), available = self._attempt, self._workers.available()
        is_alarm = reservation.waits_for_late_worker
        must_move = is_alarm or (is_unread and reservation.decode not in available.ready)
        if must_move and call.is_open and self._failover.lets_go(available, is_alarm):
            call.close("was left")

    async def responses(self) -> AsyncGenerator[DecodeResponse, None]:
        failover, workers = self._failover, self._workers
        actions, open_choices = failover.actions, failover.progress.outputs
        workers.drivers.add(self)
        try:
            for count, response in enumerate(await self._transcript(), 1):
                if count % _REPLAYED_IN_A_TURN == 0:
                    await asyncio.sleep(0)
                if failover.on_response(response):
                    yield response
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
                    self._unread_reviews = 0
                    yield response
                    self._unread_reviews = None
        finally:
            workers.drivers.remove(self)
            self._end_attempt(EndAttempt())
            self._release_donor()

    async def _transcript(self) -> list[DecodeResponse]:
        """What a worker has sent to the router that had this request before."""
        ref = self._request.transcript
        found = await self._workers.transcript(ref) if ref.holder else None
        if found is None or not self._failover.on_transcript(*found):
            return []
        return [response for response in found[1] if not (response.leaving or response.paused)]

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
            ready = workers.available().ready
            sizes = {cache.block_size for r in ready for cache in (r.cache, r.disk) if cache}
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
        if end.is_donor:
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
