"""Which of a model's ready workers get requests."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from splitserve.common.base.errors import HandoffError
from splitserve.common.sampling.params import Limits
from splitserve.common.wire.catalog import WEIGHTS, Catalog
from splitserve.common.wire.messages import limits_from_proto
from splitserve.router.fleet.replica import Replica
from splitserve.router.fleet.reports import handshake_of, speed_of
from splitserve.router.fleet.worker_process import WorkerProcess
from splitserve.router.pipeline.failover import Available
from splitserve.router.routing.costs import pooled_speeds
from splitserve.router.routing.dispatcher import ReplicaState


@dataclass(frozen=True, slots=True)
class WorkerRegistry:
    replicas: dict[ReplicaState, Replica] = field(default_factory=dict)  # all that answer
    available: Available = field(default_factory=Available)
    # Of the roomiest decode worker. None if there is no decode worker.
    limits: Limits | None = None
    # Why a ready worker gets no requests.
    left_out: dict[WorkerProcess, str] = field(default_factory=dict)

    @classmethod
    def of(cls, workers: list[WorkerProcess], catalog: Catalog) -> "WorkerRegistry":
        ready: dict[str, WorkerProcess] = {}
        left_out: dict[WorkerProcess, str] = {}
        wanted = catalog.weights.fingerprint if catalog.weights else b""
        for worker in workers:
            if worker.state != "ready" or not _is_in_line(worker, catalog):
                if problem := worker.info.disobeyed.get(WEIGHTS):
                    left_out[worker] = problem
                continue
            # As when a name has both an IPv4 and an IPv6 address.
            if (first := ready.setdefault(worker.info.id, worker)) is not worker:
                left_out[worker] = f"is the same process as {first.address}"
        replicas = _answering(workers)
        speeds = pooled_speeds([(s.profile, speed_of(r.info)) for s, r in replicas.items()])
        for state, speed in zip(replicas, speeds, strict=True):
            state.speed = speed
        awake = _answering(w for w in workers if w.role == "decode" and w.state != "suspended")
        is_paused = catalog.hold is not None
        if is_paused or (leader := _leader(list(ready.values()))) is None:
            live = (w for w in workers if w.role == "decode" and w.state in ("ready", "suspended"))
            held = [w for w in live if is_paused or w.info.obeyed < catalog.orders]
            reserves: Collection[ReplicaState] = () if is_paused else awake
            available = Available(wanted, (), reserves, bool(wanted), is_paused or bool(held))
            return cls(replicas, available, _roomiest(held), left_out)

        fingerprint = leader.info.model.fingerprint
        decoders = [w for w in ready.values() if w.role == "decode" and _holds(w, fingerprint)]
        for worker in ready.values():
            is_decoder = worker.role == "decode" and _holds(worker, fingerprint)
            if not is_decoder and (problem := _mismatch(worker, decoders)):
                left_out[worker] = problem
        in_use = _answering(worker for worker in ready.values() if worker not in left_out)
        reserves = [state for state in awake if state not in in_use]
        available = Available(fingerprint, in_use, reserves, fingerprint == wanted)
        return cls(replicas, available, _roomiest(decoders), left_out)


def _roomiest(workers: list[WorkerProcess]) -> Limits | None:
    limits = (limits_from_proto(worker.info.model) for worker in workers)
    return max(limits, key=lambda one: one.max_length, default=None)


def _answering(workers: Iterable[WorkerProcess]) -> dict[ReplicaState, Replica]:
    return {r.routing: r for worker in workers for r in worker.replicas if r.routing is not None}


def _holds(worker: WorkerProcess, fingerprint: bytes) -> bool:
    return worker.info.model.fingerprint == fingerprint


def _is_in_line(worker: WorkerProcess, catalog: Catalog) -> bool:
    if (weights := catalog.weights) is None or _holds(worker, weights.fingerprint):
        return True
    has_obeyed = worker.info.obeyed >= catalog.orders and WEIGHTS not in worker.info.disobeyed
    return weights.original and has_obeyed


def _leader(ready: list[WorkerProcess]) -> WorkerProcess | None:
    """The first decode worker with the weights that most decode, then prefill, workers have.

    One name must not answer from two models. The rule has no memory, so all routers agree.
    """
    votes = Counter((worker.role, worker.info.model.fingerprint) for worker in ready)

    def support(worker: WorkerProcess) -> tuple[int, int]:
        fingerprint = worker.info.model.fingerprint
        return votes["decode", fingerprint], votes["prefill", fingerprint]

    return max((w for w in ready if w.role == "decode"), key=support, default=None)


def _mismatch(worker: WorkerProcess, decoders: list[WorkerProcess]) -> str | None:
    """Why it can work with none of those decode workers."""
    ours, problem = handshake_of(worker.info), None
    for decoder in decoders:
        try:
            ours.agree(handshake_of(decoder.info))
        except HandoffError as error:
            problem = problem or f"cannot be paired with {decoder.address}, as {error}"
        else:
            return None
    if _holds(worker, decoders[0].info.model.fingerprint):
        return problem
    return f"{problem} Of different models under one name, that of the most decode workers serves."
