"""The rules for an object's punctuation and members, in each notation of a tool's arguments."""

from collections.abc import Iterable
from typing import Any

from splitserve.router.grammar.schema.rules import COLON, COMMA, Rules
from splitserve.router.grammar.schema.scalars import raw_strings
from splitserve.router.grammar.schema.shapes import (
    TYPES,
    Array,
    Goal,
    Object,
    Shape,
    String,
    Union,
)
from splitserve.router.grammar.schema.terminals import EMPTY, NOTHING, Terminal, either, regex
from splitserve.router.text.arguments.notations import BARE_KEY_ENDS, Tags
from splitserve.router.text.arguments.parameter_types import parameter_types

# All that the reader of a tagged value might take for each type.
_LOOKALIKES = {
    "null": regex("null|None"),
    "boolean": regex("[tT]rue|[fF]alse"),
    "number": regex("-?[0-9][0-9.eE+-]*"),
    "array": regex(r"\[(?s:.*)"),
    "object": regex(r"\{(?s:.*)"),
}


class ObjectSyntax:
    """In the notation of the rules' literals."""

    def __init__(self, rules: Rules) -> None:
        self.rules = rules

    def ordered(self, names: Iterable[str]) -> Iterable[str]:
        return sorted(names, key=str.lower) if self.rules.literals.fence else names

    def comma(self) -> str:
        return COMMA

    def empty(self) -> str:
        return self.around("")

    def around(self, members: str) -> str:
        return f'"{{" {members} "}}"'

    def member(self, names: list[String], value: Goal) -> str:
        key = f"{self.rules.scalars(names)} {COLON}"
        if self.rules.literals.fence:
            key = self.rules.choice(self._bare_key(names, ":"), key)
        return f"{key} {self.rules.value(value)}"

    def _bare_key(self, names: list[String], sign: str) -> str:
        return self.rules.closed(raw_strings(names, *BARE_KEY_ENDS[sign], unlike=EMPTY), sign)


class KeywordSyntax(ObjectSyntax):
    def around(self, members: str) -> str:
        return f'"(" {members} ")"'

    def member(self, names: list[String], value: Goal) -> str:
        return f"{self._bare_key(names, '=')} {self.rules.value(value)}"


class TagSyntax(ObjectSyntax):
    def __init__(self, rules: Rules, tags: Tags, schema: dict[str, Any]) -> None:
        super().__init__(rules)
        self._tags = tags
        self._schema = schema

    def comma(self) -> str:
        return self.rules.markup(self._tags.separator)

    def empty(self) -> str:
        return self.rules.markup(self._tags.end)

    def around(self, members: str) -> str:
        return f"{members} {self.comma()} {self.empty()}"

    def member(self, names: list[String], value: Goal) -> str:
        rules, tags, shapes = self.rules, self._tags, self.rules.solver.shapes(value)
        key, after = raw_strings(names, *tags.key_ends), tags.padding + tags.after_value
        strings = [shape for shape in shapes if isinstance(shape, String)]
        others = [shape for shape in shapes if not isinstance(shape, String)]
        unlike = NOTHING if tags.before_literal else self._misread(names, shapes)
        text = rules.closed(raw_strings(strings, tags.after_value, unlike=unlike), after)
        options = (
            f"{rules.closed(key, before + tags.padding)} {written}"
            for before, written in (
                (tags.before_value, text),
                (tags.before_literal or tags.before_value, self._literals(others, after)),
            )
        )
        return f"{rules.markup(tags.before_key)} {rules.choice(*options)}"

    def _misread(self, names: list[String], shapes: list[Shape]) -> Terminal:
        """The strings that would be read as another type, and might then break the schema."""
        types = parameter_types(self._schema, next(iter(names[0].values or [None])))
        types |= {"number"} if "integer" in types else set()
        return either(
            *(
                text
                for kind, text in _LOOKALIKES.items()
                if kind in types and not all(shape in shapes for shape in TYPES[kind])
            )
        )

    def _literals(self, shapes: Iterable[Shape], after: str) -> str:
        """A scalar is one lexeme with its closing tag, or a string's lexeme would outrun it."""
        rules, options = self.rules, []
        for shape in shapes:
            if isinstance(shape, Array | Object):
                text: Terminal | str = rules.value((Union([shape]),))
            else:
                [text] = rules.texts(shape, or_as_in_python=True)
            if isinstance(text, Terminal):
                options.append(rules.closed(text, after))
            else:
                options.append(f"{text} {rules.markup(after)}")
        return rules.choice(*options)
