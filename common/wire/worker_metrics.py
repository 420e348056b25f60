"""Replicas' reports as Prometheus metrics, so that a worker and a router export the same series.

Nothing is computed until a scrape, and the engine only adds to a few plain numbers.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from splitserve.protos.v1.worker_pb2 import ROLE_DECODE, CacheGroup, DescribeResponse, Role

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
VLLM_LABELS = "model_name", "engine"
VLLM_ENGINE = "0"  # a router's fleet, or a worker's replicas, count as one engine

Reports = dict[str, list[DescribeResponse]]  # by the model's name
_Read = Callable[[DescribeResponse], float]
_ReadEach = Callable[[DescribeResponse], Iterable[tuple[object, float]]]

_LABELS = "model", "role", "worker", "dp_rank"

_GAUGES: dict[str, tuple[str, _Read]] = {
    "requests_running": ("Requests that hold blocks.", lambda r: r.running),
    "requests_waiting": ("Requests that wait for blocks or a place.", lambda r: r.waiting),
    "queued_tokens": ("Prompt tokens that are yet to be computed.", lambda r: r.queued_tokens),
    "leases": ("Exports that a reader has not finished with.", lambda r: r.leases),
    "kv_blocks": ("The size of the KV pool.", lambda r: r.blocks_total),
    "kv_blocks_held": ("Blocks in use or in quarantine.", lambda r: r.blocks_held),
    "kv_blocks_cached": ("Blocks that only the prefix cache keeps.", lambda r: r.blocks_cached),
    "state_slots": ("Slots for recurrent state.", lambda r: r.state_slots_total),
    "state_slots_held": ("Slots in use or in quarantine.", lambda r: r.state_slots_held),
    "host_blocks": ("The size of the host tier.", lambda r: r.host_blocks_total),
    "host_blocks_used": ("Blocks of the host tier in use.", lambda r: r.host_blocks_used),
    "disk_cache_bytes": ("Of all the files in its disk cache.", lambda r: r.disk.used_bytes),
}
_COUNTERS: dict[str, tuple[str, _Read]] = {
    "steps": ("Steps run.", lambda r: r.steps),
    "step_seconds": ("Time with a step in flight.", lambda r: r.totals.step_seconds),
    "step_tokens": ("Tokens computed, drafts included.", lambda r: r.totals.step_tokens),
    "cache_query_tokens": ("Tokens looked up in the prefix cache.", lambda r: r.totals.looked_up),
    "cache_hit_tokens": ("Tokens found there.", lambda r: r.totals.found),
    "preemptions": ("Times that a request gave up its blocks.", lambda r: r.totals.preemptions),
    "rejections": ("Requests refused by a full queue.", lambda r: r.totals.rejections),
    "handoff_failures": ("Handoffs that were given up.", lambda r: r.totals.handoff_failures),
    "encoded_images": ("Images that its own tower encoded.", lambda r: r.totals.encoded_images),
    "checksum_mismatches": ("Reads that failed verification.", lambda r: r.checksum_mismatches),
    "disk_read_tokens": ("Prompt tokens read from the disk cache.", lambda r: r.disk.read_tokens),
    "disk_written_bytes": ("What it has written there.", lambda r: r.disk.written_bytes),
    "disk_failures": ("Reads and writes of it that failed.", lambda r: r.disk.failures),
}
_LABELLED_COUNTERS: dict[str, tuple[str, str, _ReadEach]] = {
    "draft_tokens": (
        "Drafted tokens that were checked, by their position in a draft, from 0.",
        "position",
        lambda r: enumerate(r.drafted_tokens),
    ),
    "draft_accepted_tokens": (
        "Drafted tokens that were kept.",
        "position",
        lambda r: enumerate(r.accepted_tokens),
    ),
    "transfer_bytes": (
        "KV and recurrent state read from other workers.",
        "transport",
        lambda r: r.totals.read_bytes.items(),
    ),
    "transfer_seconds": (
        "The time that those reads took.",
        "transport",
        lambda r: r.totals.read_seconds.items(),
    ),
}


def replica_metrics(reports: Reports) -> Iterator[Metric]:
    replicas = [
        (
            [
                model,
                Role.Name(report.role).removeprefix("ROLE_").lower(),
                report.id,
                str(report.dp_rank),
            ],
            report,
        )
        for model, own in reports.items()
        for report in own
    ]
    for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
        for name, (meaning, read) in table.items():
            family = kind(f"splitserve_worker_{name}", meaning, labels=_LABELS)
            for labels, report in replicas:
                family.add_metric(labels, read(report))
            yield family
    for name, (meaning, label, read_each) in _LABELLED_COUNTERS.items():
        counter = CounterMetricFamily(
            f"splitserve_worker_{name}", meaning, labels=[*_LABELS, label]
        )
        for labels, report in replicas:
            for key, value in read_each(report):
                counter.add_metric([*labels, str(key)], value)
        yield counter


def picker_metrics(reports: Reports) -> Iterator[Metric]:
    """What the Gateway API's endpoint picker reads, under vLLM's names: one series for a model."""
    waiting, running, usage = (
        GaugeMetricFamily(f"vllm:{name}", meaning, labels=VLLM_LABELS)
        for name, meaning in (
            ("num_requests_waiting", "Requests in a queue."),
            ("num_requests_running", "Requests being computed."),
            ("kv_cache_usage_perc", "The share of the KV blocks that is held, from 0 to 1."),
        )
    )
    cache = GaugeMetricFamily(
        "vllm:cache_config_info",
        "Always 1. Its labels give the size of the KV cache.",
        labels=[*VLLM_LABELS, "block_size", "num_gpu_blocks"],
    )
    for model, replicas in reports.items():
        labels = [model, VLLM_ENGINE]
        # A request on a prefill worker is on a decode worker too, and must count once.
        holders = [report for report in replicas if report.role == ROLE_DECODE] or replicas
        requests = sum(report.running + report.waiting for report in holders)
        queued = min(requests, sum(report.waiting for report in replicas))
        waiting.add_metric(labels, queued)
        running.add_metric(labels, requests - queued)
        usage.add_metric(labels, _usage(holders))
        if size := max((report.layout.block_size for report in holders), default=0):
            tokens = sum(report.blocks_total * report.layout.block_size for report in holders)
            cache.add_metric([*labels, str(size), str(tokens // size)], 1)
    yield from (waiting, running, usage, cache)


def _usage(replicas: list[DescribeResponse]) -> float:
    """Of all the blocks or of one cache group: whichever runs out first."""
    groups = zip(*(replica.groups for replica in replicas), strict=False)
    pools: list[Sequence[DescribeResponse | CacheGroup]] = [replicas, *groups]
    return max(
        sum(p.blocks_held for p in pool) / max(1, sum(p.blocks_total for p in pool))
        for pool in pools
    )


def exposition(metrics: Iterable[Metric]) -> bytes:
    return generate_latest(_Given(metrics))


@dataclass(frozen=True)
class _Given(Collector):
    metrics: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics
