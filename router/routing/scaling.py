"""How many workers of each role the load needs. It does no I/O and reads no clock.

It goes by the workers' reports, which count every router's requests, so all routers agree.

- Prompts: the seconds of work that lately arrived are replayed through queues of different speeds.
  The slowest that would have kept nearly all waits short is what is needed.
- Replies: the cost model, fitted to the steps that were measured, says how far a batch can grow
  within the gap limit. The tokens now generated each second then need so many such batches.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from splitserve.common.config.settings import Role
from splitserve.router.routing import costs
from splitserve.router.routing.types import Speed

_MEMORY_SECONDS = 120  # of load that a count must suit
_LEVEL_SECONDS, _LEVEL_WAITS = 30, 5  # of load that give its level: the longer of the two
_START_UP_SECONDS = 60
_RISE = 1.2  # of the prompts' work, that a fleet must take until new workers have started
_SETTLING_SECONDS = 60  # for which a lower count must have been enough
_RECENT_SECONDS = 5  # of load that roles are switched by, as that takes no start-up
_BETWEEN_SWITCHES_SECONDS = 10
_SWITCH_GAIN = 1.25
_GOOD_SHARE = 0.95  # of the prompts' work, and of the moments
_WAIT_SHARE = 0.4  # of the first token's limit. The rest is for the prompt itself
_UNLIMITED_WAIT_SECONDS = 10
_STEP_SHARE = 0.85  # of the gap limit, for the mean step
_SHORTEST_STEP_SECONDS = 1e-6
_BUSIEST = 0.95  # of a prefill worker's time
_FULLEST = 0.9  # of a decode worker's places or blocks
# It takes so many reports, of batches that differ by so much, to show what a request costs.
_FEWEST_POINTS, _LEAST_SPREAD = 30, 0.05


@dataclass(frozen=True, slots=True)
class Goals:
    first_token: float | None = None
    gap: float | None = None


class Report(NamedTuple):
    """Of one replica."""

    id: object  # that lasts as long as its counters
    role: Role
    speed: Speed
    places: int
    pool_tokens: int
    # Since it started:
    steps: int
    step_seconds: float
    prompt_seconds: float
    # Now:
    queued_tokens: int
    running: int
    generating: int
    waiting: int
    active_tokens: int

    @property
    def context(self) -> float:
        return self.active_tokens / max(1, self.running)


class Need(NamedTuple):
    """In replicas."""

    prompts: float
    replies: float


class _Moment(NamedTuple):
    at: float
    seconds: float
    prompt_work: float  # that arrived in those seconds
    backlog: float
    decoders: float


class _StepFit:
    """Least squares of decode steps' times against the cost model's. Old steps fade.

    The model alone can be far off, as it knows only how fast prompts are computed.
    """

    def __init__(self) -> None:
        self._sums = np.zeros((3, 3))

    def add(self, modelled: float, measured: float) -> None:
        self._sums += np.outer(point := (1, modelled, measured), point)

    def fade(self, seconds: float) -> None:
        self._sums *= math.exp(-seconds / _MEMORY_SECONDS)

    def slope(self) -> float:
        (count, x, y), (_, xx, xy) = self._sums[:2].tolist()
        variance, covariance = count * xx - x * x, count * xy - x * y
        is_shown = count >= _FEWEST_POINTS and variance > (_LEAST_SPREAD * x) ** 2
        return covariance / variance if is_shown and covariance > 0 else 1


class Scaler:
    def __init__(self, goals: Goals) -> None:
        self._goals = goals
        self._wait = (
            _WAIT_SHARE * goals.first_token if goals.first_token else _UNLIMITED_WAIT_SECONDS
        )
        self._reports: dict[object, Report] = {}
        self._moments = deque[_Moment]()
        self._advised = deque[tuple[float, int, int]]()
        self._at: float | None = None
        self._backlog = 0.0
        self._fit = _StepFit()
        self._switched_at = -math.inf

    def observe(self, now: float, reports: Sequence[Report]) -> None:
        """About once a second, with the replicas that are leaving too."""
        pairs = [(self._reports.get(report.id, report), report) for report in reports]
        # Requests that queue for prefill hold decode's places, so more then queue out of its sight.
        queued = sum(report.waiting for report in reports if report.role == "prefill")
        decoding = [report for report in reports if report.role == "decode"]
        stalled = min(1, queued / max(1, sum(report.running for report in decoding)))
        backlog = sum(report.queued_tokens / report.speed.prompt_tokens for report in reports)
        backlog += stalled * sum(r.waiting * r.context / r.speed.prompt_tokens for r in decoding)
        if self._at is not None and now > self._at:
            self._fit.fade(now - self._at)
            done = sum(new.prompt_seconds - old.prompt_seconds for old, new in pairs)
            decoders = sum(self._decoders(*p, stalled) for p in pairs if p[1].role == "decode")
            work = done + backlog - self._backlog
            self._moments.append(_Moment(now, now - self._at, work, backlog, decoders))
        while self._moments and self._moments[0].at < now - _MEMORY_SECONDS:
            self._moments.popleft()
        self._reports = {report.id: report for report in reports}
        self._at, self._backlog = now, backlog

    def advise(self, now: float, prefills: int, decodes: int, is_split: bool) -> tuple[int, int]:
        """The counts to have in place of those. They rise at once, and fall only in time."""
        # A router that has just started has not seen enough to shrink a fleet.
        if not self._advised:
            self._advised.append((now + _MEMORY_SECONDS - _SETTLING_SECONDS, prefills, decodes))
        prompts, replies = self.need(_MEMORY_SECONDS)
        counts = (prompts, replies) if is_split else (0, prompts + replies)
        self._advised.append(
            (now, max(int(is_split), math.ceil(counts[0])), max(1, math.ceil(counts[1])))
        )
        kept = [one for one in self._advised if one[0] >= now - _SETTLING_SECONDS]
        self._advised = deque(kept)
        return max(one[1] for one in kept), max(one[2] for one in kept)

    def would_gain(self, now: float, prefills: int, decodes: int, moved: int) -> bool:
        """For a fixed total: whether so many decode replicas, or minus so many, should switch."""
        prompts, replies = self.need(_RECENT_SECONDS)

        def strain(count: int) -> float:
            counts = prefills + count * moved, decodes - count * moved
            return max(prompts / counts[0], replies / counts[1]) if min(counts) > 0 else math.inf

        # In a large fleet, one switch gains little, and is worth it as one of several.
        best = min(map(strain, range(1, 1 + prefills + decodes)))
        is_worth_it = strain(0) > max(1, _SWITCH_GAIN * best, strain(1))
        return is_worth_it and now >= self._switched_at + _BETWEEN_SWITCHES_SECONDS

    def note_switch(self, now: float) -> None:
        """By whichever router or admin."""
        self._switched_at = now

    def need(self, seconds: float) -> Need:
        """For the load of the last so many seconds."""
        moments = [m for m in self._moments if m.at > self._moments[-1].at - seconds]
        if not moments:
            return Need(0, 0)
        # A short span shows a rise soon. Where requests may wait longer, it would only show noise.
        span = min(seconds, max(_LEVEL_SECONDS, _LEVEL_WAITS * self._wait))
        latest = [m for m in moments if m.at > moments[-1].at - span]
        observed = sum(m.seconds for m in latest)
        level = sum(m.prompt_work for m in latest) / max(observed, min(span, _LEVEL_SECONDS))
        to_do = _RISE * level * _START_UP_SECONDS + moments[-1].backlog
        low = max(0, level / _BUSIEST, to_do / (_START_UP_SECONDS + self._wait))
        high = max(low, *(m.prompt_work / m.seconds for m in moments))
        while high - low > 0.01 * high:
            middle = (low + high) / 2
            low, high = (low, middle) if self._suffices(middle, moments) else (middle, high)
        decoders = sorted(m.decoders for m in moments)
        return Need(high, decoders[int(_GOOD_SHARE * (len(decoders) - 1))])

    def _suffices(self, replicas: float, moments: list[_Moment]) -> bool:
        queued = late = total = 0.0
        for moment in moments:
            queued = max(0, queued + moment.prompt_work - replicas * moment.seconds)
            total += (work := max(0, moment.prompt_work))
            late += work * (queued > replicas * self._wait)
        return late <= (1 - _GOOD_SHARE) * total

    def _decoders(self, old: Report, new: Report, stalled: float) -> float:
        """How many replicas its requests need. The stalled share of its queue waits for prefill."""
        most = _FULLEST * min(new.places, new.pool_tokens / max(1, new.context))
        with_waiting = 1 + (1 - stalled) * new.waiting / max(1, new.running)
        in_prefill = max(0, new.running - new.generating) / most
        if (steps := new.steps - old.steps) <= 0 or not new.generating:
            return with_waiting * (in_prefill + new.generating / most)
        seconds = new.step_seconds - old.step_seconds - (new.prompt_seconds - old.prompt_seconds)
        step = max(seconds / steps, _SHORTEST_STEP_SECONDS)
        modelled = costs.step_time_of_one(new.speed, new.context)
        self._fit.add(modelled * new.generating, step)
        each = min(modelled * self._fit.slope(), step / (new.generating + 1))
        alone = step - each * new.generating
        if self._goals.gap:
            # If no batch is within the limit, more workers cannot help beyond a point.
            most = min(most, max(_STEP_SHARE * self._goals.gap - alone, alone / 4, each) / each)
        return with_waiting * (in_prefill + new.generating / step * (alone + each * most) / most)
