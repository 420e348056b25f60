"""`splitserve bench transfer`: resharding reads against one raw NIXL read of the same size.

One process holds the owner's ranks and this one the reader's. Each rank has its own memory, NIXL
agent and thread, and reads with the planner and the reader that a worker uses.
"""

import logging
import multiprocessing
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection

import numpy as np
import torch

from splitserve.bench.settings import LLAMA_8B, TransferSettings
from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import available_cores, share_cores
from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import together
from splitserve.common.cache.layout import CacheLayout, blocks_for, cache_layout
from splitserve.common.cache.pool import BlockPool
from splitserve.common.cache.storage import Storage
from splitserve.common.rpc.channels import connect
from splitserve.common.spec.registry import read_spec
from splitserve.common.spec.topology import Topology
from splitserve.common.transfer.nixl_transport import NixlTransport
from splitserve.common.transfer.pairing import BlockMapping
from splitserve.common.transfer.peers import Peer
from splitserve.common.transfer.planner import Ranges
from splitserve.common.transfer.reader import Reader
from splitserve.common.transfer.transport import Source
from splitserve.common.wire.messages import layout_to_proto
from splitserve.figures import spread, table
from splitserve.kernels.backends import load_ops
from splitserve.protos.v1.transfer_pb2 import Lease, Pool, Shard

logger = logging.getLogger(__name__)

_POOL_PROMPTS = 2  # a pool holds this many prompts
_START_SECONDS = 300


@dataclass(frozen=True, slots=True)
class _Side:
    tp: int = 1
    pp: int = 1
    block_size: int = 16
    dtype: str = "bfloat16"

    def layouts(self) -> list[CacheLayout]:
        spec, ranks = read_spec(LLAMA_8B), Topology(self.tp, self.pp).partitions
        return [cache_layout(spec, rank, self.block_size, self.dtype) for rank in ranks]


_CASES = {
    "Equal layouts": (_Side(), _Side()),
    "TP 2→1": (_Side(tp=2), _Side()),
    "TP 1→2": (_Side(), _Side(tp=2)),
    "PP 2→1": (_Side(pp=2), _Side()),
    "Blocks 16→64": (_Side(), _Side(block_size=64)),
    "bfloat16→fp8": (_Side(), _Side(dtype="fp8_e4m3")),
}


class _Ranks:
    def __init__(self, name: str, side: _Side, tokens: int) -> None:
        blocks = _POOL_PROMPTS * blocks_for(tokens, side.block_size)
        self.storages = [Storage(layout, [blocks]) for layout in side.layouts()]
        self.transports = []
        self.lease = Lease(owner_id=f"{name} {side}")
        for rank, storage in enumerate(self.storages):
            _fill(storage)
            transport = NixlTransport(f"{self.lease.owner_id}/{rank}", storage, loopback_only=True)
            pool = Pool(layout=layout_to_proto(storage.pools["kv"].layout))
            transport.advertise(shard := Shard(pools={"kv": pool}))
            self.transports.append(transport)
            self.lease.shards.append(shard)


class _Readers(_Ranks):
    def __init__(self, side: _Side, tokens: int) -> None:
        super().__init__("reader", side, tokens)
        threads = share_cores(available_cores(), [1] * len(self.storages))  # as a worker does
        self.readers = [
            Reader(rank, storage, load_ops("auto", threads[rank]), verify=False)
            for rank, storage in enumerate(self.storages)
        ]

    async def read(self, lease: Lease, mapping: BlockMapping) -> tuple[float, float, int]:
        """The seconds in all, the seconds of those spent planning, and the descriptors."""
        peers = [Peer("127.0.0.1:0", [transport], _START_SECONDS) for transport in self.transports]
        started = time.perf_counter()
        await together(
            r.read(p, lease, [mapping]) for r, p in zip(self.readers, peers, strict=True)
        )
        read = time.perf_counter()
        plans = [reader.plan(lease, mapping) for reader in self.readers]
        planned = time.perf_counter()
        reads = [one for plan in plans for round_ in plan for one in round_.reads]
        return read - started, planned - read, sum(len(one.ranges.lengths) for one in reads)

    async def read_raw(self, lease: Lease, size: int) -> float:
        source = Source(connect("127.0.0.1:0"), lease, 0)
        started = time.perf_counter()
        await self.transports[0].read(source, Ranges(*np.array([[0], [0], [size]])))
        return time.perf_counter() - started


async def measure_transfers(settings: TransferSettings) -> None:
    tokens, rng = settings.tokens, random.Random(0)
    size = blocks_for(tokens, _Side().block_size) * _Side().layouts()[0][0].block_bytes
    readers = {side: _Readers(side, tokens) for side in {target for _, target in _CASES.values()}}
    results: dict[str, list[tuple[float, ...]]] = {name: [] for name in _CASES}
    with _owners({source for source, _ in _CASES.values()}, tokens) as leases:
        for round_number in range(settings.rounds + 1):
            logger.info("Round %d of %d", round_number, settings.rounds)
            for name, (source, target) in _CASES.items():
                origins, ends = (
                    _scattered_blocks(blocks_for(tokens, side.block_size), rng)
                    for side in (source, target)
                )
                mapping = BlockMapping("kv", Span(0, tokens), origins, ends)
                raw = await readers[_Side()].read_raw(leases[_Side()], size)
                seconds, planning, descriptors = await readers[target].read(leases[source], mapping)
                if round_number:  # the first makes the connections
                    figures = size / seconds / 1e9, raw / seconds, planning / seconds, descriptors
                    results[name].append(figures)

    print(
        f"\n{tokens} tokens of an 8B model's cache, {size / 2**20:.0f} MiB: "
        f"median (range) of {settings.rounds} rounds.\n"
    )
    rows = [
        [name, *map(spread, zip(*rounds, strict=True), [".1f", ".0%", ".2%", ".0f"])]
        for name, rounds in results.items()
    ]
    print(table(["Handoff", "GB/s", "Of a raw read", "Planning", "Descriptors"], rows))


def _fill(storage: Storage) -> None:
    """So that no first touch of a page is timed, and conversions meet values of a usual size."""
    values = torch.randn(2048).bfloat16()
    pool = storage.memory[: storage.staging_offsets[0]]
    pool.view(torch.bfloat16).view(-1, len(values))[:] = values


def _scattered_blocks(count: int, rng: random.Random) -> list[int]:
    """What a pool gives a prompt after many requests have grown side by side and ended."""
    pool = BlockPool(_POOL_PROMPTS * count)
    requests: list[list[int]] = [[] for _ in range(32)]
    for _ in range(20 * pool.total):
        request = rng.choice(requests)
        if pool.available():
            request += pool.allocate(1)
        else:
            pool.release(request)
            request.clear()
    while pool.available() < count:
        pool.release(requests.pop())
    return pool.allocate(count)


@contextmanager
def _owners(sides: set[_Side], tokens: int) -> Iterator[dict[_Side, Lease]]:
    ours, theirs = multiprocessing.Pipe()
    spawn = multiprocessing.get_context("spawn")
    process = spawn.Process(target=_own, args=[list(sides), tokens, theirs])
    process.start()
    theirs.close()
    try:
        leases = {}
        for side in sides:
            if not ours.poll(_START_SECONDS):
                raise EOFError
            leases[side] = Lease.FromString(ours.recv_bytes())
        yield leases
    except EOFError:
        raise StartupError("the owner's process did not start. Lower --tokens.") from None
    finally:
        process.kill()


def _own(sides: list[_Side], tokens: int, connection: Connection) -> None:
    owners = [_Ranks("owner", side, tokens) for side in sides]
    for owner in owners:
        connection.send_bytes(owner.lease.SerializeToString())
    connection.poll(None)  # until the benchmark's process has gone
