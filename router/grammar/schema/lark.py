"""A schema's grammar."""

from collections.abc import Mapping
from typing import Any

from splitserve.router.grammar.schema.arrays import array_options
from splitserve.router.grammar.schema.document import Document
from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.keywords import CONSTRAINTS
from splitserve.router.grammar.schema.notations import KeywordSyntax, ObjectSyntax, TagSyntax
from splitserve.router.grammar.schema.objects import object_options
from splitserve.router.grammar.schema.rules import Rules
from splitserve.router.grammar.schema.shapes import Array, Object
from splitserve.router.grammar.schema.solver import Solver
from splitserve.router.text.arguments.notations import JSON, Notation, Tags

_WHITE_SPACE = r"/[ \t\n\r]+/"


def schema_to_lark(
    schema: dict[str, Any],
    free_white_space: bool = False,
    notation: Notation = JSON,
    tokens: Mapping[str, int] | None = None,
) -> str:
    """A notation other than JSON is for a tool's arguments, and so for objects."""
    document = Document(schema)
    solver, goal = Solver(document), (document.subschema(schema),)
    rules = Rules(solver, JSON if isinstance(notation, Tags) else notation, tokens or {})
    syntax = outermost = ObjectSyntax(rules)
    if isinstance(notation, Tags):
        outermost = TagSyntax(rules, notation, schema)
    elif notation.keywords:
        outermost = KeywordSyntax(rules)
    if outermost is syntax:
        root = rules.choice(rules.value(goal))
    else:
        objects = [shape for shape in solver.shapes(goal) if isinstance(shape, Object)]
        each = (option for shape in objects for option in object_options(outermost, shape))
        root = rules.choice(rules.scalars(objects), *each)
    while rules.unwritten:
        match rules.unwritten.pop():
            case name, Array() as array:
                rules.add(name, *array_options(rules, array))
            case name, Object() as shape:
                rules.add(name, *object_options(syntax, shape))
    if (lines := rules.lines(root)) is None:
        raise _unsatisfiable(document, solver, schema)
    start = "root"
    if free_white_space and notation == JSON:
        start = f"{_WHITE_SPACE}? root {_WHITE_SPACE}?\n%ignore {_WHITE_SPACE}"
    return "\n".join([f"start: {start}", f"root: {root}", *lines])


def _unsatisfiable(document: Document, solver: Solver, schema: dict[str, Any]) -> SchemaError:
    """Names the innermost required property that is at fault."""
    properties, required = schema.get("properties"), schema.get("required")
    if isinstance(properties, dict) and isinstance(required, list):
        for name, inner in properties.items():
            is_needed = name in required and isinstance(inner, dict)
            if is_needed and solver.is_impossible((document.subschema(inner),)):
                return _unsatisfiable(document, solver, inner)
    keywords = ", ".join(keyword for keyword in schema if keyword in CONSTRAINTS)
    return SchemaError(f"no value satisfies {keywords} at {document.subschema(schema).pointer}")
