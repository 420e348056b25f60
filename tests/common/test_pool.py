from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from splitserve.common.cache.keys import extend_keys
from splitserve.common.cache.pool import BlockPool

KEYS = [bytes([n]) for n in range(6)]


class PoolMachine(RuleBasedStateMachine):
    @initialize(host_total=st.sampled_from([0, 1, 3]))
    def begin(self, host_total):
        self.findable, self.holdings, self.contents, self.on_host = set(), [], {}, {}
        self.pool = BlockPool(5, self.findable.remove, host_total)

    def make_copies(self):
        while self.pool.copies:
            _, direction, source, target = self.pool.copies.pop(0)
            sources = self.on_host if direction == "from_host" else self.contents
            (self.on_host if direction == "to_host" else self.contents)[target] = sources[source]

    @rule(count=st.integers(1, 4))
    def allocate(self, count):
        if count <= self.pool.available():
            blocks = self.pool.allocate(count)
            self.make_copies()
            assert len(set(blocks) - self.holders().keys()) == count
            self.holdings.append(blocks)
            self.contents |= dict.fromkeys(blocks)

    @precondition(lambda self: self.holders())
    @rule(data=st.data(), key=st.sampled_from(KEYS))
    def fill(self, data, key):
        block = data.draw(st.sampled_from(sorted(self.holders())))
        if self.contents[block] is None:
            self.contents[block] = key
            assert self.pool.publish(block, key) == (key not in self.findable)
            self.findable.add(key)

    @rule(keys=st.lists(st.sampled_from(KEYS), unique=True))
    def share(self, keys):
        keys = [key for key in keys if key in self.pool]
        if (left := self.pool.available(claiming=keys)) >= 0:
            self.holdings.append(blocks := self.pool.claim(keys))
            self.make_copies()
            assert [self.contents[block] for block in blocks] == keys
            assert self.pool.available() == left

    @rule()
    def evict_all(self):
        self.pool.evict_all()
        self.make_copies()

    @precondition(lambda self: self.holdings)
    @rule(data=st.data())
    def release(self, data):
        self.pool.release(self.holdings.pop(data.draw(st.integers(0, len(self.holdings) - 1))))

    @invariant()
    def every_block_is_counted_once(self):
        assert self.pool.held == len(self.holders())
        assert self.pool.free + self.pool.cached + self.pool.held == self.pool.total

    @invariant()
    def every_loss_of_a_key_is_reported(self):
        assert sorted(self.pool.findable()) == sorted(self.findable)

    def holders(self):
        return Counter(block for blocks in self.holdings for block in blocks)


TestPool = PoolMachine.TestCase


def test_eviction_takes_the_least_recently_used_chain_from_its_end():
    pool = BlockPool(4)
    chains = {"a": pool.allocate(2), "b": pool.allocate(2)}
    keys = {name: [f"{name}{i}".encode() for i in range(2)] for name in chains}
    for name, blocks in chains.items():
        for block, key in zip(blocks, keys[name], strict=True):
            pool.publish(block, key)
        pool.release(blocks)
    pool.release(pool.claim(keys["a"]))

    assert pool.allocate(1) == chains["b"][1:]
    assert sorted(pool.findable()) == [b"a0", b"a1", b"b0"]


def test_a_key_stands_for_the_whole_prefix_and_the_model():
    def keys(tokens, root=b"model"):
        extend_keys(found := [], tokens, 2, root)
        return found

    assert len(keys([1, 2, 3, 4, 5])) == 2
    assert keys([1, 2, 3, 4])[0] == keys([1, 2, 9, 9])[0]
    assert keys([1, 2, 3, 4])[1] != keys([9, 9, 3, 4])[1]
    assert keys([1, 2]) != keys([1, 2], b"other")
