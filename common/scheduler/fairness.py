"""Who goes first when requests compete for a step's tokens, for places and for blocks.

Within one tenant, the order is resumed requests, then priority, then age. Three rules bend it, so
that no request holds up the rest:

- A prompt goes ahead of one that has at least twice as much left to compute. Such short prompts
  get half of a step at most, so the long one always advances.
- A request that fits goes ahead of one that waits for room, until that one has been overtaken by
  as many tokens as it has itself.
- A request preempts those of a lower priority, and the choices of one that holds a large share of
  the places.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from splitserve.common.scheduler.cache_manager import CacheManager, Match
from splitserve.common.scheduler.sequence import Sequence, State
from splitserve.common.scheduler.step import SPARE_LOGIT_ROWS

_MOST_OVERTAKERS = 8  # that one step looks up in the cache
# Below this share a request keeps its choices together, as they share its prompt's blocks.
_LARGE_SHARE = 1 / 8
_LOCAL = State.RUNNING, State.ENCODING


def precedence(sequence: Sequence) -> tuple[bool, int, int]:
    return not sequence.request.resumed, sequence.priority, sequence.arrival


def can_be_preempted(sequence: Sequence) -> bool:
    """Not while a transfer may be reading or writing its blocks."""
    return sequence.state in _LOCAL and sequence.request.sampling is not None


def has_victims(running: list[Sequence], priority: int) -> bool:
    """False if `victims` has none for any request of that priority. It is far quicker."""
    most = max(Counter([sequence.arrival for sequence in running]).values(), default=0)
    return _is_large_share(most, 1, len(running)) or any(s.priority > priority for s in running)


def victims(claimant: Sequence, running: list[Sequence], places: int) -> Iterator[Sequence]:
    """The sequences that must give way to this one, in the order in which they do."""
    if not has_victims(running, claimant.priority):
        return
    held = Counter([sequence.arrival for sequence in running])
    if 1 < places <= held[claimant.arrival] + 1:  # not even a priority may hold every place
        return

    def gives_way(holder: Sequence) -> bool:
        count = held[holder.arrival]
        if holder.priority > claimant.priority or count == places > 1:
            return True
        is_large = _is_large_share(count, claimant.queueing.choices, len(running))
        return is_large and holder.priority == claimant.priority

    holders = [s for s in reversed(running) if gives_way(s) and can_be_preempted(s)]
    for holder in sorted(holders, key=lambda s: (-s.priority, -held[s.arrival])):
        if gives_way(holder):
            held[holder.arrival] -= 1
            yield holder


def admit_in_order(
    waiting: list[Sequence],
    running: list[Sequence],
    places: int,
    backlog: "Backlog",
    try_admit: Callable[[Sequence], bool],
) -> None:
    """Short prompts, then the queue as far as it fits, then those that may pass its head.

    `try_admit` moves a sequence from `waiting` to `running` if it can, and may preempt others.
    """
    overtakers = _overtakers(waiting)

    def is_short(sequence: Sequence) -> bool:
        return sequence.priority <= waiting[0].priority and backlog.has_much_longer(sequence)

    def can_preempt(sequence: Sequence) -> bool:
        return any(victims(sequence, running, places))

    for sequence in overtakers:
        if is_short(sequence):
            try_admit(sequence)
    while waiting and not _would_be_preempted_again(waiting[0], overtakers, running):
        if not try_admit(waiting[0]):
            break
    for sequence in overtakers:
        if sequence.state is State.WAITING and sequence is not (head := waiting[0]):
            may_go = is_short(sequence) or _may_overtake(sequence, head, running)
            # Room that only this one can preempt is not room that the head is waiting for.
            may_go = may_go or (can_preempt(sequence) and not can_preempt(head))
            if may_go and try_admit(sequence):
                head.queueing.overtaken_by += sequence.queueing.expected_tokens


def _would_be_preempted_again(
    choice: Sequence, others: list[Sequence], running: list[Sequence]
) -> bool:
    """Whether one that has been preempted would only have to give way again, to one of those."""
    if not choice.counters.preemptions:
        return False
    count = 1 + sum(sequence.arrival == choice.arrival for sequence in running)
    rivals = (s for s in others if s.state is State.WAITING and s.priority == choice.priority)
    return any(_is_large_share(count, rival.queueing.choices, len(running) + 1) for rival in rivals)


def _overtakers(waiting: list[Sequence]) -> list[Sequence]:
    """The smallest few requests behind the head of the queue, each by its first choice."""
    requests = _first_choices(waiting)
    del requests[waiting[0].arrival]
    return heapq.nsmallest(
        _MOST_OVERTAKERS,
        requests.values(),
        key=lambda s: (s.priority, s.queueing.expected_tokens * s.queueing.choices, s.arrival),
    )


def _may_overtake(sequence: Sequence, head: Sequence, running: list[Sequence]) -> bool:
    """Whether it may take room that the head of the queue is waiting for."""
    if sequence.priority < head.priority or any(s.arrival == head.arrival for s in running):
        return True
    return sequence.priority == head.priority and not has_aged(head, sequence)


def has_aged(head: Sequence, overtaker: Sequence) -> bool:
    return head.queueing.overtaken_by + overtaker.queueing.expected_tokens > len(head.tokens)


def decodes_first(generating: list[Sequence], budget: int, priority: int) -> list[Sequence]:
    """Those that go before a prompt of that priority: all, unless they would fill the step."""
    if len(generating) < budget:
        return generating
    first = _first_choices(generating)
    return [s for s in generating if first[s.arrival] is s and s.priority <= priority]


def share_budget(prompts: list[Sequence], room: int) -> list[tuple[Sequence, int]]:
    """Orders prompts of one priority, each with how many of `room` tokens it must leave unused."""
    short: list[Sequence] = []
    rest: list[Sequence] = []
    longest = 0
    for prompt in prompts:
        (short if _is_much_shorter(_remaining(prompt), longest) else rest).append(prompt)
        longest = max(longest, _remaining(prompt))
    reserved = min(sum(map(_remaining, rest)), room - room // 2)
    if rest[0].is_scoring and any(prompt.is_scoring for prompt in short):
        reserved = max(reserved, room - SPARE_LOGIT_ROWS // 2)  # it runs out of rows, not tokens
    return [(prompt, reserved) for prompt in sorted(short, key=_remaining)] + [(p, 0) for p in rest]


@dataclass(frozen=True, slots=True)
class Backlog:
    """The prompts that have been admitted, and that are yet to be computed here or elsewhere."""

    generating: list[Sequence]  # in the next step
    prompts: list[Sequence]
    budget: int
    cache: CacheManager

    def has_much_longer(self, sequence: Sequence) -> bool:
        """The head of the queue would wait for a far longer prompt than this one anyway."""
        tokens = sequence.queueing.expected_tokens
        return any(_lets_pass(prompt, sequence, tokens) for prompt in self.prompts)

    def has_budget_for(self, sequence: Sequence, match: Match) -> bool:
        """Whether the next step would compute some of it. If not, it would hold blocks in vain."""
        room = self.budget - len(decodes_first(self.generating, self.budget, sequence.priority))
        place = precedence(sequence)
        ahead = [p for p in self.prompts if p.state is State.RUNNING and precedence(p) <= place]
        if sum(map(_next_chunk_size, ahead)) < room:
            return True
        # It would compute again what it is about to find in the cache.
        missing = slice(index := match.stored // self.cache.block_size, index + 1)
        key = sequence.cache.keys[missing]
        if key and any(prompt.cache.keys[missing] == key for prompt in ahead):
            return False
        if sum(min(_next_chunk_size(prompt), self.cache.longest_chunk) for prompt in ahead) < room:
            return True
        tokens = len(sequence.tokens) - match.usable
        rivals = [prompt for prompt in ahead if not _lets_pass(prompt, sequence, tokens)]
        return 2 * sum(map(_next_chunk_size, rivals)) < room


def _is_large_share(count: int, claimants_choices: int, running: int) -> bool:
    return count >= 2 * claimants_choices and count > _LARGE_SHARE * running


def _first_choices(sequences: list[Sequence]) -> dict[int, Sequence]:
    return {sequence.arrival: sequence for sequence in reversed(sequences)}


def _lets_pass(prompt: Sequence, sequence: Sequence, tokens: int) -> bool:
    return prompt.priority >= sequence.priority and _is_much_shorter(tokens, _remaining(prompt))


def _is_much_shorter(tokens: int, others: int) -> bool:
    return 2 * tokens <= others


def _remaining(sequence: Sequence) -> int:
    return len(sequence.tokens) - sequence.scheduled


def _next_chunk_size(sequence: Sequence) -> int:
    remaining = _remaining(sequence)
    return min(remaining, SPARE_LOGIT_ROWS) if sequence.is_scoring else remaining
