"""A small vocabulary to try grammars with. A real one takes seconds to load."""

import re
from collections.abc import Iterable

_LARGEST_VOCABULARY = 2**19


class StandInVocabulary:
    """Every token that the grammar names, at its own id if it gives one, and then the bytes."""

    bos_token_id = None

    def __init__(self, lark: str, marker_ids: Iterable[int]) -> None:
        names = sorted(set(re.findall(r"<[^<>\s]+>", lark)))
        digits = re.findall(r"\d{1,9}", " ".join(name for name in names if name.startswith("<[")))
        ids = {*map(int, digits), *marker_ids}
        size = min(max(ids, default=0) + 1, _LARGEST_VOCABULARY)
        # 0xff marks a special token.
        self.tokens = [b"\xff<[%d]>" % token if token in ids else b"" for token in range(size)]
        self.tokens += [b"\xff" + name.encode() for name in names if not name.startswith("<[")]
        self._first_byte = len(self.tokens)
        self.tokens += [bytes([byte]) for byte in range(256)]
        self.spelled = [token for token, text in enumerate(self.tokens) if text]
        self.eos_token_id = len(self.tokens)
        self.tokens.append(b"\xff<end of the grammar>")

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_byte + byte for byte in text]
