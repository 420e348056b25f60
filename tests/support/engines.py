"""Runs an engine in the test's own process."""

import asyncio
import contextlib
import random

from splitserve.common.base.tasks import alongside
from splitserve.common.config.settings import EngineSettings
from splitserve.common.engine.events import NewTokens
from splitserve.common.engine.loading import load_engine
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.scheduler.request import EngineRequest
from splitserve.common.scheduler.sequence import Sequence
from tests.support.checkpoints import VOCAB_SIZE


def make_engine(folder, **settings):
    usual = {"model": str(folder), "kv_cache_gb": 0.01, "device": "cpu", "threads": 1}
    return load_engine(EngineSettings(**usual | settings))


def sequence_of(prompt, params, n=1, **fields):
    """The first of the request's sequences, with the others as its siblings."""
    fields.setdefault("choices", {choice: [] for choice in range(n)})
    return Sequence.for_choices(EngineRequest(list(prompt), params, **fields))[0]


def generate(engine, requests):
    """Takes (prompt, sampling parameters) pairs, and returns their finished sequences."""
    sequences = [sequence_of(prompt, params) for prompt, params in requests]
    for sequence in sequences:
        engine.add(sequence)
    while engine.step().chunks:
        pass
    assert all(sequence.finished for sequence in sequences)
    assert not any(pool.held for pool in engine.scheduler.cache.pools)
    return sequences


async def samples_of(handle):
    """For each choice, once they have all ended."""
    samples = {choice: [] for choice in handle.choices}
    async for event in handle:
        if isinstance(event, NewTokens):
            samples[event.choice] += event.samples
    return list(samples.values())


async def run_in_loop(engine, requests):
    """Returns the finished sequences, which no service could see."""
    loop = EngineLoop(engine, 60, 60)
    async with alongside(loop.run()):
        with contextlib.ExitStack() as stack:
            handles = [stack.enter_context(loop.submit(EngineRequest(*r))) for r in requests]
            sequences = list(engine.scheduler.waiting)
            for handle in handles:
                await samples_of(handle)
        async with asyncio.timeout(60):
            while any(pool.held for pool in loop.stats().pools):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
    return sequences


def random_prompt(seed, length):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)
