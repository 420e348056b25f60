"""A worker's parts, and the service that describes it."""

import asyncio
import os
import secrets
from dataclasses import dataclass

from splitserve.common.engine.engine import load_engine
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.rpc.messages import layout_to_proto, model_to_proto, role_to_proto
from splitserve.common.rpc.status import Context
from splitserve.common.settings import Role, WorkerSettings
from splitserve.common.transfer.leases import Leases
from splitserve.common.transfer.peers import Peers
from splitserve.common.transfer.selection import open_transports
from splitserve.common.transfer.transport import Transport
from splitserve.protos.v1 import transfer_pb2, worker_pb2, worker_pb2_grpc


@dataclass(frozen=True, slots=True)
class Worker:
    id: str
    role: Role
    settings: WorkerSettings
    loop: EngineLoop
    transports: list[Transport]
    leases: Leases
    peers: Peers

    @classmethod
    async def load(cls, role: Role, settings: WorkerSettings) -> "Worker":
        worker_id = f"{role}-{secrets.token_hex(6)}"
        # In a thread, so that a signal is answered during a long load.
        engine = await asyncio.to_thread(load_engine, settings)
        transports = open_transports(settings, worker_id, engine.storage)
        loop = EngineLoop(engine, settings.step_timeout, quarantine_timeout=settings.peer_timeout)
        return cls(worker_id, role, settings, loop, transports, Leases(), Peers(transports))

    def describe_lease(self, lease_id: str) -> transfer_pb2.Lease:
        shard = transfer_pb2.Shard(layout=layout_to_proto(self.loop.engine.storage.layout))
        for transport in self.transports:
            transport.advertise(shard)
        return transfer_pb2.Lease(id=lease_id, owner_id=self.id, shards=[shard])


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    async def Describe(
        self, request: worker_pb2.DescribeRequest, context: Context
    ) -> worker_pb2.DescribeResponse:
        worker, engine = self._worker, self._worker.loop.engine
        return worker_pb2.DescribeResponse(
            id=worker.id,
            role=role_to_proto(worker.role),
            pids=[os.getpid()],
            model=model_to_proto(engine.limits, engine.fingerprint, engine.config_digest),
            running=len(engine.scheduler.running),
            waiting=len(engine.scheduler.waiting),
            blocks_total=engine.scheduler.pool.total,
            blocks_held=engine.scheduler.pool.held,
            leases=len(worker.leases),
            numerics=engine.numerics,
        )
