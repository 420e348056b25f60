"""Loading an adapter while other work is under way."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from splitserve.common.base.errors import InvalidRequestError, OverloadedError, StartupError
from splitserve.common.base.tasks import alongside
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.checkpoint.adapter import Adapter
from splitserve.common.engine.lockstep import Lockstep
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.engine.residency import Residency
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler.request import EngineRequest
from splitserve.common.scheduler.step import StepSize
from splitserve.common.wire.catalog import Catalog
from splitserve.router.core.errors import DeadlineError
from splitserve.router.pipeline.adapter_names import try_fixed_adapters
from splitserve.router.text.served_model import FixedAdapter
from tests.support.adapters import AdaptedOracle, generate_with, install
from tests.support.engines import make_engine, random_prompt
from tests.support.workers import outputs_of_sequences

pytestmark = pytest.mark.anyio


async def test_a_cancelled_requests_last_step_does_not_meet_the_next_adapter(models, tmp_path):
    """Under --ep a step waits for the other replicas, and its blocks are cached when it ends."""
    folder = models.target("llama")
    old, new = (AdaptedOracle(folder, tmp_path / str(seed), seed).adapter for seed in range(2))
    prompt, params = random_prompt(0, 40), SamplingParams(4, temperature=0, logprobs=0)
    engine, proposed = make_engine(folder), asyncio.Event()
    lockstep = Lockstep([1], lambda _: proposed.set())
    loop = EngineLoop(engine, 60, 60, lockstep)

    async def load(adapter, slot):
        await asyncio.wrap_future(engine.compute.submit(lambda: install(engine, slot, adapter)))

    residency = Residency(1, 9, load, loop.finish_steps)

    def holding(adapter):
        return residency.holding(EngineRequest(prompt, params, CacheNamespace(adapter=adapter)))

    async def replace_it():
        async with holding(new):
            pass

    async with alongside(loop.run()):
        async with holding(old) as request:
            with loop.submit(request):
                await proposed.wait()
        replacing = asyncio.create_task(replace_it())
        await asyncio.wait([replacing], timeout=0.3)
        lockstep.receive(1, StepSize.of([]))
        await replacing
        while not loop.stats().steps:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    replies = []
    for one in engine, make_engine(folder):
        install(one, 0, old)
        replies += generate_with(one, [(prompt, params, old, 0)])
    assert replies[0].counters.cached_tokens
    assert outputs_of_sequences(replies[:1]) == outputs_of_sequences(replies[1:])


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (OverloadedError("the worker is full"), nullcontext()),
        (DeadlineError(), nullcontext()),
        (InvalidRequestError("model", "it is unfit"), pytest.raises(StartupError, match="unfit")),
    ],
)
async def test_only_an_unfit_adapter_stops_a_router_that_joins_a_busy_fleet(error, outcome):
    async def responses():
        raise error
        yield

    fleet = SimpleNamespace(
        model=SimpleNamespace(adapters={"a": FixedAdapter(Adapter(b"1", "/a"), b"")}),
        catalog=Catalog(),
        limits=lambda: None,
        generate=lambda _: SimpleNamespace(responses=responses),
    )
    with outcome:
        await try_fixed_adapters(fleet)
