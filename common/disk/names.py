"""Which files hold a prefix. A name stands for the contents, as a block's key does.

A *segment* has so many tokens of group 0. A model with other groups also needs an *end*, which has
the tokens after the last segment, and whatever those groups need to go on from there.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from splitserve.common.base.images import digests_by_position
from splitserve.common.base.spans import Span
from splitserve.common.cache.events import KVEventJournal
from splitserve.common.cache.keys import extend_keys, tail_key
from splitserve.common.scheduler.request import EngineRequest
from splitserve.common.spec.retention import Retention

SEGMENT_TOKENS = 256  # whatever the workers' block sizes
_NAME = re.compile(r"(\w{16})-([0-9a-f]{64})(?:-(\d{1,3})-[0-9a-f]{32})?")


class CacheFile(NamedTuple):
    name: str
    spans: list[Span]  # what it has of each group, from the first. A state is one position

    @property
    def stop(self) -> int:
        return self.spans[0].stop


class Prefix:
    """Of one sequence. `kind` stands for all that makes two workers' pages interchangeable."""

    def __init__(
        self, kind: str, retentions: Sequence[Retention], request: EngineRequest, tokens: list[int]
    ) -> None:
        self.keys: list[bytes] = []
        self._kind = kind
        self._others = retentions[1:]
        self._tokens = tokens[:-1]  # the last is always computed
        self._images = digests_by_position(request.images)
        extend_keys(self.keys, self._tokens, SEGMENT_TOKENS, request.namespace.root, self._images)

    def segments(self, stop: int) -> list[CacheFile]:
        return [
            CacheFile(f"{self._kind}-{key.hex()}", [Span(index, index + 1) * SEGMENT_TOKENS])
            for index, key in enumerate(self.keys[: stop // SEGMENT_TOKENS])
        ]

    def end(self, stop: int) -> CacheFile:
        count, rest = divmod(stop, SEGMENT_TOKENS)
        parent, tail = self.keys[count - 1], Span(stop - rest, stop)
        key = tail_key(parent, self._tokens[tail.start : stop], tail.start, self._images)
        others = [r.needed(stop) if r.paged else Span(0, 1) for r in self._others]
        return CacheFile(f"{self._kind}-{parent.hex()}-{rest}-{key[-16:].hex()}", [tail, *others])

    def longest(self, listing: "Listing") -> list[CacheFile]:
        """The files of its longest start that a sequence could go on from."""
        files = self.segments(len(self._tokens))
        count = next((n for n, file in enumerate(files) if file.name not in listing), len(files))
        while self._others and count:
            for rest in sorted(listing.ends_after(self.keys[count - 1]), reverse=True):
                stop = count * SEGMENT_TOKENS + rest
                if stop <= len(self._tokens) and (end := self.end(stop)).name in listing:
                    return [*files[:count], end]
            count -= 1
        return files[:count]


class Listing:
    """A worker's view of the folder, so that a request never waits for it to answer."""

    def __init__(self, kind: str) -> None:
        self.journal = KVEventJournal(SEGMENT_TOKENS, ["segment", "end"])
        self.total_bytes = 0
        self._kind = kind
        self._sizes: dict[str, int] = {}  # least recently used first
        self._ends: dict[bytes, dict[str, int]] = {}  # the lengths of their tails, by segment

    def __contains__(self, name: str) -> bool:
        return name in self._sizes

    def ends_after(self, key: bytes) -> set[int]:
        return set(self._ends.get(key, {}).values())

    def own(self) -> list[str]:
        return [name for name in self._sizes if name.startswith(self._kind)]

    def cached_keys(self) -> list[list[bytes]]:
        """By group, as in the events."""
        parts = filter(None, map(self._parse, self._sizes))
        return [[key for key, rest in parts if rest is None], list(self._ends)]

    def oldest(self, size: int) -> Iterator[str]:
        """Enough to free that many bytes."""
        for name, own in self._sizes.items():
            if size <= 0:
                return
            size -= own
            yield name

    def replace(self, sizes: dict[str, int]) -> None:
        self.remove(self._sizes.keys() - sizes)
        for name in sizes.keys() - self._sizes:
            self.add(name, 0)
        self._sizes, self.total_bytes = sizes, sum(sizes.values())

    def add(self, name: str, size: int) -> None:
        """Or marks it as just used."""
        if name not in self._sizes and (parts := self._parse(name)):
            key, rest = parts
            if rest is None or key not in self._ends:
                self.journal.stored(int(rest is not None), [key], [], 0, "")
            if rest is not None:
                self._ends.setdefault(key, {})[name] = rest
        self.total_bytes += size - self._sizes.pop(name, 0)
        self._sizes[name] = size

    def remove(self, names: Iterable[str]) -> None:
        for name in [name for name in names if name in self._sizes]:
            self.total_bytes -= self._sizes.pop(name)
            if parts := self._parse(name):
                key, rest = parts
                if rest is not None:
                    del self._ends[key][name]
                    if self._ends[key]:
                        continue
                    del self._ends[key]
                self.journal.removed(int(rest is not None), key)

    def _parse(self, name: str) -> tuple[bytes, int | None] | None:
        if (match := _NAME.fullmatch(name)) is None or match[1] != self._kind:
            return None
        return bytes.fromhex(match[2]), int(match[3]) if match[3] else None
