"""A GGUF file's vocabulary, special tokens and chat template, as Hugging Face's files hold them."""

from collections import Counter
from typing import Any, Literal, NamedTuple, Self

from gguf import TokenType
from pydantic import BaseModel, Field, NonNegativeInt, model_validator
from tokenizers import AddedToken, Tokenizer, decoders, normalizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing

from splitserve.common.base.bugs import BUGS
from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.byte_level import byte_level_bpe
from splitserve.common.checkpoint.config import parse_config

_SPACE = "▁"  # in SentencePiece
_SPECIAL = TokenType.CONTROL, TokenType.UNKNOWN
# A file names one end of sequence, where the model may have several. llama.cpp too goes by text.
_ENDS = {
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("</s>", "<EOT>", "<\uff5cend▁of▁sentence\uff5c>"),
}


class _PreTokenizer(NamedTuple):
    """What a file's name for its pre-tokenizer stands for."""

    splits: list[str]  # each pattern cuts up the pieces that those before it left
    ignore_merges: bool = False  # a piece that is a token is not merged up from its bytes
    adds_bos: bool = False  # unless the file says
    composes: bool = False  # to Unicode's NFC


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3, _QWEN2 = (
    rf"{_WORD}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}" for digits in ("{1,3}", "")
)
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_TEKKEN = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    rf"|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"
)
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_PRE_TOKENIZERS = {
    name: one
    for names, one in {
        "llama-bpe llama3 llama-v3": _PreTokenizer([_LLAMA3], ignore_merges=True, adds_bos=True),
        "smaug-bpe dbrx": _PreTokenizer([_LLAMA3]),
        "qwen2 deepseek-r1-qwen": _PreTokenizer([_QWEN2], composes=True),
        "tekken pixtral": _PreTokenizer([_TEKKEN], ignore_merges=True, adds_bos=True),
        "smollm starcoder refact command-r": _PreTokenizer([r"\p{N}", _GPT2]),
        "gpt-2": _PreTokenizer([_GPT2]),
        "deepseek-coder": _PreTokenizer([r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}"]),
    }.items()
    for name in names.split()
}


class Vocabulary(BaseModel, alias_generator="tokenizer.ggml.{}".format):
    model: Literal["gpt2", "llama"]  # byte-level BPE, or SentencePiece's
    pre: str | None = None
    tokens: list[str]
    token_type: list[int]
    merges: list[str] = []
    scores: list[float] = []
    bos_token_id: NonNegativeInt | None = None
    eos_token_id: NonNegativeInt | None = None
    eot_token_id: NonNegativeInt | None = None
    eom_token_id: NonNegativeInt | None = None
    unknown_token_id: NonNegativeInt | None = None
    padding_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True
    template: str | None = Field(None, alias="tokenizer.chat_template")
    tool_template: str | None = Field(None, alias="tokenizer.chat_template.tool_use")

    @classmethod
    def read(cls, metadata: dict[str, Any], where: str) -> Self:
        if metadata.get("tokenizer.ggml.model") == "llama":
            usual = enumerate(["unknown", "bos", "eos"])
            metadata = {f"tokenizer.ggml.{name}_token_id": n for n, name in usual} | metadata
        return parse_config(cls, metadata, where)

    def end_ids(self) -> list[int]:
        named = {self.eos_token_id, self.eot_token_id, self.eom_token_id}
        ends = named | {n for n, token in self._added() if token in _ENDS}
        return sorted(n for n in ends if n is not None)

    def tokenizer_config(self) -> dict[str, Any]:
        ids = {
            "bos_token": self.bos_token_id,
            "eos_token": self.eos_token_id,
            "unk_token": self.unknown_token_id,
            "pad_token": self.padding_token_id,
        }
        known = {name: n for name, n in ids.items() if n is not None and 0 <= n < len(self.tokens)}
        config: dict[str, Any] = {name: self.tokens[n] for name, n in known.items()}
        if self.template and self.tool_template:
            both = {"default": self.template, "tool_use": self.tool_template}
            config["chat_template"] = [{"name": n, "template": text} for n, text in both.items()]
        elif self.template:
            config["chat_template"] = self.template
        return config

    def tokenizer_json(self, where: str) -> str:
        used = len(self.tokens)
        while used and self.token_type[used - 1] == TokenType.UNUSED:
            used -= 1  # they only pad the embedding
        vocab = {token: n for n, token in enumerate(self.tokens[:used])}
        try:
            tokenizer = (self._byte_level if self.model == "gpt2" else self._sentencepiece)(vocab)
        except BUGS:
            raise
        except Exception as error:  # the type that `tokenizers` raises for a bad merge
            raise StartupError(f"{where} has a broken tokenizer ({error}). Replace it.") from None
        tokenizer.add_tokens(
            [
                AddedToken(token, normalized=False, special=self.token_type[n] in _SPECIAL)
                for n, token in self._added()
            ]
        )
        adds_bos = self.add_bos_token
        if adds_bos is None:
            adds_bos = self.model == "llama" or _PRE_TOKENIZERS[str(self.pre)].adds_bos
        ends = {
            "bos": (adds_bos, self.bos_token_id),
            "eos": (self.add_eos_token, self.eos_token_id),
        }
        if added := {name: n for name, (adds, n) in ends.items() if adds and n is not None}:
            tokenizer.post_processor = TemplateProcessing(
                single=[piece for piece in ("bos", "$A", "eos") if piece in (*added, "$A")],
                special_tokens=[
                    {"id": name, "ids": [n], "tokens": [self.tokens[n]]}
                    for name, n in added.items()
                ],
            )
        return str(tokenizer.to_str())

    def _added(self) -> list[tuple[int, str]]:
        kinds = {*_SPECIAL, TokenType.USER_DEFINED}
        return [(n, self.tokens[n]) for n, kind in enumerate(self.token_type) if kind in kinds]

    def _byte_level(self, vocab: dict[str, int]) -> Tokenizer:
        pre = _PRE_TOKENIZERS[str(self.pre)]
        merges = [merge.partition(" ")[::2] for merge in self.merges]
        tokenizer = byte_level_bpe(BPE(vocab, merges, ignore_merges=pre.ignore_merges), pre.splits)
        if pre.composes:
            tokenizer.normalizer = normalizers.NFC()
        return tokenizer

    def _sentencepiece(self, vocab: dict[str, int]) -> Tokenizer:
        """It joins any two neighbours that make a token, the one with the best score first."""
        normal = [n for n, kind in enumerate(self.token_type) if kind == TokenType.NORMAL]
        tokens = [self.tokens[n] for n in sorted(normal, key=lambda n: -self.scores[n])]
        cuts = ((token[:n], token[n:]) for token in tokens for n in range(len(token) - 1, 0, -1))
        merges = [(left, right) for left, right in cuts if left in vocab and right in vocab]
        unknown = self.tokens[self.unknown_token_id or 0]
        tokenizer = Tokenizer(
            BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
        )
        prefix = [normalizers.Prepend(_SPACE)] * self.add_space_prefix
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        strip = [decoders.Strip(" ", left=1)] * self.add_space_prefix
        tokenizer.decoder = decoders.Sequence([*steps, *strip])
        return tokenizer

    @model_validator(mode="after")
    def _values_fit_together(self) -> Self:
        count = len(self.tokens)
        if self.model == "gpt2" and self.pre not in _PRE_TOKENIZERS:
            raise ValueError(
                f"its pre-tokenizer (tokenizer.ggml.pre) is {self.pre!r:.80}, and not one of "
                + ", ".join(_PRE_TOKENIZERS)
            )
        if self.model == "gpt2" and not self.merges:
            raise ValueError("it lacks tokenizer.ggml.merges")
        for name in ["token_type", *["scores"] * (self.model == "llama")]:
            if len(getattr(self, name)) != count:
                raise ValueError(f"tokenizer.ggml.{name} does not have a value for each token")
        for name in ("bos", "eos", "eot", "eom", "unknown"):
            if (getattr(self, f"{name}_token_id") or 0) >= count:
                raise ValueError(f"tokenizer.ggml.{name}_token_id is beyond its {count} tokens")
        [(token, times)] = Counter(self.tokens).most_common(1)
        if times > 1:
            raise ValueError(f"tokenizer.ggml.tokens has {token!r:.80} more than once")
        return self
