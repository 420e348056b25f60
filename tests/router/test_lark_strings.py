"""A custom tool's Lark grammar, inside a JSON string."""

import json
import random

import pytest
from llguidance import LLMatcher, LLTokenizer

from splitserve.router.core.conversation import Tool
from splitserve.router.grammar.schema.errors import SchemaError
from splitserve.router.grammar.schema.lark_strings import MAX_NESTING
from tests.support.grammars import Compiled

EDITS = r"""
// Free text runs up to a newline, and in JSON both may go on with a backslash.
start: edit+ "end" LF?
edit: "file " /(.+)/ LF line* -> change  # which "may" be | empty
    | "drop " NAME LF
?line: ("+" | "-") /.*/ LF
NAME.2: ("a".."c")~2..3 ["\"" "X"i]
%import common.LF
"""
SUMS = """
start: sum
sum: sum "+" sum | "-" sum | sum "!" | "(" sum ")" | call | N
call: "f[" args "]"
args: sum ("," args)?
%import common.INT -> N
"""
SPACED = 'start: WORD ("=" INT){1,2}\n%import common (WORD, INT, WS)\n%ignore WS'


def compiled(source):
    return Compiled({"type": "string", "x-lark": source})


def nested(depth):
    return "(" * depth + "1" + ")" * depth


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (
            EDITS,
            ['file a "b"\\\n+\tx\n-\ndrop ab"x\nend\n', "drop abc\nend"],
            ["file \nend", "file a\n*x\nend", "drop a\nend", "drop abcd\nend", "end"],
        ),
        (
            SUMS,
            ["-1" + "+-2!" * 99, f"f[{'1,' * 99}(2+f[3])]", nested(MAX_NESTING)],
            ["", "1+", "(1", "1-2", "f[1,]", nested(MAX_NESTING + 1)],
        ),
        (SPACED, ["a=1", " ab\n= 12\t=3 "], ["a b=1", "a=1 2", "a=1=2=3"]),
    ],
    ids=["edits", "sums", "spaced"],
)
def test_it_takes_the_grammars_texts_and_no_others(source, good, bad):
    grammar = compiled(source)
    assert [text for text in good + bad if grammar.takes(text)] == good


@pytest.mark.parametrize(
    ("regex", "good"),
    [("", [""]), ("^a/\n$|(?i)b", ["a/\n", "B"]), (r"a\/\n|\\/", ["a/\n", "\\/"])],
)
def test_a_custom_tools_regular_expression_matches_the_whole_input(regex, good):
    grammar = Compiled({"type": "string"} | Tool.custom("f", "", "regex", regex).input_rule)
    assert [text for text in ["", "a/\n", "a/\nx", "B", "aB", "\\/"] if grammar.takes(text)] == good


@pytest.mark.parametrize("source", [EDITS, SUMS], ids=["edits", "sums"])
def test_llguidance_agrees_with_every_text_that_it_allows(source):
    grammar, chance = compiled(source), random.Random(0)
    oracle = LLMatcher(tokens := LLTokenizer("byte"), source.replace(".2:", ":"))  # no priorities
    assert not oracle.is_error(), oracle.get_error()
    texts = filter(None, (grammar.sample(chance, b"\\ne1)") for _ in range(60)))
    assert len(samples := [[*json.loads(t).encode(), tokens.eos_token] for t in texts]) > 20
    assert all(oracle.validate_tokens(sample) == len(sample) for sample in samples)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("", "start is not defined"),
        ("start: other", "other is not defined"),
        ('start: "a"\nstart: "b"', "defined twice"),
        ('start: ("a"', "line 1 ends too early"),
        ('start: "a"\n%import .secrets.X', "line 2 has '%import .secrets.X'"),
        ("start: <eos>", "'<eos>'"),
        ("start: X\n%import common.X", "no common.X"),
        (r"start: /(?<=a)b/", "not supported"),
        ("start: /a)|(b/", "has not opened"),
        ('start: "a" start', "no value satisfies"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_with_the_cause(source, problem):
    with pytest.raises(SchemaError, match=problem):
        compiled(source)
