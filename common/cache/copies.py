"""A copy of one block or state slot, as the scheduler asks it of every rank."""

from typing import NamedTuple

from splitserve.common.cache.pool import Way


class Copy(NamedTuple):
    group: int
    way: Way
    source: int
    target: int
