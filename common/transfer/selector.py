"""Chooses the transport for each read from an owner, as the faster ones fail and recover."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.spans import Span
from splitserve.common.transfer.planner import Ranges
from splitserve.common.transfer.transport import PROBE_BYTES, Source, Transport
from splitserve.protos.v1.transfer_pb2 import Lease

logger = logging.getLogger(__name__)

# A link slower than this counts as broken.
_SLOWEST_BYTES_PER_SECOND = 10e6
_STAGED_READS = 2  # so that a transport has the next at hand when it ends one
_FIRST_BACKOFF_SECONDS = 1
_LONGEST_BACKOFF_SECONDS = 300


def seconds_allowed(timeout: float, size: int) -> float:
    """For reading that many bytes."""
    return timeout + size / _SLOWEST_BYTES_PER_SECOND


@dataclass(slots=True)
class _Health:
    """Of one transport to one owner."""

    overdue_reads: int = 0
    backoff: float = 0  # only a real read in good time resets it, as a probe is small
    retry_at: float | None = None  # while it is set aside
    probe: asyncio.Task[None] | None = None

    @property
    def is_usable(self) -> bool:
        return self.retry_at is None and not self.overdue_reads

    @property
    def needs_probe(self) -> bool:
        is_busy = self.overdue_reads or (self.probe is not None and not self.probe.done())
        return self.retry_at is not None and self.retry_at <= time.monotonic() and not is_busy

    def back_off(self) -> None:
        self.backoff = min(max(2 * self.backoff, _FIRST_BACKOFF_SECONDS), _LONGEST_BACKOFF_SECONDS)
        self.retry_at = time.monotonic() + self.backoff


class TransportSelector:
    """How to read from one start of one replica.

    The last transport works wherever the services can talk. Another is set aside once it has
    failed or stalled and the last has then worked, which shows that the owner is not to blame.
    It is used again when a probe works. No request waits for a probe, and a probe pins no block.
    """

    def __init__(self, name: str, transports: list[Transport], timeout: float) -> None:
        self.name = name
        self._staging_turns = {
            transport: asyncio.Semaphore(_STAGED_READS) for transport in transports
        }
        *preferred, self._fallback = transports
        self._health = {transport: _Health() for transport in preferred}
        self._timeout = timeout

    def transport_for(self, lease: Lease) -> Transport:
        usable = (transport for transport, health in self._health.items() if health.is_usable)
        return next((t for t in usable if all(map(t.reaches, lease.shards))), self._fallback)

    def or_fallback(self, chosen: Transport) -> Transport:
        """Reads that began on one transport may fall back, but never move to a faster one."""
        health = self._health.get(chosen)
        return chosen if health and health.is_usable else self._fallback

    def staging_turn(self, chosen: Transport) -> asyncio.Semaphore:
        """A turn for each buffer being read into, so that a stall cannot hold all of them."""
        return self._staging_turns[self.or_fallback(chosen)]

    async def read(self, chosen: Transport, source: Source, ranges: Ranges) -> None:
        transport, problems = self.or_fallback(chosen), {}
        if transport is not self._fallback:
            try:
                with self._watching(self._health[transport], ranges):
                    await transport.read(source, ranges)
                return
            except HandoffError as error:
                problems[transport] = str(error)
                transport.forget(self.name)
        self._start_probes(source, ranges)
        await self._fallback.read(source, ranges)
        for other, health in self._health.items():
            if health.retry_at is None and (other in problems or health.overdue_reads):
                health.back_off()
                logger.warning(
                    "Reading from %r over %s until %s works again: %s",
                    self.name,
                    self.transport_for(source.lease).name,
                    other.name,
                    problems.get(other, "a read has stalled"),
                )

    def forget(self) -> None:
        for transport, health in self._health.items():
            if health.probe is not None:
                health.probe.cancel()
            transport.forget(self.name)
        self._fallback.forget(self.name)

    def _start_probes(self, source: Source, ranges: Ranges) -> None:
        """Beside a real read, whose lease names bytes that may be read."""
        for transport, health in self._health.items():
            if health.needs_probe and ranges.total_bytes:
                longest = ranges.lengths.argmax()
                start, length = int(ranges.source[longest]), int(ranges.lengths[longest])
                health.back_off()
                span = Span(start, start + min(length, PROBE_BYTES))
                health.probe = asyncio.create_task(self._probe(transport, source, span))

    async def _probe(self, transport: Transport, source: Source, span: Span) -> None:
        try:
            await transport.probe(source, span)
        except HandoffError as error:
            logger.debug("%s does not work yet with %r: %s", transport.name, self.name, error)
            transport.forget(self.name)
        else:
            self._health[transport].retry_at = None
            logger.info("Reading from %r over %s again", self.name, transport.name)

    @contextmanager
    def _watching(self, health: _Health, ranges: Ranges) -> Iterator[None]:
        is_overdue = False

        def mark() -> None:
            nonlocal is_overdue
            is_overdue = True
            health.overdue_reads += 1

        seconds = seconds_allowed(self._timeout, ranges.total_bytes)
        timer = asyncio.get_running_loop().call_later(seconds, mark)
        try:
            yield
            if health.is_usable:
                health.backoff = 0
        finally:
            timer.cancel()
            health.overdue_reads -= is_overdue
