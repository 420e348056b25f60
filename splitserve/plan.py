"""`splitserve plan`: who reads what in a handoff, from a model's config alone."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from splitserve.common.cache.layout import PoolLayout, blocks_for
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.engine.sizing import cache_layouts, check_side
from splitserve.common.models.registry import read_spec
from splitserve.common.settings import Role, SideSettings
from splitserve.common.spans import Span
from splitserve.common.transfer.planner import Read, plan_pull

_ROLES: tuple[Role, Role] = ("prefill", "decode")


class PlanSettings(SideSettings):
    tokens: Annotated[int, Field(ge=1, le=2**20)] = 4096
    """The length of the prompt."""


@dataclass(slots=True)
class _Traffic:
    """From one source rank to one target rank."""

    heads: set[int] = field(default_factory=set)
    layers: set[int] = field(default_factory=set)
    bytes: int = 0
    fewest_descriptors: int = 0
    most_descriptors: int = 0


def describe_handoff(settings: PlanSettings) -> str:
    checkpoint = Checkpoint.locate(settings.model, settings.revision)
    spec = read_spec(checkpoint.read_json("config.json"))
    for role in _ROLES:
        check_side(settings, role, spec)
    sources, targets = (
        [r["kv"] for r in cache_layouts(settings.side(role), spec)] for role in _ROLES
    )
    traffic = _tally(sources, targets, Span(0, settings.tokens))

    rows = [["decode rank", "prefill rank", "layers", "heads", "bytes", "descriptors"]]
    for (target, source), one in sorted(traffic.items()):
        cells = [target, source, _extent(one.layers), _extent(one.heads), f"{one.bytes:,}"]
        rows.append([*map(str, cells), _range(one.fewest_descriptors, one.most_descriptors)])
    every = traffic.values()
    descriptors = _range(
        sum(one.fewest_descriptors for one in every), sum(one.most_descriptors for one in every)
    )
    rows.append(["total", "", "", "", f"{sum(one.bytes for one in every):,}", descriptors])
    alike = (sources[0].block_size, sources[0].dtype) == (targets[0].block_size, targets[0].dtype)
    lines = [
        f"A prompt of {settings.tokens:,} tokens of {settings.model}",
        _describe_side(settings, "prefill", sources[0]),
        _describe_side(settings, "decode", targets[0]),
        "",
        *_table(rows),
        "",
        "Descriptors range from pools with no gaps to pools with no two blocks in a row.",
        "Pages land in place." if alike else "Pages land in a staging buffer, and are converted.",
    ]
    return "\n".join(lines)


def _tally(
    sources: list[PoolLayout], targets: list[PoolLayout], tokens: Span
) -> dict[tuple[int, int], _Traffic]:
    traffic: defaultdict[tuple[int, int], _Traffic] = defaultdict(_Traffic)
    for rank, target in enumerate(targets):
        for read in _reads(sources, target, rank, tokens, spacing=1):
            one = traffic[rank, read.rank]
            one.heads.update(read.heads)
            one.layers.update(read.layers)
            one.bytes += read.ranges.total_bytes
            one.fewest_descriptors += len(read.ranges.lengths)
        for read in _reads(sources, target, rank, tokens, spacing=2):
            traffic[rank, read.rank].most_descriptors += len(read.ranges.lengths)
    return traffic


def _reads(
    sources: list[PoolLayout], target: PoolLayout, rank: int, tokens: Span, spacing: int
) -> Iterator[Read]:
    def blocks(layout: PoolLayout) -> range:
        return range(0, spacing * blocks_for(tokens.stop, layout.block_size), spacing)

    for round_ in plan_pull(sources, blocks(sources[0]), target, blocks(target), tokens, rank):
        yield from round_.reads


def _describe_side(settings: PlanSettings, role: Role, layout: PoolLayout) -> str:
    side = settings.side(role)
    return (
        f"  {role + ':':<8} TP {side.tp}, PP {side.pp}, {layout.dtype}, blocks of {side.block_size}"
    )


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def _extent(indices: set[int]) -> str:
    return _range(min(indices), max(indices))


def _range(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,}-{high:,}"
