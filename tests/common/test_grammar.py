"""The router's definitions, followed by a worker's masks with a real vocabulary."""

import json

import numpy as np
import pytest
import tokenizers
from llguidance import LLMatcher, LLParserLimits

from splitserve.common.base.errors import InvalidRequestError
from splitserve.common.sampling import grammar as module
from splitserve.common.sampling.grammar import Grammar, GrammarState, Vocabulary
from splitserve.router.core.structured_output import StructuredOutput
from splitserve.router.grammar.compiler import compile_grammar

END = 2
TEXT = "open <filename> now<|im_end|> e\u0301"


class Model:
    def __init__(self, folder):
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.vocabulary = Vocabulary(folder, self.tokenizer.get_vocab_size())

    def guide(self, form, tokens, given=""):
        definition = compile_grammar([form.grammar], given, {})
        return GrammarState(Grammar(self.vocabulary, definition, (END,), "form"), tokens, 0)

    def write(self, form, given=""):
        """With the lowest token that is allowed at each step."""
        guide = self.guide(form, tokens := [], given)
        while (token := int(np.argmax(guide.masks(len(tokens)).result()[0]))) != END:
            tokens.append(token)
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def allows(self, form, text):
        guide, tokens = self.guide(form, so_far := []), self.tokenizer.encode(text).ids
        for token in [*tokens, END]:
            if not guide.masks(len(so_far)).result()[0][token]:
                return False
            so_far.append(token)
        return True


@pytest.fixture(scope="module")
def model(smollm, tmp_path_factory):
    """SmolLM2's tokenizer, but it also normalises, as Qwen's does."""
    tokenizer = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    folder = tmp_path_factory.mktemp("vocabulary")
    tokenizer.save(str(folder / "tokenizer.json"))
    return Model(folder)


@pytest.mark.parametrize(
    "form",
    [
        StructuredOutput.of("f", "choice", [TEXT]),
        StructuredOutput.of("f", "regex", TEXT.replace("|", r"\|")),
        StructuredOutput.of("f", "grammar", f'start: "{TEXT}"'),
        StructuredOutput.of("f", "grammar", f'root ::= "{TEXT}"'),
    ],
)
def test_a_literal_that_spells_an_added_token_comes_out_as_text(model, form):
    assert model.write(form) == TEXT


def test_so_does_one_in_a_schema(model):
    schema = {"const": {TEXT: [TEXT]}}
    assert json.loads(model.write(StructuredOutput.of("f", "json", schema))) == schema["const"]


def test_forced_text_keeps_the_tokens_that_the_model_knows_it_by(model):
    text = "unbelievably straightforward tokenisation"
    assert model.allows(StructuredOutput.of("f", "choice", [text]), text)


def test_a_reader_that_cannot_continue_a_reply_refuses_its_grammar():
    grammars = [StructuredOutput.of("f", "choice", ["abc"]).grammar]
    errors = [LLMatcher.validate_grammar(compile_grammar(grammars, text, {})) for text in ("", "a")]
    assert list(map(bool, errors)) == [False, True]


def test_a_reply_goes_on_from_text_that_the_model_could_not_have_written(model):
    form = StructuredOutput.of("f", "choice", ["a\x04<filename>bc"])
    assert model.write(form, given="a\x04<filename>b") == "c"


def test_a_wide_choice_deep_in_a_grammar_is_followed(model):
    words = " | ".join(f'"w{n};"' for n in range(3000))
    assert model.allows(
        StructuredOutput.of("f", "grammar", f'start: /[ab]/ " " ({words})'), "a w2999;"
    )


def limit(monkeypatch, **limits):
    monkeypatch.setattr(module, "parser_limits", lambda _: LLParserLimits(**limits))


def test_a_lexer_that_fills_up_is_replaced(model, monkeypatch):
    limit(monkeypatch, max_lexer_states=2000)
    form = StructuredOutput.of("f", "json", {"pattern": "dog", "maxLength": 500})
    made, make = [], Grammar.compile
    monkeypatch.setattr(Grammar, "compile", lambda self: made.append(self) or make(self))
    assert model.allows(form, json.dumps("the lazy dog " * 20))
    assert len(made) > 1


def test_a_long_output_is_replayed_within_the_fuel_of_single_steps(model, monkeypatch):
    limit(monkeypatch, step_lexer_fuel=20_000, initial_lexer_fuel=20_000)
    tokens = model.tokenizer.encode("ab " * 3000).ids
    guide = model.guide(StructuredOutput.of("f", "regex", "[ab ]{9000}"), tokens)
    assert np.flatnonzero(guide.masks(len(tokens)).result()[0]).tolist() == [END]


def test_a_tokenizer_that_llguidance_cannot_read_is_named_as_the_cause(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    words.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(InvalidRequestError, match="tokenizer supports no grammar"):
        Grammar(Vocabulary(tmp_path, 1), 'start: "a"', (0,), "form").matcher()


def test_a_bug_of_ours_is_not_blamed_on_the_tokenizer(tiny, monkeypatch):
    monkeypatch.setattr(module, "LLTokenizer", lambda: None)
    with pytest.raises(TypeError):
        Vocabulary(tiny, 400).prepare()
