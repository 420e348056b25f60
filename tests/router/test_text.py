import json

import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st

from splitserve.common.sampling.params import Limits
from splitserve.router.core.conversation import Conversation
from splitserve.router.core.request import Request
from splitserve.router.core.settings import FrontendSettings
from splitserve.router.pipeline.preparation import prepare
from splitserve.router.text.served_model import ServedModel
from splitserve.router.text.stops import StopMatcher, StopStrings
from splitserve.router.text.tokenizer import Tokenizer
from tests.support.checkpoints import copy_with

MESSAGES = [
    {"role": "system", "content": "Be <brief> & kind."},
    {"role": "user", "content": "Ünïcödé {{ 7 * 7 }} 🙂"},
    {"role": "assistant", "content": "Yes?"},
    {"role": "user", "content": "Go on."},
]


def load(folder, **settings):
    return ServedModel.load(FrontendSettings(model=str(folder), **settings))


def prompt_of(model, given):
    return prepare(Request(None, given), model, Limits(50_000, 1000, 1000)).prompts[0].tokens


def stream_text(pieces, stops=()):
    matcher = StopMatcher(StopStrings(stops))
    return [*map(matcher.push, pieces), matcher.flush()], matcher.stopped


@given(
    st.lists(st.text("abé", max_size=4), max_size=8),
    st.lists(st.text("abé", min_size=1, max_size=4), max_size=3),
)
def test_text_ends_before_the_first_stop_string_to_be_completed(pieces, stops):
    text, (parts, stopped) = "".join(pieces), stream_text(pieces, stops)
    hits = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
    assert "".join(parts) == (text[: min(hits)[1]] if hits else text)
    assert stopped == bool(hits)


def test_a_stop_string_counts_only_if_it_ends_once_stopping_is_allowed():
    stream = StopMatcher(StopStrings(["ab"], keep_match=True))
    parts = [stream.push("ab", may_stop=False), stream.push("a", may_stop=False)]
    assert ("".join(parts), stream.stopped) == ("ab", False)
    assert (stream.push("bc"), stream.stopped) == ("ab", True)


def test_only_what_might_start_a_stop_string_is_held_back():
    assert stream_text("aaaa", ["aab"]) == (["", "", "a", "a", "aa"], False)
    assert stream_text("aaaa", ["aaa"]) == (["", "", "", "", ""], True)


def test_every_byte_level_token_decodes_as_in_tokenizers(smollm):
    backend = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    tokenizer, ids = load(smollm).tokenizer, range(backend.get_vocab_size())
    expected = backend.decode_batch([[i] for i in ids], skip_special_tokens=False)
    assert [tokenizer.token_bytes(i).decode(errors="replace") for i in ids] == expected
    assert tokenizer.token_bytes(10**6) == b""


def test_sentencepiece_tokens_keep_their_spaces_and_fall_back_to_bytes():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "a", "h", "i", "hi", "▁hi"]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    llama = transformers.LlamaTokenizer(vocab=vocab, merges=[("h", "i"), ("▁", "hi")])
    tokenizer = Tokenizer(llama.backend_tokenizer)
    ids = tokenizer.encode("hi  hi 🙂a", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == " hi  hi 🙂a"


@pytest.mark.parametrize("checkpoint", ["tiny", "smollm"])
def test_prompts_and_chats_are_tokenised_as_in_transformers(checkpoint, request):
    folder = request.getfixturevalue(checkpoint)
    model, theirs = load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert prompt_of(model, "Hello,  wörld") == theirs.encode("Hello,  wörld")
    for messages in (MESSAGES, MESSAGES[1:]):
        expected = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert prompt_of(model, Conversation(messages)) == expected
    for option in ({"add_generation_prompt": False}, {"continue_final_message": True}):
        expected = theirs.apply_chat_template(MESSAGES[:3], **option)["input_ids"]
        assert prompt_of(model, Conversation(MESSAGES[:3], **option)) == expected


def test_eos_ids_and_defaults_come_from_all_the_checkpoints_files(tiny, tmp_path):
    folder = copy_with(tiny, tmp_path / "m", eos_token_id=[0, 7], text_config={"eos_token_id": 1})
    (folder / "generation_config.json").write_text("{}")
    assert load(folder).eos_ids == {0, 1, 2, 7}
    generation = {"eos_token_id": [8, 9], "temperature": 0.6, "top_k": 20}
    generation |= {"min_p": 0.1, "repetition_penalty": 1.05}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    request = Request(None, [5], sampling={"top_k": 3}, stop_token_ids=[11])
    params = prepare(request, load(folder), Limits(300, 100, 64)).prompts[0].params
    assert params.stop_token_ids == {0, 1, 2, 8, 9, 11}  # 7 is text, and not a marker
    assert (params.temperature, params.top_k, params.top_p, params.max_tokens) == (0.6, 3, 1, 63)
    assert (params.min_p, params.repetition_penalty) == (0.1, 1.05)
