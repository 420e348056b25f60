"""How the benchmarks print what they measured."""

import statistics
from collections.abc import Iterable, Sequence


def spread(values: Sequence[float], spec: str) -> str:
    """The median, and the range in brackets."""
    return f"{statistics.median(values):{spec}} ({min(values):{spec}}-{max(values):{spec}})"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """In Markdown."""
    lines = [f"| {' | '.join(map(str, row))} |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])
