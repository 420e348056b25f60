"""Builds the grammar of a reply, in llguidance's dialect of Lark."""

from collections.abc import Iterable

import msgspec

from splitserve.router.core.json_input import Json
from splitserve.router.core.literals import quote
from splitserve.router.text.arguments.notations import JSON, Notation
from splitserve.router.text.markers import leading_text, split_markup
from splitserve.router.text.tokenizer import Tokenizer

# llguidance panics if it has to force a token, such as </arg_value>, that ends a constrained value.
_NO_FORCING = '%llguidance {"no_forcing": true}'


class LarkBuilder:
    """Its methods return Lark expressions, and note the rules and grammars that those need."""

    def __init__(self, tokenizer: Tokenizer, markers: Iterable[str]) -> None:
        ids = {marker: tokenizer.added_id(marker) for marker in markers}
        self.tokens = {marker: token for marker, token in ids.items() if token is not None}
        self.rules = ["TEXT: /(?s:.*)/"]
        self.inner_grammars: list[Json] = []

    def markup(self, text: str) -> str:
        """llguidance never matches a special token by its spelling."""
        return _sequence(split_markup(text, self.tokens))

    def text_through(self, markup: str) -> str:
        """The reply's parser sees markup that is spelled out, so the grammar must too."""
        number = len(self.rules)
        self.rules.append(f"through_{number}[lazy]: TEXT {quote(markup)}")
        text, rest = leading_text(split_markup(markup, self.tokens))
        if not rest:
            return f"through_{number}"
        # As one lexeme, or the free text would leave nothing of what comes before the token.
        self.rules.append(f"BEFORE_{number}: TEXT {quote(text)}")
        return f"(through_{number} | {f'BEFORE_{number}' if text else 'TEXT'} {_sequence(rest)})"

    def arguments(self, schema: Json, tool: str, notation: Notation = JSON) -> str:
        """A grammar of its own, so that each `$ref` finds its definitions."""
        grammar = {"schema": schema, "tool": tool}
        if notation != JSON:
            grammar |= {"notation": msgspec.to_builtins(notation), "tokens": self.tokens}
            self.rules += [_NO_FORCING] * (_NO_FORCING not in self.rules)
        return self.refer_to(grammar)

    def refer_to(self, grammar: Json) -> str:
        name = f"inner_{len(self.inner_grammars)}"
        self.inner_grammars.append(grammar | {"name": name})
        return f"@{name}"


def _sequence(pieces: list[str | int]) -> str:
    return " ".join(f"<[{piece}]>" if isinstance(piece, int) else quote(piece) for piece in pieces)
