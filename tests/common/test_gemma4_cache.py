"""What a long request costs at the sizes of the two large Gemma 4 models. Nothing is computed."""

import operator

import pytest

from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import cache_layout, group_bytes
from splitserve.common.scheduler.batch_limits import CPU_LIMITS
from splitserve.common.scheduler.cache_manager import CacheManager, GroupSize
from splitserve.common.scheduler.groups.base import StepLimits
from splitserve.common.scheduler.sequence import State
from splitserve.common.spec.registry import read_spec
from splitserve.common.spec.topology import Partition
from tests.support.engines import sequence_of

TOKENS, WINDOW, BLOCK_SIZE = 32768, 1024, 16


@pytest.mark.parametrize(("layers", "kv_heads", "global_kv_heads"), [(30, 8, 2), (60, 16, 4)])
def test_a_long_request_holds_and_hands_off_only_its_windows_and_global_layers(
    layers, kv_heads, global_kv_heads
):
    config = {
        "model_type": "gemma4_text",
        "num_hidden_layers": layers,
        "num_attention_heads": 2 * kv_heads,
        "num_key_value_heads": kv_heads,
        "num_global_key_value_heads": global_kv_heads,
        "attention_k_eq_v": True,
        "sliding_window": WINDOW,
    }
    values = layers // 6 * (TOKENS * global_kv_heads * 512 + 5 * WINDOW * kv_heads * 256)
    needed = values * 2 * 2  # keys and values, in bfloat16

    spec = read_spec(config)
    costs = group_bytes([cache_layout(spec, Partition(), BLOCK_SIZE, "bfloat16")])
    sizes = [GroupSize(retention, 4096) for retention in spec.retentions]
    cache = CacheManager(sizes, StepLimits(BLOCK_SIZE, CPU_LIMITS.tokens))

    def ratio(blocks):
        return sum(map(operator.mul, costs, blocks)) / needed

    def admitted(token, state):
        sequence = sequence_of([token] * TOKENS, None)
        cache.admit(sequence, cache.plan(sequence, cache.look_up(sequence), state))
        return sequence

    prompt, held = admitted(1, State.RUNNING), []
    while prompt.computed < TOKENS:
        stop = cache.fit_chunk(prompt, min(TOKENS, prompt.computed + CPU_LIMITS.tokens))
        held.append(ratio(pool.held for pool in cache.pools))
        cache.advance(prompt, stop)
        prompt.computed = prompt.scheduled = stop
    computed = ratio(pool.held for pool in cache.pools)
    offer = cache.export(prompt, whole := Span(0, TOKENS))
    cache.release(prompt)
    read = cache.receive(admitted(2, State.RECEIVING), whole, TOKENS, offer)
    moved, received = ratio(len(e.blocks) for e in read), ratio(pool.held for pool in cache.pools)

    print(f"{needed=} peak={max(held):.4f} {computed=:.4f} {moved=:.4f} {received=:.4f}")
    assert 1 <= computed == moved == received < 1.01
    # A chunk of the prompt must be stored beside the window before it.
    assert max(held) < 1.13
