"""Guesses that a request's last few tokens go on as they did earlier in its own text."""

from weakref import WeakKeyDictionary

from splitserve.common.runner.runner import Runner
from splitserve.common.scheduler.sequence import Sequence
from splitserve.common.speculation.proposer import Context, Estimate

_MATCH_LENGTHS = 1, 2, 3, 5, 8


class NgramProposer:
    prior = 0.5

    def __init__(self) -> None:
        self.runners: list[Runner] = []
        self._texts = WeakKeyDictionary[Sequence, str]()
        self._found: dict[Sequence, list[int]] = {}  # from `estimate` until `propose`

    def prefill(self, prompts: list[Context]) -> None:
        pass

    def estimate(self, context: Context, max_depth: int) -> Estimate:
        text = self._texts.get(sequence := context.sequence, "")
        self._texts[sequence] = text = text + "".join(map(chr, context.since(len(text))))
        matched, following = look_up(text, max_depth)
        self._found[sequence] = list(map(ord, following))
        return Estimate(len(following), kind=matched)

    def propose(self, contexts: list[Context], depths: list[int]) -> list[list[int]]:
        return [self._found.pop(context.sequence) for context in contexts]


def look_up(text: str, count: int) -> tuple[int, str]:
    """The length of the longest ending that came before, and what followed it the last time.

    A token is a character, since searching a string is fast enough to need no index.
    """
    matched, end = 0, len(text) - 1
    for length in _MATCH_LENGTHS:
        if (start := text.rfind(text[-length:], 0, end)) < 0:
            break
        matched, end = length, start + length
    following = text[end : end + count] if matched else ""
    return matched, (following * count)[:count]  # one that runs into the end is a loop
