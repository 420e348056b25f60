"""`WeightOffer`, with which a trainer hands its weights to a fleet without saving them."""

import asyncio
import itertools
import secrets
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Self

import xxhash
from torch import Tensor

from splitserve.common.base.addresses import is_loopback, is_wildcard, join_address
from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.cache.storage import Storage
from splitserve.common.checkpoint.tensor_files import DTYPES
from splitserve.common.rpc.channels import Access, grpc_server
from splitserve.common.rpc.status import Context
from splitserve.common.transfer.factory import open_transports
from splitserve.common.transfer.leases import Leases
from splitserve.common.transfer.service import TransferService
from splitserve.protos.v1.trainer_pb2 import ListRequest, ListResponse
from splitserve.protos.v1.trainer_pb2_grpc import TrainerServicer

_ALIGNMENT = 64
_DTYPE_NAMES = {dtype: name for name, dtype in reversed(DTYPES.items())}


@dataclass(frozen=True, slots=True)
class TensorShard:
    """A box out of a larger tensor."""

    values: Tensor
    start: Sequence[int]
    """Its first element's index in the whole tensor."""
    shape: Sequence[int]
    """Of the whole tensor."""


class WeightOffer:
    """Copies one trainer rank's tensors, and lets workers read the copy until it is closed.

    The tensors have a checkpoint's names. `host` is an address at which the workers reach this
    process. Give the `address` of every rank's offer to `/update_weights`, and to nobody else: it
    holds the secret that opens the offer.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor | TensorShard],
        host: str = "127.0.0.1",
        transport: str = "auto",
    ) -> None:
        if is_wildcard(host):
            raise StartupError(
                f"host cannot be {host}. Give an address that the workers can reach."
            )
        self._listing = ListResponse()
        self._storage = self._copy(tensors)
        started, self._closing = Future[str](), Future[None]()
        serve = self._serve(host, transport, started)
        self._thread = threading.Thread(target=asyncio.run, args=[serve], name="offer", daemon=True)
        self._thread.start()
        self.address = started.result()

    def close(self) -> None:
        """A worker that restarts reads the latest offers again, so keep those open."""
        if not self._closing.done():
            self._closing.set_result(None)
            self._thread.join()
            del self._storage

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _copy(self, tensors: Mapping[str, Tensor | TensorShard]) -> Storage:
        shards = {
            name: one
            if isinstance(one, TensorShard)
            else TensorShard(one, [0] * one.ndim, one.shape)
            for name, one in tensors.items()
        }
        sizes = (-(-one.values.nbytes // _ALIGNMENT) * _ALIGNMENT for one in shards.values())
        *offsets, total = itertools.accumulate(sizes, initial=0)
        storage = Storage.of_bytes(total)
        for (name, shard), offset in zip(shards.items(), offsets, strict=True):
            values = shard.values.detach()
            if values.dtype not in _DTYPE_NAMES or not values.ndim == len(shard.start) == len(
                shard.shape
            ):
                raise StartupError(
                    f"{name} cannot be offered as {values.dtype} {list(values.shape)}."
                )
            copy = storage.memory[offset : offset + values.nbytes]
            copy.view(values.dtype).view(values.shape).copy_(values)
            block = self._listing.blocks.add(name=name, shape=shard.shape, offset=offset)
            block.dtype, block.digest = (
                _DTYPE_NAMES[values.dtype],
                xxhash.xxh3_128_digest(copy.numpy().data),
            )
            for start, length in zip(shard.start, values.shape, strict=True):
                block.spans.add(start=start, stop=start + length)
        return storage

    async def _serve(self, host: str, transport: str, started: Future[str]) -> None:
        try:
            lease, leases, secret = self._listing.lease, Leases(), secrets.token_hex(16)
            lease.id, lease.owner_id = secrets.token_hex(16), f"trainer-{secrets.token_hex(6)}"
            leases.grant(lease.id)
            leases.covered(lease.id).other_bytes = Span(0, len(self._storage.memory))
            transports = open_transports(
                transport, lease.owner_id, self._storage, is_loopback(host)
            )
            shard = lease.shards.add()
            for one in transports:
                one.advertise(shard)
            services = [_Listing(self._listing), TransferService(self._storage, leases, transports)]
            access = Access(secret, "that is not the address of this offer")
            async with grpc_server(host, 0, services, access=access) as server:
                started.set_result(f"{secret}@{join_address(host, server.port)}")
                await asyncio.wrap_future(self._closing)
            for one in transports:
                one.withdraw()
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)


@dataclass(frozen=True)
class _Listing(TrainerServicer):
    _listing: ListResponse

    async def List(self, request: ListRequest, context: Context) -> ListResponse:
        return self._listing
