"""Runs an engine in the test's own process."""

import asyncio
import contextlib
import random

from splitserve.common.base.tasks import alongside
from splitserve.common.config.settings import EngineSettings
from splitserve.common.engine.loading import load_engine
from splitserve.common.engine.loop import EngineLoop
from splitserve.common.scheduler.sequence import Sequence, State
from tests.support.checkpoints import VOCAB_SIZE


def make_engine(folder, **settings):
    usual = {"model": str(folder), "kv_cache_gb": 0.01, "device": "cpu", "threads": 1}
    return load_engine(EngineSettings(**usual | settings))


def generate(engine, requests):
    """Takes (prompt, sampling parameters) pairs, and returns their finished sequences."""
    sequences = [Sequence(prompt, params) for prompt, params in requests]
    for sequence in sequences:
        engine.add(sequence)
    while engine.step().chunks:
        pass
    assert all(sequence.finished for sequence in sequences)
    assert engine.scheduler.pool.held == 0
    return sequences


async def run_in_loop(engine, requests):
    loop, sequences = EngineLoop(engine, 60, 60), [Sequence(*request) for request in requests]
    async with alongside(loop.run()):
        with contextlib.ExitStack() as stack:
            waits = [stack.enter_context(loop.scheduled(sequence)) for sequence in sequences]
            for sequence, until in zip(sequences, waits, strict=True):
                await until(lambda: sequence.state is State.RELEASED)  # noqa: B023
        async with asyncio.timeout(60):
            while engine.scheduler.pool.held:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
    return sequences


def random_prompt(seed, length):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)
