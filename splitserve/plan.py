"""`splitserve plan`: who reads what in a handoff, from a model's config alone."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

from pydantic import Field

from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import CacheLayout, PoolLayout, blocks_for
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.config.settings import Role, SideSettings
from splitserve.common.scheduler.sizing import cache_layouts, check_side
from splitserve.common.spec.model import KV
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
    traffic = _tally(sources, targets, settings.tokens)

    rows = [_COLUMNS]
    for pair, one in sorted(traffic.items()):
        rows.append([*map(str, pair), _extent(one.layers), _extent(one.heads), *_totals([one])])
    rows.append(["total", "", "", "", "", *_totals(list(traffic.values()))])
    source, target = sources[0][KV], targets[0][KV]
    alike = (source.block_size, source.dtype) == (target.block_size, target.dtype)
    lines = [
        f"A prompt of {settings.tokens:,} tokens of {settings.model}",
        _describe_side(settings, "prefill", source),
        _describe_side(settings, "decode", target),
        "",
        *_table(rows),
        "",
        "Descriptors range from pools with no gaps to pools with no two blocks in a row.",
        "Pages land in place."
        if alike
        else "KV pages land in a staging buffer, and are converted.",
    ]
    if len(sources[0]) > 1:
        lines.append("Each state counts its own layers. A checkpoint is as much again, KV aside.")
    return "\n".join(lines)


def _tally(
    sources: list[CacheLayout], targets: list[CacheLayout], prompt_tokens: int
) -> dict[tuple[str, int, int], _Traffic]:
    traffic: defaultdict[tuple[str, int, int], _Traffic] = defaultdict(_Traffic)
    for rank, pools in enumerate(targets):
        for name, target in pools.items():
            origins = [source[name] for source in sources]
            tokens = Span(0, prompt_tokens if name == KV else 1)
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
        return range(0, spacing * blocks_for(tokens.stop, layout.block_size), spacing)

    for round_ in plan_pull(sources, blocks(sources[0]), target, blocks(target), tokens, rank):
        yield from round_.reads


def _describe_side(settings: PlanSettings, role: Role, kv: PoolLayout) -> str:
    side = settings.side(role)
    replicas = f", in each of {side.dp} replicas" * (side.dp > 1)
    cache = f"{kv.dtype}, blocks of {kv.block_size}"
    return f"  {role + ':':<8} TP {side.tp}, PP {side.pp}, {cache}{replicas}"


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
