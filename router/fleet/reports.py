"""A worker's description of itself, as the values that routing works with."""

from splitserve.common.base.dtypes import DTYPES
from splitserve.common.config.settings import Role
from splitserve.common.spec.retention import Retention
from splitserve.common.wire.handshake import Handshake
from splitserve.common.wire.messages import handshake_from_proto, limits_from_proto
from splitserve.protos.v1.worker_pb2 import CacheGroup, DescribeResponse
from splitserve.router.routing.dispatcher import ReplicaState
from splitserve.router.routing.scaling import Report
from splitserve.router.routing.types import GroupProfile, Load, ReplicaProfile, Speed


def handshake_of(info: DescribeResponse) -> Handshake:
    return handshake_from_proto(info.versions, info.model.fingerprint, info.model.identity)


def groups_of(info: DescribeResponse) -> tuple[GroupProfile, ...]:
    def of(group: CacheGroup) -> GroupProfile:
        lookback = group.lookback if group.HasField("lookback") else None
        entry_bytes = group.block_bytes // (info.layout.block_size if group.paged else 1)
        retention = Retention(group.kind, lookback, group.paged)
        return GroupProfile(retention, entry_bytes, group.blocks_total)

    return tuple(map(of, info.groups))


def profile_of(info: DescribeResponse, role: Role) -> ReplicaProfile:
    dtype = DTYPES.get(info.layout.kv_dtype)
    return ReplicaProfile(
        role=role,
        block_size=info.layout.block_size,
        max_length=limits_from_proto(info.model).max_length,
        max_requests=info.max_requests,
        groups=groups_of(info),
        # A model without attention has no pages to lose precision in.
        precision=dtype.precision if dtype and info.token_bytes else 0,
        numerics=info.numerics,
        versions=handshake_of(info).versions,
        weights=info.model.fingerprint,
        worker_id=info.id,
        features=frozenset(info.features),
    )


def load_of(info: DescribeResponse) -> Load:
    # Group 0 holds each token once, whatever the others hold.
    active_tokens = sum(group.blocks_held for group in info.groups[:1]) * info.layout.block_size
    return Load(info.running + info.waiting, info.queued_tokens, active_tokens)


def speed_of(info: DescribeResponse) -> Speed:
    return Speed(info.prefill_tokens_per_second, info.read_bytes_per_second)


def scaling_report_of(info: DescribeResponse, state: ReplicaState) -> Report:
    return Report(
        id=(info.id, info.dp_rank),
        role=state.profile.role,
        speed=state.speed,
        places=max(1, info.max_running),
        pool_tokens=sum(group.blocks_total for group in info.groups[:1]) * info.layout.block_size,
        steps=info.steps,
        step_seconds=info.totals.step_seconds,
        prompt_seconds=info.totals.prompt_seconds,
        queued_tokens=info.queued_tokens,
        running=info.running,
        generating=info.generating,
        waiting=info.waiting,
        active_tokens=load_of(info).active_tokens,
    )
