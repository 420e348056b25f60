"""What `splitserve plan` prints."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from splitserve.common.base.resources import GIB
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.config.settings import Role
from splitserve.common.scheduler.sizing import cache_layouts, check_side, kv_dtype
from splitserve.common.spec.model import ModelSpec
from splitserve.common.spec.retention import Retention
from splitserve.plan.handoff import Handoff, Pair, Traffic
from splitserve.plan.memory import Fit, PlannedModel, RankMemory, WorkerMemory
from splitserve.plan.settings import PlanSettings, gpu_bytes

_ROLES: tuple[Role, Role] = ("prefill", "decode")
_COLUMNS = ["state", "decode rank", "prefill rank", "layers", "heads", "bytes", "descriptors"]
_MOST_PAIRS = 12  # that get a row each


def describe_handoff(settings: PlanSettings) -> str:
    """And the memory of the workers at its two ends."""
    checkpoint = Checkpoint.locate(settings.model, settings.revision)
    model = PlannedModel.read(checkpoint, settings.language_model_only)
    for role in _ROLES:
        check_side(settings, role, model.spec)
    memory = [line for role in _ROLES for line in ("", *_memory(settings, role, model))]
    lines = [
        f"A prompt of {settings.tokens:,} tokens of {settings.model}",
        *(_describe_side(settings, role, model.spec) for role in _ROLES),
        "",
        *_handoff(settings, model.spec),
        *memory,
    ]
    if settings.gpu is None:
        lines += ["", "To see whether that fits, and how much cache is left, give --gpu."]
    return "\n".join(lines)


def _describe_side(settings: PlanSettings, role: Role, spec: ModelSpec) -> str:
    side, cache = settings.side(role), _page_format(settings, role, spec)
    replicas = f", in each of {side.dp} replicas" * (side.dp > 1)
    return f"  {role + ':':<8} TP {side.tp}, PP {side.pp}, {cache}{replicas}"


def _page_format(settings: PlanSettings, role: Role, spec: ModelSpec) -> str:
    return f"{kv_dtype(side := settings.side(role), spec)}, blocks of {side.block_size}"


def _handoff(settings: PlanSettings, spec: ModelSpec) -> Iterator[str]:
    sources, targets = (cache_layouts(settings.side(role), spec) for role in _ROLES)
    handoff = Handoff(sources, targets, settings.tokens)
    traffic, is_summed = handoff.traffic, len(handoff.traffic) > _MOST_PAIRS
    alike: defaultdict[object, list[Pair]] = defaultdict(list)
    for pair in sorted(traffic):
        alike[(pair.state, *sorted(traffic[pair].layers)) if is_summed else pair].append(pair)
    rows = [_COLUMNS]
    for pairs in alike.values():
        parts = [traffic[pair] for pair in pairs]
        ranks = _runs(p.target_rank for p in pairs), _runs(p.source_rank for p in pairs)
        heads = _runs(head for part in parts for head in part.heads)
        rows.append([pairs[0].state, *ranks, _runs(parts[0].layers), heads, *_totals(parts)])
    yield from _table([*rows, ["total", "", "", "", "", *_totals(list(traffic.values()))]])
    yield ""
    if is_summed:
        yield "A row sums the reads between its ranks."
    yield "Descriptors range from pools with no gaps to pools with no two blocks in a row."
    if len({_page_format(settings, role, spec) for role in _ROLES}) == 1:
        yield "Pages land in place."
    else:
        yield "KV pages land in a staging buffer, and are converted."
    if len(spec.pools) > 1:
        yield "Each state counts its own layers."
    if not all(retention.paged for retention in spec.retentions):
        yield "A snapshot of the recurrent state is as much again, KV aside."
    consecutive, scattered = (1000 * max(times) for times in zip(*handoff.seconds, strict=True))
    yield (
        f"The slowest decode rank planned its reads in {consecutive:.1f} ms, "
        f"and in {scattered:.1f} ms with scattered blocks."
    )


def _totals(traffic: list[Traffic]) -> list[str]:
    fewest = sum(one.fewest_descriptors for one in traffic)
    most = sum(one.most_descriptors for one in traffic)
    return [f"{sum(one.bytes for one in traffic):,}", _range(fewest, most)]


def _memory(settings: PlanSettings, role: Role, model: PlannedModel) -> Iterator[str]:
    worker = settings.worker(role)
    memory, size = WorkerMemory(worker, model), worker.topology.replica_size
    fit = memory.fit(gpu_bytes(settings.gpu)) if settings.gpu else None
    groups = {n: memory.retentions[n] for n, cost in enumerate(memory.block_bytes) if cost}

    def figures(rank: RankMemory) -> tuple[str, ...]:
        cache = (rank.blocks[n] / (worker.block_size if r.paged else 1) for n, r in groups.items())
        left = [_gib(fit.working[rank]), _gib(fit.spare[rank])] if fit else []
        return _gib(rank.weights), *(f"{cost:,.0f}" for cost in cache), *left

    replicas: defaultdict[tuple[tuple[str, ...], ...], list[int]] = defaultdict(list)
    for replica in range(worker.dp):
        ranks = memory.ranks[replica * size : (replica + 1) * size]
        replicas[tuple(map(figures, ranks))].append(replica)
    header = [f"{role} replica", "rank", "weights GiB"]
    header += [f"bytes a {_unit(retention)}" for retention in groups.values()]
    rows = [header + ["steps GiB", "left GiB"] * bool(fit)]
    for by_rank, numbers in replicas.items():
        for row in dict.fromkeys(by_rank):
            rows.append([_runs(numbers), _runs(n for n, r in enumerate(by_rank) if r == row), *row])
    yield from _table(rows)
    total = _gib(sum(rank.weights for rank in memory.ranks))
    yield f"A {role} worker holds {total} GiB of weights on {_counted(len(memory.ranks), 'GPU')}."
    if fit:
        yield from _verdict(settings, role, fit, groups)


def _verdict(
    settings: PlanSettings, role: Role, fit: Fit, groups: dict[int, Retention]
) -> Iterator[str]:
    assert settings.gpu is not None
    gpu = f"{settings.gpu_memory_utilization:.0%} of {gpu_bytes(settings.gpu) / GIB:.1f} GiB"
    steps = f"steps of {fit.batch.tokens:,} tokens"
    if fit.blocks is None:
        tp, pp = (settings.flag(role, name) for name in ("tp", "pp"))
        yield f"It does not fit in {gpu}, with {steps}."
        yield f"Raise {tp} or {pp}, lower --max-batch-tokens, or use smaller weights."
        return
    block_size = settings.side(role).block_size
    counts = {n: fit.blocks[n] * (block_size if r.paged else 1) for n, r in groups.items()}
    held = " and ".join(_counted(counts[n], _unit(retention)) for n, retention in groups.items())
    yield f"It fits in {gpu}, with {steps}. A replica caches {held}."
    if any(counts[n] < len(r.needed(settings.tokens)) for n, r in groups.items() if r.paged):
        yield f"That is too few for the prompt of {settings.tokens:,} tokens."


def _unit(retention: Retention) -> str:
    if not retention.paged:
        return "state"
    return "token" if retention.lookback is None else f"window-{retention.lookback + 1} token"


def _counted(count: int, unit: str) -> str:
    return f"{count:,} {unit}" + "s" * (count != 1)


def _gib(size: int) -> str:
    return f"{size / GIB:,.2f}"


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


def _runs(numbers: Iterable[int]) -> str:
    """Such as 0-3,8."""
    runs = itertools.groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    lists = ([number for _, number in run] for _, run in runs)
    return ",".join(_range(run[0], run[-1]) for run in lists)


def _range(low: int, high: int) -> str:
    return f"{low:,}" if low == high else f"{low:,}-{high:,}"
