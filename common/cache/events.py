"""Changes to what a replica has cached, in vLLM's format, which Dynamo and llm-d read too.

In msgpack a batch is an array, and each event is a map with its kind under "type". An event
names its cache group. A snapshot of recurrent state goes by the block that it ends.
"""

from collections.abc import Callable

import msgspec

from splitserve.common.cache.keys import event_hash, is_public

_MEDIUM = "GPU"  # what readers call an engine's own pool, on any device


class _Event(msgspec.Struct, tag=True, gc=False):
    pass


class BlockStored(_Event):
    block_hashes: list[int]
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None = None
    medium: str | None = _MEDIUM
    lora_name: str | None = None
    extra_keys: list[list[str] | None] | None = None
    group_idx: int | None = 0
    kv_cache_spec_kind: str | None = None


class BlockRemoved(_Event):
    block_hashes: list[int]
    medium: str | None = _MEDIUM
    group_idx: int | None = 0


class AllBlocksCleared(_Event):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared


class KVEventBatch(msgspec.Struct, array_like=True, gc=False):
    timestamp: float
    events: list[Event]
    dp_rank: int | None = None


def is_salted(event: Event) -> bool:
    return isinstance(event, BlockStored) and event.extra_keys is not None


def hashes_only(event: Event) -> Event:
    """Without tokens or salt. Our routers need neither, as they hash prompts as workers do."""
    if not isinstance(event, BlockStored):
        return event
    return msgspec.structs.replace(event, token_ids=[], extra_keys=None)


class KVEventJournal:
    """Collects events, merging neighbours. It records nothing until somebody listens."""

    def __init__(self, block_size: int, kinds: list[str]) -> None:
        """`kinds` has that of each group."""
        self.on_news: Callable[[], object] | None = None
        self.block_size = block_size
        self._kinds = kinds
        self._events: list[Event] = []

    def take(self) -> list[Event]:
        events, self._events = self._events, []
        return events

    def stored(
        self, group: int, keys: list[bytes], tokens: list[int], index: int, salt: str
    ) -> None:
        """Block `index` of a sequence with those keys and tokens, and that cache salt."""
        if self.on_news is None:
            return
        size, last = self.block_size, self._last(group)
        parent = event_hash(keys[index - 1]) if index else None
        if not (
            isinstance(last, BlockStored)
            and last.block_hashes[-1] == parent
            and (last.extra_keys is None) == (not salt)
        ):
            last = BlockStored(
                [], parent, [], size, group_idx=group, kv_cache_spec_kind=self._kinds[group]
            )
            last.extra_keys = [] if salt else None
            self._add(last)
        last.block_hashes.append(event_hash(keys[index]))
        if last.extra_keys is not None:  # the first block has the salt, and the rest inherit it
            last.extra_keys.append(None if index else [salt])
        last.token_ids += tokens[index * size : (index + 1) * size]

    def removed(self, group: int, key: bytes) -> None:
        if self.on_news is None or not is_public(key):
            return
        if not isinstance(last := self._last(group), BlockRemoved):
            self._add(last := BlockRemoved([], group_idx=group))
        last.block_hashes.append(event_hash(key))

    def cleared(self) -> None:
        self._add(AllBlocksCleared())

    def _last(self, group: int) -> Event | None:
        last = self._events[-1] if self._events else None
        return last if getattr(last, "group_idx", None) == group else None

    def _add(self, event: Event) -> None:
        if self.on_news is not None:
            self._events.append(event)
            if len(self._events) == 1:
                self.on_news()
