"""Shares a worker between tenants, by weight. `fairness` orders the requests within each.

Places and blocks go to the tenant that holds the least of whichever it needs more of, and it
preempts those that hold more. Steps go to the tenant that has had the fewest tokens computed. One
that has been idle comes back with some credit, so a light tenant does not even take turns.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from splitserve.common.base.shares import Share
from splitserve.common.scheduler import fairness
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.scheduler.step import Chunk

_CREDIT_STEPS = 4
_WARY_STEPS = 2048  # for which a worker expects a tenant to come back
# A step cannot be interrupted, so a tenant without credit gets short ones for its prompts.
_SHORT_STEP_SHARE, _LEAST_SHORT_STEP = 4, 128
# Of the places or the blocks, for one tenant's handoffs, which cannot be preempted.
_MOST_IN_HANDOFFS = 1 / 2


class Queue(NamedTuple):
    """One tenant's sequences. The least is the next to be admitted from."""

    usage: float
    arrival: int
    waiting: list[Sequence]
    running: list[Sequence]


class Tenants:
    def __init__(self, places: int, pool_tokens: int, step_tokens: int) -> None:
        self.are_several = False  # or were, not long ago
        self._places = places
        self._pool_tokens = pool_tokens
        self._step_tokens = step_tokens
        self._latest: Share | None = None
        self._steps_left = 0
        # In tokens for each unit of weight: what each has had, and the least of those that wait.
        self._served: dict[Share, float] = {}
        self._level = 0.0

    def note(self, share: Share) -> None:
        if share != (self._latest or share):
            self.are_several, self._steps_left = True, _WARY_STEPS
        self._latest = share

    def count_step(self, sequences: Iterable[Sequence]) -> None:
        self._steps_left -= 1
        if self._steps_left <= 0:
            shares = {sequence.request.share for sequence in sequences}
            self.are_several = len(shares) > 1
            self._latest, self._steps_left = next(iter(shares), None), _WARY_STEPS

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

    def queues(self, waiting: list[Sequence], running: list[Sequence]) -> list[Queue]:
        """Of the tenants that wait, as a heap."""
        held = {own[0].tenant: own for own in _by_tenant(running)}
        queues = [self.queue(own, held.get(own[0].tenant, [])) for own in _by_tenant(waiting)]
        heapq.heapify(queues)
        return queues

    def queue(self, waiting: list[Sequence], running: list[Sequence]) -> Queue:
        return Queue(self._usage(running), waiting[0].arrival, waiting, running)

    def may_admit(self, sequence: Sequence, own: list[Sequence], passed: list[Sequence]) -> bool:
        """`passed` are needier tenants' first requests, which lack room. They age as in a queue."""
        if sequence.remote.handoff != "never":
            handoffs = [other for other in own if other.state is State.RECEIVING]
            if self._fraction(handoffs) >= _MOST_IN_HANDOFFS:
                return False
        return not any(fairness.has_aged(head, sequence) for head in passed)

    def victims(self, claimant: Sequence, running: list[Sequence]) -> Iterator[Sequence]:
        """Those of tenants that would still hold more than the claimant's, and then its own."""
        if not self.are_several:
            yield from fairness.victims(claimant, running, self._places)
            return
        others = {own[0].tenant: own for own in _by_tenant(running)}
        own = others.pop(claimant.tenant, [])
        wanted = self._usage(own if claimant in own else [*own, claimant])
        greedy = [
            (-usage, name) for name in others if (usage := self._usage(others[name])) > wanted
        ]
        heapq.heapify(greedy)
        while greedy:
            holders = others[name := heapq.heappop(greedy)[1]]
            if victim := next(filter(fairness.can_be_preempted, reversed(holders)), None):
                holders.remove(victim)
                if (usage := self._usage(holders)) >= wanted:
                    heapq.heappush(greedy, (-usage, name))
                    yield victim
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
        tokens = sum([len(sequence.tokens) for sequence in own])
        return max(len(own) / self._places, tokens / self._pool_tokens)


def _by_tenant(sequences: Iterable[Sequence]) -> list[list[Sequence]]:
    groups = defaultdict[str, list[Sequence]](list)
    for sequence in sequences:
        groups[sequence.tenant].append(sequence)
    return list(groups.values())
