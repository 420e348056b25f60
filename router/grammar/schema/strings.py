"""The text of a string, between its quotes or as it is.

Each character has one spelling. Otherwise an escape could smuggle in a name or a value that the
schema rules out.
"""

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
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


@dataclass(frozen=True)
class Spelling:
    quote: str  # with none, nothing is escaped

    @cached_property
    def character(self) -> Terminal:
        return either(regex(self.plain), self.escape) if self.quote else regex("(?s:.)")

    @cached_property
    def any_text(self) -> Terminal:
        return repeat(self.character, 0, inf)

    @property
    def plain(self) -> str:
        return rf"[^{self.quote}\\\x00-\x1f]"

    @property
    def escape(self) -> Terminal:
        return regex(rf"\\([{self.quote}\\bfnrt]|u00(0[0-7bef]|1[0-9a-f]))")

    def spell(self, text: str) -> str:
        if not self.quote:
            return text
        in_json = json.dumps(text, ensure_ascii=False)[1:-1]
        return in_json.replace('\\"', '"').replace(self.quote, f"\\{self.quote}")

    def spelled(self, text: str) -> Terminal:
        return literal(self.spell(text))

    def quoted(self, text: Terminal) -> Terminal:
        return sequence(literal(self.quote), text, literal(self.quote))


JSON_STRINGS, RAW_STRINGS = Spelling('"'), Spelling("")


@lru_cache(1024)
def character_in(spelling: Spelling, members: str, ignore_case: bool = False) -> Terminal:
    """Of a bracketed class in Rust's syntax."""
    flags = "(?i)" if ignore_case else ""
    whole = regex(flags + members)
    special = {*range(0x20), *f"{spelling.quote}\\".encode()}
    if not (spelling.quote and (escaped := first_bytes(whole) & special)):
        return whole
    each = [spelling.spelled(chr(code)) for code in sorted(escaped)]
    escapes = [spelling.escape] if escaped == special else each
    return either(regex(f"{flags}[{members}&&{spelling.plain}]"), *escapes)
