"""The strings in which a `pattern` finds a match.

A look-ahead constrains all that follows it, so a pattern is read from right to left, and each
assertion is intersected with the language of the rest.
"""

from functools import lru_cache
from typing import NamedTuple

from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.pattern_syntax import (
    Anchor,
    Group,
    LookAhead,
    Part,
    Repeat,
    parse,
)
from splitserve.router.grammar.schema.strings import JSON_STRINGS, Spelling
from splitserve.router.grammar.schema.terminals import (
    EMPTY,
    NOTHING,
    Terminal,
    both,
    either,
    repeat,
    sequence,
    without,
)

_MOST_UNROLLED = 64


class _Rest(NamedTuple):
    """What may follow a point of the pattern, up to the end of the string."""

    at_start: Terminal  # if nothing comes before that point
    later: Terminal


_END = _Rest(EMPTY, EMPTY)


@lru_cache(1024)
def containing(pattern: str, spelling: Spelling = JSON_STRINGS) -> Terminal:
    any_text = spelling.any_text
    match = _before(parse(pattern, spelling), _Rest(any_text, any_text), any_text)
    if match.at_start == match.later:
        return sequence(any_text, match.later)
    return either(match.at_start, sequence(spelling.character, any_text, match.later))


def _before(part: Part, rest: _Rest, any_text: Terminal) -> _Rest:
    if (plain := _plain(part)) is not None:
        later = sequence(plain, rest.later)
        if rest.at_start == rest.later:
            return _Rest(later, later)
        taken = sequence(without(plain, EMPTY), rest.later)
        return _Rest(either(taken, sequence(both(plain, EMPTY), rest.at_start)), later)
    anything = _Rest(any_text, any_text)
    match part:
        case Anchor(at_start=True):
            return _Rest(rest.at_start, NOTHING)
        case Anchor():
            return _END if rest == anything else _Rest(*(both(text, EMPTY) for text in rest))
        case LookAhead(group, wanted):
            return _Rest(
                *map(both if wanted else without, rest, _before(group, anything, any_text))
            )
        case Group(options):
            return _any_of([_all_before(option, rest, any_text) for option in options])
    assert isinstance(part, Repeat)
    return _repeat_before(part, rest, any_text)


def _all_before(parts: tuple[Part, ...], rest: _Rest, any_text: Terminal) -> _Rest:
    for part in reversed(parts):
        rest = _before(part, rest, any_text)
    return rest


def _any_of(rests: list[_Rest]) -> _Rest:
    return _Rest(either(*(r.at_start for r in rests)), either(*(r.later for r in rests)))


def _repeat_before(loop: Repeat, rest: _Rest, any_text: Terminal) -> _Rest:
    match loop.part:
        # ((?!word).)*$ is the usual way to forbid a word.
        case Group(((*guards, Terminal() as character),)) if rest == _END:
            words = [g.group for g in guards if isinstance(g, LookAhead) and not g.wanted]
            forbidden = _plain(Group(tuple((word,) for word in words)))
            if len(words) == len(guards) and forbidden is not None:
                found = sequence(any_text, without(sequence(forbidden, any_text), EMPTY))
                text = without(repeat(character, loop.least, loop.most), found)
                return _Rest(text, text)
    if loop.most > _MOST_UNROLLED:
        raise SchemaError(f"repeats an anchor or a look-ahead over {_MOST_UNROLLED} times")
    result = rest
    for _ in range(int(loop.most) - loop.least):
        result = _any_of([rest, _before(loop.part, result, any_text)])
    return _all_before((loop.part,) * loop.least, result, any_text)


def _plain(part: Part) -> Terminal | None:
    """Its language, unless it holds an assertion."""
    match part:
        case Terminal():
            return part
        case Repeat(inner, least, most) if (once := _plain(inner)) is not None:
            return repeat(once, least, most)
        case Group(options):
            texts = []
            for option in options:
                if len(plain := [p for p in map(_plain, option) if p is not None]) < len(option):
                    return None
                texts.append(sequence(*plain))
            return either(*texts)
    return None
