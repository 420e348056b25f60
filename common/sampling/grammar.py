"""Which tokens a grammar allows next. That can take long, so it is worked out beside the steps."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tokenizers
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from splitserve.common.errors import InvalidRequestError

Mask = NDArray[np.bool_]  # [vocab], true for the tokens that are allowed

# Started as they are needed. With few, slow grammars would keep the quick ones waiting.
_THREADS = ThreadPoolExecutor(256, "grammar")
_END = "<|end of the grammar|>"


class Vocabulary:
    """A checkpoint's tokens as llguidance needs them.

    Its end token is one of our own, so that it does not depend on those of a request.
    """

    def __init__(self, folder: Path, size: int) -> None:
        self.size = size
        self._path = folder / "tokenizer.json"
        self._lock = threading.Lock()
        self._prepared: LLTokenizer | str | None = None

    def prepare(self) -> LLTokenizer | str:
        """Or else why it cannot be had. The first call holds the GIL for up to seconds."""
        with self._lock:
            if self._prepared is None:
                try:
                    tokenizer = tokenizers.Tokenizer.from_str(self._path.read_text("utf-8-sig"))
                    tokenizer.add_special_tokens([_END])
                    end = tokenizer.token_to_id(_END) or 0
                    self._prepared = LLTokenizer(tokenizer.to_str(), max(self.size, end + 1), end)
                except Exception as error:  # the only type that `tokenizers` raises
                    self._prepared = f"this model's tokenizer supports no grammar ({error})"
            return self._prepared


class Grammar:
    """Compiled once for all the choices of a request."""

    def __init__(
        self, vocabulary: Vocabulary, definition: str, end_tokens: tuple[int, ...], field: str
    ) -> None:
        self._vocabulary = vocabulary
        self._definition = definition
        self._end_tokens = list(end_tokens)
        self._end = 0
        self._field = field
        self._lock = threading.Lock()
        self._compiled: LLMatcher | None = None

    def compile_ahead(self) -> None:
        _THREADS.submit(self.matcher)

    def matcher(self) -> LLMatcher:
        with self._lock:
            if self._compiled is None:
                if isinstance(tokenizer := self._vocabulary.prepare(), str):
                    raise self._failure(tokenizer)
                self._end = tokenizer.eos_token
                self._compiled = LLMatcher(tokenizer, self._definition, log_level=0)
            return self._compiled.deep_copy()

    def next_tokens(self, matcher: LLMatcher) -> Mask:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise self._failure(matcher.get_error())
        mask = np.unpackbits(bits, bitorder="little").view(np.bool_)
        is_complete, mask[self._end] = mask[self._end], False
        mask[self._end_tokens] = is_complete
        if not (mask := mask[: self._vocabulary.size]).any():
            raise self._failure("none of this model's tokens can continue the output")
        return mask

    def _failure(self, reason: str) -> InvalidRequestError:
        # What follows the first line is a dump of the parser.
        return InvalidRequestError(self._field or None, reason.partition("\n")[0])


class Guide:
    """One choice's way through a grammar."""

    def __init__(self, grammar: Grammar, tokens: list[int], prompt_length: int) -> None:
        """`tokens` is the choice's own list, which only grows."""
        self.was_late = False
        self._grammar = grammar
        self._tokens = tokens
        self._consumed = prompt_length
        self._matcher: LLMatcher | None = None
        self._latest: tuple[int, Future[list[Mask]]] | None = None

    def masks(self, known: int, drafts: Sequence[int] = ()) -> Future[list[Mask]]:
        """For the token after that many, and after each draft up to the first that is not allowed.

        Ask for later ones only once these are done.
        """
        if self._latest is None or self._latest[0] != known:
            self._latest = known, _THREADS.submit(self._compute, known, drafts)
        return self._latest[1]

    def _compute(self, known: int, drafts: Sequence[int]) -> list[Mask]:
        matcher = self._matcher = self._matcher or self._grammar.matcher()
        if known > self._consumed:
            matcher.consume_tokens(self._tokens[self._consumed : known])
            self._consumed = known
        masks = [self._grammar.next_tokens(matcher)]
        # A failure ahead is reported only if the output gets there.
        with contextlib.suppress(InvalidRequestError):
            for token in drafts:
                if not masks[-1][token]:
                    break
                if matcher is self._matcher:
                    matcher = matcher.deep_copy()  # not every grammar can be rolled back
                matcher.consume_token(token)
                masks.append(self._grammar.next_tokens(matcher))
        return masks
