"""Turns a source into the definition that workers get, and finds what would fail there."""

import json
import random
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from splitserve.common.base.bugs import BUGS
from splitserve.common.sampling.grammar_limits import consume, parser_limits
from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.lark import schema_to_lark
from splitserve.router.grammar.stand_in import StandInVocabulary
from splitserve.router.text.arguments.notations import JSON, Notation

MAX_DEFINITION_BYTES = 2**23
_WALKS, _WALK_LENGTH = 16, 64
_OVER_A_LIMIT = re.compile("fuel|too (big|large|many|complex)", re.IGNORECASE)
_WHITE_SPACE = "[ \t\n\r]"

Piece = str | int  # text, or a marker's token


class GrammarError(Exception):
    """What is wrong with the client's grammar."""


def compile_grammar(grammars: list[dict[str, Any]], given: str, markers: dict[str, int]) -> str:
    """The grammars in llguidance's format, with the pieces of `given` that lead to their start."""
    is_ours = not any("source" in grammar or "regex" in grammar for grammar in grammars)
    larks = [_as_lark(grammar) for grammar in grammars]
    walker = _Walker(larks, markers, is_ours)
    pieces = walker.follow(given, skip_white_space=False)
    if pieces is None and re.search(_WHITE_SPACE, given):
        # JSON that is valid with free white space is valid without what we would not write.
        loose = [_as_lark(grammar, free_white_space=True) for grammar in grammars]
        if _Walker(loose, markers, is_ours).follow(given, skip_white_space=False) is not None:
            walker = _Walker(larks, markers, is_ours)
            pieces = walker.follow(given, skip_white_space=True)
    if pieces is None:
        raise GrammarError(
            "the message to continue is not the beginning of a reply in this form. Change the "
            "message, or leave out continue_final_message."
        )
    if any("source" in grammar for grammar in grammars):
        walker.look_for_dead_ends()
    whole = {"grammars": larks}
    return json.dumps({"given": pieces, "whole": whole} if pieces else whole, ensure_ascii=False)


def _as_lark(grammar: dict[str, Any], free_white_space: bool = False) -> dict[str, str]:
    match grammar:
        case {"schema": schema}:
            notation = msgspec.convert(grammar.get("notation", JSON), Notation)
            try:
                lark = schema_to_lark(schema, free_white_space, notation, grammar.get("tokens", {}))
            except SchemaError as error:
                tool = f"in the parameters of {grammar['tool']}, " if "tool" in grammar else ""
                raise GrammarError(f"{tool}{error}") from None
        case {"regex": pattern}:
            # As in JSON Schema, \d and \w are ASCII.
            lark = f"start: /{regex_to_lark(pattern, 'dw')}/" if pattern else 'start: ""'
        case {"source": source}:
            try:
                lark = any_to_lark(source)
            except (*BUGS, RecursionError, MemoryError):
                raise
            except Exception as error:  # the converter raises plain ones
                raise GrammarError(f"is neither Lark nor GBNF: {error}") from None
        case _:
            lark = grammar["lark"]
    return {"lark_grammar": lark} | ({"name": grammar["name"]} if "name" in grammar else {})


class _Walker:
    def __init__(self, larks: list[dict[str, str]], markers: dict[str, int], is_ours: bool) -> None:
        definition = json.dumps({"grammars": larks}, ensure_ascii=False)
        if len(definition.encode()) > MAX_DEFINITION_BYTES:
            raise GrammarError(f"makes a grammar of over {MAX_DEFINITION_BYTES} bytes")
        self._markers = markers
        self._vocabulary = StandInVocabulary(
            " ".join(g["lark_grammar"] for g in larks), markers.values()
        )
        tokenizer = LLTokenizer(TokenizerWrapper(self._vocabulary))
        self._matcher = LLMatcher(
            tokenizer, definition, log_level=0, limits=parser_limits(definition)
        )
        (start := self._matcher.deep_copy()).compute_bitmask()
        if start.is_error():
            problem = start.get_error().removesuffix("<non-verbose/>")
            if is_ours and not _OVER_A_LIMIT.search(problem):
                raise RuntimeError(f"llguidance refuses a grammar that we wrote: {problem}")
            raise GrammarError(problem.replace("NoExtensionBias", "no text has this form"))

    def follow(self, given: str, skip_white_space: bool) -> list[Piece] | None:
        """Moves past that text, and returns what it took. Nothing, if it cannot go on after it."""
        pieces: list[Piece] = []
        optional = [*map(re.escape, self._markers), *[_WHITE_SPACE] * skip_white_space]
        for text in filter(None, re.split(f"({'|'.join(optional) or '(?!)'})", given)):
            tokens = self._vocabulary(text.encode())
            may_skip = skip_white_space and re.fullmatch(_WHITE_SPACE, text)
            # Where the grammar has no place for a marker, as in a JSON string, it is plain text.
            if text in self._markers and self._allows(self._markers[text]):
                pieces.append(self._markers[text])
                tokens = [self._markers[text]]
            elif may_skip and not self._allows(tokens[0]):
                continue
            elif pieces and isinstance(pieces[-1], str):
                pieces[-1] += text
            else:
                pieces.append(text)
            consume(self._matcher, tokens)
        # Without the space that ends it, more digits could follow a number.
        if given[-1:].isspace() and pieces and str(pieces[-1])[-1].isdigit():
            return None
        (after := self._matcher.deep_copy()).compute_bitmask()
        return None if after.is_error() else pieces

    def _allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def look_for_dead_ends(self) -> None:
        """A grammar written by hand may allow a beginning that nothing can follow."""
        chance = random.Random(0)
        for _ in range(_WALKS):
            matcher = self._matcher.deep_copy()
            text = b"".join(self._walk(matcher, chance)).decode(errors="replace")
            if matcher.is_error():
                reason = matcher.get_error().partition("\n")[0]
                reason = reason.replace("NoExtensionBias", "no text can follow")
                raise GrammarError(f"fails after {text!r}: {reason}")

    def _walk(self, matcher: LLMatcher, chance: random.Random) -> Iterator[bytes]:
        for _ in range(_WALK_LENGTH):
            allowed = matcher.compute_logit_bias()
            if not (tokens := [token for token in self._vocabulary.spelled if allowed[token]]):
                return
            matcher.consume_token(token := chance.choice(tokens))
            yield self._vocabulary.tokens[token].removeprefix(b"\xff")
