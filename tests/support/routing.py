"""Values for the tests of the router's decisions."""

from splitserve.common.spec.retention import FULL, RECURRENT, sliding_window
from splitserve.router.routing.types import GroupProfile, ReplicaProfile

BLOCK = 16


def profile(role, token_bytes=20_000, state_bytes=0, window=0, pool_tokens=10**6, **changes):
    """With a window, the bytes and the pool are all the windowed layers'."""
    groups = [GroupProfile(FULL, token_bytes, pool_tokens // BLOCK)]
    if window:
        groups = [
            GroupProfile(FULL, 0, 10**6),
            groups[0]._replace(retention=sliding_window(window)),
        ]
    if state_bytes:
        groups.append(GroupProfile(RECURRENT, state_bytes, 100))
    usual = {"block_size": BLOCK, "max_length": 100_000, "max_requests": 100}
    return ReplicaProfile(role, groups=tuple(groups), **usual | changes)
