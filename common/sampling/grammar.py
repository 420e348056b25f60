"""Which tokens a grammar allows next. That can take long, so it is worked out beside the steps."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import msgspec
import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.sampling.grammar_limits import consume, parser_limits

Mask = NDArray[np.bool_]  # [vocab], true for the tokens that are allowed

# Started as they are needed. With few, slow grammars would keep the quick ones waiting.
_THREADS = ThreadPoolExecutor(256, "grammar")
_SPECIAL = b"\xff"  # how llguidance marks a special token


class _Tokens:
    """A tokenizer in the shape that llguidance wraps.

    It is asked for the tokens of text that a grammar forces. Left to itself, it would turn some
    of that text into special tokens, or normalise it, and the grammar would then refuse them.
    """

    bos_token_id = None

    def __init__(self, tokenizer: LLTokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        self.tokens = [self._spell(token) for token in range(max(size, tokenizer.vocab_size))]
        # The model never writes the tokens beyond its own, but a continued reply may need them.
        self.tokens += sorted({bytes([byte]) for byte in range(255)}.difference(self.tokens))
        self._bytes = {text[0]: token for token, text in enumerate(self.tokens) if len(text) == 1}
        self.eos_token_id = len(self.tokens)
        self.tokens.append(_SPECIAL + b"<|end of the grammar|>")

    def __call__(self, text: bytes) -> list[int]:
        for tokens in self._attempts(text):
            if b"".join(self.tokens[token] for token in tokens) == text:
                return tokens
        return [self._bytes[byte] for byte in text]

    def _spell(self, token: int) -> bytes:
        unused = b"<[%d]>" % token  # as llguidance spells an id that has no text
        known = token < self._tokenizer.vocab_size
        text = self._tokenizer.decode_bytes([token]) if known else unused
        is_special = text == unused or self._tokenizer.is_special_token(token)
        return _SPECIAL + text if is_special else text

    def _attempts(self, text: bytes) -> Iterator[list[int]]:
        yield self._tokenizer.tokenize_bytes(text)
        yield self._tokenizer.greedy_tokenize(text.decode())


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
                self._prepared = self._load()
            return self._prepared

    def _load(self) -> LLTokenizer | str:
        try:
            tokenizer = LLTokenizer(self._path.read_text("utf-8-sig").lstrip(), slices=[])
        except (FileNotFoundError, ValueError) as error:
            return f"this model's tokenizer supports no grammar ({error})"
        return LLTokenizer(TokenizerWrapper(_Tokens(tokenizer, self.size)))


class _Continuation(msgspec.Struct):
    """It is not in llguidance's format, so no reader can take it for a reply from the start."""

    given: list[str | int]  # the text and the markers that the reply begins with
    whole: msgspec.Raw  # the whole reply's grammar


class Grammar:
    """Compiled once for all the choices of a request."""

    def __init__(
        self, vocabulary: Vocabulary, definition: str, end_tokens: tuple[int, ...], field: str
    ) -> None:
        self._vocabulary = vocabulary
        self._definition = definition
        self.end_tokens = list(end_tokens)
        self._end = 0
        self._field = field
        self._lock = threading.Lock()
        self._compiled: LLMatcher | None = None

    def compile_ahead(self) -> None:
        _THREADS.submit(self.matcher)

    def matcher(self) -> LLMatcher:
        """It shares its lexer with the others."""
        with self._lock:
            self._compiled = self._compiled or self.compile()
            return self._compiled.deep_copy()

    def compile(self) -> LLMatcher:
        if isinstance(tokenizer := self._vocabulary.prepare(), str):
            raise self._failure(tokenizer)
        self._end, definition, given = tokenizer.eos_token, self._definition, []
        with contextlib.suppress(msgspec.DecodeError):  # it is then for llguidance to judge
            continuation = msgspec.json.decode(definition, type=_Continuation)
            definition, given = bytes(continuation.whole).decode(), continuation.given
        matcher = LLMatcher(tokenizer, definition, log_level=0, limits=parser_limits(definition))
        for piece in () if matcher.is_error() else given:
            consume(
                matcher, [piece] if isinstance(piece, int) else tokenizer.greedy_tokenize(piece)
            )
        return matcher

    def next_tokens(self, matcher: LLMatcher) -> Mask:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            raise self._failure(matcher.get_error())
        mask = np.unpackbits(bits, bitorder="little").view(np.bool_)
        is_complete, mask[self._end] = mask[self._end], False
        mask[self.end_tokens] = is_complete
        if not (mask := mask[: self._vocabulary.size]).any():
            raise self._failure("none of this model's tokens can continue the output")
        return mask

    def _failure(self, reason: str) -> InvalidRequestError:
        # What follows the first line is a dump of the parser.
        return InvalidRequestError(self._field or None, reason.partition("\n")[0])


class GrammarState:
    """One choice's way through a grammar."""

    def __init__(self, grammar: Grammar, tokens: list[int], prompt_length: int) -> None:
        """`tokens` is the choice's own list, which only grows."""
        self.was_late = False
        self._grammar = grammar
        self._tokens = tokens
        self._prompt_length = self._consumed = prompt_length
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
        try:
            masks = [self._grammar.next_tokens(matcher := self._advance(known))]
        except InvalidRequestError:
            # A lexer keeps every state that a mask has visited, up to a limit. A new one
            # needs far fewer to get here.
            self._matcher, self._consumed = self._grammar.compile(), self._prompt_length
            masks = [self._grammar.next_tokens(matcher := self._advance(known))]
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

    def _advance(self, known: int) -> LLMatcher:
        matcher = self._matcher = self._matcher or self._grammar.matcher()
        if known > self._consumed:
            consume(matcher, self._tokens[self._consumed : known])
            self._consumed = known
        return matcher
