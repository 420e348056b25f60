"""The JSON texts of numbers and strings of a given shape."""

import json
import re
from collections.abc import Sequence
from fractions import Fraction
from math import ceil, floor, inf

from llguidance import LLMatcher

from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.lark_strings import in_lark_grammar
from splitserve.router.grammar.schema.patterns import containing
from splitserve.router.grammar.schema.shapes import ANY_COUNT, Bound, Number, Pattern, String
from splitserve.router.grammar.schema.strings import JSON_STRINGS, RAW_STRINGS, Spelling
from splitserve.router.grammar.schema.terminals import (
    NOTHING,
    Terminal,
    both,
    either,
    first_bytes,
    literal,
    matches,
    regex,
    repeat,
    sequence,
    without,
)

_WHOLE = "(0|[1-9][0-9]*)"
_FRACTION = r"(\.[0-9]+)?"
_LARGEST_EXACT_DOUBLE = 2**53


def matching(pattern: Pattern, spelling: Spelling = JSON_STRINGS) -> Terminal:
    return (in_lark_grammar if pattern.is_lark else containing)(pattern.source, spelling)


def admits(shape: String, text: str) -> bool:
    spell = JSON_STRINGS.spell
    return (
        (shape.values is None or text in shape.values)
        and text not in shape.excluded
        and shape.length.least <= len(text) <= shape.length.most
        and all(matches(matching(p), spell(text)) == p.wanted for p in shape.patterns)
    )


def has_strings(shape: String) -> bool:
    if shape.values is not None:
        return any(admits(shape, value) for value in shape.values)
    if shape.length.is_empty:
        return False
    if shape.patterns or shape.length.most == 0:
        return bool(first_bytes(string_terminal(shape)))
    return True


def string_terminal(shape: String, spelling: Spelling = JSON_STRINGS) -> Terminal:
    if shape.values is not None:
        texts = (spelling.spell(value) for value in shape.values if admits(shape, value))
        return either(*(literal(spelling.quote + text + spelling.quote) for text in texts))
    wanted = [matching(p, spelling) for p in shape.patterns if p.wanted]
    if shape.length != ANY_COUNT or not wanted:
        wanted.append(repeat(spelling.character, *shape.length))
    unwanted = [matching(p, spelling) for p in shape.patterns if not p.wanted]
    unwanted += map(spelling.spelled, sorted(shape.excluded))
    # Quoted apart, as llguidance then sees at once that most tokens fit.
    return without(spelling.quoted(both(*wanted)), spelling.quoted(either(*unwanted)))


def raw_strings(shapes: Sequence[String], *never: str, unlike: Terminal = NOTHING) -> Terminal:
    """With no escapes, and so only those that hold none of `never`."""
    if obstacle := next((shape.obstacle for shape in shapes if shape.obstacle), ""):
        raise SchemaError(obstacle)
    # llguidance is slow to say whether a terminal is empty, so it is asked only about patterns.
    listed = [
        literal(value)
        for shape in shapes
        for value in shape.values or ()
        if admits(shape, value)
        and not any(text in value for text in never)
        and not (unlike != NOTHING and matches(unlike, value))
    ]
    free = [shape for shape in shapes if shape.values is None]
    holding = sequence(RAW_STRINGS.any_text, either(*map(literal, never)), RAW_STRINGS.any_text)
    texts = either(*(string_terminal(shape, RAW_STRINGS) for shape in free))
    texts = without(texts, either(holding, unlike))
    may_be_none = all(shape.patterns or not shape.length.most for shape in free)
    if free and may_be_none and not first_bytes(sequence(texts, literal("."))):
        texts = NOTHING
    return either(*listed, texts)


def holds(shape: Number, value: Fraction) -> bool:
    return (
        shape.low <= Bound(value) <= shape.high
        and (shape.step is None or value % shape.step == 0)
        and all(value % step for step in shape.non_steps)
    )


def list_numbers(shape: Number, most: int) -> list[Fraction] | None:
    """Unless there are more than that many, and the schema does not list them."""
    low, high = shape.low.value, shape.high.value
    if shape.values is not None:
        candidates = list(shape.values)
    elif shape.low > shape.high or any(shape.step and shape.step % s == 0 for s in shape.non_steps):
        candidates = []
    elif low == -inf or high == inf:
        return None
    elif low == high:
        candidates = [Fraction(low)]
    elif (step := shape.step) and high - low <= most * step:
        candidates = [step * n for n in range(ceil(low / step), floor(high / step) + 1)]
    else:
        return None
    return [value for value in candidates if holds(shape, value)]


def number_text(shape: Number, value: Fraction) -> Terminal:
    plain = literal("-" * (value < 0) + ".".join(filter(None, _digits(abs(value)))))
    if shape.values is None or _is_whole(shape):
        return plain
    return either(plain, literal(shape.values[value]))


def number_terminal(shape: Number) -> Terminal | str:
    """Or llguidance's own rule, for multiples that a short regular expression cannot find."""
    if (values := list_numbers(shape, 1)) is not None:
        return either(*(number_text(shape, value) for value in values))
    if shape == Number():
        return regex(f"-?{_WHOLE}{_FRACTION}([eE][+-]?[0-9]+)?")
    form = regex(_WHOLE + _FRACTION * (not _is_whole(shape)))
    if shape.step and shape.step != 1:
        if (multiples := _multiples(shape.step)) is None and not shape.non_steps:
            return _multiple_rule(shape, shape.step)
        form = both(form, multiples or _cannot_rule_out())
    for step in shape.non_steps:
        form = without(form, _multiples(step) or _cannot_rule_out())
    low, high = shape.low, shape.high
    mirrored = max(Bound(-high.value, -high.nudge), Bound(Fraction(0), 1))
    negative = _between(form, mirrored, Bound(-low.value, -low.nudge))
    return either(_between(form, low, high), sequence(literal("-"), negative))


def _is_whole(shape: Number) -> bool:
    return shape.step is not None and shape.step.denominator == 1


def _cannot_rule_out() -> Terminal:
    raise SchemaError("multipleOf can be ruled out only where it is a power of ten")


def _multiples(step: Fraction) -> Terminal | None:
    """Of a power of ten, with no sign."""
    whole, fraction = _digits(step)
    if (whole + fraction).strip("0") != "1":
        return None
    if fraction:
        return regex(rf"[0-9]+(\.[0-9]{{1,{len(fraction)}}}0*)?")
    return regex(rf"(0|[0-9]+0{{{len(whole) - 1}}})(\.0+)?")


def _multiple_rule(shape: Number, step: Fraction) -> str:
    def number(value: Fraction) -> float:
        return int(value) if value.denominator == 1 else float(value)

    schema = {"type": "integer" if _is_whole(shape) else "number", "multipleOf": number(step)}
    for keyword, sign, bound in (("minimum", -1, shape.low), ("maximum", 1, shape.high)):
        if -inf < bound.value < inf:
            # The last multiple inside the bound that llguidance's doubles can hold.
            steps = min(sign * Fraction(bound.value), Fraction(_LARGEST_EXACT_DOUBLE)) / step
            last = sign * step * (ceil(steps) - 1 if bound.nudge else floor(steps))
            if abs(last) > _LARGEST_EXACT_DOUBLE:
                raise SchemaError("multipleOf can be enforced only on numbers up to 2^53")
            schema[keyword] = number(last)
    rule = f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"
    if problem := LLMatcher.validate_grammar(f"start: {rule}"):
        raise SchemaError(f"multipleOf {number(step)} cannot be enforced: {problem}")
    return rule


def _between(form: Terminal, low: Bound, high: Bound) -> Terminal:
    """The numbers of that form, which has no sign."""
    if high < max(low, Bound(Fraction(0))):
        return NOTHING
    if low > Bound(Fraction(0)):
        form = both(form, _above(Fraction(low.value), or_equal=not low.nudge))
    if high.value < inf:
        form = without(form, _above(Fraction(high.value), or_equal=bool(high.nudge)))
    return form


def _above(value: Fraction, or_equal: bool) -> Terminal:
    """Numbers with more digits before the point, or that first differ by a greater digit."""
    whole, fraction = _digits(value)
    options = [f"[0-9]{{{len(whole) + 1},}}{_FRACTION}"]
    text = f"{whole}.{fraction}"
    for at, digit in enumerate(text):
        if digit not in ".9":
            rest = f"[0-9]{{{len(whole) - at - 1}}}{_FRACTION}" if at < len(whole) else "[0-9]*"
            options.append(f"{_escaped(text[:at])}[{int(digit) + 1}-9]{rest}")
    if not or_equal:
        options.append(f"{_escaped(text)}0*[1-9][0-9]*")
    else:
        options.append(f"{_escaped(text)}[0-9]*" if fraction else _escaped(whole) + _FRACTION)
    return regex("|".join(options))


def _escaped(digits: str) -> str:
    return re.sub("0{5,}", lambda zeros: f"0{{{len(zeros[0])}}}", digits).replace(".", r"\.")


def _digits(value: Fraction) -> tuple[str, str]:
    """Before and after the point. Every number here was written as a decimal, so they end."""
    places = 0
    while value.denominator > 1:
        value, places = value * 10, places + 1
    digits = str(value.numerator).rjust(places + 1, "0")
    return digits[: len(digits) - places], digits[len(digits) - places :]
