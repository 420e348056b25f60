"""The tokenizer, the template and the defaults that a GGUF file carries."""

import json

import pytest
import tokenizers
from gguf import TokenType

from splitserve.common.checkpoint.gguf.tokenizer import Vocabulary
from splitserve.router.core.conversation import Conversation, Tool
from splitserve.router.core.settings import ServingSettings
from splitserve.router.text.served_model import ServedModel
from tests.support.checkpoints import CHAT_TEMPLATE
from tests.support.gguf_files import TinyGguf, vocabulary_metadata
from tests.support.programs import REPOSITORY

AWKWARD = "WE'LL payMore 12345!\n\n  x"
PIECES = {
    "llama-bpe": "WE|'LL| payMore| |123|45|!\n\n| | x",
    "qwen2": "WE|'LL| payMore| |1|2|3|4|5|!\n\n| | x",
    "tekken": "WE|'LL| pay|More| |1|2|3|4|5|!\n\n| | x",
    "smollm": "WE|'|LL| payMore| |1|2|3|4|5|!|\n\n | x",
    "gpt-2": "WE|'|LL| payMore| 12345|!|\n\n | x",
    "deepseek-coder": "WE|'|LL| payMore| |1|2|3|4|5|!|\n|\n| | x",
}


def tokenizer_of(metadata):
    return tokenizers.Tokenizer.from_str(Vocabulary.read(metadata, "").tokenizer_json(""))


def byte_level(pre):
    """With "ab" as a merge, and "abc" as a token that no merge leads to."""
    tokens = ["<s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "abc"]
    model = {"vocab": {token: n for n, token in enumerate(tokens)}, "merges": ["a b"]}
    added = [{"id": 0, "content": "<s>", "special": True}]
    metadata = vocabulary_metadata({"model": model, "added_tokens": added}, len(tokens), pre)
    return tokenizer_of(metadata | {"tokenizer.ggml.bos_token_id": 0})


def test_smollms_tokenizer_comes_back_as_it_was(smollm):
    original = tokenizers.Tokenizer.from_file(str(smollm / "tokenizer.json"))
    rebuilt = tokenizer_of(vocabulary_metadata(json.loads(original.to_str()), 49200, "smollm"))
    text = (REPOSITORY / "docs/models.md").read_text()
    text += f"<|im_start|>{AWKWARD} ½²٣ e\u0301 你好 🦙\t\r\n <|im_end|> [PAD49199] "
    ids = original.encode(text).ids
    assert rebuilt.encode(text).ids == ids
    assert rebuilt.decode(ids) == original.decode(ids)
    assert rebuilt.get_vocab() == original.get_vocab()


@pytest.mark.parametrize("pre", PIECES)
def test_each_pre_tokenizer_cuts_text_in_its_own_way(pre):
    cuts = byte_level(pre).pre_tokenizer.pre_tokenize_str(AWKWARD)
    assert "|".join(AWKWARD[start:stop] for _, (start, stop) in cuts) == PIECES[pre]


def test_a_pre_tokenizers_name_also_says_what_the_file_leaves_out():
    llama, qwen = byte_level("llama-bpe"), byte_level("qwen2")
    assert llama.encode("abc").tokens == ["<s>", "abc"]
    assert qwen.encode("abc").tokens == ["ab", "c"]
    assert llama.decode(llama.encode("e\u0301").ids) == "e\u0301"
    assert qwen.decode(qwen.encode("e\u0301").ids) == "\u00e9"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "<s> ▁a bc ▁ <0xC3> <0xA9> </s> ▁ ab"),
        (
            {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True},
            "a bc ▁ <0xC3> <0xA9> </s> ab </s>",
        ),
    ],
)
def test_sentencepiece_merges_by_score_and_falls_back_on_bytes(options, expected):
    scores = {"ab": -2.0, "▁a": -3.0, "bc": -1.0, "▁": -4.0, "a": -5.0, "b": -6.0, "c": -7.0}
    kinds = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
    kinds |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    kinds |= dict.fromkeys(scores, TokenType.NORMAL)
    values = {"model": "llama", "tokens": list(kinds), "token_type": list(kinds.values())}
    values |= {"scores": [scores.get(token, 0.0) for token in kinds], **options}
    tokenizer = tokenizer_of({f"tokenizer.ggml.{key}": value for key, value in values.items()})
    assert " ".join(tokenizer.encode("abc é</s>ab").tokens) == expected
    assert tokenizer.decode(tokenizer.encode("abc é").ids) == "abc é"


def test_the_router_takes_the_files_templates_ends_and_sampling_defaults(tmp_path):
    model = TinyGguf(tmp_path / "plain")
    tokens, kinds = (model.metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    tokens[320:322] = "<|eot_id|>", "</think>"
    kinds[320:322] = int(TokenType.CONTROL), int(TokenType.USER_DEFINED)
    for_tools = "{{ tools | tojson }}" + CHAT_TEMPLATE
    model.metadata |= {"general.sampling.temp": 0.6, "tokenizer.chat_template.tool_use": for_tools}
    path = model.write(tmp_path / "model.gguf")
    served, plain = (ServedModel.load(ServingSettings(model=str(m))) for m in (path, model.folder))
    assert served.eos_ids == {2, 320}
    assert served.sampling_defaults == {"temperature": 0.6}
    assert served.tokenizer.specials == plain.tokenizer.specials | {320: "<|eot_id|>"}
    assert served.tokenizer.added_id("</think>") == 321
    chat = Conversation([{"role": "user", "content": "the fox"}])
    assert served.chat_template.render(chat) == "<s>user: the fox</s>assistant:"
    assert served.chat_template.render(Conversation(chat.messages, [Tool("jump")])).startswith(
        '[{"type": "function"'
    )
    assert served.tokenizer.encode("the fox", True) == plain.tokenizer.encode("the fox", True)
