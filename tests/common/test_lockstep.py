from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from splitserve.common.engine.lockstep import Lockstep
from splitserve.common.scheduler.step import StepSize

REPLICAS = 3
SIZES = st.builds(StepSize, st.integers(1, 9), st.integers(0, 9), st.integers(0, 9))


@given(
    st.lists(st.tuples(st.integers(0, REPLICAS - 1), SIZES | st.none()), max_size=30), st.randoms()
)
def test_all_replicas_run_the_same_steps_at_the_largest_size_and_then_sleep(events, rng):
    pairs = [(a, b) for a in range(REPLICAS) for b in range(REPLICAS) if a != b]
    wires = {pair: deque() for pair in pairs}
    proposed, started = [[] for _ in range(REPLICAS)], [[] for _ in range(REPLICAS)]
    replicas = [Lockstep(b for a, b in pairs if a == own) for own in range(REPLICAS)]

    def propose(own, size):
        proposed[own].append(size)
        for sender, receiver in pairs:
            if sender == own:
                wires[sender, receiver].append(size)
        replicas[own].propose(size, started[own].append)

    def deliver_one():
        if busy := [pair for pair in pairs if wires[pair]]:
            sender, receiver = rng.choice(busy)
            replicas[receiver].receive(sender, wires[sender, receiver].popleft())
            while replicas[receiver].is_awaited:
                propose(receiver, StepSize())
        return busy

    for own, size in events:
        propose(own, size) if size else deliver_one()
    while deliver_one():
        pass

    largest = [
        StepSize(*(max(getattr(s, n) for s in sizes) for n in ("tokens", "prefills", "decodes")))
        for sizes in zip(*proposed, strict=True)
    ]
    assert started == [largest] * REPLICAS
    assert all(size.tokens for size in largest), "a step ran although nobody had work"
