"""The reader's side of a lease: plans each announced range and reads it into its own blocks."""

import asyncio
import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from types import TracebackType
from typing import Self

from splitserve.common.cache.layout import KvLayout, Span, blocks_covering
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.errors import HandoffError
from splitserve.common.rpc.messages import layout_from_proto
from splitserve.common.transfer.planner import Placement, Plan, plan_reads
from splitserve.common.transfer.transport import Source, Transport

logger = logging.getLogger(__name__)

# A link slower than this counts as broken.
_SLOWEST_BYTES_PER_SECOND = 10e6


class Pull:
    """Reads run in the background, and each pins the blocks that it writes.

    So the blocks of a read that was given up stay in quarantine until it really is over, whatever
    has become of their request.
    """

    def __init__(
        self, loop: EngineLoop, transports: list[Transport], source: Source, blocks: list[int]
    ) -> None:
        """A transport that fails is removed from `transports`, unless it is the last."""
        self._transports = transports
        self.total_bytes = 0
        self.seconds = 0.0
        self._loop = loop
        self.source = source
        self._blocks = blocks
        self._layout = loop.engine.storage.layout
        self._source_layout = layout_from_proto(source.shard.layout)
        self._reads: list[asyncio.Task[None]] = []
        self._one_at_a_time = asyncio.Lock()
        _check_compatible(self._source_layout, self._layout)

    @property
    def transport(self) -> Transport:
        return next(t for t in self._transports if t.reaches(self.source.shard))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        for read in self._reads:
            read.cancel()

    def start(self, tokens: Span, source_blocks: list[int]) -> None:
        expected = blocks_covering(tokens, self._source_layout.block_size)
        if not tokens or len(source_blocks) != expected.stop - expected.start:
            raise HandoffError(f"the owner announced {len(source_blocks)} blocks for {tokens}")
        targets = self._blocks[blocks_covering(tokens, self._layout.block_size)]
        plan = plan_reads(
            Placement(self._source_layout, source_blocks), Placement(self._layout, targets), tokens
        )
        self.total_bytes += plan.total_bytes
        pin = ExitStack()
        pin.enter_context(self._loop.pinned(targets))
        read = asyncio.create_task(self._read(plan))
        read.add_done_callback(lambda _: pin.close())
        read.add_done_callback(_mark_error_as_seen)
        self._reads.append(read)

    async def finish(self, patience: float) -> None:
        timeout = patience + self.total_bytes / _SLOWEST_BYTES_PER_SECOND
        done, pending = await asyncio.wait(
            self._reads, timeout=timeout, return_when=asyncio.FIRST_EXCEPTION
        )
        for read in done:
            read.result()
        if pending:
            raise HandoffError(f"a {self.transport.name} read took over {timeout:.0f} s")

    async def _read(self, plan: Plan) -> None:
        # A stalled owner then holds one range in quarantine, and not the whole prompt.
        async with self._one_at_a_time:
            started = time.perf_counter()
            while not await self._try_read(self.transport, plan):
                pass
            self.seconds += time.perf_counter() - started

    async def _try_read(self, transport: Transport, plan: Plan) -> bool:
        try:
            await transport.read(self.source, plan)
        except HandoffError as error:
            if transport is self._transports[-1]:
                raise
            if transport in self._transports:
                self._transports.remove(transport)
                owner, fallback = self.source.lease.owner_id, self.transport.name
                logger.warning("Reading from %r over %s from now on: %s", owner, fallback, error)
            return False
        return True


def _check_compatible(source: KvLayout, target: KvLayout) -> None:
    if source.block_size < 1 or replace(source, block_size=target.block_size) != target:
        raise HandoffError(f"cannot read {source} into {target}. Give both workers one --dtype.")


def _mark_error_as_seen(read: asyncio.Task[None]) -> None:
    """Nobody awaits a read whose handoff has already failed for another reason."""
    if not read.cancelled():
        read.exception()
