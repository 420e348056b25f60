"""Tokenises a long text a window at a time, as the tokenizer needs over 100 bytes a character.

Near a window's edges its tokens may not be those of the whole text. So windows overlap, and are
joined only where both have the same tokens at the same places. Inside a long word, such as a run
of one character, they can agree and both be wrong, as its first tokens may depend on its end. Such
a joint is good enough for counting, and a text that then fits is tokenised whole.
"""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from splitserve.router.text.tokenizer import Tokenizer

WINDOW = 2**16  # characters
OVERLAP = 2**12


@dataclass(frozen=True, slots=True)
class _Window:
    start: int
    stop: int
    ids: list[int]
    spans: list[tuple[int, int]]  # from `start`
    words: Sequence[int | None]

    @classmethod
    def of(cls, tokenizer: Tokenizer, text: str, start: int, size: int) -> Self:
        return cls(start, start + size, *tokenizer.spans(text[start : start + size]))

    def index_at(self, place: int) -> int:
        """Of the first token that begins there or later."""
        return bisect_left(self.spans, place - self.start, key=lambda span: span[0])

    def tokens_between(self, start: int, stop: int) -> list[tuple[int, int, bool]]:
        """Each one's id, its place, and whether it begins a word."""
        return [
            (self.ids[i], self.start + self.spans[i][0], self.words[i] != self.words[i - 1])
            for i in range(self.index_at(start), self.index_at(stop))
        ]


def encode_within(tokenizer: Tokenizer, text: str, most_tokens: int) -> list[int] | None:
    """The text's own tokens, or None once it is clear that there are over `most_tokens`."""
    if len(text) <= WINDOW:
        return tokenizer.encode(text, False)
    ids, is_exact = array("I"), True
    window, taken = _Window.of(tokenizer, text, 0, WINDOW), 0
    while window.stop < len(text):
        joint, trusted = window.stop - OVERLAP * 3 // 4, window.stop - OVERLAP // 4
        if len(ids) + window.index_at(joint) - taken > most_tokens:
            return None
        # From a token's start, or the two could be out of step all through a run of digits.
        first = window.tokens_between(window.stop - OVERLAP, joint)[:1]
        following = _Window.of(tokenizer, text, first[0][1] if first else joint, WINDOW)
        shared = window.tokens_between(joint, trusted)
        if shared and shared == following.tokens_between(joint, trusted):
            is_exact &= sum(begins_word for _, _, begins_word in shared) > 1  # it has a whole word
            ids.extend(window.ids[taken : window.index_at(joint)])
            window, taken = following, following.index_at(joint)
        else:
            window = _Window.of(tokenizer, text, window.start, 2 * (window.stop - window.start))
    if not is_exact:
        return tokenizer.encode(text, False)
    ids.extend(window.ids[taken:])
    return ids.tolist()
