"""Random schemas and patterns: the grammar agrees with `jsonschema` and `re`, both ways."""

import json
import random
import re
from decimal import Decimal
from itertools import permutations, product

import pytest
from jsonschema import Draft202012Validator

from splitserve.router.grammar.schema.errors import SchemaError
from tests.support.grammars import Compiled

NAMES = ["a", "b", "ab", "c"]
SCALARS = [None, True, False, -3, -1, 0, 1, 2, 4, 0.5, -1.5, 2.25, "", "a", "b", "ab", "bca", "\n"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b$", "a", "^[ab]*$", "^(?!a)", "^..$"]
BEYOND_A_GRAMMAR = "uniqueItems|unevaluated|multipleOf|minProperties|overlap too much|alternatives"
LONG = pytest.param(1, 4000, marks=pytest.mark.slow)


def random_value(chance, depth=2):
    kind = chance.randrange(4 if depth else 2)
    if kind < 2:
        return chance.choice(SCALARS)
    members = {
        n: random_value(chance, depth - 1) for n in chance.sample(NAMES, chance.randrange(4))
    }
    return members if kind == 2 else list(members.values())


def random_schema(chance, depth=2, may_recurse=False):
    def same():
        return random_schema(chance, depth - 1, may_recurse)

    def inner():
        return random_schema(chance, depth - 1, may_recurse=True)

    def some(options, most=2):
        return chance.sample(options, chance.randint(1, most))

    if chance.random() < 0.1:
        return chance.choice([True, False, *[{"$ref": "#"}] * 2 * may_recurse])
    bounds = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    counts = [end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties")]
    makers = [
        lambda: {"type": some(TYPES, 3)},
        lambda: {"type": chance.choice(TYPES)},
        lambda: {"enum": [random_value(chance, 1) for _ in range(4)]},
        lambda: {"const": random_value(chance, 1)},
        lambda: {name: chance.choice([-1.5, -1, 0, 0.5, 2, 10.25]) for name in some(bounds)},
        lambda: {name: chance.randrange(3) for name in some(counts)},
        lambda: {"multipleOf": chance.choice([1, 2, 10, 0.5])},
        lambda: {"pattern": chance.choice(PATTERNS)},
        lambda: {"required": some(NAMES)},
        lambda: {"dependentRequired": {chance.choice(NAMES): some(NAMES)}},
        lambda: {"uniqueItems": True, "items": {"enum": some(SCALARS, 5)}},
    ]
    nested = [
        lambda: {chance.choice(["allOf", "anyOf", "oneOf", "oneOf"]): [same(), same(), same()]},
        lambda: {"oneOf": [same(), same()]},
        lambda: {"not": same()},
        lambda: {"if": same(), "then": same(), "else": same()},
        lambda: {"dependentSchemas": {chance.choice(NAMES): same()}},
        lambda: {"properties": {name: inner() for name in some(NAMES, 3)}},
        lambda: {"patternProperties": {pattern: inner() for pattern in some(PATTERNS)}},
        lambda: {chance.choice(["additionalProperties", "unevaluatedProperties"]): inner()},
        lambda: {chance.choice(["propertyNames", "items", "unevaluatedItems"]): inner()},
        lambda: {"prefixItems": [inner(), inner()]},
        lambda: {"contains": inner(), chance.choice(["minContains", "maxContains"]): 2},
    ]
    parts = [make() for make in some(makers + nested * 2 if depth else makers, 3)]
    return {keyword: value for part in parts for keyword, value in part.items()}


def spellings(value):
    """With the members of each object in every order."""
    if isinstance(value, list):
        return [f"[{','.join(items)}]" for items in product(*map(spellings, value))]
    if not isinstance(value, dict):
        return [json.dumps(value)]
    members = [[f'"{name}":{text}' for text in spellings(v)] for name, v in value.items()]
    return [f"{{{','.join(m)}}}" for order in permutations(members) for m in product(*order)]


class UnclearError(Exception):
    """JSON that parsers read in different ways."""


def read(text):
    def members(pairs):
        if len(dict(pairs)) < len(pairs):
            raise UnclearError
        return dict(pairs)

    def number(digits):
        if "e" in digits.lower() or len(digits) > 12:
            raise UnclearError
        return float(digits)

    return json.loads(text, object_pairs_hook=members, parse_float=number, parse_int=number)


def attempt(schema):
    """Its grammar, or why it is refused."""
    try:
        return Compiled(schema)
    except SchemaError as error:
        return str(error)


def for_python(schema):
    """Its `$` would also match before a last line break, and its dot would match more."""
    text = json.dumps(schema).replace('$"', r'\\Z"').replace("^..", r"^[^\\n\\r\u2028\u2029]{2}")
    return Draft202012Validator(json.loads(text))


@pytest.mark.parametrize(("seed", "count"), [(0, 120), LONG])
def test_a_grammar_allows_the_instances_of_its_schema_and_no_others(seed, count):
    chance, enforced = random.Random(seed), 0
    for _ in range(count):
        while not isinstance(schema := random_schema(chance), dict):
            pass
        oracle, values = for_python(schema), [random_value(chance) for _ in range(20)]
        if isinstance(grammar := attempt(schema), str):
            if "no value satisfies" in grammar:
                assert not any(map(oracle.is_valid, values)), schema
            elif "leads back to itself" in grammar:
                assert re.search(r"propertyNames.*\$ref", json.dumps(schema)), schema
            else:
                assert re.search(BEYOND_A_GRAMMAR, grammar), schema
            continue
        enforced += 1
        for value in values:
            is_taken = any(map(grammar.takes_text, spellings(value)))
            assert is_taken == oracle.is_valid(value), (schema, value)
        for text in filter(None, (grammar.sample(chance, b"[{,abc012.-") for _ in range(8))):
            try:
                value = read(text)
            except UnclearError:
                continue
            assert oracle.is_valid(value), (schema, text)
    assert enforced > 0.7 * count


def random_pattern(chance, depth=2):
    def part():
        if not depth or chance.random() < 0.6:
            atom = chance.choice(["a", "b", '"', r"\\", r"\n", ".", "[^a]", r"[\w-]", "^", "$"])
        else:
            opener = chance.choice(["(", "(?:", "(?=", "(?!"])
            atom = f"{opener}{random_pattern(chance, depth - 1)})"
        if atom.startswith(("^", "$", "(?=", "(?!")):
            return atom
        return atom + chance.choice(["", "", "", "?", "*", "+?", "{2}", "{0,2}"])

    options = range(chance.choice([1, 1, 2]))
    return "|".join("".join(part() for _ in range(chance.randint(1, 3))) for _ in options)


@pytest.mark.parametrize(("seed", "count"), [(0, 100), LONG])
def test_a_pattern_finds_what_a_backtracking_engine_finds(seed, count):
    texts = ["".join(text) for length in range(4) for text in product('ab"\\\n', repeat=length)]
    chance, enforced = random.Random(seed), 0
    for _ in range(count):
        pattern = random_pattern(chance)
        if isinstance(grammar := attempt({"type": ["string", "null"], "pattern": pattern}), str):
            assert "repeats an anchor or a look-ahead" in grammar
            continue
        enforced += 1
        oracle = re.compile(pattern.replace("$", r"\Z"))
        assert [t for t in texts if grammar.takes(t) != bool(oracle.search(t))] == [], pattern
    assert enforced > 0.7 * count


def test_bounds_are_exact_at_any_size():
    chance = random.Random(0)
    ends = [0, 1, 9, 10, 0.05, 0.999, 12.5, 2**53 + 1, 2**63, 2**64 - 1, 3.4e38, 1e-30]
    for _ in range(40):
        low, high = sorted(chance.choice([1, -1]) * end for end in chance.sample(ends, 2))
        is_open = chance.random() < 0.5
        keywords = ("exclusiveMinimum", "exclusiveMaximum") if is_open else ("minimum", "maximum")
        grammar = Compiled(dict(zip(keywords, (low, high), strict=True)))
        low, high = Decimal(str(low)), Decimal(str(high))
        for end, step in product((low, high), ("0", "1", "-1", "0.001", "-0.001", "1e20", "-1e20")):
            value = end + Decimal(step)
            inside = low < value < high if is_open else low <= value <= high
            assert grammar.takes_text(f"{value:f}") == inside, (low, high, is_open, value)
