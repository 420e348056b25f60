"""Builds the grammar of a reply, in llguidance's dialect of Lark."""

from splitserve.router.core.json_input import Json
from splitserve.router.core.literals import quote
from splitserve.router.text.tokenizer import Tokenizer


class LarkBuilder:
    """Its methods return Lark expressions, and note the rules and grammars that those need."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.rules = ["TEXT: /(?s:.*)/"]
        self.inner_grammars: list[Json] = []

    def marker(self, text: str) -> str:
        """llguidance never matches a special token by its spelling."""
        token = self.tokenizer.added_id(text)
        return quote(text) if token is None else f"<[{token}]>"

    def text_through(self, marker: str) -> str:
        """The reply's parser sees a marker that is spelled out, so the grammar must too."""
        name = f"through_{len(self.rules)}"
        self.rules.append(f"{name}[lazy]: TEXT {quote(marker)}")
        if self.tokenizer.added_id(marker) is None:
            return name
        return f"({name} | TEXT {self.marker(marker)})"

    def json(self, schema: Json, tool: str) -> str:
        """A grammar of its own, so that each `$ref` finds its definitions."""
        return self.refer_to({"schema": schema, "tool": tool})

    def refer_to(self, grammar: Json) -> str:
        name = f"inner_{len(self.inner_grammars)}"
        self.inner_grammars.append(grammar | {"name": name})
        return f"@{name}"
