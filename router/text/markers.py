"""The parts of a model's markup that its tokenizer may have as single tokens."""

import re
from collections.abc import Mapping

_MARKERS = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]"), re.compile(r"｜\w+｜")


def markers_in(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(marker for kind in _MARKERS for marker in kind.findall(text)))


def split_markup(text: str, tokens: Mapping[str, int]) -> list[str | int]:
    """Into those tokens, line breaks and other text.

    A grammar's lexer never goes back, so it must not be given both "\\n" and "\\n</".
    """
    pieces = re.split(f"({'|'.join([*map(re.escape, tokens), chr(10)])})", text)
    return [tokens.get(piece, piece) for piece in pieces if piece]


def leading_text(pieces: list[str | int]) -> tuple[str, list[str | int]]:
    """The text before the first token, and the pieces from there on."""
    count = next((at for at, piece in enumerate(pieces) if isinstance(piece, int)), len(pieces))
    return "".join(map(str, pieces[:count])), pieces[count:]
