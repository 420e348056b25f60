"""Threads for reading requests. Large ones queue apart, so they hold up only each other."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

LARGE = 2**16  # bytes, characters or tokens

_ordinary = ThreadPoolExecutor(4, "request")
_large = ThreadPoolExecutor(2, "large-request")


async def off_the_loop(size: int, work: Callable[[], T]) -> T:
    lane = _large if size >= LARGE else _ordinary
    return await asyncio.get_running_loop().run_in_executor(lane, work)
