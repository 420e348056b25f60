"""A copy of one block or state slot, as the scheduler asks it of every rank."""

from typing import NamedTuple

from splitserve.common.cache.pool import Way


class Copy(NamedTuple):
    is_state: bool
    way: Way
    source: int
    target: int
