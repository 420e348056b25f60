"""The rules for arrays of a given shape."""

from collections.abc import Iterator
from itertools import product
from math import inf

from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.rules import COMMA, Rules
from splitserve.router.grammar.schema.scalars import (
    admits,
    list_numbers,
    number_text,
)
from splitserve.router.grammar.schema.shapes import (
    Array,
    Constant,
    Count,
    Goal,
    Number,
    String,
    meet,
    negate,
)

MAX_UNIQUE_VALUES = 64  # the bits of a rule's parameter
_MAX_STATES = 256

_State = tuple[int, tuple[int, ...]]  # the items so far, and how many meet each `contains`


def array_options(rules: Rules, shape: Array) -> Iterator[str]:
    if shape.length.least == 0 and not any(c.number.least for c in shape.contains):
        yield '"[" "]"'
    if shape.length.most == 0:
        return
    can_repeat = shape.length.most > 1 and not rules.solver.is_impossible(shape.item(1))
    if shape.unique and can_repeat:
        contents = _unique(rules, shape)
    else:
        contents = _counted(rules, shape) if shape.contains else _plain(rules, shape)
    yield from (f'"[" {items} "]"' for items in contents)


def _plain(rules: Rules, shape: Array) -> Iterator[str]:
    (least, most), before = shape.length, ""
    for length, goal in enumerate(shape.prefix, 1):
        if length > most:
            return
        items = rules.choice(before + rules.value(goal))
        if length >= least:
            yield items
        before = f"{items} {COMMA} "
    if (more := Count(least - len(shape.prefix), most - len(shape.prefix))).most > 0:
        yield before + rules.series(rules.value(shape.rest), more)


def _counted(rules: Rules, shape: Array) -> Iterator[str]:
    """A rule for each state that the items so far may lead to."""
    start: _State = 0, (0,) * len(shape.contains)
    pending, names = [start], {start: ""}
    while pending:
        length, counts = state = pending.pop()
        wanted = zip(shape.contains, counts, strict=True)
        if length >= max(shape.length.least, 1) and all(n >= c.number.least for c, n in wanted):
            yield names[state]
        for goal, following in _steps(rules, shape, state):
            if following not in names:
                if len(names) > _MAX_STATES:
                    raise SchemaError(f"{shape.contains[0].cause} has too much to count")
                names[following] = rules.new()
                pending.append(following)
            before = f"{names[state]} {COMMA} " if length else ""
            rules.add(names[following], before + rules.value(goal))


def _steps(rules: Rules, shape: Array, state: _State) -> Iterator[tuple[Goal, _State]]:
    (length, counts), (least, most) = state, shape.length
    if length >= most:
        return
    choices: list[list[tuple[Goal, int]]] = []
    for (start, goal, number, cause), count in zip(shape.contains, counts, strict=True):
        has_most = number.most < inf
        if length < start or (count >= number.least and not has_most):
            choices.append([((), count)])
        else:
            miss = negate(goal, cause) if has_most else ()
            choices.append([(miss, count), *[(goal, count + 1)] * (count < number.most)])
    last = max(1, least, len(shape.prefix), *(contains.start for contains in shape.contains))
    following = length + 1 if most < inf else min(length + 1, last)
    for choice in product(*choices):
        goal = meet(shape.item(length), *(goal for goal, _ in choice))
        if not rules.solver.is_impossible(goal):
            yield goal, (following, tuple(count for _, count in choice))


def _unique(rules: Rules, shape: Array) -> Iterator[str]:
    """A rule whose parameter has a bit for each value that has been used."""
    values = None if shape.prefix or shape.contains else _list(rules, shape.rest)
    if values is None or len(values) > MAX_UNIQUE_VALUES:
        raise SchemaError(
            f"{shape.unique} can be enforced only where the items are a plain choice of at "
            f"most {MAX_UNIQUE_VALUES} strings, numbers or constants"
        )
    if (length := shape.length & Count(1, len(values))).is_empty:
        return
    item, more = rules.new(has_parameter=True), rules.new(has_parameter=True)
    for bit, value in enumerate(values):
        rules.add(item, f"{value} {more}::set_bit({bit}) %if bit_clear({bit})")
    rules.add(more, f'"" %if bit_count_ge(_, {length.least})')
    rules.add(more, f"{COMMA} {item}::_ %if bit_count_lt(_, {length.most})")
    yield f"{item}::0x0"


def _list(rules: Rules, goal: Goal) -> list[str] | None:
    """The symbol of each value, if they are few and none is an array or an object."""
    texts: dict[object, str] = {}
    for shape in rules.solver.shapes(goal):
        if shape.obstacle:
            raise SchemaError(shape.obstacle)
        match shape:
            case Constant():
                texts[shape] = rules.scalars([shape])
            case String(values=values) if values is not None:
                fitting = (value for value in values if admits(shape, value))
                texts |= {v: rules.scalars([String(values={v: v})]) for v in fitting}
            case Number() if (numbers := list_numbers(shape, MAX_UNIQUE_VALUES)) is not None:
                texts |= {n: rules.terminal(number_text(shape, n)) for n in numbers}
            case _:
                return None
    return list(texts.values())
