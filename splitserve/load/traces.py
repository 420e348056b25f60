"""Reads request traces: Mooncake's JSON Lines, and Azure's CSV."""

import csv
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from splitserve.common.base.errors import StartupError

TOKENS_PER_HASH = 512
_COLUMNS = "TIMESTAMP", "ContextTokens", "GeneratedTokens"
_DELIMITERS = ",;\t|"

Line = tuple[str, str]  # where it is, and its text


@dataclass(frozen=True, slots=True)
class Arrival:
    time: float  # seconds after the first
    prompt_tokens: int
    output_tokens: int
    hash_ids: tuple[int, ...] = ()  # one for each 512 tokens. Equal ids mean an equal prefix
    fields: Mapping[str, Any] = field(default_factory=dict, hash=False)  # more of its request


def read_trace(path: Path, limit: int | None = None) -> list[Arrival]:
    """Its first rows, in order of time."""
    lines = read_lines(path)
    is_json = lines[0][1].startswith(("{", "["))
    rows = itertools.starmap(_mooncake_row, lines) if is_json else _azure_rows(lines)
    arrivals = sorted(itertools.islice(rows, limit), key=lambda row: row.time)
    if not arrivals:
        raise StartupError(f"--trace: {path} has no requests.")
    return [replace(row, time=row.time - arrivals[0].time) for row in arrivals]


def read_lines(path: Path) -> list[Line]:
    """Those that are not blank."""
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data), errors="replace")
    except OSError as error:
        raise StartupError(f"--trace: cannot read {path} ({error.strerror}).") from None
    # Files that were joined have a byte order mark at each seam.
    texts = (line.lstrip("\ufeff").strip() for line in re.split(r"\r\n?|\n", text))
    lines = [(f"--trace: line {n} of {path}", text) for n, text in enumerate(texts, 1) if text]
    if not lines:
        raise StartupError(f"--trace: {path} has no requests.")
    return lines


def json_row(where: str, line: str) -> dict[str, Any]:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise StartupError(f"{where} is not JSON ({cause}). Give one object per line.") from None
    if not isinstance(row, dict):
        raise StartupError(f"{where} is not an object. Give one object per line.")
    return row


def hash_ids(where: str, row: dict[str, Any]) -> tuple[int, ...]:
    ids = row.get("hash_ids")
    if not (isinstance(ids, list) and ids and all(map(_is_whole_number, ids))):
        raise StartupError(f"{where} needs hash_ids, a list of one or more whole numbers.")
    return tuple(map(int, ids))


def _mooncake_row(where: str, line: str) -> Arrival:
    row = json_row(where, line)
    milliseconds = row.get("timestamp")
    if not isinstance(milliseconds, int | float) or not abs(milliseconds) < 1e18:
        raise StartupError(f"{where} needs timestamp, a number of milliseconds.")
    prompt, output = (_count(where, key, row.get(key)) for key in ("input_length", "output_length"))
    ids = hash_ids(where, row) if row.get("hash_ids") else ()
    return Arrival(milliseconds / 1000, prompt, output, ids)


def _azure_rows(lines: list[Line]) -> Iterator[Arrival]:
    (where, header), *body = lines
    delimiter, wanted = max(_DELIMITERS, key=header.count), list(map(_plain, _COLUMNS))
    names = list(map(_plain, _cells(where, header, delimiter)))
    if any(names.count(name) != 1 for name in wanted):
        raise StartupError(f"{where} must be a header that has each of {', '.join(_COLUMNS)} once.")
    for where, line in body:
        cells = _cells(where, line, delimiter)
        if not any(cells) or list(map(_plain, cells)) == names:
            continue
        if any(cells[len(names) :]):
            raise StartupError(f"{where} has more cells than the header.")
        row = dict(zip(names, cells, strict=False))
        time, prompt, output = (row.get(name, "") for name in wanted)
        counts = _count(where, _COLUMNS[1], prompt), _count(where, _COLUMNS[2], output)
        yield Arrival(_seconds(where, time), *counts)


def _cells(where: str, line: str, delimiter: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise StartupError(f"{where} is not CSV ({error}).") from None
    return [cell.strip() for cell in cells]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _seconds(where: str, text: str) -> float:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        raise StartupError(
            f"{where} has the TIMESTAMP {text!r:.50}. Write it as 2023-11-16 18:15:46.68."
        ) from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()


def _count(where: str, name: str, value: Any) -> int:
    # 1.000 is left out, as it may mean a thousand.
    if isinstance(value, str) and (digits := re.fullmatch(r"(\d{1,9})([.,]00?)?", value)):
        value = int(digits[1])
    if not (_is_whole_number(value) and 0 < value < 2**24):
        raise StartupError(f"{where} has the {name} {value!r:.50}. Give a count of 1 or more.")
    return int(value)


def _is_whole_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value) and value % 1 == 0)
