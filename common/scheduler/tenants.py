"""Shares a worker between tenants, by weight. `fairness` orders the requests within each.

Places and blocks go to the tenant that holds the least of whichever it needs more of, and it
preempts those that hold more. Steps go to the tenant that has had the fewest tokens computed. One
that has been idle comes back with some credit, so a light tenant does not even take turns.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from splitserve.common.base.shares import Share
from splitserve.common.scheduler import fairness
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.scheduler.step import Chunk

_CREDIT_STEPS = 4
# A step cannot be interrupted, so a tenant without credit gets short ones for its prompts.
_SHORT_STEP_SHARE, _LEAST_SHORT_STEP = 4, 128
# Of the places or the blocks, for one tenant's handoffs, which cannot be preempted.
_MOST_IN_HANDOFFS = 1 / 2


class Tenants:
    def __init__(self, places: int, pool_tokens: int, step_tokens: int) -> None:
        self.are_several = False  # that the worker has ever served
        self._places = places
        self._pool_tokens = pool_tokens
        self._step_tokens = step_tokens
        self._first: Share | None = None
        # In tokens for each unit of weight: what each has had, and the least of those that wait.
        self._served: dict[Share, float] = {}
        self._level = 0.0

    def note(self, share: Share) -> None:
        self._first = self._first or share
        self.are_several |= share != self._first

    def take_turns(
        self, generating: list[Sequence], prompts: list[Sequence]
    ) -> tuple[list[Sequence], list[Sequence], int]:
        """Who is in the next step, in order, and how many tokens of prompts it may have."""
        budget, contenders = self._step_tokens, _by_tenant(prompts)
        if len(generating) >= budget:
            contenders = _by_tenant([*prompts, *generating])
        served = {own[0].tenant: self._service(own[0].request.share) for own in contenders}
        if len(generating) >= budget:
            generating = sorted(generating, key=lambda sequence: served[sequence.tenant])
            del generating[budget // 2 if prompts else budget :]
        if not served:
            return generating, prompts, budget
        has_credit = (least := min(served.values())) < self._level
        self._level = max(self._level, least)
        short = max(budget // _SHORT_STEP_SHARE, _LEAST_SHORT_STEP)
        prompts = sorted(prompts, key=lambda sequence: (served[sequence.tenant], sequence.tenant))
        return generating, prompts, budget if has_credit else short

    def charge(self, chunks: dict[Sequence, Chunk]) -> None:
        for own in _by_tenant(chunks):
            share, tokens = own[0].request.share, sum(len(chunks[s].tokens) for s in own)
            self._served[share] = self._service(share) + tokens / share.weight

    def neediest(
        self, waiting: list[Sequence], running: list[Sequence], but: Collection[str]
    ) -> tuple[list[Sequence], list[Sequence]]:
        """The waiting and the running sequences of the tenant to admit next, if there is one."""
        held = {own[0].tenant: own for own in _by_tenant(running)}
        queue = min(
            _by_tenant(sequence for sequence in waiting if sequence.tenant not in but),
            key=lambda own: (self._usage(held.get(own[0].tenant, [])), own[0].arrival),
            default=[],
        )
        return queue, held.get(queue[0].tenant, []) if queue else []

    def may_admit(self, sequence: Sequence, own: list[Sequence], passed: list[Sequence]) -> bool:
        """`passed` are needier tenants' first requests, which lack room. They age as in a queue."""
        if sequence.remote.handoff != "never":
            handoffs = [other for other in own if other.state is State.RECEIVING]
            if self._fraction(handoffs) >= _MOST_IN_HANDOFFS:
                return False
        return not any(fairness.has_aged(head, sequence) for head in passed)

    def victims(self, claimant: Sequence, running: list[Sequence]) -> Iterator[Sequence]:
        """Those of tenants that would still hold more than the claimant's, and then its own."""
        own = [sequence for sequence in running if sequence.tenant == claimant.tenant]
        wanted = self._usage(own if claimant in own else [*own, claimant])
        others = _by_tenant(sequence for sequence in running if sequence.tenant != claimant.tenant)
        while others:
            holders = max(others, key=self._usage)
            victim = next(filter(fairness.can_be_preempted, reversed(holders)), None)
            if victim and self._usage([s for s in holders if s is not victim]) >= wanted:
                holders.remove(victim)
                yield victim
            else:
                others.remove(holders)
        yield from fairness.victims(claimant, own, self._places)

    def greediest(self, sequences: list[Sequence]) -> list[Sequence]:
        """Those of the tenant that holds the most."""
        return max(_by_tenant(sequences), key=self._usage)

    def _service(self, share: Share) -> float:
        """Neither credit nor debt grows without bound."""
        credit = _CREDIT_STEPS * self._step_tokens / share.weight
        least, most = self._level - credit, self._level + credit
        return min(max(self._served.get(share, least), least), most)

    def _usage(self, own: list[Sequence]) -> float:
        return self._fraction(own) / own[0].request.share.weight if own else 0

    def _fraction(self, own: list[Sequence]) -> float:
        tokens = sum(len(sequence.tokens) for sequence in own)
        return max(len(own) / self._places, tokens / self._pool_tokens)


def _by_tenant(sequences: Iterable[Sequence]) -> list[list[Sequence]]:
    groups = defaultdict[str, list[Sequence]](list)
    for sequence in sequences:
        groups[sequence.tenant].append(sequence)
    return list(groups.values())
