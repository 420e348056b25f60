"""The workers' disk caches. One that many share is indexed once, through one of them."""

from dataclasses import dataclass, field

import grpc

from splitserve.common.spec.retention import FULL, RECURRENT
from splitserve.protos.v1.worker_pb2 import DescribeResponse
from splitserve.router.fleet.cache_feed import CacheFeed
from splitserve.router.routing.dispatcher import ReplicaState
from splitserve.router.routing.index import PrefixIndex
from splitserve.router.routing.mirror import CacheMirror


@dataclass(slots=True)
class _Disk:
    mirror: CacheMirror
    feed: CacheFeed | None = None  # from the first user
    users: dict[ReplicaState, grpc.aio.Channel] = field(default_factory=dict)


class Disks:
    def __init__(self, index: PrefixIndex, timeout: float) -> None:
        self._index = index
        self._timeout = timeout
        self._disks: dict[str, _Disk] = {}
        self._ids: dict[ReplicaState, str] = {}

    def report(self, user: ReplicaState, info: DescribeResponse, channel: grpc.aio.Channel) -> None:
        user.disk_speed = info.disk.read_bytes_per_second
        if self._ids.get(user, "") != info.disk.id:
            self.leave(user)
            if info.disk.id:
                self._join(user, info, channel)

    def leave(self, user: ReplicaState) -> None:
        if (id_ := self._ids.pop(user, None)) is None:
            return
        disk, user.disk = self._disks[id_], None
        was_first = user is next(iter(disk.users))
        del disk.users[user]
        if was_first:
            self._follow(disk)
        if not disk.users:
            self._index.close(self._disks.pop(id_).mirror.cache)

    def _join(self, user: ReplicaState, info: DescribeResponse, channel: grpc.aio.Channel) -> None:
        if (id_ := info.disk.id) not in self._disks:
            # Like a state, the file with the other groups serves only the place where it ends.
            groups = [FULL, RECURRENT][: len(info.groups)]
            self._disks[id_] = _Disk(
                CacheMirror(self._index.open(info.disk.segment_tokens, groups))
            )
        disk = self._disks[id_]
        self._ids[user], disk.users[user], user.disk = id_, channel, disk.mirror.cache
        if disk.feed is None:
            self._follow(disk)

    def _follow(self, disk: _Disk) -> None:
        if disk.feed is not None:
            disk.feed.close()
        for user, channel in disk.users.items():
            disk.feed = CacheFeed(disk.mirror, user.profile.worker_id, channel, self._timeout, True)
            break
