"""The plain values that a choice is made from, and the choice."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from splitserve.common.config.settings import Role
from splitserve.common.spec.retention import Retention
from splitserve.common.wire.handshake import VERSIONS, Versions

Policy = Literal["kv", "least-loaded", "round-robin", "random"]
Disagg = Literal["auto", "always", "never"]


@dataclass(frozen=True, slots=True)
class RoutingRules:
    policy: Policy = "kv"
    disagg: Disagg = "auto"
    gap_limit: float | None = None


@dataclass(frozen=True, slots=True)
class Lengths:
    prompt_tokens: int
    # None for as many as the worker has room for.
    max_tokens: int | None = None
    images_end: int = 0  # a worker that has fewer tokens cached needs an image's features


class GroupProfile(NamedTuple):
    retention: Retention
    entry_bytes: int  # of one token, or of one state
    blocks: int


@dataclass(frozen=True, slots=True)
class ReplicaProfile:
    """What a worker is, whatever it is doing."""

    role: Role
    block_size: int
    max_length: int
    max_requests: int
    groups: tuple[GroupProfile, ...]
    precision: int = 0  # of its KV dtype
    numerics: str = ""
    versions: Versions = VERSIONS
    weights: bytes = b""  # their fingerprint
    worker_id: str = ""
    features: frozenset[str] = frozenset()

    def can_generate(self, lengths: Lengths) -> bool:
        length = lengths.prompt_tokens + (lengths.max_tokens or 1)
        return self.role == "decode" and length <= self.max_length

    def speaks_with(self, other: "ReplicaProfile") -> bool:
        return self.versions.newest_shared(other.versions) is not None


class Speed(NamedTuple):
    """Per second. 0 stands for not measured."""

    prompt_tokens: float = 0
    read_bytes: float = 0


class Load(NamedTuple):
    requests: int = 0
    queued_tokens: int = 0  # of prompts that it has yet to compute
    active_tokens: int = 0  # in the blocks of its requests

    def plus(self, other: "Load", times: int = 1) -> "Load":
        return Load(
            self.requests + times * other.requests,
            self.queued_tokens + times * other.queued_tokens,
            self.active_tokens + times * other.active_tokens,
        )


class Hit(NamedTuple):
    """How many tokens at the start of one prompt a worker has."""

    usable: int = 0  # it could go on from here now, or lend this much
    expected: int = 0  # it could once the prompts just sent to it are computed
    stored: int = 0  # the group that retains all tokens has them, whatever the others have


@dataclass(slots=True, eq=False)
class Candidate:
    """A worker, or one data-parallel replica of it, as it stands towards one prompt."""

    name: str
    profile: ReplicaProfile
    speed: Speed
    load: Load
    hit: Hit
    recent: float = 0  # how many of the last few prompts it computed
    lacks_adapter: bool = False
    on_disk: int = 0  # how many tokens of it its disk cache has
    disk_speed: float = 0


@dataclass(frozen=True, slots=True)
class Decision:
    decode: Candidate
    prefill: Candidate | None = None
    # Decode should not need the prefill worker, and uses it only if its cache has lost the prompt.
    prefill_on_standby: bool = False
    lender: Candidate | None = None
    spare: Candidate | None = None  # a second prefill worker, for if the first fails

    @property
    def prompt_worker(self) -> Candidate:
        """Who is expected to compute the prompt."""
        return self.decode if self.prefill is None or self.prefill_on_standby else self.prefill

    @property
    def finds_idle_workers(self) -> bool:
        """The prompt would wait for no other, and take no place that another request needs."""
        has_room = 2 * self.decode.load.requests < self.decode.profile.max_requests
        return has_room and not self.prompt_worker.load.queued_tokens
