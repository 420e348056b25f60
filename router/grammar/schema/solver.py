"""Works out a goal as a union of shapes. It is here that schemas are combined and negated."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from splitserve.router.grammar.schema.document import Document
from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.keywords import DEPENDENCIES, Keywords
from splitserve.router.grammar.schema.scalars import admits, has_strings, list_numbers
from splitserve.router.grammar.schema.shapes import (
    ANY,
    EVERYTHING,
    NEVER,
    Array,
    Constant,
    Goal,
    Not,
    Number,
    Object,
    Shape,
    String,
    Subschema,
    Term,
    Union,
    exactly,
    intersect,
    meet,
)

MAX_ALTERNATIVES = 1024
_NO_OBJECTS: list[Shape] = [shape for shape in EVERYTHING if not isinstance(shape, Object)]


class _CircularError(SchemaError):
    pass


class Solver:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._shapes: dict[Goal, list[Shape]] = {ANY: EVERYTHING}
        self._open: set[Goal] = set()
        self._undecided: set[Goal] = set()

    def shapes(self, goal: Goal) -> list[Shape]:
        if goal not in self._shapes:
            with self._working_on(goal):
                if len(goal) == 1:
                    self._shapes[goal] = self._expand(goal[0])
                else:
                    first, last = self.shapes(goal[:-1]), self.shapes(goal[-1:])
                    self._shapes[goal] = self._both(first, last, "allOf")
        return self._shapes[goal]

    def is_impossible(self, goal: Goal) -> bool:
        """False where that is not plain to see, as inside a recursion."""
        if goal not in self._undecided:
            try:
                return not self.shapes(goal)
            except _CircularError:
                self._undecided.add(goal)
        return False

    def strings(self, goal: Goal) -> list[String]:
        return [shape for shape in self.shapes(goal) if isinstance(shape, String)]

    def has_name(self, names: Goal, name: str) -> bool:
        fitting = [shape for shape in self.strings(names) if admits(shape, name)]
        if fitting and all(shape.obstacle for shape in fitting):
            raise SchemaError(fitting[0].obstacle)
        return bool(fitting)

    def value_of(self, shape: Object, name: str) -> Goal:
        others = (every.value for every in shape.every if self.has_name(every.names, name))
        return meet(shape.properties.get(name, ANY), *others)

    @contextmanager
    def _working_on(self, goal: Goal) -> Iterator[None]:
        if goal in self._open:
            raise _CircularError("a $ref leads back to itself with no array or object between")
        self._open.add(goal)
        try:
            yield
        finally:
            self._open.remove(goal)

    def _expand(self, term: Term) -> list[Shape]:
        match term:
            case Union(shapes):
                return [shape for shape in shapes if not self._is_empty(shape)]
            case Not(goal, cause):
                return self._minus(EVERYTHING, self.shapes(goal), cause)
        return self._read(term, EVERYTHING)

    def _read(self, schema: Subschema, within: list[Shape]) -> list[Shape]:
        keywords = Keywords(self._document, schema)
        shapes = self._both(within, keywords.own_shapes(), keywords.place("type"))
        for keyword in keywords.given:
            shapes = self._apply(keywords, keyword, shapes)
        return shapes

    def _apply(self, keywords: Keywords, keyword: str, shapes: list[Shape]) -> list[Shape]:
        cause = keywords.place(keyword)

        def narrowed(start: list[Shape], goal: Goal) -> list[Shape]:
            return self._both(start, self.shapes(goal), cause)

        match keyword:
            case "properties" | "additionalProperties" if any(
                isinstance(shape, Object) for shape in shapes
            ):
                listed = Object(order=tuple(keywords.get("properties", dict)))
                return [shape & listed if isinstance(shape, Object) else shape for shape in shapes]
            case "const":
                return self._both(shapes, exactly([keywords.given[keyword]], cause), cause)
            case "enum":
                return self._both(shapes, exactly(keywords.get(keyword, list), cause), cause)
            case "$ref":
                return narrowed(shapes, keywords.goal(keyword))
            case "allOf":
                for goal in keywords.goals(keyword):
                    shapes = self._all_of(shapes, goal, cause)
            case "anyOf":
                options = [shape for goal in keywords.goals(keyword) for shape in self.shapes(goal)]
                return self._both(shapes, options, cause)
            case "oneOf":
                return self._one_of(shapes, keywords.goals(keyword), cause)
            case "not":
                return self._minus(shapes, self.shapes(keywords.goal(keyword)), cause)
            case "if" if keywords.given.keys() & {"then", "else"}:
                condition = keywords.goal(keyword)
                met = narrowed(narrowed(shapes, condition), keywords.goal("then"))
                otherwise = narrowed(shapes, keywords.goal("else"))
                return met + self._minus(otherwise, self.shapes(condition), cause)
            case _ if keyword in DEPENDENCIES:
                for name, needs in keywords.get(keyword, dict).items():
                    absent = self._both(shapes, [Object(properties={name: NEVER})], cause)
                    present = self._both(shapes, [Object(required=(name,))], cause)
                    if isinstance(needs, list):
                        goal = (Union([Object(required=keywords.names(keyword, needs))]),)
                    else:
                        goal = keywords.as_goal(keyword, needs)
                    others = self._both(shapes, _NO_OBJECTS, cause)
                    shapes = _bounded([*others, *absent, *narrowed(present, goal)], 0, cause)
        return shapes

    def _all_of(self, shapes: list[Shape], goal: Goal, cause: str) -> list[Shape]:
        match goal:
            # Its options may be told apart only by what is required around it.
            case (Subschema() as schema,) if "oneOf" in schema.keywords:
                with self._working_on(goal):
                    return self._read(schema, shapes)
        return self._both(shapes, self.shapes(goal), cause)

    def _one_of(self, shapes: list[Shape], goals: list[Goal], cause: str) -> list[Shape]:
        """Each option, less the others that overlap it."""
        whole = [self.shapes(goal) for goal in goals]
        options = [self._both(shapes, option, cause) for option in whole]
        remaining = list(options)
        for first, second in _pairs_that_may_overlap(options):
            if self._both(options[first], whole[second], cause):
                remaining[first] = self._minus(remaining[first], whole[second], cause)
                remaining[second] = self._minus(remaining[second], whole[first], cause)
        return [shape for option in remaining for shape in option]

    def _both(self, first: list[Shape], second: list[Shape], cause: str) -> list[Shape]:
        common = (shape for a in first for b in second if (shape := self._common(a, b)))
        return _bounded(common, len(first) + len(second), cause)

    def _common(self, a: Shape, b: Shape) -> Shape | None:
        shape = intersect(a, b)
        return None if shape is None or self._is_empty(shape) else shape

    def _minus(self, shapes: list[Shape], unwanted: list[Shape], cause: str) -> list[Shape]:
        for other in unwanted:
            parts = (part for shape in shapes for part in self._outside(shape, other, cause))
            shapes = _bounded(parts, len(shapes), cause)
        return shapes

    def _outside(self, shape: Shape, other: Shape, cause: str) -> list[Shape]:
        if self._common(shape, other) is None:
            return [shape]
        parts = self._both([shape], list(other.violations(cause)), cause)
        return [*parts, replace(shape, obstacle=other.obstacle)] if other.obstacle else parts

    def _is_empty(self, shape: Shape) -> bool:
        """False where that is not plain to see. The rules that lead nowhere are dropped later."""
        match shape:
            case Constant():
                return False
            case Number():
                return list_numbers(shape, 2) == []
            case String():
                return not has_strings(shape)
            case Array():
                return self._has_no_arrays(shape)
        return self._has_no_objects(shape)

    def _has_no_arrays(self, shape: Array) -> bool:
        needed = range(min(shape.length.least, len(shape.prefix) + 1))
        if shape.length.is_empty or any(self.is_impossible(shape.item(i)) for i in needed):
            return True
        for start, goal, number, _ in shape.contains:
            items = [*shape.prefix[start:], shape.rest]
            if number.least and all(self.is_impossible(meet(item, goal)) for item in items):
                return True
        return False

    def _has_no_objects(self, shape: Object) -> bool:
        if shape.size.is_empty or len(shape.required) > shape.size.most:
            return True
        if any(self.is_impossible(self.value_of(shape, name)) for name in shape.required):
            return True
        return any(self.is_impossible(some.value) for some in shape.some)


def _bounded(shapes: Iterable[Shape], given: int, cause: str) -> list[Shape]:
    """Combining alternatives multiplies them. As many as were given are always allowed."""
    kept: list[Shape] = []
    for shape in shapes:
        if not (isinstance(shape, Constant) and shape in kept):
            kept.append(shape)
        if len(kept) > max(MAX_ALTERNATIVES, given):
            raise SchemaError(f"{cause} makes over {MAX_ALTERNATIVES} alternatives. Simplify it.")
    return kept


def _pairs_that_may_overlap(options: list[list[Shape]]) -> Iterator[tuple[int, int]]:
    """Long lists of titled constants are common, and need not be compared pair by pair."""
    holders: dict[object, list[int]] = {}
    unlisted: list[int] = []
    for index, shapes in enumerate(options):
        listed = [s.values for s in shapes if isinstance(s, Number | String) and s.values]
        if len(listed) < len(shapes):
            earlier: Iterable[int] = range(index)
            unlisted.append(index)
        else:
            same = [holders.setdefault(value, []) for values in listed for value in values]
            earlier = sorted({*unlisted, *(other for others in same for other in others)})
            for others in same:
                others.append(index)
        yield from ((other, index) for other in earlier)
