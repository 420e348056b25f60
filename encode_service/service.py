"""Serves an encoder over gRPC. It lends features for as long as a stream lasts."""

import asyncio
import contextlib
import logging
import os
import secrets
from collections.abc import Callable

from splitserve.common.base.addresses import Endpoints, is_loopback, join_address, reachable_host
from splitserve.common.base.errors import HandoffError, InvalidRequestError, OverloadedError
from splitserve.common.base.images import PromptImage
from splitserve.common.base.signals import draining_on_sigterm
from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import alongside
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.cache.storage import Storage
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.config.settings import EncoderSettings
from splitserve.common.rpc.channels import grpc_server
from splitserve.common.rpc.status import Context, errors_as_status
from splitserve.common.telemetry.scope import serving, span
from splitserve.common.telemetry.tracing import exporting_traces
from splitserve.common.transfer.export import agree
from splitserve.common.transfer.factory import open_transports
from splitserve.common.transfer.lease_stream import LeaseStream
from splitserve.common.transfer.leases import Leases
from splitserve.common.transfer.service import TransferService
from splitserve.common.wire.catalog import WEIGHTS
from splitserve.common.wire.handshake import VERSIONS
from splitserve.common.wire.images import images_from_proto
from splitserve.common.wire.messages import identity_to_proto, versions_to_proto
from splitserve.encode_service.encoder import Encoder
from splitserve.protos.v1 import worker_pb2 as pb
from splitserve.protos.v1.encode_pb2_grpc import EncodeServicer
from splitserve.protos.v1.prefill_pb2 import Confirmed, Open, Piece, PrefillResponse
from splitserve.protos.v1.transfer_pb2 import Lease, Shard
from splitserve.protos.v1.worker_pb2_grpc import WorkerServicer

logger = logging.getLogger(__name__)

_ANY_LENGTH = 2**32


class EncodeService(EncodeServicer, WorkerServicer):
    def __init__(self, encoder: Encoder, settings: EncoderSettings) -> None:
        self.id = f"encode-{secrets.token_hex(6)}"
        self.draining = asyncio.Event()
        self._encoder, self._settings = encoder, settings
        self._storage, self._leases, self._shard = Storage([], []), Leases(), Shard()
        transports = open_transports(
            settings.transport, f"{self.id}/0", self._storage, is_loopback(settings.host)
        )
        for transport in transports:
            transport.advertise(self._shard)
        self.transfers = TransferService(self._storage, self._leases, transports)
        self._buffers = asyncio.LifoQueue[int]()
        for offset in self._storage.staging_offsets:
            self._buffers.put_nowait(offset)

    async def Encode(self, requests: object, context: Context) -> None:  # type: ignore[override]
        stream = LeaseStream(context, PrefillResponse, self._settings.peer_timeout)
        async with errors_as_status(context), stream.alive():
            opening: Open = await stream.receive("open")
            version = agree(self.id, identity := self._encoder.identity, opening)
            if len(images := images_from_proto(opening.images, _ANY_LENGTH)) != 1:
                raise InvalidRequestError("images", "there must be one")
            if len(self._leases) > self._settings.max_queue:
                raise OverloadedError(f"{self.id} is full (--max-queue)")
            lease = Lease(id=secrets.token_hex(16), owner_id=self.id, protocol_version=version)
            lease.shards.append(self._shard)
            self._leases.grant(lease.id)
            try:
                await stream.send(PrefillResponse(lease=lease))
                with serving(opening.request_id, opening.trace), span("encode.compute"):
                    features = await self._features(images[0], opening.cache_salt, identity)
                for part in Span(0, len(features)).pieces(self._storage.staging_bytes):
                    await self._lend(stream, lease, features[part.start : part.stop])
            finally:
                self._leases.revoke(lease.id)

    async def _features(self, image: PromptImage, salt: str, identity: Identity) -> bytes:
        features = await self._encoder.features.of(
            image, CacheNamespace(identity.fingerprint, salt)
        )
        if identity is not self._encoder.identity:
            self._encoder.features.clear()  # they may be the new tower's, under the old name
            raise HandoffError(f"{self.id} has changed its weights")
        return features

    async def _lend(self, stream: LeaseStream[PrefillResponse], lease: Lease, data: bytes) -> None:
        at, covered = await self._buffers.get(), self._leases.covered(lease.id)
        try:
            self._storage.write([slice(at, at + len(data))], data)
            covered.other_bytes = Span(at, at + len(data))
            await stream.send(PrefillResponse(piece=Piece(offset=at, length=len(data))))
            await stream.receive("read_complete")
            await stream.send(PrefillResponse(confirmed=Confirmed()))
        finally:
            covered.other_bytes = Span(0, 0)
            self._buffers.put_nowait(at)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        return self.report()

    async def MergeCatalog(
        self, request: pb.MergeCatalogRequest, context: Context
    ) -> pb.MergeCatalogResponse:
        self._encoder.catalog.merge(request.entries)
        self._encoder.has_orders.set()
        return pb.MergeCatalogResponse(entries=self._encoder.catalog.entries)

    async def Control(self, request: pb.ControlRequest, context: Context) -> pb.ControlResponse:
        async with errors_as_status(context):
            if request.worker_id != self.id or not request.reset_prefix_cache:
                raise InvalidRequestError("action", "an encoder can only reset its own cache")
        self._encoder.features.clear()
        return pb.ControlResponse()

    def report(self) -> pb.DescribeResponse:
        encoder, waiting = self._encoder, self._encoder.features.waiting
        identity = encoder.identity
        return pb.DescribeResponse(
            id=self.id,
            role=pb.ROLE_ENCODE,
            first_role=pb.ROLE_ENCODE,
            phase=pb.PHASE_DRAINING if self.draining.is_set() else pb.PHASE_UNSPECIFIED,
            pids=[os.getpid()],
            model=pb.ServedModel(
                fingerprint=identity.fingerprint, identity=identity_to_proto(identity)
            ),
            numerics=encoder.numerics,
            versions=versions_to_proto(VERSIONS),
            running=min(waiting, 1),
            waiting=max(waiting - 1, 0),
            leases=len(self._leases),
            catalog_digest=encoder.catalog.digest,
            disobeyed={WEIGHTS: encoder.problem} if encoder.problem else {},
            totals=pb.Totals(encoded_images=encoder.features.encoded),
        )


async def serve(settings: EncoderSettings, on_ready: Callable[[Endpoints], None]) -> None:
    encoder = await asyncio.to_thread(Encoder, settings)
    service = await asyncio.to_thread(EncodeService, encoder, settings)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(exporting_traces(settings.otlp_endpoint, "encode", service.id))
        server = await stack.enter_async_context(
            grpc_server(settings.host, settings.grpc_port, [service, service.transfers])
        )
        if settings.metrics_port is not None:
            from splitserve.common.worker.metrics_server import serving_metrics

            metrics = serving_metrics(service.report, settings.host, settings)
            await stack.enter_async_context(metrics)
        await stack.enter_async_context(alongside(encoder.follow_weights()))
        stack.enter_context(draining_on_sigterm(service.draining.set))
        await server.set_serving(True)
        address = join_address(reachable_host(settings.host), server.port)
        logger.info("%s is serving on %s", service.id, address)
        on_ready(Endpoints(address))
        await service.draining.wait()
        await server.finish_calls(settings.drain_timeout)
