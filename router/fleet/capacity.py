"""How many of this router's requests a model's decode workers can hold. It does no I/O."""

from collections.abc import Collection, Iterable
from math import inf

from splitserve.router.routing.dispatcher import ReplicaState

# Long enough to spare a full worker a crowd, and too short for it to run out of work.
_REFUSAL_SECONDS = 0.25


class DecodeCapacity:
    """It errs on the high side, as a worker refuses for itself whatever gets past."""

    def __init__(self) -> None:
        # Until when a worker is taken to be full, and how many of ours it held when it said so.
        self._refusals: dict[ReplicaState, tuple[float, int]] = {}

    def note_refusal(self, replica: ReplicaState, now: float) -> None:
        """The rest of its places are taken by other routers' requests."""
        self._refusals = {m: said for m, said in self._refusals.items() if now < said[0]}
        self._refusals[replica] = now + _REFUSAL_SECONDS, replica.ours.requests

    def total(
        self, replicas: Iterable[ReplicaState], ready: Collection[ReplicaState], now: float
    ) -> float:
        """With no decode worker ready there is no limit, as requests then wait for one."""
        decoders = [replica for replica in replicas if replica.profile.role == "decode"]
        if not any(replica in ready for replica in decoders):
            return inf
        # A worker that is leaving, or has taken in another's requests, holds more than its places.
        return sum(
            max(replica.ours.requests, self._places(replica, now) if replica in ready else 0)
            for replica in decoders
        )

    def _places(self, replica: ReplicaState, now: float) -> int:
        until, held = self._refusals.get(replica, (-inf, 0))
        return held if now < until else replica.profile.max_requests
