"""Regular languages, as Lark terminals. llguidance answers the questions about them."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache

from llguidance import LLMatcher, LLTokenizer

from splitserve.common.sampling.grammar_limits import parser_limits
from splitserve.router.core.literals import quote
from splitserve.router.grammar.schema.errors import SchemaError

_BYTES = LLTokenizer("byte", slices=[])
_LONGEST_INLINE = 60
_LARGEST_COUNT = 2**31 - 2  # that Lark can write. No reply is so long.


@dataclass(frozen=True, slots=True)
class Terminal:
    body: str
    parts: tuple["Terminal", ...] = field(default=(), compare=False)

    @property
    def name(self) -> str:
        return "T" + hashlib.blake2b(self.body.encode(), digest_size=8).hexdigest().upper()

    def __str__(self) -> str:
        """As a part of another terminal."""
        if len(self.body) > _LONGEST_INLINE:
            return self.name
        return f"({self.body})" if self.parts else self.body


def literal(text: str) -> Terminal:
    return Terminal(quote(text))


def regex(source: str) -> Terminal:
    """In Rust's syntax, with no bare slash or line break."""
    return Terminal(f"/{source}/")


EMPTY = literal("")
NOTHING = regex("[a&&b]")


def _joined(operator: str, parts: Iterable[Terminal], if_none: Terminal) -> Terminal:
    parts = tuple(parts)
    if len(parts) < 2:
        return parts[0] if parts else if_none
    return Terminal(operator.join(map(str, parts)), parts)


def sequence(*parts: Terminal) -> Terminal:
    return NOTHING if NOTHING in parts else _joined(" ", (p for p in parts if p != EMPTY), EMPTY)


def either(*parts: Terminal) -> Terminal:
    return _joined(" | ", (part for part in dict.fromkeys(parts) if part != NOTHING), NOTHING)


def both(*parts: Terminal) -> Terminal:
    return NOTHING if NOTHING in parts else _joined(" & ", dict.fromkeys(parts), NOTHING)


def without(whole: Terminal, part: Terminal) -> Terminal:
    if NOTHING in (whole, part):
        return whole
    return Terminal(f"{whole} & ~{part}", (whole, part))


def times(least: float, most: float) -> str:
    return f"{{{min(least, _LARGEST_COUNT)},{most if most <= _LARGEST_COUNT else ''}}}"


def repeat(part: Terminal, least: float, most: float) -> Terminal:
    return Terminal(f"{part}{times(least, most)}", (part,)) if most else EMPTY


def definitions(terminals: Iterable[Terminal]) -> list[str]:
    """Lark's lines for these, and for the parts that they refer to by name."""
    named = dict.fromkeys(terminals)
    pending, seen = list(named), set(named)
    while pending:
        for part in pending.pop().parts:
            if part not in seen:
                seen.add(part)
                pending.append(part)
                if len(part.body) > _LONGEST_INLINE:
                    named[part] = None
    return [f"{terminal.name}: {terminal.body}" for terminal in named]


@lru_cache(1024)
def _matcher(terminal: Terminal) -> LLMatcher:
    lark = "\n".join([f"start: {terminal.name}", *definitions([terminal])])
    return LLMatcher(_BYTES, lark, log_level=0, limits=parser_limits(lark))


def first_bytes(terminal: Terminal) -> set[int]:
    """Those that its texts begin with."""
    matcher = _matcher(terminal).deep_copy()
    allowed = matcher.compute_logit_bias()
    if matcher.is_error() and "NoExtension" not in (problem := matcher.get_error()):
        reason = problem.rpartition("error: ")[2].partition("\n")[0]
        raise SchemaError(f"pattern is beyond llguidance: {reason}")
    return {byte for byte in range(256) if allowed[byte]}


def matches(terminal: Terminal, text: str) -> bool:
    matcher, data = _matcher(terminal).deep_copy(), list(text.encode())
    is_match = matcher.validate_tokens([*data, _BYTES.eos_token]) > len(data)
    if not is_match:
        first_bytes(terminal)  # which raises, if the lexer gave up instead
    return is_match
