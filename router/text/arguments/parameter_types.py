"""Which JSON types a tool's schema allows for a parameter. In doubt, it allows more."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

Types = frozenset[str]

ANY_TYPE: Types = frozenset({"string", "number", "integer", "boolean", "null", "array", "object"})
_NAMES: dict[type, str] = {
    str: "string",
    float: "number",
    int: "integer",
    bool: "boolean",
    list: "array",
    dict: "object",
}
_MOST_SUBSCHEMAS = 1024
_MOST_LEVELS = 16


def parameter_types(schema: dict[str, Any], name: str | None) -> Types:
    """Without a name, those of a parameter that the schema does not list."""
    walk = _Walk(schema)

    def of_parameter(keywords: dict[str, Any]) -> Types:
        if isinstance(listed := keywords.get("properties"), dict) and name in listed:
            return walk.allowed(listed[name], _of_value)
        if "patternProperties" in keywords:
            return ANY_TYPE
        return walk.allowed(keywords.get("additionalProperties"), _of_value)

    return walk.allowed(schema, of_parameter) or ANY_TYPE


def type_of(json_text: str) -> str:
    """Of a valid one."""
    by_start = {'"': "string", "[": "array", "{": "object", "n": "null"}
    if json_text[0] in "tf":
        return "boolean"
    return by_start.get(json_text[0], "integer" if json_text.lstrip("-").isdigit() else "number")


class _Walk:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._visits = 0

    def allowed(
        self, schema: object, own: Callable[[dict[str, Any]], Types], level: int = 0
    ) -> Types:
        """`own` says what one schema allows, apart from those that it combines."""
        self._visits += 1
        if not isinstance(schema, dict) or level > _MOST_LEVELS or self._visits > _MOST_SUBSCHEMAS:
            return frozenset() if schema is False else ANY_TYPE

        def each(parts: object) -> list[Types]:
            listed = parts if isinstance(parts, list) else []
            return [self.allowed(part, own, level + 1) for part in listed]

        unions = filter(None, (each(schema.get(keyword)) for keyword in ("anyOf", "oneOf")))
        return own(schema).intersection(
            *each(schema.get("allOf")),
            *each([self._target(schema["$ref"])] if "$ref" in schema else None),
            *(reduce(or_, options) for options in unions),
        )

    def _target(self, reference: object) -> object:
        start, *path = str(reference).split("/")
        found: object = self._root if start == "#" else None
        for step in path:
            key = step.replace("~1", "/").replace("~0", "~")
            found = found.get(key) if isinstance(found, dict) else None
        return found


def _of_value(keywords: dict[str, Any]) -> Types:
    named = keywords.get("type")
    types = ANY_TYPE.intersection(map(str, named if isinstance(named, list) else [named]))
    values = [keywords["const"]] if "const" in keywords else keywords.get("enum")
    if isinstance(values, list):
        types = frozenset(_NAMES.get(kind, "null") for kind in set(map(type, values)))
    if "number" in types:
        types |= {"integer"}
    return types | {"null"} if types and keywords.get("nullable") is True else types or ANY_TYPE
