"""Reads the keywords of one subschema, in the spelling of any draft from 4 to 2020-12."""

from collections.abc import Iterator
from fractions import Fraction
from math import inf, isfinite
from typing import Any, TypeVar

from splitserve.router.core.conversation import LARK_KEYWORD
from splitserve.router.grammar.schema import formats
from splitserve.router.grammar.schema.document import Document
from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.scalars import matching
from splitserve.router.grammar.schema.shapes import (
    ANY,
    NEVER,
    TYPES,
    Array,
    Bound,
    Contains,
    Count,
    Goal,
    Members,
    Number,
    Object,
    Pattern,
    Shape,
    String,
    Subschema,
    Union,
    negate,
)

T = TypeVar("T")

DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_CONDITIONAL = {"anyOf", "oneOf", "if", "dependencies", "dependentSchemas"}
_DYNAMIC = {"$dynamicRef", "$recursiveRef"}
# Any other keyword is an annotation.
CONSTRAINTS = {
    *("type", "const", "enum", "$ref", "allOf", "not", *_CONDITIONAL, *DEPENDENCIES, *_DYNAMIC),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "pattern", "format", "contentSchema", LARK_KEYWORD),
    *("minItems", "maxItems", "items", "prefixItems", "unevaluatedItems", "contains"),
    *("uniqueItems", "minProperties", "maxProperties", "properties", "required", "propertyNames"),
    *("patternProperties", "additionalProperties", "unevaluatedProperties"),
}
_KINDS = {dict: "an object", list: "an array", str: "a string", bool: "true or false"}


class Keywords:
    def __init__(self, document: Document, schema: Subschema) -> None:
        self._document = document
        self._schema = schema
        self.given = schema.keywords

    def place(self, keyword: str) -> str:
        return f"{keyword} at {self._schema.pointer}"

    def get(self, keyword: str, kind: type[T]) -> T:
        """An empty one, if it is absent."""
        if not isinstance(value := self.given.get(keyword, kind()), kind):
            raise SchemaError(f"{self.place(keyword)} must be {_KINDS[kind]}")
        return value

    def names(self, keyword: str, value: object) -> tuple[str, ...]:
        if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
            raise SchemaError(f"{self.place(keyword)} must be an array of strings")
        return tuple(dict.fromkeys(value))

    def goal(self, keyword: str) -> Goal:
        if keyword == "$ref":
            return self.as_goal(keyword, self._document.resolve(self._schema))
        return self.as_goal(keyword, self.given.get(keyword, True))

    def goals(self, keyword: str) -> list[Goal]:
        return [self.as_goal(keyword, value) for value in self.get(keyword, list)]

    def as_goal(self, keyword: str, value: object) -> Goal:
        if isinstance(value, bool):
            return ANY if value else NEVER
        if not isinstance(value, dict):
            raise SchemaError(f"{self.place(keyword)} must hold schemas, not {value!r:.40}")
        schema, constraints = self._document.subschema(value), CONSTRAINTS & value.keys()
        if constraints == {"$ref"} and isinstance(target := self._document.resolve(schema), dict):
            return (self._document.subschema(target),)  # so that all its uses share one rule
        return (schema,) if constraints else ANY

    def own_shapes(self) -> list[Shape]:
        """What it allows, but for the keywords that combine schemas."""
        for keyword in sorted(_DYNAMIC & self.given.keys()):
            raise SchemaError(f"{self.place(keyword)} is not supported. Use $ref.")
        types = self.given.get("type", list(TYPES))
        types = self.names("type", [types] if isinstance(types, str) else types)
        return [shape for name in types for shape in self._of_type(name)]

    def _of_type(self, name: str) -> list[Shape]:
        match name:
            case "number":
                return [self._number()]
            case "integer":
                return [self._number() & Number(step=Fraction(1))]
            case "string":
                return [self._string()]
            case "array":
                return [self._array()]
            case "object":
                return [self._object()]
            case "null" | "boolean":
                return TYPES[name]
        raise SchemaError(f"{self.place('type')} names the unknown type {name!r:.40}")

    def _fraction(self, keyword: str) -> Fraction:
        value = self.given[keyword]
        if type(value) is not int and not (type(value) is float and isfinite(value)):
            raise SchemaError(f"{self.place(keyword)} must be a number")
        return Fraction(str(value))

    def _count(self, noun: str, least: int = 0) -> Count:
        ends = {}
        for keyword in (f"min{noun}", f"max{noun}"):
            if keyword in self.given:
                if (value := self._fraction(keyword)) < 0 or value.denominator > 1:
                    raise SchemaError(f"{self.place(keyword)} must be a whole number, 0 or more")
                ends[keyword] = int(value)
        return Count(ends.get(f"min{noun}", least), ends.get(f"max{noun}", inf))

    def _bounds(self, keyword: str, inward: int) -> Iterator[Bound]:
        exclusive = self.given.get(other := f"exclusive{keyword.title()}", False)
        if keyword in self.given:
            yield Bound(self._fraction(keyword), inward if exclusive is True else 0)
        if not isinstance(exclusive, bool):
            yield Bound(self._fraction(other), inward)

    def _number(self) -> Number:
        step = abs(self._fraction("multipleOf")) if "multipleOf" in self.given else None
        if step == 0:
            raise SchemaError(f"{self.place('multipleOf')} must be above 0")
        low = max(self._bounds("minimum", 1), default=Bound(-inf))
        return Number(low, min(self._bounds("maximum", -1), default=Bound(inf)), step)

    def _pattern(self, keyword: str, source: str) -> Pattern:
        try:
            matching(pattern := Pattern(source, is_lark=keyword == LARK_KEYWORD))
        except SchemaError as error:
            raise SchemaError(f"{self.place(keyword)}: {source!r:.100}: {error}") from None
        return pattern

    def _string(self) -> String:
        patterns, obstacle = [], ""
        if source := self.get("pattern", str):
            patterns.append(self._pattern("pattern", source))
        if LARK_KEYWORD in self.given:
            patterns.append(self._pattern(LARK_KEYWORD, self.get(LARK_KEYWORD, str)))
        name = self.get("format", str)
        is_spelled_out = name in formats.NAMES_OF_PATTERNS and (source or "allOf" in self.given)
        if name in formats.FORMATS:
            patterns.append(Pattern(f"^({formats.FORMATS[name]})$", True, name in formats.COMPLETE))
        elif name and name not in formats.FREE and not is_spelled_out:
            obstacle = f"{self.place('format')}: {name!r:.40} cannot be enforced. Use a pattern."
        if self.goal("contentSchema") != ANY:
            obstacle = f"{self.place('contentSchema')} cannot be enforced"
        return String(self._count("Length"), tuple(patterns), obstacle=obstacle)

    def _array(self) -> Array:
        is_tuple = isinstance(self.given.get("items"), list)
        listed, others = ("items", "additionalItems") if is_tuple else ("prefixItems", "items")
        rest, obstacle = self.goal(others), ""
        if others not in self.given:
            rest = self.goal(keyword := "unevaluatedItems")
            if rest != ANY and self.given.keys() & {"$ref", "allOf", "contains", *_CONDITIONAL}:
                rest, obstacle = ANY, f"{self.place(keyword)} cannot be enforced"
        contains = []
        if "contains" in self.given:
            number = self._count("Contains", least=1)
            contains.append(Contains(0, self.goal("contains"), number, self.place("contains")))
        unique = self.place("uniqueItems") if self.get("uniqueItems", bool) else ""
        prefix = tuple(self.goals(listed))
        return Array(self._count("Items"), prefix, rest, tuple(contains), unique, obstacle)

    def _object(self) -> Object:
        every, obstacle = [], ""
        names: Goal
        for source, value in self.get(keyword := "patternProperties", dict).items():
            names = (Union([String(patterns=(self._pattern(keyword, source),))]),)
            every.append(Members(names, self.as_goal(keyword, value), self.place(keyword)))
        if (value := self.goal(keyword := "additionalProperties")) != ANY:
            every.append(Members((Union([self._unlisted()]),), value, self.place(keyword)))
        if (names := self.goal(keyword := "propertyNames")) != ANY:
            every.append(Members(negate(names, self.place(keyword)), NEVER, self.place(keyword)))
        if (value := self.goal(keyword := "unevaluatedProperties")) != ANY:
            if (unevaluated := self._unevaluated(())) is None:
                obstacle = f"{self.place(keyword)} cannot be enforced beside alternatives"
            else:
                every.append(Members((Union([unevaluated]),), value, self.place(keyword)))
        listed: dict[str, Any] = self.get("properties", dict)
        return Object(
            self._count("Properties"),
            {name: self.as_goal("properties", value) for name, value in listed.items()},
            self.names("required", self.given.get("required", [])),
            tuple(every),
            obstacle=obstacle,
        )

    def _unlisted(self) -> String:
        sources = self.get(keyword := "patternProperties", dict)
        patterns = tuple(self._pattern(keyword, s)._replace(wanted=False) for s in sources)
        return String(patterns=patterns, excluded=frozenset(self.get("properties", dict)))

    def _unevaluated(self, outer: tuple[Subschema, ...]) -> String | None:
        """The names that neither it nor its parts cover, unless that depends on the value."""
        if "additionalProperties" in self.given or (
            outer and "unevaluatedProperties" in self.given
        ):
            return String(values={})
        if self.given.keys() & _CONDITIONAL or self._schema in outer:
            return None
        names = self._unlisted()
        for goal in self.goals("allOf") + ([self.goal("$ref")] if "$ref" in self.given else []):
            for part in goal:
                if isinstance(part, Subschema):
                    inner = Keywords(self._document, part)._unevaluated((*outer, self._schema))
                    if inner is None:
                        return None
                    names &= inner
        return names
