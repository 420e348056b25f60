"""The behaviour of each kind of cache group: what a sequence holds, and what it leaves behind.

A new kind is a `CacheGroup` in a file of its own, and a line below under its `Retention.kind`.
"""

from splitserve.common.scheduler.groups.base import CacheGroup
from splitserve.common.scheduler.groups.full import FullGroup
from splitserve.common.scheduler.groups.recurrent import RecurrentGroup
from splitserve.common.scheduler.groups.window import WindowGroup

GROUP_KINDS: dict[str, type[CacheGroup]] = {
    "full_attention": FullGroup,
    "sliding_window": WindowGroup,
    "chunked_local_attention": WindowGroup,
    "mamba": RecurrentGroup,
}
