"""How long a request may be and how many blocks and state slots a worker gets."""

import sys
from functools import partial

from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import GIB
from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import (
    CacheLayout,
    block_bytes,
    blocks_for,
    cache_layout,
    draft_layout,
    slot_bytes,
)
from splitserve.common.config.settings import EngineSettings, LayoutSettings, Role, SideSettings
from splitserve.common.scheduler.batch_limits import CPU_LIMITS
from splitserve.common.scheduler.prefix_cache import Capacity
from splitserve.common.scheduler.state_slots import FEWEST_SLOTS
from splitserve.common.scheduler.step import SPARE_LOGIT_ROWS
from splitserve.common.spec.model import KV, DraftSpec, ModelSpec
from splitserve.common.spec.topology import Topology

_SLOTS_PER_REQUEST = 4  # its live state, and checkpoints of past turns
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
    return settings.max_model_len or spec.context


def weight_dtype(settings: LayoutSettings, spec: ModelSpec) -> str:
    return spec.dtype if settings.dtype == "auto" else settings.dtype


def cache_layouts(
    settings: LayoutSettings, spec: ModelSpec, draft: DraftSpec | None = None
) -> list[CacheLayout]:
    """Of each rank of one replica."""
    aliases = {"auto": weight_dtype(settings, spec), "fp8": "fp8_e4m3"}
    dtype = aliases.get(settings.kv_dtype, settings.kv_dtype)
    layouts = []
    for part in Topology(settings.tp, settings.pp).partitions:
        layouts.append(layout := cache_layout(spec, part, settings.block_size, dtype))
        if draft is not None:
            layout |= draft_layout(draft, part, layout[KV], aliases["auto"])
    return layouts


def check_side(settings: SideSettings, role: Role, spec: ModelSpec) -> None:
    topology = settings.side(role).topology
    topology.check(spec, partial(settings.flag, role))


def check_cache_fits(settings: EngineSettings, layouts: list[CacheLayout]) -> None:
    """Refuses a budget that the flags set too low, which is known before anything is loaded."""
    requests = CPU_LIMITS.overridden_by(settings).requests  # no device's default is lower
    sizes = pool_sizes(settings, layouts, Span(0, 1), requests, context=1, budget=sys.maxsize)
    with_host_tier(settings, layouts, *sizes)


def pool_sizes(
    settings: EngineSettings,
    layouts: list[CacheLayout],
    here: Span,
    requests: int,
    context: int,
    budget: int,
) -> tuple[int, int]:
    """The blocks and the state slots of each replica, as far as the ranks `here` can afford them.

    They share `budget` bytes, unless a flag sets the size. A block or a slot has a part on every
    rank of its replica.
    """

    def cost(ranks: Span) -> tuple[int, int]:
        parts = [layouts[rank % len(layouts)] for rank in ranks]
        return sum(map(block_bytes, parts)), sum(map(slot_bytes, parts))

    everywhere = Span(0, settings.topology.size)
    if settings.kv_cache_gb is not None:
        budget, (block, slot) = int(settings.kv_cache_gb * GIB), cost(everywhere)
    else:
        block, slot = cost(here)

    slots, whole_slot = 0, cost(everywhere)[1]
    if whole_slot and settings.state_cache_gb is not None:
        slots = int(settings.state_cache_gb * GIB) // whole_slot
        if slots < FEWEST_SLOTS:
            raise _too_small(
                "--state-cache-gb", f"{FEWEST_SLOTS} states", FEWEST_SLOTS * whole_slot
            )
    elif whole_slot:
        share = budget // 2 if block else budget
        most = _SLOTS_PER_REQUEST * requests
        most += SPARE_LOGIT_ROWS * bool(settings.speculate)  # a state after each drafted token
        slots = max(FEWEST_SLOTS, min(most, share // slot if slot else most))
    if settings.kv_cache_gb is None or settings.state_cache_gb is None:
        budget -= slots * slot
    else:
        slot = 0

    useful = requests * blocks_for(context, settings.block_size)
    blocks = budget // block if block else useful
    if settings.kv_cache_gb is None:
        blocks = min(blocks, useful)
    if blocks >= 1 and budget >= 0:
        return min(blocks, _MAX_SLOTS // settings.block_size), slots
    what = f"one block and {FEWEST_SLOTS} states" if slot else "one block"
    if settings.kv_cache_gb is not None:
        raise _too_small("--kv-cache-gb", what, block + FEWEST_SLOTS * slot)
    raise StartupError(
        f"the {(budget + slots * slot) / GIB:.2f} GiB left for the cache cannot hold {what}. "
        "Free some memory, or raise --cpu-memory-utilization or --gpu-memory-utilization."
    )


def with_host_tier(
    settings: EngineSettings, layouts: list[CacheLayout], blocks: int, slots: int
) -> Capacity:
    """The host tier has blocks and slots in the same proportion as the pools above it."""
    if settings.host_cache_gb is None:
        return Capacity(blocks, slots)
    block = settings.dp * sum(map(block_bytes, layouts))
    slot = settings.dp * sum(map(slot_bytes, layouts))
    size, least = int(settings.host_cache_gb * GIB), block + slot
    if size < least:
        raise _too_small("--host-cache-gb", "one block" + " and one state" * bool(slot), least)
    scale = (size - least) / (blocks * block + slots * slot)
    return Capacity(blocks, slots, 1 + int(blocks * scale), bool(slots) + int(slots * scale))


def _too_small(flag: str, what: str, size: int) -> StartupError:
    return StartupError(
        f"{flag} is too small for {what} of {size} bytes. Use {size * 1.01 / GIB:.3g} or more."
    )
