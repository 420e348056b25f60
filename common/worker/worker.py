"""Builds the parts of a replica's leader, and hands each what it needs of the others."""

from collections.abc import Coroutine
from typing import Any

import msgspec

from splitserve.common.base.resources import GIB
from splitserve.common.disk.tier import DiskTier
from splitserve.common.engine.lockstep import Lockstep
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.engine.residency import Residency
from splitserve.common.transfer.export import Exporter
from splitserve.common.transfer.image_pull import ImagePuller
from splitserve.common.transfer.pull import Puller
from splitserve.common.worker.commands import AskToDrain, Control, LeaderCommand, ProposeStep
from splitserve.common.worker.lifecycle import Lifecycle
from splitserve.common.worker.orders import Orders
from splitserve.common.worker.prefix_sources import PrefixSources
from splitserve.common.worker.profiler import Profiler
from splitserve.common.worker.rank import Rank
from splitserve.common.worker.replica import Replica, StepBroadcast
from splitserve.protos.v1.worker_pb2 import ControlRequest


class Worker:
    """Only code that wires services takes one. A part is given other parts, never this."""

    def __init__(self, rank: Rank) -> None:
        settings, engine, channel = rank.settings, rank.engine, rank.channel
        number, partition, timeout = rank.mesh.rank, rank.mesh.partition, settings.peer_timeout
        self.id, self.dp_rank = rank.worker_id, partition.replica
        self.rank, self.engine = rank, engine

        partners = [leader for leader in rank.leaders if settings.ep and leader != number]
        self._lockstep = Lockstep(
            partners, lambda s: channel.send(partners, ProposeStep(number, s))
        )
        tables = engine.info.config.max_running * len(engine.info.layouts[0])
        followers = StepBroadcast(channel, partition.replica_ranks[1:], tables)
        self.loop = loop = EngineLoop(
            engine, settings.step_timeout, timeout, self._lockstep, followers, number
        )
        self.replica = Replica(rank, loop.issue_copies)
        places = engine.info.config.max_running + engine.info.config.max_queue
        self.residency = Residency(
            engine.info.adapter_slots, places, self.replica.load_adapter, loop.finish_steps
        )
        self.puller = Puller(engine.info, self.replica.fetch, rank.peers, timeout)
        landing = rank.reader, engine.storage, engine.info.image_token_bytes
        engine.images.pull = ImagePuller(self.puller, *landing).pull
        self.disk = None
        if disk := rank.disk:
            size = int(settings.disk_cache_gb * GIB)
            self.disk = DiskTier(disk.folder, disk.contents, size, loop, self.replica, timeout)
        self.prefixes = PrefixSources(self.puller, self.disk)
        self.lifecycle = Lifecycle(rank, self.replica, loop, self.disk)
        self.orders = Orders(rank, self.replica, loop, self.residency, self.lifecycle)
        self.exporter = Exporter(self.replica, engine.info, timeout, self.orders.gate)
        self.profiler = Profiler(loop, self.id, settings.profile_dir, settings.profile_steps)
        if settings.profile_dir:
            self.profiler.start()
        channel.handler = self._dispatch

    def _dispatch(self, message: msgspec.Raw) -> Coroutine[Any, Any, object] | None:
        command: LeaderCommand = msgspec.msgpack.decode(message, type=LeaderCommand)
        match command:
            case ProposeStep():
                self._lockstep.receive(command.leader, command.size)
                self.loop.wake()
            case AskToDrain():
                self.lifecycle.ask_to_drain()
            case Control():
                return self.lifecycle.apply(ControlRequest.FromString(command.request))
            case _:
                return self.orders.apply(command)
        return None

    def background_work(self) -> list[Coroutine[Any, Any, None]]:
        """To run alongside its services. An error in any ends the worker."""
        work = [self.loop.run(), self.lifecycle.raise_faults(), self.orders.keep_obeying()]
        return [*work, self.disk.run()] if self.disk else work
