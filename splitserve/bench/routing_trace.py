"""Reads a Mooncake trace, and makes prompts that share prefixes as its requests did."""

import random
from pathlib import Path

from splitserve.load.traces import hash_ids, json_row, read_lines

TOKENS_PER_BLOCK = 16


def read_trace(path: Path, limit: int) -> list[list[int]]:
    """The block ids of each of the first requests."""
    return [list(hash_ids(at, json_row(at, line))) for at, line in read_lines(path)[:limit]]


def prompts_of(trace: list[list[int]], vocab_size: int) -> list[list[int]]:
    blocks = {
        block: random.Random(str(block)).choices(range(vocab_size), k=TOKENS_PER_BLOCK)
        for block in set().union(*trace)
    }
    return [[token for block in row for token in blocks[block]] for row in trace]
