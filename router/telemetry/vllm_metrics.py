"""Requests under vLLM's metric names, labels and buckets, for its dashboards and autoscalers.

To keep a token's path short, each is counted when a request ends, or is one of ours renamed.
"""

import math
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import Metric

from splitserve.common.telemetry.draft_counts import summed
from splitserve.common.wire.worker_metrics import VLLM_ENGINE, VLLM_LABELS
from splitserve.router.telemetry.activity import RequestSummary
from splitserve.router.telemetry.metrics import VLLM_FIRST_TOKEN, VLLM_GAPS, without_creation_times
from splitserve.router.telemetry.timeline import Timeline

_SECONDS = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)  # fmt: skip
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))
_FINISH_REASONS = "stop", "length", "abort", "error"

# From our name, to vLLM's and its buckets, which are among ours.
_RENAMED = {
    "splitserve_generated_tokens": ("generation_tokens", ()),
    "splitserve_time_to_first_token_seconds": ("time_to_first_token_seconds", VLLM_FIRST_TOKEN),
    "splitserve_inter_token_latency_seconds": ("inter_token_latency_seconds", VLLM_GAPS),
}
_COUNTERS = {
    "prompt_tokens": "Tokens of the prompts that were answered.",
    "prompt_tokens_cached": "Those that no worker had to compute.",
    "prefix_cache_queries": "Prompt tokens that were looked up in the fleet's caches.",
    "prefix_cache_hits": "Those that were found.",
    "num_preemptions": "Times that a request gave up its blocks.",
    "spec_decode_num_drafts": "Drafts that were checked.",
    "spec_decode_num_draft_tokens": "Their tokens.",
    "spec_decode_num_accepted_tokens": "Those that were kept.",
}
_HISTOGRAMS = {
    "e2e_request_latency_seconds": ("From the receipt to the last token.", _SECONDS),
    "request_queue_time_seconds": ("In the workers' queues, before the first token.", _SECONDS),
    "request_prefill_time_seconds": ("Computing the prompt and handing it off.", _SECONDS),
    "request_decode_time_seconds": ("From the first token to the last.", _SECONDS),
    "request_inference_time_seconds": ("Prefill and decode together.", _SECONDS),
    "request_time_per_output_token_seconds": ("A request's mean gap between tokens.", VLLM_GAPS),
    "request_prompt_tokens": ("The length of a request's prompt.", _TOKENS),
    "request_prefill_kv_computed_tokens": ("The part of it that was computed.", _TOKENS),
    "request_generation_tokens": ("The tokens that a request generated.", _TOKENS),
    "request_max_num_generation_tokens": ("The length of its longest choice.", _TOKENS),
    "request_params_n": ("The number of its choices.", (1, 2, 5, 10, 20)),
}


class VllmMetrics:
    def __init__(self, models: Iterable[str]) -> None:
        self._registry = CollectorRegistry()
        self._counters = {name: self._counter(name, meaning) for name, meaning in _COUNTERS.items()}
        self._histograms = {
            name: Histogram(f"vllm:{name}", what, VLLM_LABELS, registry=self._registry, buckets=at)
            for name, (what, at) in _HISTOGRAMS.items()
        }
        self._ended = self._counter("request_success", "Choices that ended.", "finished_reason")
        self._accepted = self._counter(
            "spec_decode_num_accepted_tokens_per_pos", "By position in a draft.", "position"
        )
        for model in models:  # each series starts at 0, or `rate` would miss its first event
            for family in (*self._counters.values(), *self._histograms.values()):
                family.labels(model, VLLM_ENGINE)
            for reason in _FINISH_REASONS:
                self._ended.labels(model, VLLM_ENGINE, reason)

    def count(self, timeline: Timeline, request: RequestSummary) -> None:
        """One that has ended, and was not refused."""
        labels, routes = (request.model, VLLM_ENGINE), timeline.routes.values()
        for reason in timeline.finish_reasons:
            self._ended.labels(*labels, "length" if reason == "length" else "stop").inc()
        if request.outcome != "ok":
            self._ended.labels(*labels, "error" if request.outcome == "failed" else "abort").inc()
        if timeline.first_token is None:
            return
        accepted = summed([route.accepted_tokens for route in routes])
        for position, count in enumerate(accepted):
            self._accepted.labels(*labels, str(position)).inc(count)
        counts = {
            "prompt_tokens": request.prompt_tokens,
            "prompt_tokens_cached": request.cached_tokens,
            "prefix_cache_queries": request.prompt_tokens,
            "prefix_cache_hits": request.cached_tokens,
            "num_preemptions": sum(route.preemptions for route in routes),
            "spec_decode_num_drafts": sum(sum(route.drafted_tokens[:1]) for route in routes),
            "spec_decode_num_draft_tokens": sum(sum(route.drafted_tokens) for route in routes),
            "spec_decode_num_accepted_tokens": sum(accepted),
        }
        for name, count in counts.items():
            self._counters[name].labels(*labels).inc(count)
        if request.outcome == "ok":
            for name, value in _observations(timeline, request, timeline.first_token).items():
                self._histograms[name].labels(*labels).observe(value)

    def collect(self, ours: Iterable[Metric]) -> Iterator[Metric]:
        yield from without_creation_times(self._registry)
        yield from (_renamed(family) for family in ours if family.name in _RENAMED)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"vllm:{name}", meaning, [*VLLM_LABELS, *labels], registry=self._registry)


def _observations(timeline: Timeline, request: RequestSummary, first: float) -> dict[str, float]:
    stages, total = timeline.stages, request.total_ms / 1000
    prefill, decode = stages["prefill"] + stages["transfer"], max(0, total - first)
    longest = max(timeline.generated.values(), default=0)
    observations = {
        "e2e_request_latency_seconds": total,
        "request_queue_time_seconds": stages["decode_wait"] + stages["queue"],
        "request_prefill_time_seconds": prefill,
        "request_decode_time_seconds": decode,
        "request_inference_time_seconds": prefill + decode,
        "request_prompt_tokens": request.prompt_tokens,
        "request_prefill_kv_computed_tokens": request.prompt_tokens - request.cached_tokens,
        "request_generation_tokens": request.completion_tokens,
        "request_max_num_generation_tokens": longest,
        "request_params_n": len(timeline.finish_reasons),
    }
    if longest > 1:
        observations["request_time_per_output_token_seconds"] = decode / (longest - 1)
    return observations


def _renamed(ours: Metric) -> Metric:
    """Buckets count all below them, so any of them can be left out."""
    name, buckets = _RENAMED[ours.name]
    family = Metric(f"vllm:{name}", ours.documentation, ours.type)
    for sample in ours.samples:
        labels = dict(sample.labels)
        labels |= zip(VLLM_LABELS, (labels.pop("model"), VLLM_ENGINE), strict=True)
        if float(labels.get("le", math.inf)) in (*buckets, math.inf):
            family.add_sample(sample.name.replace(ours.name, family.name), labels, sample.value)
    return family
