"""Mistral's and Kimi's vocabularies, against `tiktoken`, which their makers read them with."""

import base64
import json
import shutil

import pytest
import tiktoken
from hypothesis import given
from hypothesis import strategies as st

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.identity import tokenizer_digest
from splitserve.common.checkpoint.tiktoken_files import KIMI_PATTERN
from splitserve.offline.llm import LLM
from splitserve.router.text.tokenizer import Tokenizer

# "abc" can be made in two ways, and "xyz" in none, so it is a token only as a whole word.
WORDS = ["bc", "ab", "abc", " a", "aa", "aaa", "xyz", "12", "123", "'s", "\n\n", "Ab"]
TOKENS = [bytes([n]) for n in range(256)] + [word.encode() for word in WORDS]
TOKENS += ["中".encode()[:2], "中".encode(), "中a".encode()]
RANKS = {token: rank for rank, token in enumerate(TOKENS)}
PATTERN = r" ?\p{L}+|\p{N}|\s+|[^\s\p{L}\p{N}]+"
TEXTS = st.lists(st.sampled_from([*WORDS, *"abA 3中é\n!"]) | st.text(max_size=2)).map("".join)
KIMI_CONFIG = {
    "tokenizer_class": "TikTokenTokenizer",
    "added_tokens_decoder": {
        str(len(TOKENS)): {"content": "[BOS]", "special": True},
        str(len(TOKENS) + 2): {"content": "<think>", "special": False},
    },
}


def save_tekken(folder, tokens=TOKENS, pattern=PATTERN, **more):
    """It lists one token more than the model has, as published ones do."""
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
        for rank, token in enumerate([*tokens, b"cc"])
    ]
    sizes = {"default_vocab_size": 30 + len(tokens), "default_num_special_tokens": 30}
    content = {"config": {"pattern": pattern} | sizes, "vocab": vocab} | more
    (folder / "tekken.json").write_text(json.dumps(content))
    return Checkpoint(folder)


def save_kimi(folder, config=KIMI_CONFIG):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in RANKS.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Checkpoint(folder)


@pytest.mark.parametrize(
    ("save", "pattern", "first"), [(save_tekken, PATTERN, 30), (save_kimi, KIMI_PATTERN, 0)]
)
def test_text_gets_the_ids_that_tiktoken_gives(tmp_path, save, pattern, first):
    ours = Tokenizer.load(save(tmp_path))
    theirs = tiktoken.Encoding("", pat_str=pattern, mergeable_ranks=RANKS, special_tokens={})

    @given(TEXTS)
    def check(text):
        ids = ours.encode(text, add_special_tokens=False)
        assert ids == [first + rank for rank in theirs.encode(text)]
        assert ours.decode(ids) == text

    check()
    assert [ours.token_bytes(first + rank) for rank in RANKS.values()] == TOKENS


def test_tekkens_special_tokens_are_those_listed_or_else_the_first_versions(tmp_path):
    older = Tokenizer.load(save_tekken(tmp_path))
    assert older.encode("[INST]cc[TOOL_CALLS]<SPECIAL_29>", True) == [1, 3, 129, 129, 9, 29]
    digest = tokenizer_digest(Checkpoint(tmp_path))
    listed = [{"rank": n, "token_str": text} for n, text in enumerate(["[THINK]", "</s>", "<s>"])]
    newer = Tokenizer.load(save_tekken(tmp_path, special_tokens=listed))
    assert newer.encode("[THINK]<SPECIAL_3>", True) == [2, 0, 3]
    assert tokenizer_digest(Checkpoint(tmp_path)) not in (digest, b"")


def test_kimis_special_tokens_come_from_its_config_and_none_is_added(tmp_path):
    tokenizer, first = Tokenizer.load(save_kimi(tmp_path)), len(TOKENS)
    text = f"[BOS]<|reserved_token_{first + 1}|><think>"
    assert tokenizer.encode(text, True) == [first, first + 1, first + 2]
    assert (first in tokenizer.specials, first + 2 in tokenizer.specials) == (True, False)
    assert tokenizer.size == first + 256


@pytest.mark.parametrize(
    ("save", "options", "reason"),
    [
        (save_tekken, {"tokens": TOKENS[1:]}, "lacks a token for some byte"),
        (save_tekken, {"tokens": [b"ab", *TOKENS]}, "an id of their own"),
        (save_tekken, {"pattern": "("}, "tekken.json"),
        (save_tekken, {"vocab": 3}, "vocab"),
        (save_kimi, {"config": {"tokenizer_class": "Other"}}, "how to split text"),
    ],
)
def test_a_vocabulary_that_cannot_be_translated_is_refused(tmp_path, save, options, reason):
    with pytest.raises(StartupError, match=reason):
        Tokenizer.load(save(tmp_path, **options))


def test_a_model_with_only_a_tekken_file_chats_under_a_grammar(tiny, tmp_path):
    for name in ("config.json", "model.safetensors", "chat_template.jinja"):
        shutil.copy(tiny / name, tmp_path)
    save_tekken(tmp_path)
    with LLM(str(tmp_path), kv_cache_gb=0.01, threads=1) as llm:
        [reply] = llm.chat([[{"role": "user", "content": "!"}]], regex="中(abc){2}")
    assert reply.text == "中abcabc"
