"""Predicts, in seconds, what each part of a request would cost on a worker."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from splitserve.router.routing.types import Candidate, GroupProfile, Lengths, ReplicaProfile, Speed

# What it takes to open and confirm a lease, however little is read.
LEASE_SECONDS = 0.002
_UNMEASURED = Speed(prompt_tokens=1000, read_bytes=1e9)
# Small reads measure latency. Taken for bandwidth, they would rule out the reads that correct them.
_SLOWEST = Speed(prompt_tokens=1, read_bytes=125e6)
_TYPICAL_REPLY_TOKENS = 256
# Attending to this many tokens takes about as long as the rest of one token's arithmetic.
_CONTEXT_PER_TOKEN = 1000
# Loading an adapter may have to wait for a slot, and evicts another. It counts as such a prompt.
_TOKENS_PER_ADAPTER = 1024


def pooled_speeds(workers: Sequence[tuple[ReplicaProfile, Speed]]) -> list[Speed]:
    """Gives workers of one role and numerics class the median of their measurements.

    By its own figure, a worker that was slow once would get no work with which to correct it.
    """
    kinds: dict[tuple[str, str], list[Speed]] = defaultdict(list)
    for profile, speed in workers:
        kinds[profile.role, profile.numerics].append(speed)
    overall = _median([speed for _, speed in workers], _UNMEASURED)
    pooled = {kind: _median(speeds, overall) for kind, speeds in kinds.items()}
    return [pooled[profile.role, profile.numerics] for profile, _ in workers]


def _median(speeds: list[Speed], fallback: Speed) -> Speed:
    def of(field: int) -> float:
        measured = [speed[field] for speed in speeds if speed[field] > 0]
        return max(_SLOWEST[field], statistics.median(measured or [fallback[field]]))

    return Speed(of(0), of(1))


def prefill_time(worker: Candidate, tokens: int) -> float:
    return tokens / worker.speed.prompt_tokens


def adapter_time(worker: Candidate) -> float:
    return prefill_time(worker, _TOKENS_PER_ADAPTER * worker.lacks_adapter)


def queue_time(worker: Candidate) -> float:
    return prefill_time(worker, worker.load.queued_tokens)


def moved_bytes(groups: Sequence[GroupProfile], tokens: int, stored: int = 0) -> int:
    """To go on that many tokens further. Group 0 already has the first `stored` of them."""
    size = 0
    for retention, entry_bytes, _ in groups:
        lookback = retention.lookback
        size += entry_bytes * (tokens - stored if lookback is None else min(tokens, lookback))
    return size


def transfer_time(reader: Candidate, owner: Candidate, tokens: int, stored: int = 0) -> float:
    return moved_bytes(owner.profile.groups, tokens, stored) / reader.speed.read_bytes


def disk_time(worker: Candidate, tokens: int) -> float:
    speed = worker.disk_speed or _UNMEASURED.read_bytes
    return moved_bytes(worker.profile.groups, tokens) / speed


def step_time_of_one(speed: Speed, context: float) -> float:
    """What a request with that many tokens adds to each step of a decode worker."""
    return (1 + context / _CONTEXT_PER_TOKEN) / speed.prompt_tokens


def decode_slowdown(worker: Candidate, lengths: Lengths) -> float:
    """What a decode worker's other requests add to the steps of this one."""
    steps = min(lengths.max_tokens or _TYPICAL_REPLY_TOKENS, _TYPICAL_REPLY_TOKENS)
    others = worker.load.requests + worker.load.active_tokens / _CONTEXT_PER_TOKEN
    return others * prefill_time(worker, steps)
