"""Real models whose layers keep state of several shapes and retentions, in one process."""

import asyncio

import pytest
import torch

from splitserve.common.sampling.params import SamplingParams
from splitserve.common.spec.registry import FAMILIES
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt, run_in_loop, sequence_of
from tests.support.oracle import Oracle
from tests.support.two_shapes import TwoShapesConfig, with_two_shapes

WINDOW = 64
MIXED = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 2}
REQUESTS = [
    (random_prompt(0, 90) + random_prompt(n, length), SamplingParams(40, seed=n, logprobs=0))
    for n, length in enumerate([0, 7, 130, 200, 1], 1)
]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Each model, and the checkpoint that `transformers` computes the same from."""
    root = tmp_path_factory.mktemp("groups")
    windowed = save_tiny_checkpoint(root / "windowed", "mistral", sliding_window=WINDOW)
    mixed = save_tiny_checkpoint(root / "mixed", "qwen2", **MIXED)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(FAMILIES, "two_shapes", TwoShapesConfig)
        yield {
            "windowed": (windowed, windowed),
            "mixed": (mixed, mixed),
            "two_shapes": (with_two_shapes(mixed, root / "two_shapes"), mixed),
        }


def test_layers_share_a_table_by_their_retention_and_a_pool_by_their_shape(folders):
    [layout] = make_engine(folders["two_shapes"][0]).info.layouts
    heads = [{name: len(pool.heads) for name, pool in group.pools.items()} for group in layout]
    assert heads == [{"kv": 2, "kv.1": 6}, {"kv.2": 2}]
    assert [group.retention.kind for group in layout] == ["full_attention", "sliding_window"]


@pytest.mark.parametrize(
    ("model", "kernels"), [("windowed", "native"), ("mixed", "torch"), ("two_shapes", "native")]
)
def test_a_request_of_ten_windows_holds_under_two_and_matches_transformers(folders, model, kernels):
    folder, reference = folders[model]
    engine = make_engine(folder, kv_cache_gb=None, kernels=kernels)
    sequence = sequence_of(random_prompt(0, 9 * WINDOW), SamplingParams(WINDOW, 0, logprobs=0))
    engine.add(sequence)
    pool, pages, held = engine.scheduler.cache.pools[1], engine.storage.pools, []
    while (step := engine.scheduler.next_step()).chunks:
        held.append(pool.held)
        engine.scheduler.commit(step, engine.launch(step)())
        if not sequence.finished:  # what it has let go of must never be read again
            table, kept = sequence.cache.tables[1], engine.scheduler.cache.groups[1].held(sequence)
            for part in (part for part in pages.values() if part.group == 1):
                for layer in part.pages_by_layer():
                    layer.data[[block for block in table if block not in kept]] = torch.nan
    assert WINDOW < 16 * max(held) < 2 * WINDOW

    expected = Oracle(reference).logprobs(sequence.tokens[:-1])[-WINDOW:].max(dim=1)
    assert sequence.tokens[-WINDOW:] == expected.indices.tolist()
    logprobs = [sample.logprob for sample in sequence.output.samples]
    assert logprobs == pytest.approx(expected.values.tolist(), abs=1e-3)


@pytest.mark.parametrize("model", ["windowed", "two_shapes"])
def test_no_route_through_the_cache_changes_a_bit(folders, model):
    folder = folders[model][0]
    alone = [generate(make_engine(folder), [request])[0].output.samples for request in REQUESTS]

    def run(**settings):
        sequences = asyncio.run(run_in_loop(engine := make_engine(folder, **settings), REQUESTS))
        again = generate(engine, REQUESTS)
        assert [s.output.samples for s in sequences] == [s.output.samples for s in again] == alone
        return sequences, again

    _, again = run(block_size=5, max_batch_tokens=23, overlap_steps="on", pad_steps=True)
    assert [s.counters.cached_tokens for s in again] == [(len(p) - 1) // 5 * 5 for p, _ in REQUESTS]

    drafted, _ = run(speculate=f"draft:{folder}", speculate_always=True)
    assert all(sum(s.counters.drafts.accepted) > 20 for s in drafted)

    blocks = {"windowed": 36, "two_shapes": 80}[model]
    gb = blocks * sum(make_engine(folder, block_size=4).info.group_bytes) / 2**30
    tight, again = run(block_size=4, kv_cache_gb=gb, host_cache_gb=0.01)
    assert sum(s.counters.preemptions for s in tight + again)
    assert all(s.counters.cached_tokens for s in again)
