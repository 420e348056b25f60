"""Long texts are tokenised a window at a time, with the same result."""

import dataclasses
from itertools import product

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import models, normalizers, pre_tokenizers, processors, trainers

from splitserve.router.core.settings import ServingSettings
from splitserve.router.text import windows
from splitserve.router.text.served_model import ServedModel
from splitserve.router.text.tokenizer import Tokenizer
from tests.support.asgi import post
from tests.support.scripted import ScriptedBackend

PIECES = [
    "the",
    " quick",
    "fox",
    "a",
    "7",
    "123",
    " ",
    "\n",
    "-",
    "é",
    "e\u0301",
    "日本",
    "🙂",
    "</s>",
]
TEXTS = st.lists(st.tuples(st.sampled_from(PIECES), st.sampled_from([1, 1, 2, 5, 31, 400])))
_CORPUS = ["the quick fox 1237 é日本\n", *(piece * 8 for piece in PIECES[:-2])]


def trained(model, trainer, normalizer, pre_tokenizer):
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.pre_tokenizer = normalizer, pre_tokenizer
    backend.train_from_iterator(_CORPUS, trainer)
    backend.post_processor = processors.Sequence(
        [
            processors.ByteLevel(trim_offsets=True),
            processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 1)]),
        ]
    )
    return Tokenizer(backend)


@pytest.fixture(scope="module", params=["smollm", "digits in threes", "sentencepiece"])
def tokenizer(request):
    if request.param == "smollm":
        path = request.getfixturevalue("smollm") / "tokenizer.json"
        return Tokenizer(tokenizers.Tokenizer.from_file(str(path)))
    options = {"special_tokens": ["<s>", "</s>", "<unk>"], "show_progress": False}
    if request.param == "sentencepiece":
        spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        return trained(models.BPE(unk_token="<unk>"), trainers.BpeTrainer(**options), spaces, None)
    words = pre_tokenizers.Split(tokenizers.Regex(r" ?\p{L}+|\p{N}{1,3}|\s+(?!\S)"), "isolated")
    split = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), **options)
    return trained(models.BPE(), trainer, normalizers.NFC(), split)


@settings(max_examples=60)
@given(runs=TEXTS, special=st.booleans())
def test_windows_give_the_tokens_of_the_whole_text(tokenizer, runs, special):
    text = "".join(piece * times for piece, times in runs * 3)
    whole = tokenizer.encode(text, special)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(windows, "WINDOW", 512)
        patch.setattr(windows, "OVERLAP", 256)
        before, after = tokenizer.added_around if special else ([], [])
        assert [*before, *windows.encode_within(tokenizer, text, len(whole)), *after] == whole


def unigram():
    """A run of dashes begins with what is left over from its threes."""
    vocabulary = [("<unk>", 0), ("▁", -4), ("a", -1), ("▁-", -1), ("▁--", -1), ("---", -1)]
    backend = tokenizers.Tokenizer(models.Unigram([*vocabulary, ("-", -64)], unk_id=0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    return backend


def blank_lines():
    """As in Llama 3 and Qwen, spaces join the line break before them only if another follows."""
    backend = tokenizers.Tokenizer(models.BPE({"a": 0, " ": 1, "\n": 2, "\n ": 3}, [("\n", " ")]))
    words = tokenizers.Regex(r" ?\p{L}+|\s*[\r\n]+|\s+(?!\S)|\s+")
    backend.pre_tokenizer = pre_tokenizers.Split(words, "isolated")
    return backend


@pytest.mark.parametrize(
    ("make", "around", "piece"), [(unigram, " ", "-"), (blank_lines, "\n", " ")]
)
def test_a_long_word_whose_start_depends_on_its_end_is_read_whole(monkeypatch, make, around, piece):
    monkeypatch.setattr(windows, "WINDOW", 512)
    monkeypatch.setattr(windows, "OVERLAP", 256)
    tokenizer = Tokenizer(make())
    for words, length in product((10, 100, 180), (400, 401, 402, 2000, 2001, 2002)):
        text = " a" * words + around + piece * length + around + " a" * 400
        whole = tokenizer.encode(text, False)
        assert windows.encode_within(tokenizer, text, len(whole)) == whole


def test_a_bpe_that_splits_no_words_is_still_read_in_windows(monkeypatch):
    backend = tokenizers.Tokenizer(models.BPE({"a": 0, " ": 1, " a": 2}, [(" ", "a")]))
    tokenizer = Tokenizer(backend)
    monkeypatch.setattr(tokenizer, "_backend", counted := CountingBackend(backend))
    count = windows.WINDOW
    assert windows.encode_within(tokenizer, " a" * count, count) == [2] * count
    assert max(counted.lengths) == windows.WINDOW


class CountingBackend:
    """Stands between a `Tokenizer` and the library, and notes the length of each text."""

    def __init__(self, backend):
        self._backend, self.lengths = backend, []

    def __getattr__(self, name):
        def call(texts, **options):
            self.lengths += map(len, texts)
            return method(texts, **options)

        method = getattr(self._backend, name)
        return call if name.startswith("encode_batch") else method


@pytest.fixture(scope="module")
def model(smollm):
    return ServedModel.load(ServingSettings(model=str(smollm)))


@pytest.fixture
def lengths(model, monkeypatch):
    monkeypatch.setattr(model.tokenizer, "_backend", CountingBackend(model.tokenizer._backend))
    return model.tokenizer._backend.lengths


@pytest.mark.anyio
@pytest.mark.parametrize("shape", ["text", "chat", "batch"])
@pytest.mark.parametrize(("piece", "context"), [("The quick fox. ", 40_000), (" ", 2000)])
async def test_a_huge_prompt_is_refused_after_a_few_windows(model, lengths, shape, piece, context):
    backend, text = ScriptedBackend(model), piece * (15_000_000 // len(piece))
    limits = dataclasses.replace(backend.limits(), max_model_len=context)
    backend.limits = lambda: limits
    if shape == "chat":
        messages = [{"role": "user", "content": text}]
        reply = await post(backend, "/v1/chat/completions", messages=messages)
    else:
        reply = await post(backend, prompt=text if shape == "text" else ["fine", text])
    assert reply.json()["error"]["code"] == "context_length_exceeded"
    assert max(lengths) == windows.WINDOW
    assert sum(lengths) < 5 * windows.WINDOW


@pytest.mark.anyio
async def test_tokenize_reads_a_long_text_in_windows(model, lengths):
    text = "The quick fox, 12345.\n" * 10_000
    tokens = (await post(ScriptedBackend(model), "/tokenize", prompt=text)).json()["tokens"]
    assert max(lengths) == windows.WINDOW
    assert tokens == model.tokenizer.encode(text, True)
