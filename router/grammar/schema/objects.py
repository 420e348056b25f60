"""The rules for objects of a given shape: the named members in order, and then the others."""

from collections.abc import Iterator
from functools import cache
from math import inf
from typing import NamedTuple

from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.notations import ObjectSyntax
from splitserve.router.grammar.schema.rules import DEAD_END, Rules
from splitserve.router.grammar.schema.scalars import admits
from splitserve.router.grammar.schema.shapes import (
    ANY,
    NEVER,
    Count,
    Goal,
    Members,
    Object,
    String,
    Union,
    meet,
    negate,
)
from splitserve.router.grammar.schema.solver import Solver

MAX_PROPERTIES = 5000


class _Slot(NamedTuple):
    member: str  # in Lark
    number: Count  # how often it may come


def object_options(syntax: ObjectSyntax, shape: Object) -> Iterator[str]:
    rules = syntax.rules
    names = dict.fromkeys([*shape.order, *shape.properties, *shape.required])
    groups = _group_unnamed(rules.solver, shape, frozenset(names))
    # A name from a closed list is treated as a property, so that it cannot come twice.
    for string in (s for group, _ in groups for s in rules.solver.strings(group)):
        names |= dict.fromkeys(name for name in string.values or () if admits(string, name))
    if len(names) > MAX_PROPERTIES:
        raise SchemaError(f"properties: an object may have {MAX_PROPERTIES} at most")
    values = {name: rules.solver.value_of(shape, name) for name in syntax.ordered(names)}
    others = _other_member(syntax, groups, Members(ANY, ANY, ""))
    ways = _ways_to_hold(syntax, shape.some, values, set(shape.required), groups)
    for named, required, last in ways:
        slots = []
        for name, goal in named.items():
            if name in required or not rules.solver.is_impossible(goal):
                member = syntax.member([String(values={name: name})], goal)
                slots.append(_Slot(member, Count(int(name in required), 1)))
        if others and shape.size.least > len(required) + 1:
            raise SchemaError(
                "minProperties cannot be enforced, as a repeated name would count twice. "
                "List the properties, and set additionalProperties to false"
            )
        slots += [_Slot(others, Count())] if others else []
        slots += [_Slot(last, Count(1, 1))] if last else []
        if shape.size.least == 0 and not (required or last):
            yield syntax.empty()
        if slots:
            yield syntax.around(_members(rules, slots, shape.size, syntax.comma()))


def _group_unnamed(solver: Solver, shape: Object, named: frozenset[str]) -> list[tuple[Goal, Goal]]:
    """Splits the other names into groups, each with one goal for its values."""
    groups: list[tuple[Goal, Goal]] = [((Union([String(excluded=named)]),), ANY)]
    for every in sorted(shape.every, key=lambda every: every.value != NEVER):
        groups = [part for group in groups for part in _split(solver, *group, every)]
    return groups


def _split(solver: Solver, names: Goal, value: Goal, every: Members) -> Iterator[tuple[Goal, Goal]]:
    if not solver.shapes(inside := meet(names, every.names)):
        yield names, value
        return
    if not solver.is_impossible(narrower := meet(value, every.value)):
        yield inside, narrower
    if solver.shapes(outside := meet(names, negate(every.names, every.cause))):
        yield outside, value


def _other_member(syntax: ObjectSyntax, groups: list[tuple[Goal, Goal]], wanted: Members) -> str:
    rules, options = syntax.rules, []
    for names, value in groups:
        strings = rules.solver.strings(meet(names, wanted.names))
        strings = [string for string in strings if string.values is None]
        if strings and not rules.solver.is_impossible(value := meet(value, wanted.value)):
            options.append(syntax.member(strings, value))
    return rules.choice(*options) if options else ""


def _ways_to_hold(
    syntax: ObjectSyntax,
    needed: tuple[Members, ...],
    values: dict[str, Goal],
    required: set[str],
    groups: list[tuple[Goal, Goal]],
) -> Iterator[tuple[dict[str, Goal], set[str], str]]:
    """Each way: the named members' goals, the required names, and any unnamed member to end with.

    A needed member with no known name comes last, where no repeat of its name can override it.
    """
    if not needed:
        yield values, required, ""
        return
    rules = syntax.rules
    unnamed = _other_member(syntax, groups, some := needed[0])
    for named, present, last in _ways_to_hold(syntax, needed[1:], values, required, groups):
        fitting = {
            name: goal
            for name, value in named.items()
            if rules.solver.has_name(some.names, name)
            and not rules.solver.is_impossible(goal := meet(value, some.value))
        }
        if any(name in present and goal == named[name] for name, goal in fitting.items()):
            yield named, present, last
            continue
        yield from ((named | {n: goal}, present | {n}, last) for n, goal in fitting.items())
        if unnamed and last not in ("", unnamed):
            raise SchemaError(f"{some.cause} cannot be enforced: its objects overlap too much")
        if unnamed:
            yield named, present, unnamed


def _members(rules: Rules, slots: list[_Slot], size: Count, comma: str) -> str:
    """At least one. Halving keeps the rules shallow, however many properties there are."""

    @cache
    def room(start: int, stop: int) -> Count:
        numbers = [slot.number for slot in slots[start:stop]]
        return Count(sum(n.least for n in numbers), sum(n.most for n in numbers))

    @cache
    def some_of(start: int, stop: int, number: Count) -> str:
        if (number := number & Count(1) & room(start, stop)).is_empty:
            return DEAD_END
        if stop - start == 1:
            return rules.series(slots[start].member, number, comma)
        middle, options = (start + stop) // 2, []
        for left, right in _splits(number, room(start, middle), room(middle, stop)):
            first, second = some_of(start, middle, left), some_of(middle, stop, right)
            options.append(f"{first} {comma} {second}")
            options += [first] * (right.least <= 0) + [second] * (left.least <= 0)
        return rules.choice(*options)

    return some_of(0, len(slots), size)


def _splits(number: Count, left: Count, right: Count) -> Iterator[tuple[Count, Count]]:
    """The ways to share that number of members between two halves."""
    is_capped = number.most < left.most + right.most
    if not is_capped and number.least <= max(1, left.least + right.least):
        yield left, right
        return
    # Only the last slots are unbounded, and a bound on the other half makes this a short loop.
    if left.most == inf:
        yield from ((second, first) for first, second in _splits(number, right, left))
        return
    for count in range(left.least, int(min(left.most, number.most)) + 1):
        is_enough = not is_capped and count >= number.least
        rest = right & Count(number.least - count, number.most - count)
        if not rest.is_empty:
            yield Count(count, left.most if is_enough else count), rest
        if is_enough:
            return
