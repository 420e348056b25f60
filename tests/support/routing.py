"""Values for the tests of the router's decisions."""

from splitserve.router.routing.types import ReplicaProfile

BLOCK = 16


def profile(role, **changes):
    usual = {
        "block_size": BLOCK,
        "max_length": 100_000,
        "pool_tokens": 1_000_000,
        "max_requests": 100,
        "token_bytes": 20_000,
    }
    return ReplicaProfile(role, **usual | changes)
