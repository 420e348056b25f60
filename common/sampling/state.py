"""What a choice's next token depends on, beside the logits. It touches no tensor.

All of it follows from the request and the tokens so far, so any worker can rebuild it.
"""

from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.sampling.bad_words import BadWords
from splitserve.common.sampling.grammar import Grammar, GrammarState, Mask
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.sampling.thinking_budget import ThinkingProgress

Tokens = NDArray[np.int64]


class Adjustment(NamedTuple):
    """Moves the logits of distinct tokens towards -inf by `factor`, and then adds `offsets`."""

    tokens: Tokens
    offsets: NDArray[np.float32]
    factor: float = 1.0


class Draw(Struct, frozen=True, gc=False):
    """How to get a token from one row of logits."""

    params: SamplingParams
    position: int  # that the token will have
    choice: int = 0
    penalties: Adjustment | None = None
    biases: Adjustment | None = None
    mask: Mask | None = None
    allowed: Tokens | None = None  # all the others are ruled out
    banned: Tokens | None = None
    scored_token: int = -1  # a token to score, in place of drawing one


class SamplingState:
    """One thread at a time may use it."""

    def __init__(
        self,
        params: SamplingParams,
        tokens: list[int],
        prompt_length: int,
        choice: int = 0,
        grammar: Grammar | None = None,
    ) -> None:
        """`tokens` is the choice's own list, which only grows."""
        self.params = params
        self.grammar = None if grammar is None else GrammarState(grammar, tokens, prompt_length)
        self._tokens = tokens
        self._prompt_length = prompt_length
        self._choice = choice
        self._counted = prompt_length
        self._end_tokens = grammar.end_tokens if grammar else []
        budget = params.thinking_budget
        self._thinking = ThinkingProgress.start(budget) if budget else None
        self._followed = prompt_length  # by `_thinking`
        # Whether a draw needs the values of the pending tokens, and not just their count.
        self.reads_last_token = bool(params.has_penalties or params.bad_word_ids or self._thinking)
        self.ignores_history = not (grammar or self.reads_last_token or params.min_tokens)

    def draw_at(self, position: int) -> Draw:
        """The same as `draw`, and cheaper, if it `ignores_history`."""
        return Draw(self.params, position, self._choice, None, self._biases, None, self._allowed)

    def draw(self, known: int, pending: Sequence[int] = (), mask: Mask | None = None) -> Draw:
        """For the token after the first `known` of the list and then the `pending` ones.

        It raises if the request rules out every token of the mask.
        """
        params, position = self.params, known + len(pending)
        # A grammar puts the end of the thinking off while a character is incomplete.
        if (forced := self._forced(known, pending)) is not None and (mask is None or mask[forced]):
            return Draw(params, position, self._choice, allowed=np.array([forced], np.int64))
        penalties = self._penalties(known, pending) if params.has_penalties else None
        banned = self._bad_endings(known, pending) if params.bad_word_ids else []
        too_early = position - self._prompt_length < params.min_tokens
        stops = list(params.stop_token_ids) if too_early else []
        if mask is not None:
            mask = self._narrowed(mask, banned, stops)
            return Draw(params, position, self._choice, penalties, self._biases, mask)
        bans = np.array(banned + stops, np.int64) if banned or stops else None
        return Draw(
            params, position, self._choice, penalties, self._biases, None, self._allowed, bans
        )

    def _forced(self, known: int, pending: Sequence[int]) -> int | None:
        if self._thinking is None:
            return None
        self._thinking = self._thinking.after(self._tokens[self._followed : known])
        self._followed = max(known, self._followed)
        return self._thinking.after(pending).forced_token

    def _bad_endings(self, known: int, pending: Sequence[int]) -> list[int]:
        generated = map(self._tokens.__getitem__, reversed(range(self._prompt_length, known)))
        return self._bad_words.banned_after(chain(reversed(pending), generated))

    def _narrowed(self, mask: Mask, banned: list[int], stops: list[int]) -> Mask:
        if self._allowed is not None:
            kept = np.zeros_like(mask)
            kept[self._allowed] = kept[self._end_tokens] = True
            mask = _unless_empty(mask & kept, "allowed_token_ids")
        if banned:
            mask = _unless_empty(_without(mask, banned), "bad_words")
        # A grammar that allows nothing else may end the output early.
        return others if stops and (others := _without(mask, stops)).any() else mask

    def _penalties(self, known: int, pending: Sequence[int]) -> Adjustment:
        self._token_counts.add(self._tokens[self._counted : known])
        self._counted = max(known, self._counted)
        tokens, counts = self._token_counts.with_also(pending)
        params = self.params
        offsets = -(params.frequency_penalty * counts + params.presence_penalty * (counts > 0))
        return Adjustment(tokens, offsets.astype(np.float32), params.repetition_penalty)

    @cached_property
    def _token_counts(self) -> "_TokenCounts":
        counts_too = self.params.repetition_penalty != 1
        return _TokenCounts(self._tokens[: self._prompt_length] if counts_too else ())

    @cached_property
    def _biases(self) -> Adjustment | None:
        if not (biases := self.params.logit_bias):
            return None
        return Adjustment(np.array([*biases], np.int64), np.array([*biases.values()], np.float32))

    @cached_property
    def _allowed(self) -> Tokens | None:
        return _as_array(ids) if (ids := self.params.allowed_token_ids) else None

    @cached_property
    def _bad_words(self) -> BadWords:
        return BadWords.of(self.params.bad_word_ids)


class _TokenCounts:
    """The distinct tokens so far, and how often each has been generated."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self._places = {token: place for place, token in enumerate(set(prompt))}
        self._tokens = array("q", self._places)
        self._counts = array("q", bytes(8 * len(self._tokens)))

    def add(self, generated: Iterable[int]) -> None:
        for token in generated:
            if token not in self._places:
                self._places[token] = len(self._tokens)
                self._tokens.append(token)
                self._counts.append(0)
            self._counts[self._places[token]] += 1

    def with_also(self, pending: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """The tokens and their counts, as they would be after those."""
        before = len(self._tokens)
        self.add(pending)
        result = np.array(self._tokens, np.int64), np.array(self._counts, np.int64)
        for token in pending:
            self._counts[self._places[token]] -= 1
        for token in self._tokens[before:]:
            del self._places[token]
        del self._tokens[before:], self._counts[before:]
        return result


@lru_cache(16)  # the choices of a request share one
def _as_array(tokens: frozenset[int]) -> Tokens:
    return np.fromiter(tokens, np.int64)


def _without(mask: Mask, tokens: list[int]) -> Mask:
    mask = mask.copy()
    mask[tokens] = False
    return mask


def _unless_empty(mask: Mask, field: str) -> Mask:
    if not mask.any():
        raise InvalidRequestError(field, "rules out every token that the grammar allows next")
    return mask
