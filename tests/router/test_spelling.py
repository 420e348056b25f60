"""A reply's text and the places of its tokens, under tokenizers that change what they read."""

import dataclasses
import json
import random

import pytest
import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.router.text.tokenizer import Tokenizer
from tests.support.checkpoints import tiny_tokenizer
from tests.support.scripted import ScriptedBackend, ask, family_model, only_choice, parts_of

pytestmark = pytest.mark.anyio

HELLO = [{"role": "user", "content": "hi"}]


def llama():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "▁▁", "a", "h", "i", "hi", "▁hi"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = [("h", "i"), ("▁", "hi"), ("▁", "▁")]
    return transformers.LlamaTokenizer(vocab=vocab, merges=merges).backend_tokenizer


def metaspace():
    backend = llama()
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    backend.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    return backend


def byte_level(normalizer=None, post_processor=None):
    backend = tiny_tokenizer().backend_tokenizer
    backend.normalizer = normalizer
    backend.post_processor = post_processor or backend.post_processor
    return backend


@pytest.fixture(scope="module")
def model_with(tiny, tmp_path_factory):
    model = family_model(tiny, tmp_path_factory.mktemp("hermes") / "m", "hermes")
    return lambda backend: dataclasses.replace(model, tokenizer=Tokenizer(backend))


@pytest.mark.parametrize("make", [llama, metaspace, byte_level])
@pytest.mark.parametrize("skip", [True, False])
async def test_a_chats_content_and_its_logprobs_spell_what_decode_gives(model_with, make, skip):
    backend, chance = make(), random.Random(0)
    model = model_with(backend)
    words = ["<s>", "hi", " hi", "  ", " ", "a", "é", " the"]
    spellings = [backend.encode(word, add_special_tokens=False).ids for word in words]
    for _ in range(12):
        ids = [token for spelling in chance.choices(spellings, k=3) for token in spelling]
        options = {"messages": HELLO, "logprobs": True, "skip_special_tokens": skip}
        choice = await only_choice(model, ids, **options)
        expected = backend.decode(ids, skip_special_tokens=skip)
        assert choice["message"]["content"] == expected
        entries = [e for e in choice["logprobs"]["content"] if not (skip and e["token"] == "<s>")]
        assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == expected


@pytest.mark.parametrize("make", [llama, metaspace])
async def test_a_space_that_joins_a_reply_to_its_prompt_or_is_part_of_its_form_stays(
    model_with, make
):
    model = model_with(make())
    script = [model.tokenizer.token_id("▁hi")]
    assert (await only_choice(model, script, prompt="a"))["text"] == " hi"
    for begun, text in (("a", " hi"), ("", "hi")):
        messages = [*HELLO, {"role": "assistant", "content": begun}]
        choice = await only_choice(model, script, messages=messages, continue_final_message=True)
        assert choice["message"]["content"] == text
    choice = await only_choice(model, script, messages=HELLO, guided_choice=[" hi"])
    assert choice["message"]["content"] == " hi"


@pytest.mark.parametrize(("make", "text"), [(llama, "hi"), (metaspace, "hi"), (byte_level, " hi")])
async def test_an_answer_after_thinking_starts_as_any_other_does(model_with, make, text):
    choice = await only_choice(model_with(make()), "<think> hi</think> hi", messages=HELLO)
    assert parts_of(choice) == ("hi", text, [])


def placed(choice):
    """What the text has from each token's offset to the next one's."""
    offsets = choice["logprobs"]["text_offset"]
    assert offsets == sorted(offsets)
    assert offsets[-1] <= len(choice["text"])
    return [choice["text"][a:b] for a, b in zip(offsets, [*offsets[1:], None], strict=True)]


BOTH_ENDS = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])


@pytest.mark.parametrize(
    ("backend", "prompt", "pieces"),
    [
        (lambda: byte_level(normalizers.NFC()), "e\u0301 the", ["", "", "e\u0301", " the"]),
        (lambda: byte_level(normalizers.NFKC()), "½ the", ["", "", "", "", "", "½", " the"]),
        (lambda: byte_level(normalizers.NFC(), BOTH_ENDS), "e\u0301", ["", "", "e\u0301", ""]),
        (lambda: byte_level(None, processors.ByteLevel()), "the  the", ["the", " ", " the"]),
        (llama, "hi hi</s>a", ["hi", " hi", "</s>", "a"]),
        (metaspace, "a hi", ["", "a", " hi"]),
        (metaspace, " hi", [" hi"]),
    ],
    ids=["NFC", "NFKC", "added at both ends", "trimmed offsets", "llama", "prefix", "no prefix"],
)
async def test_echo_offsets_index_the_text_as_it_was_sent(model_with, backend, prompt, pieces):
    model = model_with(backend())
    script = [model.tokenizer.token_id("a")]
    choice = await only_choice(model, script, prompt=prompt, echo=True, logprobs=0)
    assert (choice["text"], placed(choice)) == (prompt + "a", [*pieces, "a"])


async def test_echo_offsets_index_the_text_of_a_prompt_of_ids(model_with):
    model = model_with(llama())
    prompt = model.tokenizer.encode("hi é<s>", False)
    choice = await only_choice(model, prompt[:1], prompt=prompt, echo=True, logprobs=0)
    assert placed(choice) == ["hi", " ", "", "é", "<s>", " hi"]


@pytest.mark.parametrize(
    ("script", "options", "pieces"),
    [
        ("1<s>2", {}, ["1", "", "2", ""]),
        ("1<s>2", {"skip_special_tokens": False}, ["1", "<s>", "2", ""]),
        ("1🙂2", {}, ["1", "", "", "", "🙂", "2", ""]),
        ("12345", {"stop": "234"}, ["1", "", "", ""]),
        ("1235", {"stop": "234"}, ["1", "2", "3", "5", ""]),
        ("12345", {"stop": "23", "include_stop_str_in_output": True}, ["1", "2", "3"]),
    ],
)
async def test_offsets_index_the_generated_text_streamed_or_not(
    model_with, script, options, pieces
):
    model, options = model_with(byte_level()), {"prompt": "a", "logprobs": 0, **options}
    choice = await only_choice(model, script, **options)
    assert placed(choice) == pieces
    events = (await ask(ScriptedBackend(model, script), stream=True, **options)).text.split("\n\n")
    chunks = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events[:-2]]
    offsets = [offset for chunk in chunks for offset in chunk["logprobs"]["text_offset"]]
    assert offsets == choice["logprobs"]["text_offset"]


async def test_bytes_that_are_no_character_decode_and_count_as_they_would_whole(model_with):
    model = model_with(llama())
    data = b"\xc3a\xa9\xa9\xf0\x9f1\xc3"
    script = [model.tokenizer.token_id(f"<0x{byte:02X}>") for byte in data]
    choice = await only_choice(model, script, prompt="a", logprobs=0)
    assert choice["text"] == data.decode(errors="replace")
    assert choice["logprobs"]["text_offset"] == [0, 1, 2, 3, 4, 4, 5, 6]


@pytest.mark.parametrize("content", [None, b"{}", b"\xff"], ids=["missing", "empty", "not UTF-8"])
def test_a_bad_tokenizer_file_is_named(tiny, tmp_path, content):
    (tmp_path / "config.json").write_bytes((tiny / "config.json").read_bytes())
    if content is not None:
        (tmp_path / "tokenizer.json").write_bytes(content)
    with pytest.raises(StartupError, match=r"cannot load .*tokenizer\.json"):
        Tokenizer.load(Checkpoint.locate(str(tmp_path)))


def test_a_change_in_the_library_is_not_blamed_on_the_tokenizer_file(tiny, monkeypatch):
    monkeypatch.delattr(tokenizers.Tokenizer, "no_truncation")
    with pytest.raises(AttributeError, match="no_truncation"):
        Tokenizer.load(Checkpoint.locate(str(tiny)))
