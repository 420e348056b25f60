"""What a choice's next token depends on, beside the logits. It touches no tensor.

All of it follows from the request and the tokens so far, so any worker can rebuild it.
"""

from array import array
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from splitserve.common.sampling.grammar import Grammar, GrammarState, Mask
from splitserve.common.sampling.params import SamplingParams


class Adjustment(NamedTuple):
    """Moves the logits of distinct tokens towards -inf by `factor`, and then adds `offsets`."""

    tokens: NDArray[np.int64]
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
        self.ignores_history = not (grammar or params.has_penalties or params.min_tokens)

    def draw_at(self, position: int) -> Draw:
        """The same as `draw`, and cheaper, if it `ignores_history`."""
        return Draw(self.params, position, self._choice, None, self._biases)

    def draw(self, known: int, pending: Sequence[int] = (), mask: Mask | None = None) -> Draw:
        """For the token after the first `known` of the list and then the `pending` ones."""
        params, position = self.params, known + len(pending)
        too_early = position - self._prompt_length < params.min_tokens
        if too_early and mask is not None:
            # A grammar that allows nothing else may end the output early.
            others = mask.copy()
            others[list(params.stop_token_ids)] = False
            mask, too_early = others if others.any() else mask, False
        penalties = self._penalties(known, pending) if params.has_penalties else None
        biases = self._biases_and_bans if too_early else self._biases
        return Draw(params, position, self._choice, penalties, biases, mask)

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
        return _additions(dict(self.params.logit_bias))

    @cached_property
    def _biases_and_bans(self) -> Adjustment | None:
        bans = dict.fromkeys(self.params.stop_token_ids, -np.inf)
        return _additions({**self.params.logit_bias, **bans})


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


def _additions(offsets: dict[int, float]) -> Adjustment | None:
    if not offsets:
        return None
    tokens, values = list(offsets), list(offsets.values())
    return Adjustment(np.array(tokens, np.int64), np.array(values, np.float32))
