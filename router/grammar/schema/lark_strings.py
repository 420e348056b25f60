"""The strings of a Lark grammar, as one terminal.

A string stands between quotes or tags, and its characters may be escaped. llguidance's lexer never
goes back, so with several lexemes one would run on into the next one's escape, or into the tag. A
terminal cannot be recursive, so rules that nest are unrolled. Lists that recurse become loops.
"""

from collections.abc import Iterator
from functools import lru_cache
from math import inf

from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.lark_syntax import Choice, Item, Regex, parse_lark
from splitserve.router.grammar.schema.pattern_syntax import parse
from splitserve.router.grammar.schema.patterns import containing
from splitserve.router.grammar.schema.strings import JSON_STRINGS, Spelling
from splitserve.router.grammar.schema.terminals import (
    EMPTY,
    NOTHING,
    Terminal,
    either,
    repeat,
    sequence,
)

MAX_NESTING = 16


@lru_cache(16)
def in_lark_grammar(source: str, spelling: Spelling = JSON_STRINGS) -> Terminal:
    return _Unroller(source, spelling).unroll()


class _Unroller:
    def __init__(self, source: str, spelling: Spelling) -> None:
        self._grammar = parse_lark(source)
        self._spelling = spelling
        self._open: set[str] = set()
        self._level: dict[str, Terminal] = {}
        self._inner: dict[str, Terminal] = {}  # the same rules, one level less deep
        self._ignored = EMPTY  # within what is ignored
        self._ignored = _any_number([self._item(item, EMPTY) for item in self._grammar.ignored])

    def unroll(self) -> Terminal:
        for _ in range(1 + MAX_NESTING):
            self._inner, self._level = self._level, {}
            start = self._named("start")
            if self._level == self._inner:
                break
        return sequence(start, self._ignored)

    def _named(self, name: str) -> Terminal:
        if name in self._open:
            return self._inner.get(name, NOTHING)
        if name not in self._level:
            if (item := self._grammar.definitions.get(name)) is None:
                raise SchemaError(f"{name} is not defined")
            self._open.add(name)
            self._level[name] = self._definition(name, item)
            self._open.remove(name)
        return self._level[name]

    def _definition(self, name: str, item: Item) -> Terminal:
        """Where an option begins or ends with the rule itself, that needs no nesting."""
        gap = EMPTY if _is_terminal(name) else self._ignored
        by_ends: dict[tuple[bool, bool], list[Terminal]] = {}
        for option in _opened((item,)):
            if option != (name,):
                begins, ends = option[:1] == (name,), option[-1:] == (name,)
                rest = option[begins : len(option) - ends]
                by_ends.setdefault((begins, ends), []).append(self._sequence(rest, gap))
        plain, prefixes, suffixes, infixes = (
            by_ends.get((begins, ends), []) for begins in (False, True) for ends in (False, True)
        )
        operand = sequence(_any_number(prefixes), either(*plain))
        return sequence(operand, _any_number([*suffixes, sequence(either(*infixes), operand)]))

    def _sequence(self, items: tuple[Item, ...], gap: Terminal) -> Terminal:
        return sequence(*(self._item(item, gap) for item in items))

    def _item(self, item: Item, gap: Terminal) -> Terminal:
        """`gap` may come before each of its lexemes."""
        match item:
            case Regex(source):
                parse(source, self._spelling)  # alone, or a stray bracket would pair with ours
                return sequence(gap, containing(f"^({source})$", self._spelling))
            case Choice(options, least, most):
                once = either(*(self._sequence(option, gap) for option in options))
                return once if least == most == 1 else repeat(once, least, most)
        return sequence(gap if _is_terminal(item) else EMPTY, self._named(item))


def _is_terminal(name: str) -> bool:
    return name.lstrip("_")[:1].isupper()


def _opened(option: tuple[Item, ...]) -> Iterator[tuple[Item, ...]]:
    """As options that do not end in a group, as `item ("," list)?` does."""
    if option and isinstance(last := option[-1], Choice) and last.most == 1:
        for end in last.options + ((),) * (not last.least):
            yield from (option[:-1] + opened for opened in _opened(end))
    else:
        yield option


def _any_number(parts: list[Terminal]) -> Terminal:
    return EMPTY if (one := either(*parts)) == NOTHING else repeat(one, 0, inf)
