"""The Lark rules of a schema, of which those that can never be completed are left out."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.scalars import (
    number_terminal,
    raw_strings,
    string_terminal,
)
from splitserve.router.grammar.schema.shapes import (
    Array,
    Constant,
    Count,
    Goal,
    Number,
    Object,
    Shape,
    String,
)
from splitserve.router.grammar.schema.solver import Solver
from splitserve.router.grammar.schema.strings import Spelling
from splitserve.router.grammar.schema.terminals import (
    NOTHING,
    Terminal,
    definitions,
    either,
    literal,
    sequence,
    times,
)
from splitserve.router.text.arguments.notations import JSON, PYTHON_CONSTANTS, Literals
from splitserve.router.text.markers import leading_text, split_markup

MAX_RULES = 100_000

# One optional space and no more: given the choice, a small model may write white space forever.
COMMA, COLON = "/, ?/", "/: ?/"
DEAD_END = "r0"


class Rules:
    """An option is a sequence of symbols, in Lark, and needs every rule that it names."""

    def __init__(self, solver: Solver, literals: Literals, tokens: Mapping[str, int]) -> None:
        """`tokens` are the markers that the model has as such."""
        self.solver = solver
        self.literals = literals
        self._tokens = tokens
        # Arrays and objects get their options later, as their goals may be recursive.
        self.unwritten: list[tuple[str, Array | Object]] = []
        self._symbols: dict[Goal, str] = {}
        self._options: dict[str, list[str]] = {DEAD_END: []}
        self._names: dict[tuple[str, ...], str] = {}
        self._terminals: dict[str, Terminal] = {}
        self._with_parameter: set[str] = set()

    def new(self, has_parameter: bool = False) -> str:
        if len(self._options) > MAX_RULES:
            raise SchemaError(f"needs over {MAX_RULES} rules. Simplify it.")
        self._options[name := f"r{len(self._options)}"] = []
        if has_parameter:
            self._with_parameter.add(name)
        return name

    def add(self, name: str, *options: str) -> None:
        self._options[name] += options

    def choice(self, *options: str) -> str:
        if options not in self._names:
            self._names[options] = self.new()
            self.add(self._names[options], *options)
        return self._names[options]

    def terminal(self, terminal: Terminal) -> str:
        if terminal == NOTHING:
            return DEAD_END
        self._terminals[name := terminal.name] = terminal
        return name

    def markup(self, text: str) -> str:
        return self._pieces(split_markup(text, self._tokens))

    def closed(self, text: Terminal, markup: str) -> str:
        """Free text would run over markup, unless the two are one lexeme as far as they can be."""
        lead, rest = leading_text(split_markup(markup, self._tokens))
        return f"{self.terminal(sequence(text, literal(lead)))} {self._pieces(rest)}"

    def _pieces(self, pieces: list[str | int]) -> str:
        return " ".join(
            f"<[{piece}]>" if isinstance(piece, int) else self.terminal(literal(piece))
            for piece in pieces
        )

    def series(self, item: str, number: Count, comma: str = COMMA) -> str:
        """With commas between, and at least one."""
        if (number := number & Count(1)).is_empty:
            return DEAD_END
        if number.most == 1:
            return item
        return f"{item} ({comma} {item}){times(number.least - 1, number.most - 1)}"

    def value(self, goal: Goal) -> str:
        """The symbol for the values that meet it."""
        if goal not in self._symbols:
            shapes = self.solver.shapes(goal)
            symbol = self.scalars(shapes)
            if nested := [shape for shape in shapes if isinstance(shape, Array | Object)]:
                self.add(name := self.new(), symbol)
                self.unwritten += ((name, shape) for shape in nested)
                symbol = name
            self._symbols[goal] = symbol
        return self._symbols[goal]

    def scalars(self, shapes: Sequence[Shape]) -> str:
        """A symbol for those that are neither arrays nor objects."""
        is_json = self.literals == JSON
        texts = [text for shape in shapes for text in self.texts(shape, not is_json)]
        terminal = self.terminal(either(*(t for t in texts if isinstance(t, Terminal))))
        rules = [text for text in texts if isinstance(text, str)]
        return self.choice(terminal, *rules) if rules else terminal

    def texts(self, shape: Shape, or_as_in_python: bool) -> list[Terminal | str]:
        """The ways to write a scalar: each a lexeme, or else an option."""
        if shape.obstacle:
            raise SchemaError(shape.obstacle)
        match shape:
            case Constant(text):
                in_python = [PYTHON_CONSTANTS[text]] * or_as_in_python
                return [either(*map(literal, [text, *in_python]))]
            case Number():
                return [number_terminal(shape)]
            case String() if fence := self.literals.fence:
                return [f"{self.markup(fence)} {self.closed(raw_strings([shape], fence), fence)}"]
            case String():
                return [string_terminal(shape, Spelling(quote)) for quote in self.literals.quotes]
        return []

    def lines(self, root: str) -> list[str] | None:
        """Those that the root needs, or nothing if it cannot be completed."""
        live = self._live_options()
        if root not in live:
            return None
        lines, pending, seen = [], [root], {root}
        terminals: dict[Terminal, None] = {}
        while pending:
            body = " | ".join(live[name := pending.pop()])
            lines.append(f"{name}{'::_' * (name in self._with_parameter)}: {body}")
            terminals |= dict.fromkeys(self._terminals[t] for t in re.findall(r"\bT\w+", body))
            pending += (unseen := [rule for rule in _rules_in(body) if rule not in seen])
            seen.update(unseen)
        return lines + definitions(terminals)

    def _live_options(self) -> dict[str, list[str]]:
        missing: dict[tuple[str, str], int] = {}
        waiting: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for name, options in self._options.items():
            for option in dict.fromkeys(options):
                missing[name, option] = len(needed := _rules_in(option))
                for rule in needed:
                    waiting[rule].append((name, option))
        ready = [key for key, count in missing.items() if not count]
        live: dict[str, list[str]] = defaultdict(list)
        while ready:
            name, option = ready.pop()
            live[name].append(option)
            for key in waiting.pop(name, ()):
                missing[key] -= 1
                if not missing[key]:
                    ready.append(key)
        return live


def _rules_in(option: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r"\br\d+", option)))
