"""Several streams as one."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import TypeVar

from splitserve.common.base.tasks import to_the_end

T = TypeVar("T")


async def merge(
    streams: Iterator[AsyncGenerator[T, None]], at_once: int
) -> AsyncGenerator[T, None]:
    """Each stream keeps its order, and waits for the reader. An error in one closes them all."""
    queue: asyncio.Queue[T | Exception | None] = asyncio.Queue(at_once)

    async def pump() -> None:
        try:
            for stream in streams:
                async with aclosing(stream):
                    async for item in stream:
                        await queue.put(item)
        except Exception as error:
            await queue.put(error)
        else:
            await queue.put(None)

    # A task group would cancel whatever the reader is doing between two items.
    pumps = [asyncio.create_task(pump()) for _ in range(at_once)]
    try:
        for _ in pumps:
            while (item := await queue.get()) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        for task in pumps:
            task.cancel()
        await to_the_end(asyncio.wait(pumps))
