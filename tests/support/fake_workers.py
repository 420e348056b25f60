"""Workers without a model, whose answers a test dictates."""

import asyncio
import contextlib

import grpc

from splitserve.common.rpc.channels import grpc_server
from splitserve.common.rpc.status import ACCEPTED
from splitserve.common.wire.handshake import VERSIONS
from splitserve.common.wire.messages import role_to_proto, versions_to_proto
from splitserve.decode_service.feed import Feeds
from splitserve.protos.v1.cache_pb2 import SnapshotResponse
from splitserve.protos.v1.cache_pb2_grpc import CacheServicer
from splitserve.protos.v1.decode_pb2 import DecodeResponse
from splitserve.protos.v1.decode_pb2_grpc import DecodeServicer
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH
from splitserve.protos.v1.worker_pb2 import DescribeResponse
from splitserve.protos.v1.worker_pb2_grpc import WorkerServicer


class FakeWorker(WorkerServicer, CacheServicer, DecodeServicer):
    """It publishes no events, and replies with one token."""

    def __init__(self, role, name, weights, length):
        model = {"vocab_size": 300, "max_model_len": length, "pool_tokens": 10_000}
        self.info = DescribeResponse(
            id=name, role=role_to_proto(role), model=model | {"fingerprint": weights}
        )
        self.info.versions.CopyFrom(versions_to_proto(VERSIONS))
        self.info.first_role, self.info.max_requests = self.info.role, 1000
        self.info.layout.block_size = 16
        self.info.groups.add(kind="full_attention", paged=True)
        self.address = None
        self.blocks = []
        self.requests = []
        self.refusal = None
        self.breaks_off = False
        self.opening = [DecodeResponse(token_ids=[5], route={"decode_worker": name})]
        self.is_down = False
        self._feeds = Feeds()

    async def Describe(self, request, context):
        if self.is_down:
            await context.abort(grpc.StatusCode.UNAVAILABLE)
        return self.info

    async def Snapshot(self, request, context):
        yield SnapshotResponse(
            worker_id=self.info.id,
            next_event=self.info.next_event,
            groups=[{"hashes": self.blocks}],
        )

    async def Watch(self, request, context):
        await context.abort(grpc.StatusCode.UNIMPLEMENTED)

    async def Control(self, request, context):
        await asyncio.Event().wait()

    Steer = Profile = Control

    async def Feed(self, requests, context):
        await self._feeds.serve(context)

    async def Decode(self, request, context):
        self.requests.append(request)
        if self.refusal:
            await context.abort(self.refusal, "refused")
        await context.send_initial_metadata([ACCEPTED])
        ending = [] if self.breaks_off else [DecodeResponse(finish_reason=FINISH_REASON_LENGTH)]
        with self._feeds.outlet(request) as outlet:
            await outlet.send(iter(self.opening + ending))


@contextlib.asynccontextmanager
async def fake_worker(role, name, weights=b"usual", length=1000):
    worker = FakeWorker(role, name, weights, length)
    async with grpc_server("127.0.0.1", 0, [worker]) as server:
        worker.address = f"127.0.0.1:{server.port}"
        yield worker
