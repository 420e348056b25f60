"""Where a request goes when workers refuse it, die or leave. It does no I/O and reads no clock.

Each `on_` method is an input. It answers by adding to `actions`, which a driver carries out in
order. While there are none the request is streaming, until all of its choices have ended.

    placing   -- on_placed --------------------------> streaming
    placing   -- on_no_worker -----------------------> waiting, or failed
    waiting   -- on_wait_over -----------------------> placing
    streaming -- on_call_failed ---------------------> placing, or failed
    streaming -- on_response: paused, or out of room -> placing, or failed
    streaming -- lets_go, and then on_call_failed ---> placing
"""

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import product
from math import inf
from typing import Literal, NamedTuple

from splitserve.common.base.errors import (
    InvalidRequestError,
    OverloadedError,
    RecalledError,
    RequestError,
    UnavailableError,
)
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.wire.messages import ADAPTERS, FLAGS, IMAGES, ROUTES, features_of
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse
from splitserve.router.core.errors import DeadlineError
from splitserve.router.core.settings import FleetSettings
from splitserve.router.pipeline.dispatch_request import DispatchRequest
from splitserve.router.pipeline.progress import ReplyProgress
from splitserve.router.routing.dispatcher import ReplicaState
from splitserve.router.routing.types import Decision, Lengths

# Workers that look full come last, so after this many refusals the rest would refuse too.
MOST_REFUSALS = 4
MAX_HOLD_SECONDS = 3600


class Available(NamedTuple):
    """The replicas that answer, at one moment."""

    weights: bytes = b""  # that the ready ones hold
    ready: Collection[ReplicaState] = ()
    reserves: Collection[ReplicaState] = ()  # they decode, but get no new requests
    is_updated: bool = False  # an admin chose those weights, so any request may go on under them
    is_held: bool = False  # the workers are paused, or about to have those weights


@dataclass(frozen=True, slots=True)
class Place:
    """Route it among the first `candidates` that will do. Then `on_placed` or `on_no_worker`."""


@dataclass(frozen=True, slots=True)
class Wait:
    """For the workers' next reports, at most this long. Then `on_wait_over`."""

    seconds: float


@dataclass(frozen=True, slots=True)
class Steer:
    dismissed: tuple[int, ...] = ()
    pause: bool = False


@dataclass(frozen=True, slots=True)
class EndAttempt:
    error: RequestError | None = None
    move: Literal["failover", "migration"] | None = None
    is_donor: bool = False  # the call stays open, and lends the request's state


@dataclass(frozen=True, slots=True)
class ReleaseDonor:
    """Close its call, which lets it exit."""


Action = Place | Wait | Steer | EndAttempt | ReleaseDonor | RequestError  # which is to be raised


class Failover:
    def __init__(self, request: DispatchRequest, settings: FleetSettings) -> None:
        self.actions = deque[Action]([Place()])
        self.progress = ReplyProgress(request)
        self._request = request
        self._settings = settings
        self._features = features_of(request.params)
        self._features |= {ADAPTERS} if request.namespace.adapter else set()
        self._features |= {IMAGES} if request.images else set()
        self._give_up_at: float | None = None
        self._held_since: float | None = None
        self._replica: ReplicaState | None = None  # of the attempt under way
        self._weights = b""  # of the latest attempt
        self._failures: dict[ReplicaState, RequestError] = {}
        self._donor: ReplicaState | None = None
        self._is_let_go = False  # the router has closed the call, and no worker has failed
        self._alarms = 0
        self._in_transit: set[int] = set()  # choices that have yet to show that they have arrived

    def namespace(self, available: Available) -> CacheNamespace:
        weights = self._weights if self._is_bound_elsewhere(available) else available.weights
        return replace(self._request.namespace, weights=weights)

    def candidates(self, available: Available) -> Iterator[tuple[Lengths, list[ReplicaState]]]:
        """Best first: those that give the same bits, any that are ready, and the last resorts."""
        progress, pools = self.progress, [self._ready(available)]
        if progress.has_begun:
            pools.insert(0, [r for r in pools[0] if r.profile.numerics == progress.numerics])
        if progress.is_resumed:
            reserves = filter(self._is_understood_by, available.reserves)
            is_outdated = available.is_updated and available.weights != self._weights
            place = 0 if is_outdated else len(pools)
            pools.insert(place, [r for r in reserves if r.profile.weights == self._weights])
        for lengths, pool in product(progress.wanted_lengths, pools):
            usable = [replica for replica in pool if replica not in self._failures]
            yield lengths, (punctual := [replica for replica in usable if not replica.is_late])
            if len(punctual) < len(usable):
                yield lengths, [r for r in usable if not r.is_late or r.profile.role == "decode"]

    def on_transcript(self, holder: ReplicaState, responses: list[DecodeResponse]) -> bool:
        """Whether they can stand for the reply's start. If so, `on_response` is to get them."""
        params, prompt = self._request.params, self._request.prompt
        tokens = sum(len(response.token_ids) for response in responses)
        lacks_logprobs = sum(len(response.logprobs) for response in responses) < tokens
        lacks_scores = sum(len(r.prompt_logprobs) for r in responses) < len(prompt) - 1
        if not tokens or (params.logprobs is not None and lacks_logprobs):
            return False
        if params.prompt_logprobs is not None and lacks_scores:
            return False
        self._weights = holder.profile.weights
        self.progress.next_call(holder.profile)
        self.progress.is_recalled = True
        return True

    def on_placed(
        self, replica: ReplicaState, decision: Decision, from_donor: bool
    ) -> DecodeRequest:
        """Returns the call to make."""
        self._replica, self._weights, self._is_let_go = replica, replica.profile.weights, False
        call = self.progress.next_call(replica.profile)
        if from_donor and self._donor is not None:
            if self._donor.name != replica.name:
                call.lender.address = self._donor.name
                call.lender.tokens = len(self._request.prompt) + call.sampling.max_tokens
            return call
        if decision.prefill is not None:
            call.prefill.address = decision.prefill.name
            call.prefill.always = self._settings.disagg == "always"
            # One that has already lost a worker gets no more chances to kill others.
            if decision.spare is not None and not self.progress.failovers:
                call.prefill.spare_address = decision.spare.name
        if (lender := decision.lender) is not None:
            call.lender.address, call.lender.tokens = lender.name, lender.hit.usable
        return call

    def on_no_worker(self, now: float, reason: RequestError, available: Available) -> None:
        deadline = self._request.deadline or inf
        if available.is_held and self._held_since is None:
            self._held_since = now
        if self._held_since is not None and available.is_held:
            self._give_up_at = self._held_since + MAX_HOLD_SECONDS
        elif self._give_up_at is None or self._held_since is not None:
            self._give_up_at, self._held_since = now + self._settings.failover_timeout, None
        if refusals := self._refusals():  # a worker was merely full, so the client should come back
            self.actions.append(refusals[0])
        elif (missing := self._missing_features(available)) and not self.progress.is_resumed:
            self.actions.append(_refusal_for_lack_of(missing))
        elif now >= deadline:
            self.actions.append(DeadlineError())
        elif now >= self._give_up_at:
            errors = [*self._failures.values(), reason]
            self.actions.append(UnavailableError(". ".join(map(str, errors[-2:]))))
        else:
            self.actions.append(Wait(min(self._give_up_at, deadline) - now))

    def on_wait_over(self, has_new_reports: bool) -> None:
        if has_new_reports:
            self._failures.clear()
        self.actions.append(Place())

    def on_response(self, response: DecodeResponse) -> bool:
        """Makes it what the client is to see, and says whether anything is left of it."""
        if self._donor is not None:
            self._hear_from_successor(response)
        if response.paused:
            self._migrate()
            return False
        is_news = self.progress.record(response)
        if self.progress.is_out_of_room:
            assert self._replica is not None
            error = f"{self._replica.profile.worker_id} has no room for the whole reply"
            self.on_call_failed(UnavailableError(error), was_accepted=True)
        return is_news

    def on_leaving(self, available: Available) -> None:
        """The worker would like to be rid of it, and goes on unless it is paused."""
        self._hear_from_successor(DecodeResponse())
        lengths = self.progress.wanted_lengths[0]
        ready = () if self._is_let_go else self._ready(available)
        if any(replica.profile.can_generate(lengths) for replica in ready):
            self.actions.append(Steer(pause=True))

    def lets_go(self, available: Available, is_alarm: bool) -> bool:
        """Whether to close the call, and go on elsewhere. An alarm may be false, so it must not
        change a bit, cost an attempt, or keep a request moving for ever.
        """
        if self._is_let_go or (is_alarm and self._alarms >= self._settings.max_failovers):
            return False
        lengths, numerics = self.progress.wanted_lengths[0], self.progress.numerics
        self._is_let_go = any(
            replica.profile.can_generate(lengths)
            and not replica.is_late
            and not (is_alarm and numerics not in (None, replica.profile.numerics))
            for replica in self._ready(available)
        )
        self._alarms += self._is_let_go and is_alarm
        return self._is_let_go

    def on_call_failed(self, error: RequestError, was_accepted: bool) -> None:
        assert self._replica is not None
        replica, self._replica = self._replica, None
        self._failures[replica] = error
        if self._is_let_go:
            self.progress.migrations += 1
            self._failures, self._give_up_at = {}, None
            self.actions += EndAttempt(move="migration"), Place()
        elif isinstance(error, RecalledError):
            self.progress.is_recalled |= self.progress.has_answered
            self._give_up_at = self._held_since = None
            self.actions += EndAttempt(), Place()
        elif isinstance(error, OverloadedError) or not was_accepted:
            is_last = len(self._refusals()) == MOST_REFUSALS
            self.actions += EndAttempt(error), error if is_last else Place()
        # Without a limit, a request that kills workers could take down the whole fleet.
        elif self.progress.failovers == self._settings.max_failovers:
            last = UnavailableError(f"{error}. That was one too many (--max-failovers)")
            self.actions += EndAttempt(error), last
        else:
            self.progress.failovers += 1
            # Those that were full take a resumed request.
            self._failures, self._give_up_at = {replica: error}, None
            self.actions += EndAttempt(error, "failover"), Place()

    def on_dismiss(self, choice: int) -> None:
        if self.progress.outputs.pop(choice, None) is not None and self._replica is not None:
            self.actions.append(Steer(dismissed=(choice,)))

    def _is_bound_elsewhere(self, available: Available) -> bool:
        """Once it has answered, it keeps to the same weights until an admin changes them."""
        is_bound = self.progress.has_answered and not available.is_updated
        return is_bound and available.weights != self._weights

    def _ready(self, available: Available) -> Collection[ReplicaState]:
        ready = () if self._is_bound_elsewhere(available) else available.ready
        return list(filter(self._is_understood_by, ready)) if self._features else ready

    def _is_understood_by(self, replica: ReplicaState) -> bool:
        needed = self._features if replica.profile.role == "decode" else self._features & {*FLAGS}
        return needed <= replica.profile.features

    def _missing_features(self, available: Available) -> str:
        """Nothing, unless there are decode workers and none of them will do."""
        known = (r.profile.features for r in available.ready if r.profile.role == "decode")
        missing = (" and ".join(sorted(self._features - features)) for features in known)
        return min(missing, key=len, default="")

    def _refusals(self) -> list[RequestError]:
        return [error for error in self._failures.values() if isinstance(error, OverloadedError)]

    def _migrate(self) -> None:
        self._release_donor()
        self.progress.migrations += 1
        self._donor, self._replica = self._replica, None
        self._in_transit = set(self.progress.outputs)
        self._failures, self._give_up_at = {}, None
        self.actions += EndAttempt(move="migration", is_donor=True), Place()

    def _hear_from_successor(self, response: DecodeResponse) -> None:
        if response.token_ids or response.finish_reason:
            self._in_transit.discard(response.choice)
        is_back = self._donor and self._replica and self._donor.name == self._replica.name
        if is_back or self._in_transit.isdisjoint(self.progress.outputs):
            self._release_donor()

    def _release_donor(self) -> None:
        if self._donor is not None:
            self._donor = None
            self.actions.append(ReleaseDonor())


def _refusal_for_lack_of(missing: str) -> RequestError:
    if ROUTES in missing:  # most models have no experts, so a retry would be in vain
        return InvalidRequestError(ROUTES, f"needs {FLAGS[ROUTES]}")
    why = "are too old" + "".join(f", or lack {f}" for n, f in FLAGS.items() if n in missing)
    return UnavailableError(f"{missing}: the decode workers {why}")
