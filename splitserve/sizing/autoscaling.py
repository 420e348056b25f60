"""`splitserve size --start-up`: the router's own `Scaler` sizes a simulated fleet as it runs.

As under the chart, its counts are read every 15 seconds, and a role loses at most a quarter of its
workers in a minute. A worker costs from when it is asked for until its last request has ended.
"""

import math
from collections import Counter
from dataclasses import dataclass
from functools import partial

from splitserve.common.config.settings import Role
from splitserve.load.latency import Summary
from splitserve.load.traces import Arrival
from splitserve.router.routing.costs import pooled_speeds
from splitserve.router.routing.scaling import Goals, Report, Scaler
from splitserve.router.routing.types import Speed
from splitserve.sizing.settings import SizeSettings
from splitserve.sizing.simulator import FleetPlan, Simulator, Worker

_READ_SECONDS = 15
_REMOVAL_SECONDS, _REMOVAL_SHARE = 60, 0.25


@dataclass(frozen=True, slots=True)
class Autoscaled:
    summary: Summary
    rank_seconds: float  # until the last request has come
    counts: list[tuple[int, int]]  # of prefill and decode workers, each time that they were set


def simulate_autoscaling(
    settings: SizeSettings, arrivals: list[Arrival], fleet: FleetPlan
) -> Autoscaled:
    """It starts as `fleet`."""
    simulator = Simulator(fleet, settings.rules)
    cluster = _Cluster(simulator, fleet, settings)
    for second in range(1, int(arrivals[-1].time) + 1):
        simulator.after(second, partial(cluster.tick, second))
    summary = Summary.of(simulator.run(arrivals), simulator.now or 1, settings)
    return Autoscaled(summary, cluster.rank_seconds, cluster.counts)


class _Cluster:
    def __init__(self, simulator: Simulator, fleet: FleetPlan, settings: SizeSettings) -> None:
        self.rank_seconds = 0
        self.counts = [(fleet.prefill.count, fleet.decode.count)]
        self._simulator = simulator
        self._settings = settings
        self._scaler = Scaler(Goals(settings.first_token_limit, settings.gap_limit))
        self._profiles = {"prefill": fleet.prefill.profile, "decode": fleet.decode.profile}
        self._starting = Counter[Role]()
        self._next_removal: dict[Role, float] = {}

    def tick(self, second: int) -> None:
        simulator = self._simulator
        for worker in list(simulator.workers.values()):
            if worker.replica not in simulator.replicas and not _has_work(worker):
                simulator.remove_worker(worker)
        workers = list(simulator.workers.values())
        self.rank_seconds += sum(worker.profile.ranks for worker in workers)
        self.rank_seconds += sum(self._profiles[r].ranks * n for r, n in self._starting.items())
        speeds = pooled_speeds([(w.replica.profile, Speed(w.rate.per_second)) for w in workers])
        self._scaler.observe(second, list(map(_report, workers, speeds)))
        ready = Counter(replica.profile.role for replica in simulator.replicas)
        is_split = bool(self.counts[0][0])
        advised = self._scaler.advise(second, ready["prefill"], ready["decode"], is_split)
        if second % _READ_SECONDS == 0:
            self.counts.append((self._set("prefill", advised[0]), self._set("decode", advised[1])))

    def _set(self, role: Role, count: int) -> int:
        simulator = self._simulator
        own = [replica for replica in simulator.replicas if replica.profile.role == role]
        may_remove = not self._starting[role] and simulator.now >= self._next_removal.get(role, 0)
        if count < len(own) and may_remove:
            self._next_removal[role] = simulator.now + _REMOVAL_SECONDS
            for _ in range(min(len(own) - count, math.ceil(_REMOVAL_SHARE * len(own)))):
                simulator.replicas.remove(own.pop())
        for _ in range(min(count, self._settings.max_workers) - len(own) - self._starting[role]):
            self._starting[role] += 1
            simulator.after(self._settings.start_up or 0, partial(self._start, role))
        return len(own) + self._starting[role]

    def _start(self, role: Role) -> None:
        self._starting[role] -= 1
        self._simulator.add_worker(role, self._profiles[role])


def _has_work(worker: Worker) -> bool:
    return bool(worker.replica.ours.requests or worker.scheduler.running or worker.is_busy)


def _report(worker: Worker, speed: Speed) -> Report:
    scheduler, totals = worker.scheduler, worker.scheduler.totals
    pool, size = scheduler.cache.pools[0], scheduler.config.block_size
    return Report(
        id=worker.replica.name,
        role=worker.replica.profile.role,
        speed=speed,
        places=scheduler.config.max_running,
        pool_tokens=pool.total * size,
        steps=totals.steps,
        step_seconds=totals.step_seconds,
        prompt_seconds=totals.prompt_seconds,
        queued_tokens=scheduler.queued_tokens,
        running=len(scheduler.running),
        generating=scheduler.generating,
        waiting=len(scheduler.waiting),
        active_tokens=pool.held * size,
    )
