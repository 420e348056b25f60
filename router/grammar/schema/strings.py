"""The text between the quotes of a JSON string.

Each character has one spelling. Otherwise an escape could smuggle in a name or a value that the
schema rules out.
"""

import json
from functools import lru_cache
from math import inf

from splitserve.router.grammar.schema.terminals import (
    Terminal,
    either,
    first_bytes,
    literal,
    regex,
    repeat,
    sequence,
)

_ESCAPED = {*range(0x20), *b'"\\'}
_PLAIN = r'[^"\\\x00-\x1f]'
_ESCAPE = regex(r'\\(["\\bfnrt]|u00(0[0-7bef]|1[0-9a-f]))')

CHARACTER = either(regex(_PLAIN), _ESCAPE)
ANY_TEXT = repeat(CHARACTER, 0, inf)


def spell(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def spelled(text: str) -> Terminal:
    return literal(spell(text))


def quoted(text: Terminal) -> Terminal:
    return sequence(literal('"'), text, literal('"'))


@lru_cache(1024)
def character_in(members: str, ignore_case: bool = False) -> Terminal:
    """Of a bracketed class in Rust's syntax."""
    flags = "(?i)" if ignore_case else ""
    whole = regex(flags + members)
    if not (escaped := first_bytes(whole) & _ESCAPED):
        return whole
    escapes = [_ESCAPE] if escaped == _ESCAPED else [spelled(chr(c)) for c in sorted(escaped)]
    return either(regex(f"{flags}[{members}&&{_PLAIN}]"), *escapes)
