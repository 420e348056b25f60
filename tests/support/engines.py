"""Runs an engine in the test's own process."""

import random

from splitserve.common.engine.loading import load_engine
from splitserve.common.engine.sequence import Sequence
from splitserve.common.settings import EngineSettings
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


def random_prompt(seed, length):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)
