"""How a worker's memory is shared out among its cache groups."""

import operator

from hypothesis import given
from hypothesis import strategies as st

from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import GroupLayout, PoolLayout
from splitserve.common.config.settings import EngineSettings
from splitserve.common.scheduler.groups.base import StepLimits
from splitserve.common.scheduler.sizing import pool_sizes
from splitserve.common.spec.retention import FULL, sliding_window

KIB = 1024


def group(retention, kib):
    pool = PoolLayout(Span(0, 1), Span(0, kib), 16, 8, "float32")
    return GroupLayout(retention, 16, {str(retention): pool})


def sizes(layouts, budget, requests=128, context=32768, here=Span(0, 1)):
    settings = EngineSettings(model="m", tp=len(layouts))
    return pool_sizes(settings, layouts, here, StepLimits(16, 512), requests, context, budget)


def test_the_default_pool_is_a_share_of_free_memory_up_to_what_can_be_used():
    layouts = [[group(FULL, 1)], [group(FULL, 3)]]
    assert sizes(layouts, 100 * KIB, 2, 1600) == [100]
    assert sizes(layouts, 100 * KIB, 2, 1600, here=Span(0, 2)) == [25]
    assert sizes(layouts, 2**40, 2, 1600, here=Span(0, 2)) == [200]


def test_a_model_of_windows_alone_gives_them_all_the_memory_and_takes_any_length():
    layout = [group(FULL, 0), group(sliding_window(4096), 1)]
    assert sizes([layout], 1000 * KIB) == [128 * 2048, 1000]


def test_short_and_long_requests_each_get_half_of_their_best():
    layout = [group(FULL, 1), group(sliding_window(1024), 5)]
    full, windowed = sizes([layout], 24_000 * KIB)
    assert windowed >= 24_000 / 6 / 2
    assert full / 2048 >= 24_000 / (2048 + 5 * 97) / 2


def test_windows_that_no_request_outgrows_get_as_many_blocks_as_the_rest():
    layout = [group(FULL, 1), group(sliding_window(4096), 3)]
    assert sizes([layout], 4000 * KIB, context=4096) == [1000, 1000]


@given(
    st.integers(0, 5),
    st.dictionaries(st.integers(1, 5000), st.integers(1, 5), min_size=1, max_size=3),
    st.integers(20, 10**6),
)
def test_the_groups_stay_within_the_budget_and_none_is_empty(full, windows, kib):
    layout = [group(FULL, full), *(group(sliding_window(w), n) for w, n in windows.items())]
    blocks = sizes([layout], kib * KIB)
    assert min(blocks) >= 1
    assert sum(map(operator.mul, blocks, [full, *windows.values()])) <= kib
