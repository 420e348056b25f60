from collections import Counter

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from splitserve.common.cache.keys import extend_keys
from splitserve.common.cache.pool import BlockPool

KEYS = [bytes([n]) for n in range(6)]


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool = BlockPool(8)
        self.holdings = []
        self.contents = {}

    @rule(count=st.integers(1, 4))
    def allocate(self, count):
        if count <= self.pool.available():
            blocks = self.pool.allocate(count)
            assert len(set(blocks) - self.holders().keys()) == count
            self.holdings.append(blocks)
            self.contents |= dict.fromkeys(blocks)

    @precondition(lambda self: self.holdings)
    @rule(data=st.data(), key=st.sampled_from(KEYS))
    def fill(self, data, key):
        block = data.draw(st.sampled_from(sorted(self.holders())))
        if self.contents[block] is None:
            self.contents[block] = key
            self.pool.publish(block, key)
            assert self.pool.find([key])

    @rule(key=st.sampled_from(KEYS))
    def share(self, key):
        if blocks := self.pool.find([key]):
            self.pool.hold(blocks)
            self.holdings.append(blocks)

    @precondition(lambda self: self.holdings)
    @rule(data=st.data())
    def release(self, data):
        self.pool.release(self.holdings.pop(data.draw(st.integers(0, len(self.holdings) - 1))))

    @invariant()
    def every_block_is_counted_once(self):
        assert self.pool.held == len(self.holders())
        assert self.pool.free + self.pool.cached + self.pool.held == self.pool.total

    @invariant()
    def a_key_finds_only_its_own_contents(self):
        assert all(self.contents[block] == key for key in KEYS for block in self.pool.find([key]))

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
    with pool.pinned(pool.find(keys["a"])):
        pass

    assert pool.allocate(1) == chains["b"][1:]
    assert pool.find(keys["b"]) == chains["b"][:1]
    assert pool.find(keys["a"]) == chains["a"]


def test_a_key_stands_for_the_whole_prefix_and_the_model():
    def keys(tokens, root=b"model"):
        extend_keys(found := [], tokens, 2, root)
        return found

    assert len(keys([1, 2, 3, 4, 5])) == 2
    assert keys([1, 2, 3, 4])[0] == keys([1, 2, 9, 9])[0]
    assert keys([1, 2, 3, 4])[1] != keys([9, 9, 3, 4])[1]
    assert keys([1, 2]) != keys([1, 2], b"other")
