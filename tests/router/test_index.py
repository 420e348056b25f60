"""The index, and the events and snapshots that fill it."""

from functools import reduce
from operator import xor

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.common.cache.events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    KVEventBatch,
)
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.spec.retention import (
    FULL,
    RECURRENT,
    Retention,
    chunked_window,
    sliding_window,
)
from splitserve.router.routing.hashes import BlockHashes
from splitserve.router.routing.index import PrefixIndex
from splitserve.router.routing.mirror import CacheMirror
from splitserve.router.routing.types import Hit

PROMPTS = st.lists(st.integers(0, 1), min_size=1, max_size=14)
WINDOWS = [kind(size) for kind in (sliding_window, chunked_window) for size in (2, 4, 6, 7)]
RETENTIONS = st.sampled_from([RECURRENT, Retention("other"), *WINDOWS])
HASHES = st.lists(st.integers(0, 9) | st.just(2**64 - 1), max_size=4)
GROUPS = st.sampled_from([0, 1])
EVENTS = (
    st.builds(lambda h, group: BlockStored(h, None, [], 16, group_idx=group), HASHES, GROUPS)
    | st.builds(lambda h, group: BlockRemoved(h, group_idx=group), HASHES, GROUPS)
    | st.just(AllBlocksCleared())
)


def blocks_of(tokens, salt="", fingerprint=b"model"):
    return BlockHashes(tokens, CacheNamespace(fingerprint, salt))


def batch(*events):
    return msgspec.msgpack.encode(KVEventBatch(0.0, list(events)))


def synced_mirror():
    mirror = CacheMirror(PrefixIndex().open(16, [FULL, RECURRENT]))
    mirror.restore(0, ())
    return mirror


@settings(max_examples=200)
@given(st.data(), PROMPTS)
def test_a_look_up_equals_a_search_of_each_cache_as_workers_come_and_go(data, prompt):
    index, held = PrefixIndex(), {}
    for _ in range(data.draw(st.integers(1, 6))):
        if held and data.draw(st.booleans()):
            index.close(cache := data.draw(st.sampled_from(list(held))))
            del held[cache]
        retentions = [FULL, *data.draw(st.lists(RETENTIONS, max_size=2))]
        cache = index.open(data.draw(st.integers(1, 3)), retentions)
        known = [
            block
            for tokens in (prompt, data.draw(PROMPTS))
            for block in blocks_of([*tokens, 0]).reusable(cache.block_size)
        ]
        lost = [data.draw(st.sets(st.sampled_from(known or [0]), max_size=3)) for _ in retentions]
        cache.replace([known] * len(retentions))
        for group, hashes in zip(cache.groups, lost, strict=True):
            group.remove(hashes)
        held[cache] = [(r, set(known) - gone) for r, gone in zip(retentions, lost, strict=True)]

    def longest(groups, size):
        hashes = blocks_of(prompt).reusable(size)
        return size * max(
            n
            for n in range(len(hashes) + 1)
            if all(
                has.issuperset(hashes[r.needed(n * size).start // size : n]) for r, has in groups
            )
        )

    def search(cache):
        usable = longest(held[cache], cache.block_size)
        return Hit(usable, usable, longest(held[cache][:1], cache.block_size))

    assert index.look_up(blocks_of(prompt), list(held)) == list(map(search, held))
    for cache in held:
        index.close(cache)
    assert len(index) == 0


def test_a_hit_needs_the_same_salt_and_model_and_leaves_the_last_token():
    index, prompt = PrefixIndex(), list(range(32))
    cache = index.open(16, [FULL])
    cache.replace([blocks_of([*prompt, 0], "a").reusable(16)])
    asked = [blocks_of(prompt, "a"), blocks_of(prompt, "b"), blocks_of(prompt, "a", b"other")]
    assert [index.look_up(blocks, [cache])[0].usable for blocks in asked] == [16, 0, 0]


@settings(max_examples=200)
@given(st.lists(st.tuples(st.lists(EVENTS, max_size=3), st.sampled_from("-----lgrs")), max_size=12))
def test_a_mirror_equals_the_cache_or_knows_that_it_does_not(history):
    """Each batch arrives, is lost, garbled or repeated, or is overtaken by a snapshot."""
    mirror, truth, garbled = synced_mirror(), [set(), set()], 0
    for number, (events, fate) in enumerate(history):
        for event in events:
            if isinstance(event, AllBlocksCleared):
                truth = [set(), set()]
            elif isinstance(event, BlockStored):
                truth[event.group_idx] |= set(event.block_hashes)
            else:
                truth[event.group_idx] -= set(event.block_hashes)
        payload = batch(*events)
        if fate == "s":
            mirror.restore(number + 1, truth)
        if fate == "g":
            payload = payload[:-1]
            garbled += mirror.next_event == number and not mirror.needs_snapshot
        for _ in range({"l": 0, "r": 2}.get(fate, 1)):
            mirror.receive(number, [payload])

    mirror.expect(len(history))
    since_snapshot = "".join(fate for _, fate in history).rpartition("s")[2]
    assert mirror.needs_snapshot == bool({"l", "g"} & set(since_snapshot))
    assert mirror.malformed_events == garbled
    if not mirror.needs_snapshot:
        for group, hashes in zip(mirror.cache.groups, truth, strict=True):
            assert (set(group.hashes), group.checksum) == (hashes, reduce(xor, hashes, 0))


def test_a_gap_is_noticed_at_the_next_batch_and_counted():
    mirror = synced_mirror()
    mirror.receive(3, [batch(BlockStored([1], None, [], 16))])
    assert (mirror.needs_snapshot, mirror.dropped_events) == (True, 3)


def test_of_a_run_of_batches_those_that_a_snapshot_covers_are_skipped():
    mirror = synced_mirror()
    mirror.restore(2, ())
    mirror.receive(1, [batch(BlockStored([block], None, [], 16)) for block in (1, 2, 3)])
    assert (set(mirror.cache.groups[0].hashes), mirror.next_event) == ({2, 3}, 4)


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        b"\xc1",
        msgspec.msgpack.encode([0.0, [{"type": "Unheard"}]]),
        msgspec.msgpack.encode([0.0, [{"type": "BlockRemoved", "block_hashes": ["text"]}]]),
        b"\x94\x00\x90\x00" + b"\x91" * 100_000 + b"\x00",
    ],
    ids=["empty", "not msgpack", "kind", "hash", "deep"],
)
def test_a_malformed_batch_is_counted_and_calls_for_a_snapshot(payload):
    mirror = synced_mirror()
    mirror.receive(0, [payload])
    assert (mirror.malformed_events, mirror.next_event, mirror.needs_snapshot) == (1, 0, True)


@settings(max_examples=400)
@given(st.lists(EVENTS, min_size=1, max_size=3), st.data())
def test_any_damage_to_a_message_is_either_counted_or_applied(events, data):
    mirror, payload = synced_mirror(), bytearray(batch(*events))
    at = data.draw(st.integers(0, len(payload) - 1))
    payload[at : at + 1] = data.draw(st.binary(max_size=3))
    mirror.receive(0, [bytes(payload)])
    assert mirror.malformed_events + mirror.next_event == 1
