"""Translates the vocabularies that only `tiktoken` reads: Mistral's tekken.json, and Kimi's.

Each lists its tokens in the order in which BPE makes them, which is enough to recover the merges.
"""

import base64
import hashlib
import json
from pathlib import Path
from typing import Annotated, Any

import msgspec
from tokenizers import AddedToken, Tokenizer
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from splitserve.common.base.bugs import BUGS
from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import cache_folder
from splitserve.common.checkpoint.byte_level import BYTE_OF_CHARACTER, byte_level_bpe
from splitserve.common.checkpoint.cached import save

_CACHE_VERSION = 1  # raise it whenever a file would be translated differently
_SPELLING = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}

# Files up to version 7 may leave these out.
_TEKKEN_SPECIALS = [
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"),
    *("[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"),
    *("[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
    "[TOOL_CONTENT]",
]

# These are in the Python that comes with Kimi's checkpoints, which is never run.
_KIMI_CLASS = "TikTokenTokenizer"
_KIMI_SPECIALS = 256
_LEAD, _UPPER, _LOWER, _SUFFIX = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
)
KIMI_PATTERN = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_SUFFIX}|{_LEAD}{_UPPER}+{_LOWER}*{_SUFFIX}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _TekkenConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: Annotated[int, msgspec.Meta(ge=0, le=1 << 16)]


class _TekkenToken(msgspec.Struct):
    rank: int
    token_bytes: bytes


class _TekkenSpecial(msgspec.Struct):
    rank: int
    token_str: str


class _Tekken(msgspec.Struct):
    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenSpecial] | None = None


class _KimiSpecial(msgspec.Struct):
    content: str
    special: bool = False


def translated_tokenizer(path: Path, tokenizer_config: dict[str, Any]) -> Path:
    """A folder with a tokenizer.json, and a tokenizer_config.json for a model that has none."""
    try:
        content = path.read_bytes()
        key = hashlib.sha256(ascii([_CACHE_VERSION, tokenizer_config]).encode() + content)
        folder = cache_folder() / "tokenizers" / key.hexdigest()[:32]
        if (folder / "tokenizer.json").is_file():
            return folder
        is_tekken = path.suffix == ".json"
        tokenizer = _tekken(content) if is_tekken else _kimi(content, tokenizer_config)
    except BUGS:
        raise
    except Exception as error:  # the type that `tokenizers` raises for a bad pattern
        raise StartupError(
            f"cannot load {path} ({error}). Save the model's tokenizer.json into that folder."
        ) from None
    ends = {"bos_token": "<s>", "eos_token": "</s>"} if is_tekken else {}
    save(folder / "tokenizer_config.json", json.dumps(ends).encode())
    save(folder / "tokenizer.json", tokenizer.to_str().encode())
    return folder


def _tekken(content: bytes) -> Tokenizer:
    """The special tokens come first, and the file lists more of the others than the model has."""
    file = msgspec.json.decode(content, type=_Tekken)
    first, size = file.config.default_num_special_tokens, file.config.default_vocab_size
    named = {token.rank: token.token_str for token in file.special_tokens or ()}
    named = named or dict(enumerate(_TEKKEN_SPECIALS))
    specials = {n: _added(named.get(n, f"<SPECIAL_{n}>")) for n in range(first)}
    ids = {one.token_bytes: first + one.rank for one in file.vocab if first + one.rank < size}
    tokenizer = _from_ranks(ids, specials, file.config.pattern)
    start = tokenizer.token_to_id("<s>")
    if start is None:
        raise ValueError("it lacks <s>")
    tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", start)])
    return tokenizer


def _kimi(content: bytes, config: dict[str, Any]) -> Tokenizer:
    if config.get("tokenizer_class") != _KIMI_CLASS:
        raise ValueError(f"it does not say how to split text, and is not Kimi's {_KIMI_CLASS}")
    lines = map(bytes.split, filter(None, content.splitlines()))
    ids = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
    listed = config.get("added_tokens_decoder", {})
    named = msgspec.convert(listed, dict[int, _KimiSpecial], strict=False)
    specials = {
        n: _added(one.content, one.special)
        for n in range(len(ids), len(ids) + _KIMI_SPECIALS)
        for one in [named.get(n) or _KimiSpecial(f"<|reserved_token_{n}|>", special=True)]
    }
    return _from_ranks(ids, specials, KIMI_PATTERN)


def _added(text: str, special: bool = True) -> AddedToken:
    return AddedToken(text, normalized=False, special=special)


def _from_ranks(ids: dict[bytes, int], added: dict[int, AddedToken], pattern: str) -> Tokenizer:
    """Any two neighbours that make a token are joined, the one with the lowest id first."""
    vocab = {token.decode("latin-1").translate(_SPELLING): n for token, n in ids.items()}
    if not vocab.keys() >= BYTE_OF_CHARACTER.keys():
        raise ValueError("it lacks a token for some byte")
    cuts = ((token[:n], token[n:]) for token in vocab for n in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in vocab and right in vocab]
    merges.sort(key=lambda pair: (vocab["".join(pair)], vocab[pair[0]]))
    vocab |= {token.content: n for n, token in added.items()}
    if sorted(vocab.values()) != list(range(len(ids) + len(added))):
        raise ValueError("its tokens do not each have an id of their own, counting from 0")
    tokenizer = byte_level_bpe(BPE(vocab, merges, ignore_merges=True), [pattern])
    tokenizer.add_tokens(list(added.values()))
    return tokenizer
