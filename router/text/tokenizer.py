"""Text to token ids, and each token's bytes."""

import codecs
import copy
import json
import re
from collections.abc import Mapping, Sequence
from functools import cache, cached_property
from itertools import chain

import tokenizers

from splitserve.common.base.bugs import BUGS
from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.byte_level import BYTE_OF_CHARACTER
from splitserve.common.checkpoint.files import Checkpoint

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        # Some checkpoints were saved with the settings of their training runs.
        backend.no_truncation()
        backend.no_padding()
        self._backend = backend
        self._original_ids: dict[int, int] = {}  # of a renamed one's added tokens
        self._added = backend.get_added_tokens_decoder()
        self.added_ids = {str(token.content): id for id, token in self._added.items()}
        self.specials = {id: str(t.content) for id, t in self._added.items() if t.special}
        self.size: int = backend.get_vocab_size()
        decoder = json.dumps(json.loads(backend.to_str())["decoder"])
        self._is_byte_level = '"ByteLevel"' in decoder
        self._has_byte_fallback = '"ByteFallback"' in decoder
        self._anchor = backend.encode("a", add_special_tokens=False).ids
        # Each of its tokens can pass for a word: BPE's are right if all pairs of neighbours are.
        words = set(backend.encode("a b", add_special_tokens=False).word_ids)
        self._is_wordless_bpe = isinstance(backend.model, tokenizers.models.BPE) and len(words) == 1
        self.token_bytes = cache(self._token_bytes)
        self.first_token_bytes = cache(self._first_token_bytes)
        # As SentencePiece does, having put one before the text that it encoded.
        spaced = backend.encode(" a", add_special_tokens=False).ids[:1]
        self.drops_first_space = any(
            self.first_token_bytes(token) != self.token_bytes(token) for token in spaced
        )

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "Tokenizer":
        path = checkpoint.file("tokenizer.json")
        try:
            return cls(tokenizers.Tokenizer.from_str(path.read_text("utf-8-sig")))
        except BUGS:
            raise
        except Exception as error:  # the type that `tokenizers` raises for a bad file
            raise StartupError(
                f"cannot load {path} ({error}). Save the model's fast tokenizer into that folder."
            ) from None

    def renamed(self, names: Mapping[str, str]) -> "Tokenizer":
        """For encoding: it knows those added tokens by other names alone, and adds none itself."""
        backend = tokenizers.Tokenizer(self._backend.model)  # which the two then share
        for part in ("normalizer", "pre_tokenizer"):
            setattr(backend, part, getattr(self._backend, part))
        added = {id: names.get(token.content, token.content) for id, token in self._added.items()}
        backend.add_tokens(
            [
                tokenizers.AddedToken(**self._added[id].__getstate__() | {"content": name})
                for id, name in added.items()
            ]
        )
        other = copy.copy(self)
        other._backend = backend
        new_ids = {token.content: id for id, token in backend.get_added_tokens_decoder().items()}
        other._original_ids = {new_ids[name]: id for id, name in added.items()}
        return other

    @cached_property
    def added_around(self) -> tuple[list[int], list[int]]:
        """The special tokens that `encode` can add before and after a text."""
        bare, whole = self.encode("a", False), self.encode("a", True)
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    def _ids(self, encoding: tokenizers.Encoding) -> list[int]:
        ids: list[int] = encoding.ids
        return list(map(self._original_ids.get, ids, ids)) if self._original_ids else ids

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # Only the batch methods release the GIL.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return self._ids(encoding)

    def spans(self, text: str) -> tuple[list[int], list[tuple[int, int]], Sequence[int | None]]:
        """The ids, with no special tokens added, where each stands in the text, and its word."""
        [encoding] = self._backend.encode_batch([text], add_special_tokens=False)
        words = range(len(encoding)) if self._is_wordless_bpe else encoding.word_ids
        return self._ids(encoding), encoding.offsets, words

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where each token of the text begins in it, however the tokenizer normalises it."""
        [encoding] = self._backend.encode_batch([text], add_special_tokens=add_special_tokens)
        offsets: list[int] = []
        covered = 0
        for (start, end), sequence in zip(encoding.offsets, encoding.sequence_ids, strict=True):
            if sequence is None:  # added before or after the text
                offsets.append(len(text) if covered else 0)
                continue
            # Some tokenizers report a token without the space that it begins with.
            offsets.append(min(start, covered + len(text[covered:start].rstrip(" "))))
            covered = max(covered, end)
        return offsets

    def decoded_offsets(self, ids: list[int]) -> list[int]:
        """Where each token begins in what `decode` gives."""
        spellings = chain(map(self.first_token_bytes, ids[:1]), map(self.token_bytes, ids[1:]))
        return list(map(TextOffsets().place, spellings))

    def decode(self, ids: list[int]) -> str:
        return str(self._backend.decode_batch([ids], skip_special_tokens=False)[0])

    def added_id(self, text: str) -> int | None:
        """Of a token that was added to the vocabulary, as markers are."""
        return self.added_ids.get(text)

    def token_id(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def vocabulary_entry(self, token_id: int) -> str:
        return str(self._backend.id_to_token(token_id))

    def is_added(self, token_id: int) -> bool:
        return token_id in self._added

    def _first_token_bytes(self, token_id: int) -> bytes:
        """What the token adds at the start of a text, where `decode` may drop its space."""
        data = self.token_bytes(token_id)
        if self._is_byte_level or not data.startswith(b" "):
            return data
        return str(self._backend.decode([token_id], skip_special_tokens=False)).encode()

    def _token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. It may be part of a character."""
        if token_id in self._added and (self._is_byte_level or token_id in self.specials):
            return str(self._added[token_id].content).encode()
        token = self._backend.id_to_token(token_id)
        if token is None:  # a model's vocabulary may be padded beyond its tokenizer's
            return b""
        if self._is_byte_level and set(token) <= BYTE_OF_CHARACTER.keys():
            return bytes(BYTE_OF_CHARACTER[character] for character in token)
        if self._has_byte_fallback and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Decoded alone, it would lose a leading space.
        before, after = (
            self._backend.decode(ids, skip_special_tokens=False)
            for ids in (self._anchor, [*self._anchor, token_id])
        )
        return str(after).removeprefix(before).encode()


class TextOffsets:
    """Follows the bytes of one text, and counts its characters as decoding does."""

    def __init__(self, start: int = 0) -> None:
        self._length = start
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def place(self, data: bytes) -> int:
        """The index of the character that holds the first of these bytes."""
        if not data:
            return self._length
        self._length += len(self._utf8.decode(data[:1]))
        is_incomplete = bool(self._utf8.getstate()[0])
        start = self._length if is_incomplete else self._length - 1
        self._length += len(self._utf8.decode(data[1:]))
        return start
