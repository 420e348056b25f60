"""Which tokens would complete a banned sequence."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache


@dataclass(slots=True)
class BadWords:
    """A trie of the sequences read backwards, so a look-up does not grow with their number."""

    last_tokens: list[int] = field(default_factory=list)
    before: dict[int, "BadWords"] = field(default_factory=dict)

    @staticmethod
    @lru_cache(16)  # the choices of a request share one
    def of(sequences: frozenset[tuple[int, ...]]) -> "BadWords":
        root = BadWords()
        for *earlier, last in sequences:
            node = root
            for token in reversed(earlier):
                node = node.before.get(token) or node.before.setdefault(token, BadWords())
            node.last_tokens.append(last)
        return root

    def banned_after(self, latest_first: Iterable[int]) -> list[int]:
        node, banned = self, list(self.last_tokens)
        for token in latest_first:
            if token not in node.before:
                break
            node = node.before[token]
            banned += node.last_tokens
        return banned
