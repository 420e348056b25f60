"""How long a request may be and how many blocks a pool gets."""

from splitserve.common.cache.layout import KvLayout, blocks_for
from splitserve.common.errors import StartupError
from splitserve.common.models.spec import ModelSpec
from splitserve.common.settings import EngineSettings

GIB = 1 << 30
_MAX_SLOTS = 2**31 - 1  # the kernels number token slots with int32


def context_length(settings: EngineSettings, spec: ModelSpec) -> int:
    if settings.max_model_len is not None and settings.max_model_len > spec.context:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} exceeds the model's context. "
            f"Use {spec.context} or less."
        )
    return settings.max_model_len or spec.context


def cache_layout(settings: EngineSettings, spec: ModelSpec) -> KvLayout:
    dtype = spec.dtype if settings.dtype == "auto" else settings.dtype
    layout = KvLayout.whole(spec, settings.block_size, dtype)
    if settings.kv_cache_gb is not None and settings.kv_cache_gb * GIB < layout.block_bytes:
        raise StartupError(
            f"--kv-cache-gb {settings.kv_cache_gb:g} is too small for one block of "
            f"{layout.block_bytes} bytes. Use {layout.block_bytes * 1.01 / GIB:.3g} or more."
        )
    return layout


def pool_blocks(settings: EngineSettings, layout: KvLayout, context: int, free_bytes: int) -> int:
    if settings.kv_cache_gb is not None:
        blocks = int(settings.kv_cache_gb * GIB) // layout.block_bytes
    else:
        affordable = int(free_bytes * settings.cpu_memory_utilization) // layout.block_bytes
        blocks = min(affordable, settings.max_running * blocks_for(context, layout.block_size))
    if blocks < 1:
        raise StartupError(
            f"{free_bytes / GIB:.2f} GiB of free memory leave no room for one KV block. "
            "Free some memory, or raise --cpu-memory-utilization."
        )
    return min(blocks, _MAX_SLOTS // layout.block_size)
