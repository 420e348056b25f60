"""Checksums of pages by their place in the model, so that any two layouts give the same one."""

from collections.abc import Iterable

import xxhash

from splitserve.common.base.spans import Span
from splitserve.common.cache.storage import Pool
from splitserve.common.device.device import Device


def checksum(device: Device, pool: Pool, blocks: Iterable[int], heads: Span, layers: Span) -> int:
    """It finds the pages without the planner's offsets, and so checks those too."""
    pages, digest = pool.bytes(heads, layers), xxhash.xxh3_64()
    for block in blocks:
        with device.aside():
            on_host = pages[block].cpu()
        for head in on_host.numpy():
            digest.update(head)
    return digest.intdigest()
