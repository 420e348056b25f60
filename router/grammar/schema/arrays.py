"""The rules for arrays of a given shape."""

from collections.abc import Callable, Iterator
from itertools import product
from math import inf

from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.rules import COMMA, Rules
from splitserve.router.grammar.schema.scalars import (
    admits,
    list_numbers,
    number_text,
    string_terminal,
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
from splitserve.router.grammar.schema.solver import Solver
from splitserve.router.grammar.schema.terminals import Terminal, literal

MAX_UNIQUE_VALUES = 64  # the bits of a rule's parameter
_MAX_STATES = 256

_State = tuple[int, tuple[int, ...]]  # the items so far, and how many meet each `contains`


class Arrays:
    def __init__(self, solver: Solver, rules: Rules, value: Callable[[Goal], str]) -> None:
        self._solver = solver
        self._rules = rules
        self._value = value

    def options(self, shape: Array) -> Iterator[str]:
        if shape.length.least == 0 and not any(c.number.least for c in shape.contains):
            yield '"[" "]"'
        if shape.length.most == 0:
            return
        can_repeat = shape.length.most > 1 and not self._solver.is_impossible(shape.item(1))
        if shape.unique and can_repeat:
            contents = self._unique(shape)
        else:
            contents = self._counted(shape) if shape.contains else self._plain(shape)
        yield from (f'"[" {items} "]"' for items in contents)

    def _plain(self, shape: Array) -> Iterator[str]:
        (least, most), before = shape.length, ""
        for length, goal in enumerate(shape.prefix, 1):
            if length > most:
                return
            items = self._rules.choice(before + self._value(goal))
            if length >= least:
                yield items
            before = f"{items} {COMMA} "
        if (more := Count(least - len(shape.prefix), most - len(shape.prefix))).most > 0:
            yield before + self._rules.series(self._value(shape.rest), more)

    def _counted(self, shape: Array) -> Iterator[str]:
        """A rule for each state that the items so far may lead to."""
        start: _State = 0, (0,) * len(shape.contains)
        pending, names = [start], {start: ""}
        while pending:
            length, counts = state = pending.pop()
            wanted = zip(shape.contains, counts, strict=True)
            if length >= max(shape.length.least, 1) and all(n >= c.number.least for c, n in wanted):
                yield names[state]
            for goal, following in self._steps(shape, state):
                if following not in names:
                    if len(names) > _MAX_STATES:
                        raise SchemaError(f"{shape.contains[0].cause} has too much to count")
                    names[following] = self._rules.new()
                    pending.append(following)
                before = f"{names[state]} {COMMA} " if length else ""
                self._rules.add(names[following], before + self._value(goal))

    def _steps(self, shape: Array, state: _State) -> Iterator[tuple[Goal, _State]]:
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
            if not self._solver.is_impossible(goal):
                yield goal, (following, tuple(count for _, count in choice))

    def _unique(self, shape: Array) -> Iterator[str]:
        """A rule whose parameter has a bit for each value that has been used."""
        values = None if shape.prefix or shape.contains else self._list(shape.rest)
        if values is None or len(values) > MAX_UNIQUE_VALUES:
            raise SchemaError(
                f"{shape.unique} can be enforced only where the items are a plain choice of at "
                f"most {MAX_UNIQUE_VALUES} strings, numbers or constants"
            )
        if (length := shape.length & Count(1, len(values))).is_empty:
            return
        item, more = self._rules.new(has_parameter=True), self._rules.new(has_parameter=True)
        for bit, value in enumerate(map(self._rules.terminal, values)):
            self._rules.add(item, f"{value} {more}::set_bit({bit}) %if bit_clear({bit})")
        self._rules.add(more, f'"" %if bit_count_ge(_, {length.least})')
        self._rules.add(more, f"{COMMA} {item}::_ %if bit_count_lt(_, {length.most})")
        yield f"{item}::0x0"

    def _list(self, goal: Goal) -> list[Terminal] | None:
        """The text of each value, if they are few and none is an array or an object."""
        texts: dict[object, Terminal] = {}
        for shape in self._solver.shapes(goal):
            if shape.obstacle:
                raise SchemaError(shape.obstacle)
            match shape:
                case Constant(text):
                    texts[shape] = literal(text)
                case String(values=values) if values is not None:
                    fitting = (value for value in values if admits(shape, value))
                    texts |= {v: string_terminal(String(values={v: v})) for v in fitting}
                case Number() if (numbers := list_numbers(shape, MAX_UNIQUE_VALUES)) is not None:
                    texts |= {number: number_text(shape, number) for number in numbers}
                case _:
                    return None
        return list(texts.values())
