"""What clients saw, summed up. A request that failed counts in no latency and in no throughput."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from splitserve.load.settings import LoadSettings

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99}
LATENCIES = {
    "first_token": "Time to first token",
    "gap": "Gap between tokens",
    "per_token": "Time per later token",
    "total": "Whole request",
}


@dataclass(slots=True)
class Observation:
    """Of one request. Times are seconds after the start of the run."""

    due: float
    prompt_tokens: int
    output_tokens: int = 0
    times: list[float] = field(default_factory=list)  # of each message that brought tokens
    error: str | None = None

    def latencies(self) -> dict[str, list[float]]:
        first, last, later = self.times[0], self.times[-1], self.output_tokens - 1
        return {
            "first_token": [first - self.due],
            "gap": [after - before for before, after in pairwise(self.times)],
            "per_token": [(last - first) / later] if later else [],
            "total": [last - self.due],
        }

    def is_good(self, limits: LoadSettings) -> bool:
        if self.error is not None:
            return False
        if limits.first_token_limit and self.times[0] - self.due > limits.first_token_limit:
            return False
        if not limits.gap_limit or len(self.times) < 2:
            return True
        return bool(np.percentile(np.diff(self.times), 99) <= limits.gap_limit)


@dataclass(frozen=True, slots=True)
class Summary:
    requests: int
    failures: dict[str, int]  # by reason
    good: int
    seconds: float
    requests_per_second: float
    output_tokens_per_second: float
    goodput: float  # good requests a second
    latencies: dict[str, dict[str, float]]  # seconds, by kind and then by statistic

    @classmethod
    def of(cls, observations: list[Observation], seconds: float, limits: LoadSettings) -> "Summary":
        served = [one for one in observations if one.error is None]
        good = sum(one.is_good(limits) for one in served)
        return cls(
            requests=len(observations),
            failures=dict(Counter(o.error for o in observations if o.error).most_common()),
            good=good,
            seconds=seconds,
            requests_per_second=len(served) / seconds,
            output_tokens_per_second=sum(one.output_tokens for one in served) / seconds,
            goodput=good / seconds,
            latencies={kind: _statistics(v) for kind, v in pooled(observations).items() if v},
        )


def pooled(observations: list[Observation]) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {kind: [] for kind in LATENCIES}
    for observation in observations:
        for kind, own in observation.latencies().items() if observation.error is None else ():
            values[kind] += own
    return values


def _statistics(values: list[float]) -> dict[str, float]:
    percentiles = np.percentile(values, list(PERCENTILES.values())).tolist()
    return {"mean": float(np.mean(values)), **dict(zip(PERCENTILES, percentiles, strict=True))}
