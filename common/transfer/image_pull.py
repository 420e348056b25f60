"""The reader's side of a lease on an image's features. They land in a staging buffer."""

import asyncio
from dataclasses import dataclass

import numpy as np

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.images import PromptImage
from splitserve.common.base.tasks import mark_error_as_seen, to_the_end
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.cache.storage import Storage
from splitserve.common.transfer.lease_stream import LeaseStream
from splitserve.common.transfer.peers import Peer
from splitserve.common.transfer.planner import Ranges
from splitserve.common.transfer.pull import Puller
from splitserve.common.transfer.reader import Reader
from splitserve.common.transfer.selector import seconds_allowed
from splitserve.common.transfer.transport import Source
from splitserve.common.wire.images import image_to_proto
from splitserve.protos.v1.encode_pb2_grpc import EncodeStub
from splitserve.protos.v1.prefill_pb2 import Open, Piece, PrefillRequest, ReadComplete
from splitserve.protos.v1.transfer_pb2 import Lease


@dataclass(frozen=True, slots=True)
class ImagePuller:
    puller: Puller
    reader: Reader
    storage: Storage
    token_bytes: int

    async def pull(self, image: PromptImage, namespace: CacheNamespace) -> bytes:
        opening = Open(images=[image_to_proto(image)], cache_salt=namespace.salt)
        features, size = bytearray(), image.tokens * self.token_bytes
        async with self.puller.peers.use(image.encoder) as peer:
            call = EncodeStub(peer.channel).Encode()
            async with self.puller.lease(call, opening) as (stream, lease):
                while len(features) < size:
                    features += await self._next_piece(stream, peer, lease, size - len(features))
        return bytes(features)

    async def _next_piece(
        self, stream: LeaseStream[PrefillRequest], peer: Peer, lease: Lease, left: int
    ) -> bytes:
        piece: Piece = await stream.receive("piece")
        if not 0 < piece.length <= min(left, self.storage.staging_bytes):
            raise HandoffError(f"the encoder announced {piece.length} bytes, of {left} at most")
        # In a task of its own, which keeps the buffer for as long as a stalled read may land.
        read = asyncio.create_task(self._read(peer, lease, piece))
        read.add_done_callback(mark_error_as_seen)
        try:
            await asyncio.wait([read], timeout=seconds_allowed(self.puller.timeout, piece.length))
            if not read.done():
                raise HandoffError("a read of an image's features has stalled")
        finally:
            read.cancel()
        data = read.result()
        await stream.send(PrefillRequest(read_complete=ReadComplete()))
        await stream.receive("confirmed")
        return data

    async def _read(self, peer: Peer, lease: Lease, piece: Piece) -> bytes:
        selector = peer.selector_for(lease)
        transport = selector.transport_for(lease)
        async with selector.staging_turn(transport), self.reader.staging_buffer() as at:
            ranges = Ranges(*np.array([[piece.offset], [at], [piece.length]], np.int64))
            await selector.read(transport, Source(peer.channel, lease, 0), ranges)
            landed = [slice(at, at + piece.length)]
            return await to_the_end(asyncio.to_thread(self.storage.read, landed))
