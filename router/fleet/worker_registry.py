"""Which of a model's ready workers get requests."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from splitserve.common.base.errors import HandoffError
from splitserve.common.sampling.params import Limits
from splitserve.common.wire.messages import limits_from_proto
from splitserve.router.fleet.reports import credentials_of, speed_of
from splitserve.router.fleet.workers import RemoteWorker
from splitserve.router.routing.costs import pooled_speeds
from splitserve.router.routing.dispatcher import ReplicaState


@dataclass(frozen=True, slots=True)
class WorkerRegistry:
    replicas: dict[ReplicaState, RemoteWorker] = field(default_factory=dict)
    fingerprint: bytes = b""
    # Of the roomiest decode worker. None if there is no decode worker.
    limits: Limits | None = None
    # Why a ready worker gets no requests.
    left_out: dict[RemoteWorker, str] = field(default_factory=dict)

    # Decode workers that answer and get no new requests, by the weights that they hold.
    reserves: dict[bytes, dict[ReplicaState, RemoteWorker]] = field(default_factory=dict)

    def last_resorts(self, fingerprint: bytes) -> dict[ReplicaState, RemoteWorker]:
        return self.reserves.get(fingerprint, {})

    @classmethod
    def of(cls, workers: list[RemoteWorker]) -> "WorkerRegistry":
        ready: dict[str, RemoteWorker] = {}
        left_out = {}
        for worker in workers:
            if worker.state != "ready":
                continue
            # As when a name has both an IPv4 and an IPv6 address.
            if (first := ready.setdefault(worker.info.id, worker)) is not worker:
                left_out[worker] = f"is the same process as {first.address}"
        _pool_speeds(workers)
        if (leader := _leader(list(ready.values()))) is None:
            return cls(reserves=_reserves(workers, {}))

        fingerprint = leader.info.model.fingerprint
        decoders = [w for w in ready.values() if w.role == "decode" and _holds(w, fingerprint)]
        for worker in ready.values():
            if worker not in decoders and (problem := _mismatch(worker, decoders)):
                left_out[worker] = problem
        replicas = _members(worker for worker in ready.values() if worker not in left_out)
        limits = (limits_from_proto(worker.info.model) for worker in decoders)
        roomiest = max(limits, key=lambda one: one.max_length)
        return cls(replicas, fingerprint, roomiest, left_out, _reserves(workers, replicas))


def _members(workers: Iterable[RemoteWorker]) -> dict[ReplicaState, RemoteWorker]:
    replicas = (replica for worker in workers for replica in worker.replicas)
    return {replica.member: replica for replica in replicas if replica.member is not None}


def _pool_speeds(workers: list[RemoteWorker]) -> None:
    replicas = _members(workers)
    speeds = pooled_speeds([(m.profile, speed_of(r.info)) for m, r in replicas.items()])
    for member, speed in zip(replicas, speeds, strict=True):
        member.speed = speed


def _reserves(
    workers: list[RemoteWorker], in_use: dict[ReplicaState, RemoteWorker]
) -> dict[bytes, dict[ReplicaState, RemoteWorker]]:
    reserves: dict[bytes, dict[ReplicaState, RemoteWorker]] = {}
    awake = (w for w in workers if w.role == "decode" and w.state != "suspended")
    for member, replica in _members(awake).items():
        if member not in in_use:
            reserves.setdefault(replica.info.model.fingerprint, {})[member] = replica
    return reserves


def _holds(worker: RemoteWorker, fingerprint: bytes) -> bool:
    return worker.info.model.fingerprint == fingerprint


def _leader(ready: list[RemoteWorker]) -> RemoteWorker | None:
    """The first decode worker with the weights that most decode, then prefill, workers have.

    One name must not answer from two models. The rule has no memory, so all routers agree.
    """
    votes = Counter((worker.role, worker.info.model.fingerprint) for worker in ready)

    def support(worker: RemoteWorker) -> tuple[int, int]:
        fingerprint = worker.info.model.fingerprint
        return votes["decode", fingerprint], votes["prefill", fingerprint]

    return max((w for w in ready if w.role == "decode"), key=support, default=None)


def _mismatch(worker: RemoteWorker, decoders: list[RemoteWorker]) -> str | None:
    """Why it can work with none of those decode workers."""
    ours, problem = credentials_of(worker.info), None
    for decoder in decoders:
        try:
            ours.agree(credentials_of(decoder.info))
        except HandoffError as error:
            problem = problem or f"cannot be paired with {decoder.address}, as {error}"
        else:
            return None
    if _holds(worker, decoders[0].info.model.fingerprint):
        return problem
    return f"{problem} Of different models under one name, that of the most decode workers serves."
