"""Guesses that a request's last few tokens go on as they did earlier in its own text."""

from splitserve.common.scheduler.speculation import DraftJob
from splitserve.common.speculation.proposer import Offer

_MATCH_LENGTHS = 1, 2, 3, 5, 8


class NgramLookup:
    prior = 0.5

    def __init__(self) -> None:
        self._found: dict[int | None, list[int]] = {}  # by ask, from `offer` until `guess`

    def read(self, jobs: list[DraftJob]) -> None:
        pass

    def offer(self, job: DraftJob, most: int) -> Offer:
        job.state.text += "".join(map(chr, job.since(len(job.state.text))))
        matched, following = look_up(job.state.text, most)
        self._found[job.ask] = list(map(ord, following))
        return Offer(len(following), kind=matched)

    def guess(self, jobs: list[DraftJob], depths: list[int]) -> list[list[int]]:
        return [self._found.pop(job.ask) for job in jobs]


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
