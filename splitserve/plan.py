"""`splitserve plan`: who reads what in a handoff, from a model's config alone."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import CacheLayout, PoolLayout, blocks_covering
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.config.settings import Role, SideSettings
from splitserve.common.scheduler.sizing import cache_layouts, check_side, kv_dtype
from splitserve.common.spec.model import ModelSpec
from splitserve.common.spec.registry import read_spec
from splitserve.common.transfer.planner import Read, plan_pull

_ROLES: tuple[Role, Role] = ("prefill", "decode")
_COLUMNS = ["state", "decode rank", "prefill rank", "layers", "heads", "bytes", "descriptors"]


class PlanSettings(SideSettings):
    tokens: Annotated[int, Field(ge=1, le=2**20)] = 4096
    """The length of the prompt."""


@dataclass(slots=True)
class _Traffic:
    """Of one state, from one source rank to one target rank."""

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
    sources, targets = (cache_layouts(settings.side(role), spec) for role in _ROLES)
    traffic = _count_traffic(sources, targets, settings.tokens)

    rows = [_COLUMNS]
    for pair, one in sorted(traffic.items()):
        rows.append([*map(str, pair), _extent(one.layers), _extent(one.heads), *_totals([one])])
    rows.append(["total", "", "", "", "", *_totals(list(traffic.values()))])
    alike = len({_page_format(settings, role, spec) for role in _ROLES}) == 1
    lines = [
        f"A prompt of {settings.tokens:,} tokens of {settings.model}",
        *(_describe_side(settings, role, spec) for role in _ROLES),
        "",
        *_table(rows),
        "",
        "Descriptors range from pools with no gaps to pools with no two blocks in a row.",
        "Pages land in place."
        if alike
        else "KV pages land in a staging buffer, and are converted.",
    ]
    if len(spec.pools) > 1:
        lines.append("Each state counts its own layers.")
    if not all(retention.paged for retention in spec.retentions):
        lines.append("A snapshot of the recurrent state is as much again, KV aside.")
    return "\n".join(lines)


def _count_traffic(
    sources: list[CacheLayout], targets: list[CacheLayout], prompt_tokens: int
) -> dict[tuple[str, int, int], _Traffic]:
    traffic: defaultdict[tuple[str, int, int], _Traffic] = defaultdict(_Traffic)
    for rank, index in itertools.product(range(len(targets)), range(len(targets[0]))):
        group = targets[rank][index]
        tokens = group.retention.needed(prompt_tokens) if group.retention.paged else Span(0, 1)
        for name, target in group.pools.items() if tokens else ():
            origins = [source[index].pools[name] for source in sources]
            for read in _reads(origins, target, rank, tokens, spacing=1):
                one = traffic[name, rank, read.rank]
                one.heads.update(read.heads)
                one.layers.update(read.layers)
                one.bytes += read.ranges.total_bytes
                one.fewest_descriptors += len(read.ranges.lengths)
            for read in _reads(origins, target, rank, tokens, spacing=2):
                traffic[name, rank, read.rank].most_descriptors += len(read.ranges.lengths)
    return traffic


def _reads(
    sources: list[PoolLayout], target: PoolLayout, rank: int, tokens: Span, spacing: int
) -> Iterator[Read]:
    def blocks(layout: PoolLayout) -> range:
        covering = blocks_covering(tokens, layout.block_size)
        return range(0, spacing * (covering.stop - covering.start), spacing)

    for round_ in plan_pull(sources, blocks(sources[0]), target, blocks(target), tokens, rank):
        yield from round_.reads


def _describe_side(settings: PlanSettings, role: Role, spec: ModelSpec) -> str:
    side, cache = settings.side(role), _page_format(settings, role, spec)
    replicas = f", in each of {side.dp} replicas" * (side.dp > 1)
    return f"  {role + ':':<8} TP {side.tp}, PP {side.pp}, {cache}{replicas}"


def _page_format(settings: PlanSettings, role: Role, spec: ModelSpec) -> str:
    return f"{kv_dtype(side := settings.side(role), spec)}, blocks of {side.block_size}"


def _totals(traffic: list[_Traffic]) -> list[str]:
    fewest = sum(one.fewest_descriptors for one in traffic)
    most = sum(one.most_descriptors for one in traffic)
    return [f"{sum(one.bytes for one in traffic):,}", _range(fewest, most)]


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def _extent(indices: set[int]) -> str:
    return _range(min(indices), max(indices))


def _range(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,}-{high:,}"
