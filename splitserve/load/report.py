"""A run's figures as text, as JSON and as a plot."""

import json
from dataclasses import asdict
from pathlib import Path

from splitserve.common.base.errors import StartupError
from splitserve.common.base.extras import require_extra
from splitserve.figures import table
from splitserve.load.latency import LATENCIES, PERCENTILES, Observation, Summary, pooled
from splitserve.load.settings import LoadSettings, ServeSettings

FORMAT_VERSION = 1
_MOST_REASONS = 5
_PLOT_SUFFIXES = ".png", ".svg", ".pdf"


def describe(summary: Summary, limits: LoadSettings) -> str:
    rows = [
        [LATENCIES[kind], *(f"{1000 * value:.1f}" for value in values.values())]
        for kind, values in summary.latencies.items()
    ]
    lines = [
        table(["Milliseconds", "Mean", *PERCENTILES], rows),
        "",
        f"{summary.requests} requests in {summary.seconds:.1f} s, of which "
        f"{sum(summary.failures.values())} failed.",
        *(f"  {count} x {why!r}" for why, count in list(summary.failures.items())[:_MOST_REASONS]),
        f"Throughput: {summary.requests_per_second:.2f} requests/s, "
        f"{summary.output_tokens_per_second:.1f} output tokens/s.",
    ]
    if limits.first_token_limit or limits.gap_limit:
        share = summary.good / summary.requests
        lines.append(f"Goodput: {summary.goodput:.2f} requests/s, {share:.1%} of those sent.")
    return "\n".join(lines)


def check_outputs(settings: ServeSettings) -> None:
    """Before the run, which may be long."""
    for flag, path in [("--json-file", settings.json_file), ("--plot-file", settings.plot_file)]:
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise StartupError(f"{flag} must name a file in a folder that exists, not {path}.")
    if settings.plot_file:
        if settings.plot_file.suffix.lower() not in _PLOT_SUFFIXES:
            raise StartupError(f"--plot-file must end in one of {', '.join(_PLOT_SUFFIXES)}.")
        require_extra("bench", "--plot-file", "matplotlib")


def save(settings: ServeSettings, summary: Summary, observations: list[Observation]) -> None:
    try:
        if settings.json_file:
            content = {
                "version": FORMAT_VERSION,
                "settings": settings.model_dump(mode="json", exclude=settings.secret_names()),
                "summary": asdict(summary),
                "requests": list(map(asdict, observations)),
            }
            settings.json_file.write_text(json.dumps(content))
        if settings.plot_file:
            _plot(settings.plot_file, settings, observations)
    except OSError as error:
        raise StartupError(f"cannot write {error.filename} ({error.strerror}).") from None


def _plot(path: Path, settings: LoadSettings, observations: list[Observation]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    *distributions, timeline = figure.subplots(1, 3)
    values = pooled(observations)
    limits = {"first_token": settings.first_token_limit, "gap": settings.gap_limit}
    for axes, (kind, limit) in zip(distributions, limits.items(), strict=True):
        axes.set(xlabel=f"{LATENCIES[kind]}, ms", ylabel="Share at or below", xscale="log")
        if values[kind]:
            axes.ecdf([1000 * value for value in values[kind]])
        if limit:
            axes.axvline(1000 * limit, color="grey", linestyle="--")
    served = [one.due for one in observations if one.error is None]
    timeline.scatter(served, [1000 * value for value in values["first_token"]], s=8, label="served")
    if failed := [one.due for one in observations if one.error is not None]:
        timeline.scatter(failed, [0] * len(failed), color="red", marker="x", label="failed")
        timeline.legend()
    timeline.set(xlabel="Sent at, s", ylabel="Time to first token, ms")
    figure.savefig(path)
