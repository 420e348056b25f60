"""Threads for reading requests. Large ones queue apart, so they hold up only each other."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from splitserve.common.base.resources import return_freed_memory

T = TypeVar("T")

LARGE = 2**16  # bytes, characters or tokens
_HUGE = 2**19
_BRIEF = 2**14  # bytes

_ordinary = ThreadPoolExecutor(4, "request")
_large = ThreadPoolExecutor(2, "large-request")


async def off_the_loop(size: int, work: Callable[[], T]) -> T:
    executor = _large if size >= LARGE else _ordinary
    try:
        return await asyncio.get_running_loop().run_in_executor(executor, work)
    finally:
        if size >= _HUGE:
            executor.submit(return_freed_memory)


async def parsed(size: int, parse: Callable[[], T]) -> T:
    """A brief request is parsed at once, so that it can be refused without waiting for a thread."""
    return parse() if size < _BRIEF else await off_the_loop(size, parse)
