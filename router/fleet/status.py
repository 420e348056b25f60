"""What `/v1/workers` says of each worker."""

from functools import reduce
from operator import xor
from typing import Any

from splitserve.common.checkpoint.identity import version_of
from splitserve.common.telemetry.draft_counts import summed
from splitserve.router.fleet.cache_feed import CacheFeed
from splitserve.router.fleet.encoders import EncoderProcess
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.fleet.worker_process import WorkerProcess

_LAYOUT = ("tp", "pp", "dp", "ep", "block_size", "kv_dtype")
_COUNTS = (
    "running", "waiting", "blocks_total", "blocks_held", "leases", "queued_tokens",
    "state_slots_total", "state_slots_held", "checksum_mismatches", "steps",
    "host_blocks_total", "host_blocks_used", "blocks_cached",
)  # fmt: skip


def describe_worker(worker: WorkerProcess | EncoderProcess, fleet: Fleet) -> dict[str, Any]:
    info, layout, problem = worker.info, worker.info.layout, worker.problem
    reports, feeds = [info], []
    if isinstance(worker, WorkerProcess):
        reports = [replica.info for replica in worker.replicas]
        feeds = [r.cache_feed for r in worker.replicas if r.cache_feed is not None]
        problem = problem or fleet.registry.left_out.get(worker)
        if not problem and any(r.routing and r.routing.is_late for r in worker.replicas):
            problem = "is late"
    replicas = [{name: getattr(report, name) for name in _COUNTS} for report in reports]
    return {
        "id": info.id or None,
        "model": fleet.model.name,
        "role": worker.role,
        "address": worker.address,
        "pids": list(info.pids),
        "state": worker.state,
        "problem": problem,
        **{name: sum(replica[name] for replica in replicas) for name in _COUNTS},
        "encoded_images": sum(report.totals.encoded_images for report in reports),
        "drafted_tokens": summed(report.drafted_tokens for report in reports),
        "accepted_tokens": summed(report.accepted_tokens for report in reports),
        "fingerprint": info.model.fingerprint.hex() or None,
        "weight_version": version_of(info.model.fingerprint) or None,
        "numerics": info.numerics or None,
        "layout": {name: getattr(layout, name) for name in _LAYOUT} if layout.tp else None,
        "index": _describe_index(feeds) if feeds else None,
        "disk": _describe_disk(worker) if info.disk.id else None,
        "replicas": replicas,
    }


def _describe_disk(worker: WorkerProcess | EncoderProcess) -> dict[str, Any]:
    replicas = worker.replicas if isinstance(worker, WorkerProcess) else []
    indexed = next((r.routing.disk for r in replicas if r.routing), None)
    counts = "read_tokens", "written_bytes", "failures"
    return {
        "id": worker.info.disk.id,
        "used_bytes": worker.info.disk.used_bytes,
        "indexed_tokens": len(indexed.groups[0].hashes) * indexed.block_size if indexed else 0,
        **{name: sum(getattr(r.info.disk, name) for r in replicas) for name in counts},
    }


def _describe_index(feeds: list[CacheFeed]) -> dict[str, Any]:
    mirrors = [feed.mirror for feed in feeds]
    groups = [g for m in mirrors for g in zip(m.cache.retentions, m.cache.groups, strict=True)]
    return {
        "in_sync": all(feed.in_sync for feed in feeds),
        "blocks": sum(len(group.hashes) for retention, group in groups if retention.paged),
        "checkpoints": sum(len(group.hashes) for retention, group in groups if not retention.paged),
        "checksum": f"{reduce(xor, (group.checksum for _, group in groups), 0):016x}",
        "resyncs": sum(mirror.resyncs for mirror in mirrors),
        "dropped_events": sum(mirror.dropped_events for mirror in mirrors),
        "malformed_events": sum(mirror.malformed_events for mirror in mirrors),
    }
