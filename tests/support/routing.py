"""Values for the tests of the router's decisions."""

from splitserve.common.spec.retention import FULL, RECURRENT, sliding_window
from splitserve.router.routing.types import GroupProfile, ReplicaProfile

BLOCK = 16


def profile(role, token_bytes=20_000, state_bytes=0, window=0, **changes):
    """With a window, the bytes are all in windowed layers."""
    groups = [GroupProfile(FULL, 0 if window else token_bytes)]
    groups += [GroupProfile(sliding_window(window), token_bytes)] if window else []
    groups += [GroupProfile(RECURRENT, state_bytes)] if state_bytes else []
    usual = {
        "block_size": BLOCK,
        "max_length": 100_000,
        "pool_tokens": 1_000_000,
        "max_requests": 100,
        "groups": tuple(groups),
    }
    return ReplicaProfile(role, **usual | changes)
