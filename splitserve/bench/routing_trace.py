"""Reads a Mooncake trace, and makes prompts that share prefixes as its requests did."""

import json
import random
import re
from pathlib import Path

from splitserve.common.errors import StartupError

TOKENS_PER_BLOCK = 16


def read_trace(path: Path, limit: int) -> list[list[int]]:
    """The block ids of each of the first requests."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data), errors="replace")
    except OSError as error:
        raise StartupError(f"--trace: cannot read {path} ({error.strerror}).") from None
    rows: list[list[int]] = []
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        # Files that were joined have a byte order mark at each seam.
        if len(rows) < limit and (row := line.lstrip("\ufeff").strip()):
            rows.append(_read_row(row, f"--trace: line {number} of {path}"))
    if not rows:
        raise StartupError(f"--trace: {path} has no requests.")
    return rows


def _read_row(line: str, where: str) -> list[int]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise StartupError(f"{where} is not JSON ({cause}). Give one object per line.") from None
    ids = row.get("hash_ids") if isinstance(row, dict) else None
    if not (isinstance(ids, list) and ids and all(map(_is_whole_number, ids))):
        raise StartupError(f"{where} needs hash_ids, a list of one or more whole numbers.")
    return list(map(int, ids))


def _is_whole_number(value: object) -> bool:
    return type(value) is int or (isinstance(value, float) and value.is_integer())


def prompts_of(trace: list[list[int]], vocab_size: int) -> list[list[int]]:
    blocks = {
        block: random.Random(str(block)).choices(range(vocab_size), k=TOKENS_PER_BLOCK)
        for block in set().union(*trace)
    }
    return [[token for block in row for token in blocks[block]] for row in trace]
