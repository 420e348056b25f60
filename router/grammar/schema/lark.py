"""A schema's grammar."""

from collections.abc import Sequence
from typing import Any

from splitserve.router.grammar.schema.arrays import Arrays
from splitserve.router.grammar.schema.document import Document
from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.keywords import CONSTRAINTS
from splitserve.router.grammar.schema.objects import Objects
from splitserve.router.grammar.schema.rules import Rules
from splitserve.router.grammar.schema.scalars import number_terminal, string_terminal
from splitserve.router.grammar.schema.shapes import Array, Constant, Goal, Number, Object, Shape
from splitserve.router.grammar.schema.solver import Solver
from splitserve.router.grammar.schema.terminals import Terminal, either, literal

_WHITE_SPACE = r"/[ \t\n\r]+/"


def schema_to_lark(schema: dict[str, Any], free_white_space: bool = False) -> str:
    document = Document(schema)
    writer = _Writer(solver := Solver(document))
    if (lines := writer.lines((document.subschema(schema),))) is None:
        raise _unsatisfiable(document, solver, schema)
    if free_white_space:
        lines[0] = f"start: {_WHITE_SPACE}? root {_WHITE_SPACE}?\n%ignore {_WHITE_SPACE}"
    return "\n".join(lines)


class _Writer:
    def __init__(self, solver: Solver) -> None:
        self._solver = solver
        self._rules = Rules()
        self._arrays = Arrays(solver, self._rules, self._value)
        self._objects = Objects(solver, self._rules, self._value, self._scalars)
        self._symbols: dict[Goal, str] = {}
        self._unwritten: list[tuple[str, Array | Object]] = []

    def lines(self, goal: Goal) -> list[str] | None:
        root = self._rules.choice(self._value(goal))
        while self._unwritten:
            match self._unwritten.pop():
                case name, Array() as array:
                    self._rules.add(name, *self._arrays.options(array))
                case name, Object() as shape:
                    self._rules.add(name, *self._objects.options(shape))
        lines = self._rules.lines(root)
        return lines and ["start: root", f"root: {root}", *lines]

    def _value(self, goal: Goal) -> str:
        if goal not in self._symbols:
            shapes = self._solver.shapes(goal)
            symbol = self._scalars(shapes)
            if nested := [shape for shape in shapes if isinstance(shape, Array | Object)]:
                self._rules.add(name := self._rules.new(), symbol)
                self._unwritten += ((name, shape) for shape in nested)
                symbol = name
            self._symbols[goal] = symbol
        return self._symbols[goal]

    def _scalars(self, shapes: Sequence[Shape]) -> str:
        """A symbol for those that are neither arrays nor objects."""
        texts: list[Terminal | str] = []
        for shape in shapes:
            if shape.obstacle:
                raise SchemaError(shape.obstacle)
            if isinstance(shape, Constant):
                texts.append(literal(shape.text))
            elif isinstance(shape, Number):
                texts.append(number_terminal(shape))
            elif not isinstance(shape, Array | Object):
                texts.append(string_terminal(shape))
        terminal = self._rules.terminal(either(*(t for t in texts if isinstance(t, Terminal))))
        rules = [text for text in texts if isinstance(text, str)]
        return self._rules.choice(terminal, *rules) if rules else terminal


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
