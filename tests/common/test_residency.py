"""Which adapters a replica holds, and how the fleet agrees on their names."""

import asyncio
import random
from collections import Counter

import pytest

from splitserve.common.base.errors import InvalidRequestError, OverloadedError
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.checkpoint.adapter import Adapter
from splitserve.common.engine.residency import Residency
from splitserve.common.scheduler.request import EngineRequest
from splitserve.common.wire import catalog as catalogs
from splitserve.common.wire.catalog import Catalog
from splitserve.common.wire.namespace import adapter_to_proto
from splitserve.protos.v1.worker_pb2 import CatalogEntry

pytestmark = pytest.mark.anyio


def entry(name, adapter):
    return CatalogEntry(name=name, adapter=adapter_to_proto(adapter))


def request_for(name):
    return EngineRequest([1], None, CacheNamespace(adapter=Adapter(name.encode(), name)))


class Ranks:
    def __init__(self, slots, max_waiting=1000):
        self.contents, self.loads = {}, []
        self.residency = Residency(slots, max_waiting, self.load, lambda: asyncio.sleep(0))

    async def load(self, adapter, slot):
        self.contents[slot] = None
        await asyncio.sleep(0)
        if adapter.source == "bad":
            raise InvalidRequestError("model", "it is unfit")
        self.contents[slot] = adapter.source
        self.loads.append(adapter.source)

    async def use(self, name, turns=0):
        async with self.residency.holding(request_for(name)) as request:
            for _ in range(turns + 1):
                assert self.contents[request.adapter_slot] == name
                await asyncio.sleep(0)
        return name


async def test_the_least_recently_used_is_evicted():
    ranks = Ranks(2)
    for name in "abacab":
        await ranks.use(name)
    assert ranks.loads == list("abcb")


@pytest.mark.parametrize("seed", range(20))
async def test_every_request_keeps_its_adapter_whatever_fails_or_is_cancelled(seed):
    chance, tasks = random.Random(seed), []
    ranks = Ranks(chance.randint(1, 3))
    for _ in range(80):
        name = chance.choice([*"abcde", "bad"])
        tasks.append(asyncio.create_task(ranks.use(name, chance.randrange(20))))
        for _ in range(chance.randrange(4)):
            await asyncio.sleep(0)
        if chance.random() < 0.2:
            chance.choice(tasks).cancel()
    results = await asyncio.wait_for(asyncio.gather(*tasks, return_exceptions=True), 60)
    kinds = Counter(map(type, results))
    assert kinds.keys() <= {str, asyncio.CancelledError, InvalidRequestError}
    assert (kinds[str] > 30, ranks.residency.waiting) == (True, 0)


async def test_a_steady_load_on_the_resident_adapter_does_not_starve_another():
    ranks = Ranks(1)
    steady = [asyncio.create_task(ranks.use("a", 10))]
    other = asyncio.create_task(ranks.use("b"))
    for _ in range(40):
        steady.append(asyncio.create_task(ranks.use("a", 10)))
        await asyncio.sleep(0)
    assert other.done()
    await asyncio.gather(*steady)


async def test_the_wait_for_a_slot_is_bounded_and_needs_slots():
    ranks = Ranks(1, max_waiting=2)
    results = await asyncio.gather(*map(ranks.use, "abc"), return_exceptions=True)
    assert (results[:2], type(results[2])) == (["a", "b"], OverloadedError)
    with pytest.raises(InvalidRequestError, match="--max-loras"):
        await Ranks(0).use("a")


@pytest.mark.parametrize("seed", range(10))
def test_copies_of_the_catalog_agree_on_the_latest_changes(monkeypatch, seed):
    chance, copies, latest = random.Random(seed), [Catalog() for _ in range(4)], {}
    clock = iter(range(10, 10**6, 1000))
    monkeypatch.setattr(catalogs.time, "time_ns", lambda: next(clock))
    for number in range(60):
        name, adapter = chance.choice("abcdef"), Adapter(bytes([number]), "")
        latest[name] = chance.choice([adapter, None])
        chance.choice(copies).change(entry(name, latest[name]))
        chance.choice(copies).merge(chance.choice(copies).entries)
    for copy in copies * 2:
        copies[0].merge(copy.entries)
        copy.merge(copies[0].entries)
    assert len({copy.digest for copy in copies}) == 1
    assert copies[0].adapters == {name: adapter for name, adapter in latest.items() if adapter}


def test_a_change_wins_though_the_clock_is_behind_and_removals_are_bounded(monkeypatch):
    catalog = Catalog()
    catalog.change(entry("a", Adapter(b"1", "")))
    monkeypatch.setattr(catalogs.time, "time_ns", lambda: 0)
    monkeypatch.setattr(catalogs, "_MOST_REMOVALS", 2)
    for name in "abc":
        catalog.change(entry(name, None))
    assert (catalog.adapters, [one.name for one in catalog.entries]) == ({}, ["b", "c"])
