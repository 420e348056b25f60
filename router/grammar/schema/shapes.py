"""Sets of JSON values of one type. Any schema is a union of these.

`a & b` holds what both of one type hold, and `violations` yields shapes that together hold the
other values of that type. The values inside arrays and objects are described by goals: lists of
constraints that are worked out only when they are needed, so schemas may be recursive. A shape's
`obstacle` is the error to raise if it is ever written out, and a `cause` names a keyword.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise
from math import gcd, inf, isfinite, lcm
from typing import Any, NamedTuple, TypeVar

from splitserve.router.grammar.schema.errors import SchemaError

K = TypeVar("K")


@dataclass(frozen=True, slots=True, eq=False)
class Subschema:
    keywords: dict[str, Any]
    pointer: str
    base_uri: str


@dataclass(frozen=True, slots=True, eq=False)
class Union:
    shapes: list["Shape"]


class Not(NamedTuple):
    goal: "Goal"
    cause: str  # the keyword that negates it, and its place


Term = Subschema | Union | Not
Goal = tuple[Term, ...]  # a value must meet them all

ANY: Goal = ()
NEVER: Goal = (Union([]),)


def meet(*goals: Goal) -> Goal:
    terms = dict.fromkeys(term for goal in goals for term in goal)
    return NEVER if NEVER[0] in terms else tuple(terms)


def negate(goal: Goal, cause: str) -> Goal:
    if goal in (ANY, NEVER):
        return NEVER if goal == ANY else ANY
    return goal[0].goal if len(goal) == 1 and isinstance(goal[0], Not) else (Not(goal, cause),)


class Count(NamedTuple):
    least: int = 0
    most: float = inf

    def __and__(self, other: "Count") -> "Count":
        return Count(max(self.least, other.least), min(self.most, other.most))

    @property
    def is_empty(self) -> bool:
        return self.least > self.most

    def violations(self) -> Iterator["Count"]:
        if self.least:
            yield Count(0, self.least - 1)
        if self.most < inf:
            yield Count(int(self.most) + 1)


ANY_COUNT = Count()


def _common(a: Mapping[K, str] | None, b: Mapping[K, str] | None) -> Mapping[K, str] | None:
    if a is None or b is None:
        return b if a is None else a
    return {value: text for value, text in a.items() if value in b}


def _cannot_negate(cause: str, keyword: str) -> str:
    return f"{cause} cannot be enforced, since it rules out a value by its {keyword}"


@dataclass(frozen=True, slots=True)
class Constant:
    text: str  # null, true or false
    obstacle: str = ""

    def __and__(self, other: "Constant") -> "Constant":
        return self

    def violations(self, cause: str) -> Iterator["Constant"]:
        yield from ()


class Bound(NamedTuple):
    value: Fraction | float  # a float only if it is infinite
    nudge: int = 0  # 1 for just above the value, and -1 for just below


@dataclass(frozen=True, slots=True)
class Number:
    low: Bound = Bound(-inf)  # noqa: RUF009
    high: Bound = Bound(inf)  # noqa: RUF009
    step: Fraction | None = None  # of which it is a multiple
    non_steps: tuple[Fraction, ...] = ()
    values: Mapping[Fraction, str] | None = None  # with the schema's spelling of each
    obstacle: str = ""  # why it cannot be enforced

    def __and__(self, other: "Number") -> "Number":
        step = self.step or other.step
        if (a := self.step) and (b := other.step):
            step = Fraction(lcm(a.numerator, b.numerator), gcd(a.denominator, b.denominator))
        return Number(
            max(self.low, other.low),
            min(self.high, other.high),
            step,
            self.non_steps + other.non_steps,
            _common(self.values, other.values),
            self.obstacle or other.obstacle,
        )

    def violations(self, cause: str) -> Iterator["Number"]:
        if self.low.value > -inf:
            yield Number(high=Bound(self.low.value, self.low.nudge - 1))
        if self.high.value < inf:
            yield Number(low=Bound(self.high.value, self.high.nudge + 1))
        if self.step:
            yield Number(non_steps=(self.step,))
        yield from (Number(step=step) for step in self.non_steps)
        if self.values is not None:
            ends: list[Fraction | float] = [-inf, *sorted(self.values), inf]
            for below, above in pairwise(ends):
                yield Number(Bound(below, 1), Bound(above, -1))


class Pattern(NamedTuple):
    source: str
    wanted: bool = True
    is_complete: bool = True  # or else it matches only some of the strings of its format
    is_lark: bool = False  # a grammar of the whole string, and not a regular expression


@dataclass(frozen=True, slots=True)
class String:
    length: Count = ANY_COUNT
    patterns: tuple[Pattern, ...] = ()
    values: Mapping[str, str] | None = None
    excluded: frozenset[str] = frozenset()
    obstacle: str = ""

    def __and__(self, other: "String") -> "String":
        return String(
            self.length & other.length,
            tuple(dict.fromkeys(self.patterns + other.patterns)),
            _common(self.values, other.values),
            self.excluded | other.excluded,
            self.obstacle or other.obstacle,
        )

    def violations(self, cause: str) -> Iterator["String"]:
        yield from map(String, self.length.violations())
        for pattern in self.patterns:
            yield String(
                patterns=(pattern._replace(wanted=not pattern.wanted),),
                obstacle="" if pattern.is_complete else _cannot_negate(cause, "format"),
            )
        if self.values is not None:
            yield String(excluded=frozenset(self.values))
        if self.excluded:
            yield String(values={value: value for value in sorted(self.excluded)})


class Contains(NamedTuple):
    """How many of the items from an index on meet a goal."""

    start: int
    goal: Goal
    number: Count
    cause: str


@dataclass(frozen=True, slots=True)
class Array:
    length: Count = ANY_COUNT
    prefix: tuple[Goal, ...] = ()
    rest: Goal = ANY
    contains: tuple[Contains, ...] = ()
    unique: str = ""  # the keyword that asks for it, and its place
    obstacle: str = ""

    def item(self, index: int) -> Goal:
        return self.prefix[index] if index < len(self.prefix) else self.rest

    def __and__(self, other: "Array") -> "Array":
        listed = range(max(len(self.prefix), len(other.prefix)))
        return Array(
            self.length & other.length,
            tuple(meet(self.item(index), other.item(index)) for index in listed),
            meet(self.rest, other.rest),
            tuple(dict.fromkeys(self.contains + other.contains)),
            self.unique or other.unique,
            self.obstacle or other.obstacle,
        )

    def violations(self, cause: str) -> Iterator["Array"]:
        yield from map(Array, self.length.violations())
        for index, goal in enumerate(self.prefix):
            yield Array(Count(index + 1), (*[ANY] * index, negate(goal, cause)))
        if self.rest != ANY:
            misfit = Contains(len(self.prefix), negate(self.rest, cause), Count(1), cause)
            yield Array(contains=(misfit,))
        for contains in self.contains:
            for number in contains.number.violations():
                yield Array(contains=(contains._replace(number=number),))
        if self.unique:
            yield Array(Count(2), obstacle=_cannot_negate(cause, "uniqueItems"))


class Members(NamedTuple):
    """Those whose names meet one goal, with values that meet another."""

    names: Goal
    value: Goal
    cause: str


@dataclass(frozen=True, slots=True)
class Object:
    size: Count = ANY_COUNT
    properties: Mapping[str, Goal] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    every: tuple[Members, ...] = ()  # each member with such a name has such a value
    some: tuple[Members, ...] = ()  # there is such a member
    order: tuple[str, ...] = ()  # in which the schema lists the properties
    obstacle: str = ""

    def __and__(self, other: "Object") -> "Object":
        properties = {**self.properties, **other.properties}
        for name in self.properties.keys() & other.properties.keys():
            properties[name] = meet(self.properties[name], other.properties[name])
        return Object(
            self.size & other.size,
            properties,
            tuple(dict.fromkeys(self.required + other.required)),
            tuple(dict.fromkeys(self.every + other.every)),
            tuple(dict.fromkeys(self.some + other.some)),
            self.order + other.order,
            self.obstacle or other.obstacle,
        )

    def violations(self, cause: str) -> Iterator["Object"]:
        yield from map(Object, self.size.violations())
        yield from (Object(properties={name: NEVER}) for name in self.required)
        for name, goal in self.properties.items():
            yield Object(properties={name: negate(goal, cause)}, required=(name,))
        for names, value, _ in self.every:
            yield Object(some=(Members(names, negate(value, cause), cause),))
        for names, value, _ in self.some:
            yield Object(every=(Members(names, negate(value, cause), cause),))


Shape = Constant | Number | String | Array | Object

TYPES: dict[str, list[Shape]] = {
    "null": [Constant("null")],
    "boolean": [Constant("true"), Constant("false")],
    "number": [Number()],
    "string": [String()],
    "array": [Array()],
    "object": [Object()],
}
EVERYTHING = [shape for shapes in TYPES.values() for shape in shapes]


def intersect(a: Shape, b: Shape) -> Shape | None:
    """Nothing, if they are of different types."""
    if type(a) is not type(b) or (isinstance(a, Constant) and a != b):
        return None
    return a & b  # type: ignore[operator]


def exactly(values: list[object], cause: str) -> list[Shape]:
    """The shapes of an `enum`."""
    shapes: list[Shape] = []
    numbers: dict[Fraction, str] = {}
    strings: dict[str, str] = {}
    for value in values:
        if value is None or isinstance(value, bool):
            shapes.append(Constant({None: "null", True: "true", False: "false"}[value]))
        elif isinstance(value, float) and not isfinite(value):
            raise SchemaError(f"{cause} may hold only finite numbers, not {value}")
        elif isinstance(value, int | float):
            numbers[Fraction(str(value))] = str(value)
        elif isinstance(value, str):
            strings[value] = value
        elif isinstance(value, list):
            items = tuple((Union(exactly([item], cause)),) for item in value)
            shapes.append(Array(Count(len(items), len(items)), items))
        elif isinstance(value, dict):
            members = {name: (Union(exactly([v], cause)),) for name, v in value.items()}
            others = Members((Union([String(excluded=frozenset(value))]),), NEVER, "")
            shapes.append(Object(ANY_COUNT, members, tuple(value), (others,), order=tuple(value)))
    scalars: list[Number | String] = [Number(values=numbers), String(values=strings)]
    return shapes + [shape for shape in scalars if shape.values]
