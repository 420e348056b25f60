"""The comparison's plots."""

from collections.abc import Sequence
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

Point = tuple[str, float, float, int | None]  # its line, x, y and label


def lines(path: Path, points: Sequence[Point], **properties: str) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for line in dict.fromkeys(name for name, *_ in points):
        own = [(x, y) for name, x, y, _ in points if name == line]
        axes.plot(*zip(*own, strict=True), "o-" if "splitserve" in line else "s--", label=line)
    for _, x, y, label in points:
        axes.annotate(str(label or ""), (x, y), (5, 5), textcoords="offset points", fontsize=8)
    axes.set(**properties)
    axes.set_xlim(left=0)
    if axes.get_yscale() == "log":
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(fontsize=8)
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
