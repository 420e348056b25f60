"""Threads for reading requests. Large ones and images queue apart, to hold up only their like."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from splitserve.common.base.resources import return_freed_memory

T = TypeVar("T")

LARGE = 2**16  # bytes, characters or tokens
_HUGE = 2**19
_BRIEF = 2**14  # bytes


class _Queue:
    def __init__(self, threads: int, name: str) -> None:
        self.threads = threads
        self.executor = ThreadPoolExecutor(threads, name)
        self.jobs: set[object] = set()  # that run or wait


_ordinary, _large = _Queue(4, "request"), _Queue(2, "large-request")
_images = _Queue(2, "images")


def _queue_for(size: int) -> _Queue:
    return _large if size >= LARGE else _ordinary


async def off_the_loop(size: int, work: Callable[[], T], has_images: bool = False) -> T:
    queue = _images if has_images else _queue_for(size)
    queue.jobs.add(job := asyncio.get_running_loop().run_in_executor(queue.executor, work))
    try:
        return await job
    finally:
        queue.jobs.remove(job)
        if size >= _HUGE:
            queue.executor.submit(return_freed_memory)


def has_spare_thread(size: int) -> bool:
    """For optional work, which must leave half of them to requests."""
    queue = _queue_for(size)
    return 2 * len(queue.jobs) < queue.threads


async def parsed(size: int, parse: Callable[[], T]) -> T:
    """A brief request is parsed at once, so that it can be refused without waiting for a thread."""
    return parse() if size < _BRIEF else await off_the_loop(size, parse)
