"""How many tokens to draft for each sequence: whatever gives the most tokens a second.

It is all measured while serving, as a row's cost depends on the machine, the model and the batch.
"""

from collections import deque
from statistics import median, median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from splitserve.common.telemetry.rates import Rate

_LEAST_GAIN = 1.06  # less is lost in the error of the timings, and in recording new shapes of step
_STEPS_TO_PAY_OFF = 128  # for bringing a drafter up to date
_SAMPLES = 31
# The first step of a size also records its program, and passes of one size have several programs.
_FEWEST_STEPS, _FEWEST_PASSES = 2, 6
_FORGOTTEN_AFTER_STEPS = 1000
_SIGNIFICANT_BITS = 4
_RECENT_STEPS = 7
_KEPT_OF_UNIT = 0.99


class Candidate(NamedTuple):
    chance: float  # that a token is right if those before it are
    max_depth: int  # tokens that could be drafted
    backlog: int = 0  # tokens that the drafter would have to prefill first
    left: int = _STEPS_TO_PAY_OFF  # tokens that the sequence may still generate


class _Timings:
    """Seconds by size. Sizes that have not been seen look cheap, so that they get tried."""

    def __init__(self, fewest_samples: int) -> None:
        self._fewest_samples = fewest_samples
        self._samples: dict[int, deque[float]] = {}
        self._last_seen: dict[int, int] = {}
        self.known: dict[int, float] = {}

    @staticmethod
    def bucket(size: int) -> int:
        dropped = max(0, size.bit_length() - _SIGNIFICANT_BITS)
        return size >> dropped << dropped

    def add(self, size: int, seconds: float, now: int) -> None:
        samples = self._samples.setdefault(bucket := self.bucket(size), deque(maxlen=_SAMPLES))
        samples.append(seconds)
        self._last_seen[bucket] = now
        if len(samples) >= self._fewest_samples:
            self.known[bucket] = median_low(samples)

    def settled(self, size: int) -> float | None:
        bucket = self.bucket(size)
        return self.known[bucket] if len(self._samples.get(bucket, ())) == _SAMPLES else None

    def forget_before(self, step: int) -> None:
        for bucket in [bucket for bucket, seen in self._last_seen.items() if seen < step]:
            del self._samples[bucket], self._last_seen[bucket]
            self.known.pop(bucket, None)

    def at(self, sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        if not self.known:
            return np.zeros(len(sizes))
        known, seconds = zip(*sorted(self.known.items()), strict=True)
        # A row costs more the more there are, so the mean slope so far errs on the cheap side.
        slope = max(0, seconds[-1] - seconds[0]) / max(1, known[-1] - known[0])
        estimate: NDArray[np.float64] = np.interp(sizes, known, seconds)
        estimate *= np.minimum(sizes / known[0], 1) ** 0.5
        estimate += slope * np.maximum(sizes - known[-1], 0)
        return estimate


class DepthPolicy:
    def __init__(self) -> None:
        self._steps = _Timings(_FEWEST_STEPS)  # by rows
        self._passes = _Timings(_FEWEST_PASSES)  # of the drafter, by sequences
        self._prefill_rate = Rate()  # the drafter's, in tokens
        # Timings are kept in this unit, so that old and new compare when the machine slows down.
        self._unit = 1.0
        self._slowdowns = deque([1.0] * _RECENT_STEPS, _RECENT_STEPS)
        self._now = 0

    def record_step(self, rows: int, seconds: float) -> None:
        """Of one that computed no prompt."""
        if expected := self._steps.settled(rows):
            self._slowdowns.append(seconds / expected)
            # The unit and the timings are each measured in the other, so it is drawn towards 1.
            self._unit = median(self._slowdowns) ** _KEPT_OF_UNIT
        self._now += 1
        self._steps.add(rows, seconds / self._unit, self._now)
        for timings in (self._steps, self._passes):
            timings.forget_before(self._now - _FORGOTTEN_AFTER_STEPS)

    def record_pass(self, sequences: int, seconds: float) -> None:
        self._passes.add(sequences, seconds / self._unit, self._now)

    def record_prefill(self, tokens: int, seconds: float) -> None:
        self._prefill_rate.add(tokens, seconds)

    def choose(self, candidates: list[Candidate], budget: int) -> list[int]:
        """One for each sequence of the next step. The depths add up to `budget` at most."""
        count = len(candidates)
        if not (self._steps.known and any(candidate.max_depth for candidate in candidates)):
            return [0] * count
        chances, deepest, backlogs, left = map(np.array, zip(*candidates, strict=True))
        # Every token that could be drafted, the likeliest to be kept first.
        owners, places = np.nonzero(np.arange(deepest.max()) < deepest[:, None])
        worth = chances[owners] ** (places + 1)
        reach = max(2 * max(self._steps.known) + 1 - count, 1)  # a bad size must not cost much
        order = np.argsort(-worth, kind="stable")[: min(budget, reach)]
        owners, places, worth = owners[order], places[order], worth[order]

        seconds = self._steps.at(count + np.arange(len(order) + 1))
        drafting = np.cumsum(places == 0)
        seconds[1:] += (np.maximum.accumulate(places) + 1) * self._passes.at(drafting)
        if speed := self._prefill_rate.per_second * self._unit:
            instalments = backlogs / np.clip(left, 1, _STEPS_TO_PAY_OFF)
            seconds[1:] += np.cumsum(instalments[owners] * (places == 0)) / speed
        rates = np.cumsum([count, *worth]) / seconds
        rates[0] *= _LEAST_GAIN
        depths: list[int] = np.bincount(owners[: rates.argmax()], minlength=count).tolist()
        return depths
