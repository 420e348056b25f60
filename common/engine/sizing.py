"""How long a request may be and how many blocks a pool gets."""

from splitserve.common.cache.layout import PoolLayout, blocks_for, kv_layout
from splitserve.common.errors import StartupError
from splitserve.common.models.spec import ModelSpec
from splitserve.common.settings import EngineSettings, LayoutSettings, Role, SideSettings
from splitserve.common.spans import Span

GIB = 1 << 30
_MAX_SLOTS = 2**31 - 1  # the kernels number token slots with int32


def context_length(settings: EngineSettings, spec: ModelSpec) -> int:
    if settings.max_model_len is not None and settings.max_model_len > spec.context:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} exceeds the model's context. "
            f"Use {spec.context} or less."
        )
    return settings.max_model_len or spec.context


def weight_dtype(settings: LayoutSettings, spec: ModelSpec) -> str:
    return spec.dtype if settings.dtype == "auto" else settings.dtype


def cache_layouts(settings: LayoutSettings, spec: ModelSpec) -> list[PoolLayout]:
    """Of each rank."""
    aliases = {"auto": weight_dtype(settings, spec), "fp8": "fp8_e4m3"}
    dtype = aliases.get(settings.kv_dtype, settings.kv_dtype)
    return [kv_layout(spec, p, settings.block_size, dtype) for p in settings.topology.partitions]


def check_side(settings: SideSettings, role: Role, spec: ModelSpec) -> None:
    topology = settings.side(role).topology
    topology.check(spec, settings.flag(role, "tp"), settings.flag(role, "pp"))


def check_cache_fits(settings: EngineSettings, layouts: list[PoolLayout]) -> None:
    block_bytes = sum(layout.block_bytes for layout in layouts)
    if settings.kv_cache_gb is not None and settings.kv_cache_gb * GIB < block_bytes:
        raise StartupError(
            f"--kv-cache-gb {settings.kv_cache_gb:g} is too small for one block of "
            f"{block_bytes} bytes. Use {block_bytes * 1.01 / GIB:.3g} or more."
        )


def pool_blocks(
    settings: EngineSettings, layouts: list[PoolLayout], here: Span, context: int, free_bytes: int
) -> int:
    """What the node with the ranks `here` can afford. A block has a part on every rank."""
    sizes = [layout.block_bytes for layout in layouts]
    if settings.kv_cache_gb is not None:
        blocks = int(settings.kv_cache_gb * GIB) // sum(sizes)
    else:
        budget = int(free_bytes * settings.cpu_memory_utilization)
        affordable = budget // sum(sizes[here.start : here.stop])
        blocks = min(affordable, settings.max_running * blocks_for(context, settings.block_size))
    if blocks < 1:
        raise StartupError(
            f"{free_bytes / GIB:.2f} GiB of free memory leave no room for one KV block. "
            "Free some memory, or raise --cpu-memory-utilization."
        )
    return min(blocks, _MAX_SLOTS // settings.block_size)
