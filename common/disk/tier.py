"""When a replica reads a prefix from the disk, and when it writes one there.

It writes behind its requests, from its own prefix cache, so a prefix survives even a kill. Whatever
goes wrong with the disk, the tokens are merely computed.
"""

import asyncio
import contextlib
import hashlib
import logging
import math
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

from splitserve.common.base.errors import HandoffError
from splitserve.common.base.images import digests_by_position
from splitserve.common.base.spans import Span
from splitserve.common.base.tasks import together
from splitserve.common.cache.extent import Extent
from splitserve.common.cache.keys import extend_keys
from splitserve.common.cache.layout import blocks_covering
from splitserve.common.disk.folder import Contents, Folder
from splitserve.common.disk.names import SEGMENT_TOKENS, CacheFile, Listing, Prefix
from splitserve.common.disk.pages import (
    CORRUPT,
    TOO_SLOW,
    FileMapping,
    pools_in,
    problem_of,
    size_of,
    whole_layout,
)
from splitserve.common.engine.inbound import Inbound
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.scheduler.request import EngineRequest
from splitserve.common.telemetry.rates import Rate
from splitserve.common.telemetry.scope import span
from splitserve.common.transfer.selector import seconds_allowed
from splitserve.protos.v1.worker_pb2 import DiskCache

logger = logging.getLogger(__name__)

T = TypeVar("T")

_QUEUED_PREFIXES = 256  # beyond these, the disk cannot keep up, and they are not written
_SCAN_SECONDS, _SCAN_SHARE = 1, 0.01  # at least so long apart, and at most so much of the time
_UNSEEN_SHARE = 0.01  # of the room. After writing so much, it scans in any case
_REST_SECONDS = 30  # for which a disk that was slow is avoided
_LEAST_PATIENCE_SECONDS = 1


class DiskRanks(Protocol):
    """All the ranks of a replica. `DiskPages` has each one's part."""

    is_suspended: bool

    async def read_files(self, mappings: list[FileMapping]) -> dict[str, str]: ...
    async def capture_file(self, mapping: FileMapping) -> None: ...
    async def write_file(self, unfinished: str) -> str: ...


class DiskTier:
    def __init__(
        self,
        folder: Folder,
        contents: Contents,
        most_bytes: int,
        loop: EngineLoop,
        ranks: DiskRanks,
        timeout: float,
    ) -> None:
        self._folder = folder
        self._most_bytes = most_bytes
        self._loop = loop
        self._ranks = ranks
        self._timeout = timeout
        self._whole = whole_layout(loop.info.layouts)
        self._retentions = [group.retention for group in loop.info.layouts[0]]
        # Kernels whose sums depend on TP promise no bits anyway.
        numerics = re.sub(r"/tp\d+", "", loop.info.numerics)
        shapes = [
            (n, len(p.heads), len(p.layers), p.page_bytes)
            for g in self._whole
            for n, p in g.items()
        ]
        self._kind = hashlib.sha256(f"{numerics} {shapes}".encode()).hexdigest()[:16]
        self.listing = Listing(self._kind)
        self._report = DiskCache(segment_tokens=SEGMENT_TOKENS)
        self._doomed: set[str] = set()
        self._recent: dict[str, int] = {}  # since the latest scan began
        self._take(contents)
        self._queue = asyncio.Queue[tuple[EngineRequest, list[int]]](_QUEUED_PREFIXES)
        self._job: tuple[EngineRequest, list[int]] | None = None
        self._thread = ThreadPoolExecutor(1, "disk")
        self._rate, self._measured_at = Rate(), 0.0
        self._quiet_until = 0.0

    @property
    def is_writing(self) -> bool:
        return self._job is not None or not self._queue.empty()

    def report(self) -> DiskCache:
        self._report.used_bytes = self.listing.total_bytes
        self._report.read_bytes_per_second = self._speed()
        return self._report

    def find(self, request: EngineRequest, tokens: list[int], start: int) -> list[CacheFile]:
        """The files that take a sequence on from `start`, if reading them beats computing."""
        files = self._prefix(request, tokens).longest(self.listing)
        if not (files := [file for file in files if file.stop > start]):
            return []
        speed = self._speed() or math.inf
        return files if self._size(*files) / speed < self._computing(files[-1].stop - start) else []

    def keep(self, request: EngineRequest, tokens: list[int]) -> None:
        """As much of those tokens' start as the cache will still have."""
        if len(tokens) > SEGMENT_TOKENS and not self._queue.full():
            # Only what names the blocks, and not the images' files.
            images = tuple(replace(image, data=b"") for image in request.images)
            self._queue.put_nowait(
                (EngineRequest([], None, request.namespace, images=images), tokens)
            )

    def clear(self) -> None:
        self._doomed.update(own := self.listing.own())
        self.listing.remove(own)
        while not self._queue.empty():
            self._queue.get_nowait()

    async def fill(self, inbound: Inbound, files: list[CacheFile]) -> None:
        """Completes it, or abandons it."""
        tokens, started = Span(inbound.start, files[-1].stop), time.monotonic()
        patience = min(
            self._computing(len(tokens)), seconds_allowed(self._timeout, self._size(*files))
        )
        try:
            with span("transfer.disk") as reading:
                reading.set({"splitserve.tokens": len(tokens)})
                async with asyncio.timeout(max(patience, _LEAST_PATIENCE_SECONDS)):
                    await self._read(inbound, tokens, files)
        except (HandoffError, TimeoutError) as error:
            self._note_failure("read", str(error) or TOO_SLOW)
            inbound.abandon()
            if isinstance(error, TimeoutError):
                self._rate = Rate()
                self._measure(1, started)
        else:
            inbound.complete(tokens.stop, exact=True)
            self._report.read_tokens += len(tokens)
            self._measure(self._size(*files), started)

    async def run(self) -> None:
        await together([self._keep_writing(), self._keep_scanning()])

    async def _keep_writing(self) -> None:
        while True:
            self._job = None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_SCAN_SECONDS):
                    self._job = await self._queue.get()
            try:
                await self._make_room(0)
                if self._job is not None:
                    await self._store(*self._job)
            except OSError as error:  # which a timeout is too
                self._note_failure("write", problem_of(error))

    async def _keep_scanning(self) -> None:
        """For what other workers have written and evicted. A scan that hangs holds up nothing."""
        scanner, seconds = ThreadPoolExecutor(1, "disk-scan"), 0.0
        while True:
            rested_at, written = (
                time.monotonic() + seconds / _SCAN_SHARE,
                self._report.written_bytes,
            )
            await asyncio.sleep(_SCAN_SECONDS)
            # The others are likely to write as fast as this one.
            most = written + self._most_bytes * _UNSEEN_SHARE
            while time.monotonic() < rested_at and self._report.written_bytes < most:  # noqa: ASYNC110
                await asyncio.sleep(_SCAN_SECONDS)
            started, self._recent = time.monotonic(), {}
            try:
                self._take(await asyncio.wrap_future(scanner.submit(self._folder.scan)))
            except OSError as error:
                self._note_failure("list", problem_of(error))
            seconds = time.monotonic() - started

    async def _read(self, inbound: Inbound, tokens: Span, files: list[CacheFile]) -> None:
        others = zip(self._retentions[1:], files[-1].spans[1:], strict=True)
        offered = [Extent(tokens), *(Extent(s & tokens if r.paged else s) for r, s in others)]
        size = self._loop.info.config.block_size
        with inbound.reserve(tokens, tokens.stop, offered) as (first, *rest):
            mappings = []
            for file in files:
                part = file.spans[0] & tokens
                extents = [Extent(part, first.cut(part, size)), *rest][: len(file.spans)]
                mappings.append(FileMapping(file, extents))
            problems = await self._ranks.read_files(mappings)
        if TOO_SLOW in problems.values():
            raise TimeoutError
        self.listing.remove(problems)
        self._doomed.update(name for name, problem in problems.items() if problem == CORRUPT)
        if problems:
            raise HandoffError(": ".join(min(problems.items())))

    async def _store(self, request: EngineRequest, tokens: list[int]) -> None:
        """From the end, which is then the first to be evicted, both from memory and here."""
        prefix, stop = self._prefix(request, tokens), len(tokens)
        if self._ranks.is_suspended:
            return
        if self._retentions[1:]:
            with self._loop.lend(replace(request, prompt=tokens)) as loan:
                if loan is None or (stop := loan.stop) < SEGMENT_TOKENS:
                    return
                if is_new := (end := prefix.end(stop)).name not in self.listing:
                    await self._ranks.capture_file(FileMapping(end, loan.extents))
            await (self._write(end) if is_new else self._touch(end))
        keys, size = list[bytes](), self._loop.info.config.block_size
        extend_keys(keys, tokens, size, request.namespace.root, digests_by_position(request.images))
        for file in reversed(prefix.segments(stop)):
            part = blocks_covering(file.spans[0], size)
            if await self._touch(file) or part.stop > len(keys) or self._ranks.is_suspended:
                continue
            with self._loop.holding(keys[part]) as blocks:
                if blocks is None:
                    continue
                await self._ranks.capture_file(FileMapping(file, [Extent(file.spans[0], blocks)]))
            await self._write(file)

    async def _touch(self, file: CacheFile) -> bool:
        if is_there := await self._on_disk(partial(self._folder.touch, file.name)):
            self._list(file)
        return is_there

    async def _write(self, file: CacheFile) -> None:
        """What the ranks have captured."""
        if (size := self._size(file)) > self._most_bytes:
            return
        # A disk that others have filled would otherwise keep the oldest files for good.
        await self._make_room(size, 2 * size - await self._on_disk(self._folder.free_bytes))
        self._doomed.add(unfinished := await self._on_disk(self._folder.begin))
        async with asyncio.timeout(seconds_allowed(self._timeout, size)):
            if problem := await self._ranks.write_file(unfinished):
                raise OSError(problem)
        await self._on_disk(partial(self._folder.finish, unfinished, file.name))
        self._doomed -= {unfinished, file.name}
        self._list(file)
        self._report.written_bytes += size

    async def _make_room(self, size: int, least: int = 0) -> None:
        excess = self.listing.total_bytes + size - self._most_bytes
        self._doomed.update(self.listing.oldest(max(excess, least)))
        if names := set(self._doomed):
            self.listing.remove(names)
            self._recent = {name: n for name, n in self._recent.items() if name not in names}
            await self._on_disk(partial(self._folder.remove, names))
            self._doomed -= names

    async def _on_disk(self, work: Callable[[], T]) -> T:
        async with asyncio.timeout(self._timeout):
            return await asyncio.wrap_future(self._thread.submit(work))

    def _prefix(self, request: EngineRequest, tokens: list[int]) -> Prefix:
        return Prefix(self._kind, self._retentions, request, tokens)

    def _take(self, contents: Contents) -> None:
        self._report.id = f"{contents.id}-{self._kind}"
        # The scan may have passed a file before it was written, used or doomed.
        earlier = {name: size for name, size in contents.sizes.items() if name not in self._recent}
        self.listing.replace(earlier | self._recent)
        self.listing.remove(self._doomed)

    def _list(self, file: CacheFile) -> None:
        self._recent[file.name] = size = self._size(file)
        self.listing.add(file.name, size)

    def _size(self, *files: CacheFile) -> int:
        return sum(size_of(pools_in(file, self._whole)) for file in files)

    def _computing(self, tokens: int) -> float:
        """In seconds. A worker that has computed nothing yet does not know."""
        speed = self._loop.prefill_rate.per_second
        return tokens / speed if speed else math.inf

    def _speed(self) -> float:
        """It is forgotten in time, or a disk that was slow once would never be tried again."""
        if time.monotonic() > self._measured_at + _REST_SECONDS:
            self._rate = Rate()
        return self._rate.per_second

    def _measure(self, size: int, started: float) -> None:
        self._measured_at = time.monotonic()
        self._rate.add(size, self._measured_at - started)

    def _note_failure(self, action: str, problem: str) -> None:
        self._report.failures += 1
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _REST_SECONDS
            logger.warning("Cannot %s the disk cache: %s", action, problem)
