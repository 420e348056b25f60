"""Keeps each block table in one row from step to step, so that only news is copied.

A table only ever grows, and a sequence gets new ones when it loses its blocks. So a table
is known by its identity, and its length tells what is new. It touches no tensor.
"""

import itertools

import numpy as np
from numpy.typing import NDArray

# A row, a place in it, and the blocks from there on. Place 0 begins the row again.
Extension = tuple[int, int, list[int]]


class TableRows:
    def __init__(self, count: int) -> None:
        """No step may have more than `count` tables."""
        self._row_by_id: dict[int, int] = {}
        self._tables: list[list[int] | None] = [None] * count  # held, so that no id is reused
        self._lengths = np.zeros(count, np.int64)
        self._last_used = np.zeros(count, np.int64)
        self._steps = 0

    def update(self, tables: list[list[int]]) -> tuple[NDArray[np.int64], list[Extension]]:
        """The row of each of a step's tables, and what the rows lack."""
        self._steps += 1
        found = map(self._row_by_id.get, map(id, tables), itertools.repeat(-1))
        rows = np.fromiter(found, np.int64, len(tables))
        self._last_used[rows[rows >= 0]] = self._steps
        for index in np.flatnonzero(rows < 0).tolist():
            rows[index] = self._assign(tables[index])
        lengths = np.fromiter(map(len, tables), np.int64, len(tables))
        known = self._lengths[rows]
        grown = np.flatnonzero(lengths > known)
        self._lengths[rows] = lengths
        columns = (values.tolist() for values in (grown, rows[grown], known[grown], lengths[grown]))
        return rows, [
            (row, start, tables[index][start:stop])
            for index, row, start, stop in zip(*columns, strict=True)
        ]

    def _assign(self, table: list[int]) -> int:
        row = int(self._last_used.argmin())
        assert self._last_used[row] < self._steps
        self._row_by_id.pop(id(self._tables[row]), None)
        self._row_by_id[id(table)], self._tables[row] = row, table
        self._lengths[row], self._last_used[row] = 0, self._steps
        return row


class TableCopies:
    """Another process's tables, kept up from their extensions."""

    def __init__(self) -> None:
        self._tables: dict[int, list[int]] = {}

    def update(self, rows: list[int], extensions: list[Extension]) -> list[list[int]]:
        for row, start, blocks in extensions:
            if start:
                self._tables[row] += blocks
            else:
                self._tables[row] = blocks
        return [self._tables[row] for row in rows]
