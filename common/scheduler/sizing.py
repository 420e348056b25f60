"""How long a request may be and how many blocks each cache group gets."""

import operator
import sys
from functools import partial

from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import GIB
from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import CacheLayout, blocks_for, cache_layout, group_bytes
from splitserve.common.config.settings import EngineSettings, LayoutSettings, Role, SideSettings
from splitserve.common.scheduler.batch_limits import CPU_LIMITS
from splitserve.common.scheduler.cache_manager import GroupSize
from splitserve.common.scheduler.groups import GROUP_KINDS
from splitserve.common.scheduler.groups.base import StepLimits
from splitserve.common.scheduler.groups.recurrent import FEWEST_SLOTS
from splitserve.common.scheduler.step import SPARE_LOGIT_ROWS
from splitserve.common.spec.model import ModelSpec
from splitserve.common.spec.topology import Topology

_TURNS_PER_REQUEST = 2  # in a group that holds only the latest tokens: its own, and a cached one
_MAX_SLOTS = 2**31 - 1  # the kernels number token slots with int32


def context_length(settings: EngineSettings, spec: ModelSpec) -> int:
    if (
        settings.max_model_len is not None
        and settings.max_model_len > spec.context
        and spec.context_is_limit
    ):
        raise StartupError(
            f"--max-model-len {settings.max_model_len} exceeds the model's context. "
            f"Use {spec.context} or less."
        )
    return settings.max_model_len or min(spec.short_context or spec.context, spec.context)


def weight_dtype(settings: LayoutSettings, spec: ModelSpec) -> str:
    return spec.dtype if settings.dtype == "auto" else settings.dtype


def kv_dtype(settings: LayoutSettings, spec: ModelSpec) -> str:
    aliases = {"auto": weight_dtype(settings, spec), "fp8": "fp8_e4m3"}
    return aliases.get(settings.kv_dtype, settings.kv_dtype)


def cache_layouts(settings: LayoutSettings, spec: ModelSpec) -> list[CacheLayout]:
    """Of each rank of one replica."""
    parts, dtype = Topology(settings.tp, settings.pp).partitions, kv_dtype(settings, spec)
    return [cache_layout(spec, part, settings.block_size, dtype) for part in parts]


def check_side(settings: SideSettings, role: Role, spec: ModelSpec) -> None:
    topology = settings.side(role).topology
    topology.check(spec, partial(settings.flag, role))


def check_cache_fits(settings: EngineSettings, layouts: list[CacheLayout]) -> None:
    """Refuses a budget that the flags set too low, which is known before anything is loaded."""
    tokens, requests = CPU_LIMITS.overridden_by(settings)  # no device's default is lower
    limits = StepLimits(settings.block_size, tokens)
    blocks = pool_sizes(settings, layouts, Span(0, 1), limits, requests, 1, sys.maxsize)
    with_host_tier(settings, layouts, blocks)


def pool_sizes(
    settings: EngineSettings,
    layouts: list[CacheLayout],
    here: Span,
    limits: StepLimits,
    requests: int,
    context: int,
    budget: int,
) -> list[int]:
    """The blocks of each group of a replica, as far as the ranks `here` can afford them.

    They share `budget` bytes, unless a flag sets the size. A block has a part on every rank of its
    replica. State slots are sized first, and the paged groups get the rest.
    """
    retentions = [group.retention for group in layouts[0]]
    paged = sum(retention.paged for retention in retentions)
    per_request = [GROUP_KINDS[r.kind].blocks_per_request(r, limits) for r in retentions]
    costs = everywhere = group_bytes(layouts * settings.dp)
    if settings.kv_cache_gb is not None:
        budget = int(settings.kv_cache_gb * GIB)
    else:
        costs = group_bytes([layouts[rank % len(layouts)] for rank in here])
    block, slot = sum(costs[:paged]), sum(costs[paged:])

    slots, whole_slot = 0, sum(everywhere[paged:])
    if whole_slot and settings.state_cache_gb is not None:
        slots = int(settings.state_cache_gb * GIB) // whole_slot
        if slots < FEWEST_SLOTS:
            raise _too_small(
                "--state-cache-gb", f"{FEWEST_SLOTS} states", FEWEST_SLOTS * whole_slot
            )
    elif whole_slot:
        share = budget // 2 if block else budget
        most = per_request[paged] * requests
        most += SPARE_LOGIT_ROWS * bool(settings.speculate)  # a state after each drafted token
        slots = max(FEWEST_SLOTS, min(most, share // slot if slot else most))
    if settings.kv_cache_gb is None or settings.state_cache_gb is None:
        budget -= slots * slot
    else:
        slot = 0

    if budget >= block:
        longest = blocks_for(context, settings.block_size)
        held = [min(count, longest) for count in per_request[:paged]]
        blocks = _share(budget, costs[:paged], held, requests)
        if settings.kv_cache_gb is None:
            blocks = [min(count, requests * longest) for count in blocks]
        blocks = [min(count, _MAX_SLOTS // settings.block_size) for count in blocks]
        return blocks + [slots] * bool(slots)
    what = f"one block and {FEWEST_SLOTS} states" if slot else "one block"
    if settings.kv_cache_gb is not None:
        raise _too_small("--kv-cache-gb", what, block + FEWEST_SLOTS * slot)
    raise StartupError(
        f"the {(budget + slots * slot) / GIB:.2f} GiB left for the cache cannot hold {what}. "
        "Free some memory, or raise --cpu-memory-utilization or --gpu-memory-utilization."
    )


def _share(budget: int, costs: list[int], held: list[int], requests: int) -> list[int]:
    """Among the paged groups, of which the longest request holds `held` blocks.

    Short requests would like as many blocks in each, and the longest as many as it holds. A later
    group gets the mean of the two, so that neither load has less than half of its best, but no more
    than the requests can use. Group 0 gets the rest.
    """
    blocks = [requests * held[0]] * len(costs)  # where they cost nothing
    for index, (cost, count) in enumerate(zip(costs, held, strict=True)):
        if index and cost:
            for_short = budget // sum(costs)
            for_long = budget * count // sum(map(operator.mul, costs, held))
            mean = min((for_short + for_long) // 2, _TURNS_PER_REQUEST * requests * count)
            blocks[index] = min(for_short, max(mean, for_long, count))
    if costs[0]:
        blocks[0] = (budget - sum(map(operator.mul, costs[1:], blocks[1:]))) // costs[0]
    return blocks


def with_host_tier(
    settings: EngineSettings, layouts: list[CacheLayout], blocks: list[int]
) -> list[GroupSize]:
    """The host tier has the groups' blocks in the same proportion as the pools above it."""
    retentions, costs = [g.retention for g in layouts[0]], group_bytes(layouts * settings.dp)
    if settings.host_cache_gb is None:
        return list(map(GroupSize, retentions, blocks))
    size, least = int(settings.host_cache_gb * GIB), sum(costs)
    if size < least:
        what = "one block" if retentions[-1].paged else "one block and one state"
        raise _too_small("--host-cache-gb", what, least)
    scale = (size - least) / sum(map(operator.mul, blocks, costs))
    return list(map(GroupSize, retentions, blocks, (1 + int(n * scale) for n in blocks)))


def _too_small(flag: str, what: str, size: int) -> StartupError:
    return StartupError(
        f"{flag} is too small for {what} of {size} bytes. Use {size * 1.01 / GIB:.3g} or more."
    )
