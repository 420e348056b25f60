"""How many of this router's requests a model's decode workers can hold. It does no I/O."""

from collections.abc import Collection, Iterable
from math import inf

from splitserve.router.routing.dispatcher import Member

# Long enough to spare a full worker a crowd, and too short for it to run out of work.
_REFUSAL_SECONDS = 0.25


class Capacity:
    """It errs on the high side, as a worker refuses for itself whatever gets past."""

    def __init__(self) -> None:
        # Until when a worker is taken to be full, and how many of ours it held when it said so.
        self._refusals: dict[Member, tuple[float, int]] = {}

    def note_refusal(self, member: Member, now: float) -> None:
        """The rest of its places are taken by other routers' requests."""
        self._refusals = {m: said for m, said in self._refusals.items() if now < said[0]}
        self._refusals[member] = now + _REFUSAL_SECONDS, member.ours.requests

    def total(self, members: Iterable[Member], ready: Collection[Member], now: float) -> float:
        """With no decode worker ready there is no limit, as requests then wait for one."""
        decoders = [member for member in members if member.profile.role == "decode"]
        if not any(member in ready for member in decoders):
            return inf
        # A worker that is leaving, or has taken in another's requests, holds more than its places.
        return sum(
            max(member.ours.requests, self._places(member, now) if member in ready else 0)
            for member in decoders
        )

    def _places(self, member: Member, now: float) -> int:
        until, held = self._refusals.get(member, (-inf, 0))
        return held if now < until else member.profile.max_requests
