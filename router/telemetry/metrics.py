"""The router's Prometheus metrics of requests."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import Metric

STAGES = "prepare", "dispatch", "decode_wait", "queue", "prefill", "transfer"
OUTCOMES = "ok", "cancelled", "rejected", "timeout", "failed"
REJECTIONS = "invalid", "unknown_model", "rate_limited", "overloaded", "unavailable"

_SECONDS = (
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640,
)  # fmt: skip
_GAPS = (
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1,
    2.5, 10,
)  # fmt: skip
# Two of our histograms are exported under vLLM's names too, so they also have its buckets.
VLLM_FIRST_TOKEN = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)  # fmt: skip
VLLM_GAPS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)  # fmt: skip


def without_creation_times(registry: CollectorRegistry) -> Iterator[Metric]:
    """In the text format each would be a gauge of its own."""
    for family in registry.collect():
        family.samples = [s for s in family.samples if not s.name.endswith("_created")]
        yield family


class RouterMetrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.open = Gauge(
            "splitserve_requests_open", "Requests under way.", ["model"], registry=self._registry
        )
        self.requests = self._counter("requests", "Requests that have ended.", "outcome")
        self.rejections = self._counter("rejections", "Requests that were refused.", "reason")
        self.failovers = self._counter("failovers", "Times that a request lost its decode worker.")
        self.migrations = self._counter(
            "migrations", "Moves off a worker that was leaving or late."
        )
        self.resumes = self._counter("resumes", "Streams that a client took up again.")
        self._requests_by_tenant = self._counter(
            "tenant_requests", "A tenant's requests that have ended.", "tenant", "outcome"
        )
        self._tokens_by_tenant = self._counter("tenant_tokens", "Their tokens.", "tenant", "kind")
        self.prompt_tokens = self._counter("prompt_tokens", "Of the prompts that were completed.")
        self.cached_tokens = self._counter("cached_tokens", "Those that no worker had to compute.")
        self.next_turn_tokens = self._counter("next_turn_tokens", "Computed ahead of a next turn.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens sent to clients.")
        self.first_token = self._histogram(
            "time_to_first_token",
            "From the receipt of a request to its first token.",
            _SECONDS + VLLM_FIRST_TOKEN,
        )
        self.stages = self._histogram(
            "first_token_stage", "The parts that add up to that time.", _SECONDS, "stage"
        )
        self.gaps = self._histogram(
            "inter_token_latency", "Between two deliveries of a choice's tokens.", _GAPS + VLLM_GAPS
        )
        self.durations = self._histogram(
            "request_duration", "From the receipt to the last token.", _SECONDS
        )

    def count_usage(self, tenant: str, model: str, outcome: str, tokens: dict[str, int]) -> None:
        self._requests_by_tenant.labels(model, tenant, outcome).inc()
        for kind, count in tokens.items() if model else ():
            self._tokens_by_tenant.labels(model, tenant, kind).inc(count)

    def collect(self) -> Iterator[Metric]:
        return without_creation_times(self._registry)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"splitserve_{name}", meaning, ["model", *labels], registry=self._registry)

    def _histogram(
        self, name: str, meaning: str, buckets: tuple[float, ...], *labels: str
    ) -> Histogram:
        return Histogram(
            f"splitserve_{name}_seconds",
            meaning,
            ["model", *labels],
            registry=self._registry,
            buckets=sorted(set(buckets)),
        )


class OutcomeCounters:
    """Each series starts at 0, or `rate` would miss its first event."""

    def __init__(self, metrics: RouterMetrics, model: str) -> None:
        self.requests = {name: metrics.requests.labels(model, name) for name in OUTCOMES}
        self.rejections = {name: metrics.rejections.labels(model, name) for name in REJECTIONS}


class ModelMetrics:
    """With the labels looked up once, and not for every token."""

    def __init__(self, metrics: RouterMetrics, model: str) -> None:
        self.open = metrics.open.labels(model)
        self.moves = {
            "failover": metrics.failovers.labels(model),
            "migration": metrics.migrations.labels(model),
        }
        self.resumes = metrics.resumes.labels(model)
        self.prompt_tokens = metrics.prompt_tokens.labels(model)
        self.cached_tokens = metrics.cached_tokens.labels(model)
        self.next_turn_tokens = metrics.next_turn_tokens.labels(model)
        self.generated_tokens = metrics.generated_tokens.labels(model)
        self.first_token = metrics.first_token.labels(model)
        self.stages = {stage: metrics.stages.labels(model, stage) for stage in STAGES}
        self.gaps = metrics.gaps.labels(model)
        self.durations = metrics.durations.labels(model)
