"""An engine that switches its weights, against one that starts with them."""

import asyncio
import gc
import weakref
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import pytest

from splitserve import WeightOffer
from splitserve.common.base.errors import AbortedError, RecalledError, StartupError
from splitserve.common.cache import storage
from splitserve.common.engine import model_source
from splitserve.common.engine.gate import Gate
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.transfer.offered_tensors import OfferReader
from splitserve.common.transfer.selector import TransportSelector
from tests.support.checkpoints import TINY, copy_with, edited_weights, retrained, sharded
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.workers import outputs_of_sequences

REQUESTS = [(random_prompt(n, 9 + 13 * n), SamplingParams(6, logprobs=0)) for n in range(3)]
slow = pytest.mark.slow


@pytest.fixture(params=["beside the old", "in their place"])
def room(request, monkeypatch):
    """The second is how a GPU loads them."""
    if request.param == "in their place":
        monkeypatch.setattr(model_source, "free_memory", lambda: 0)
    return request.param


def outputs(engine):
    return outputs_of_sequences(generate(engine, REQUESTS))


def switch(engine, source):
    staged = engine.source.stage(
        str(source) if isinstance(source, Path) else source, engine.info.identity
    )
    engine.switch_weights(staged, staged.identity)
    for pool in engine.scheduler.cache.pools:
        pool.evict_all()
    return staged.model is not None


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v3", {"quantize": "int4"}),
        ("gemma4_text", {"dtype": "bfloat16"}),
        ("llama", {"load_format": "random"}),
        *(pytest.param(family, {}, marks=slow) for family in TINY),
    ],
)
def test_the_bits_are_those_of_a_fresh_start_and_the_old_weights_are_freed(
    models, tmp_path, room, family, settings
):
    old = models.target(family)
    engine = make_engine(old, **settings)
    before, model = outputs(engine), weakref.ref(engine.runner._model)
    new = retrained(old, tmp_path / "new")
    gc.collect()
    gc.freeze()  # as in a worker
    try:
        assert switch(engine, new) == (room == "beside the old")
        assert model() is None
    finally:
        gc.unfreeze()
    fresh = make_engine(new, **settings | {"load_format": "auto"})
    assert outputs(engine) == outputs(fresh) != before
    assert engine.info.identity == fresh.info.identity


@pytest.mark.parametrize("kind", ["eagle3", "draft"])
def test_a_drafter_goes_on_drafting(models, tmp_path, kind):
    old = models.target("llama")
    engine = make_engine(old, speculate=models.flag(kind), speculate_always=True)
    switch(engine, new := retrained(old, tmp_path / "new"))
    sequences = generate(engine, REQUESTS)
    assert outputs_of_sequences(sequences) == outputs(make_engine(new))
    assert all(sum(sequence.counters.drafts.drafted) for sequence in sequences)


@pytest.mark.anyio
@pytest.mark.parametrize("transport", ["nixl", "grpc"])
async def test_offers_in_any_layout_give_the_bits_of_their_checkpoint(
    models, tmp_path, monkeypatch, room, transport
):
    """Its experts are stacks, which have three axes. A read takes several small pieces."""
    monkeypatch.setattr(storage, "STAGING_BYTES", 20_001)
    old = models.target("gpt_oss")
    engine, new = make_engine(old), retrained(old, tmp_path / "new")
    reader, reads, read = OfferReader(transport, True, 30), Counter(), TransportSelector.read

    async def counting(selector, chosen, *arguments):
        await read(selector, chosen, *arguments)
        reads[selector.or_fallback(chosen).name] += 1

    monkeypatch.setattr(TransportSelector, "read", counting)
    with ExitStack() as offers:
        ranks = [offers.enter_context(WeightOffer(p, transport=transport)) for p in sharded(new, 3)]
        files = await reader.open([rank.address for rank in ranks])
        await asyncio.to_thread(switch, engine, files)
        with pytest.raises(StartupError, match="not the address of this offer"):
            await reader.open([f"{'0' * 32}@{ranks[0].address.partition('@')[2]}"])
    await reader.close()
    assert outputs(engine) == outputs(make_engine(new))
    assert reads.keys() == {transport}


def test_weights_that_do_not_fit_are_refused_while_the_old_ones_stand(tiny, tmp_path, room):
    engine, name = make_engine(tiny), "model.layers.2.mlp.up_proj.weight"
    before = outputs(engine)
    lacking, narrow = copy_with(tiny, tmp_path / "lacking"), copy_with(tiny, tmp_path / "narrow")
    with edited_weights(lacking) as some, edited_weights(narrow) as others:
        others[name] = some.pop(name)[1:].clone()
    for folder, said in [
        (lacking, f"lack {name}"),
        (narrow, f"{name} has shape"),
        (copy_with(tiny, tmp_path / "eps", rms_norm_eps=0.5), "differs in its norm_eps"),
        (tmp_path / "missing", "is not a folder"),
    ]:
        with pytest.raises(StartupError, match=said):
            engine.source.stage(str(folder), engine.info.identity)
    assert outputs(engine) == before


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("patience", "aborts", "ending"),
    [(60, False, type(None)), (0, False, RecalledError), (0, True, AbortedError)],
)
async def test_a_gate_lets_requests_finish_or_ends_them(patience, aborts, ending):
    gate, done = Gate(), asyncio.Event()

    async def request(is_resumed=False):
        async with gate.passing(is_resumed):
            await done.wait()

    inside = asyncio.create_task(request())
    await asyncio.sleep(0)
    closing = asyncio.create_task(gate.close(patience, aborts))
    await asyncio.sleep(0)
    late, resumed = asyncio.create_task(request()), asyncio.create_task(request(True))
    await asyncio.wait([closing], timeout=0.05)
    assert closing.done() == (not patience)
    done.set()
    results = await asyncio.gather(inside, late, resumed, closing, return_exceptions=True)
    assert [type(result) for result in results[:2]] == [ending, RecalledError]
    assert (results[2] is None) == bool(patience)
    gate.open()
    await request()
