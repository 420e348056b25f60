"""The schemas that clients send every day, and the limits of what is enforced."""

import datetime
import decimal
import enum
import fractions
import ipaddress
import pathlib
import random
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import BaseModel, Field, TypeAdapter

from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.objects import MAX_PROPERTIES
from tests.support.grammars import Compiled


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(BaseModel):
    kind: Literal["leaf"]
    weight: Annotated[float, Field(gt=0, le=1)]


class Branch(BaseModel):
    kind: Literal["branch"]
    children: list[Annotated["Leaf | Branch", Field(discriminator="kind")]]


EXAMPLES = [
    (Branch, {"kind": "branch", "children": [{"kind": "leaf", "weight": 0.5}]}),
    (set[Colour], ["blue", "red"]),
    (dict[Colour, int], {"blue": 1}),
    (dict[Annotated[str, Field(max_length=3)], bool], {"abc": True}),
    (tuple[int, bool], [1, True]),
    (Annotated[int, Field(ge=0, lt=2**64)], 2**64 - 1),
    (Annotated[int, Field(gt=-20, multiple_of=7)], -14),
    (datetime.datetime, "2024-02-29T12:30:00.5+01:00"),
    (pydantic.UUID4, "9b2f1c1e-5a43-4d0b-9c55-0e1f2a3b4c5d"),
    (pydantic.SecretStr, "secret"),
    (pydantic.Base64Bytes, "YWI="),
    (pydantic.IPvAnyAddress, "::ffff:10.0.0.1"),
    (pydantic.IPvAnyInterface, "10.1.2.3/8"),
    (pydantic.IPvAnyNetwork, "2001:db8::/32"),
    (ipaddress.IPv4Network, "172.16.0.0/12"),
    (pathlib.Path, "/a/b"),
    (bytes, "a"),
    (fractions.Fraction, "1/3"),
]


@pytest.mark.parametrize(("kind", "example"), EXAMPLES, ids=[str(e)[:20] for _, e in EXAMPLES])
def test_pydantic_reads_what_the_grammar_of_its_schema_writes(kind, example):
    adapter, chance = TypeAdapter(kind), random.Random(0)
    grammar = Compiled(adapter.json_schema())
    assert grammar.takes(example)
    texts = [grammar.sample(chance, b'"12') for _ in range(10)]
    assert any(texts)
    for text in filter(None, texts):
        adapter.validate_json(text)


def test_a_decimal_may_be_a_number_or_a_string():
    grammar = Compiled(TypeAdapter(decimal.Decimal).json_schema())
    assert [grammar.takes(value) for value in (1.5, "1.5", None)] == [True, True, False]


def string(**keywords):
    return {"type": "string", **keywords}


def closed(**properties):
    return {"type": "object", "properties": properties, "additionalProperties": False}


INT64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
NO_STRAY_DOTS = r"^(?!\.)(?!.*\.\.)[\w.+-]*[\w+-]@([a-z\d][a-z\d-]*\.)+[a-z]{2,}$"
ID = 2**53 + 1
CASES = {
    "int64": (INT64, [-(2**63), 0, 2**63 - 1], [-(2**63) - 1, 2**63, 0.5]),
    "the range of a double": ({"maximum": 1.7976931348623157e308}, [10**308, -1.5], [10**309]),
    "an id that no double holds": ({"enum": [ID]}, [ID], [ID - 1]),
    "cents": ({"multipleOf": 0.01, "minimum": 0}, [19.99, 3], [0.001, -1]),
    "zod's record": (
        {"type": "object", "propertyNames": string(), "additionalProperties": {"type": "number"}},
        [{}, {"a": 1, "": 2.5}],
        [{"a": "1"}],
    ),
    "zod's never": (closed(a={"not": {}}), [{}], [{"a": None}]),
    "zod's email": (
        string(format="email", pattern=NO_STRAY_DOTS),
        ["a.b@c.org"],
        [".a@c.org", "a..b@c.org", "a@c"],
    ),
    "zod's own format": (string(format="starts_with", pattern="^id-.*"), ["id-1"], ["1"]),
    "a look-ahead for a decimal": (
        string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"),
        ["-1.5", ".5"],
        ["", "-.", "1e3"],
    ),
    "a password": (string(pattern=r"^(?=.*\d)(?=.*[A-Z]).{4,}$"), ['a"B1'], ["abc1", "A1"]),
    "forbidden words": (string(pattern="^((?!no)(?!ok).)*$"), ["", "on"], ["a no", "ok"]),
    "classes of JavaScript": (string(pattern=r"^[[\w-.&&]\/[^]$"), ["[/\n", "&/é"], ["]/a"]),
    "flags and Unicode": (string(pattern=r"(?i)^ab\p{Lu}\ud83d\ude42$"), ["aBÉ🙂"], ["ab1🙂"]),
    "a date": (string(format="date"), ["2000-02-29"], ["1900-02-29", "2023-02-29", "2024-04-31"]),
    "a duration": (TypeAdapter(datetime.timedelta).json_schema(), ["P1DT2H"], ["P", "1 day"]),
    "a key under two keywords": (
        closed(a={"type": "integer"}) | {"patternProperties": {"^a$": {"minimum": 1}}},
        [{}, {"a": 1}],
        [{"a": 0}, {"a": "x"}, {"b": 1}],
    ),
    "patterns that overlap": (
        {"patternProperties": {"^a": {"type": "integer"}, "b$": {"maximum": 1}}},
        [{"a": 2, "b": "x", "ab": 1}],
        [{"ab": 2}, {"ab": "x"}],
    ),
    "oneOf that overlaps": (
        {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}, {"b": 1, "a": 1}],
    ),
    "options that the schema around them tells apart": (
        {
            "required": ["kind"],
            "allOf": [{"oneOf": [closed(kind={"const": n}, **{f"a{n}": {}}) for n in range(12)]}],
        },
        [{"kind": 3, "a3": 1}],
        [{"a3": 1}, {"kind": 3, "a4": 1}],
    ),
    "a thousand titled constants": (
        {"oneOf": [{"const": n, "title": str(n)} for n in [*range(1000), 7]]},
        [0, 999],
        [7, 1000],
    ),
    "draft 4": (
        {
            "$schema": "http://json-schema.org/draft-04/schema#",
            "items": [{"$ref": "#size"}],
            "additionalItems": {"dependencies": {"a": ["b"]}},
            "definitions": {"size": {"id": "#size", "minimum": 0, "exclusiveMinimum": True}},
        },
        [[1], [1, {"a": 1, "b": 2}]],
        [[0], [1, {"a": 1}]],
    ),
    "annotations": (string(deprecated=True, nullable=False, examples=[1]), ["a"], [1]),
    "some of the properties": (
        closed(a={}, b={}, c={}) | {"minProperties": 2, "maxProperties": 2},
        [{"a": 1, "c": 1}],
        [{"b": 1}, {"a": 1, "b": 1, "c": 1}],
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), CASES.values(), ids=CASES)
def test_a_schema_is_enforced(schema, good, bad):
    grammar = Compiled(schema)
    assert [value for value in good + bad if grammar.takes(value)] == good


def test_an_escape_cannot_pass_a_property_off_as_another():
    grammar = Compiled({"properties": {"a": {"type": "integer"}}})
    assert grammar.takes_text('{"b": "x"}')
    assert not grammar.takes_text(r'{"\u0061": "x"}')


def test_a_branch_that_cannot_be_finished_is_never_begun():
    endless = {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/endless"}}
    grammar = Compiled(closed(a=endless, b={"const": 1}) | {"$defs": {"endless": endless}})
    chance = random.Random(0)
    assert {grammar.sample(chance) for _ in range(30)} == {"{}", '{"b":1}', '{"b": 1}'}


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (closed(tags=TypeAdapter(set[str]).json_schema()), "uniqueItems at #/properties/tags"),
        ({"type": "object", "minProperties": 2}, "minProperties"),
        (string(format="colour"), "format at #: 'colour'"),
        (string(format="cuid"), "format at #"),
        (string(pattern=r"(a)\1"), r"pattern at #: .* has \\1"),
        (string(pattern="(?<!a)b"), "pattern at #"),
        (string(pattern=r"\p{Nonsense}"), "pattern at #"),
        ({"not": string(format="email")}, "not at # .* format"),
        ({"oneOf": [{"multipleOf": 3}, {"multipleOf": 5}]}, "multipleOf"),
        ({"multipleOf": 1234567.891234567}, "multipleOf"),
        ({"$ref": "other.json"}, r"\$ref at #"),
        ({"anyOf": [{"$ref": "#"}]}, r"\$ref leads back"),
        ({"$dynamicRef": "#a"}, "dynamicRef"),
        ({"type": "text"}, "type at #"),
        ({"required": True}, "required at #"),
        ({"properties": {"a": "string"}}, "properties at #"),
        ({"enum": [1, float("nan")]}, "enum at # .* finite"),
        ({"const": {"a": [float("inf")]}}, "const at # .* finite"),
        ({"minLength": -1}, "minLength at #"),
        (closed(a=string(enum=[1])) | {"required": ["a"]}, "type, enum at #/properties/a"),
        ({"dependentRequired": {f"a{n}": [f"b{n}"] for n in range(12)}}, "dependentRequired at"),
        (closed(**{f"p{n}": {} for n in range(MAX_PROPERTIES + 1)}), "properties: .* at most"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_its_keyword(schema, words):
    with pytest.raises(SchemaError, match=words):
        Compiled(schema)
