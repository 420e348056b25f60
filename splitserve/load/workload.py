"""When each request is due, and its prompt."""

import random
from dataclasses import replace

import numpy as np

from splitserve.load.settings import DEFAULT_REQUESTS, LoadSettings
from splitserve.load.traces import TOKENS_PER_HASH, Arrival, read_trace

_FIRST_ID = 100  # below it lie most models' special tokens


def plan_load(settings: LoadSettings) -> list[Arrival]:
    if settings.trace:
        rows = read_trace(settings.trace, settings.requests)
        arrivals = [replace(row, time=row.time / settings.speedup) for row in rows]
    else:
        same = Arrival(0, settings.prompt_tokens, settings.output_tokens)
        arrivals = [same] * (settings.requests or DEFAULT_REQUESTS)
    if settings.rate:
        rng, time = random.Random(settings.seed), 0.0
        for number, arrival in enumerate(arrivals):
            arrivals[number] = replace(arrival, time=time)
            time += rng.expovariate(settings.rate)
    return arrivals


def prompt_of(arrival: Arrival, number: int, seed: int, vocab_size: int) -> list[int]:
    """Random tokens, which two prompts share only where their hash ids say so."""

    def draw(count: int, *key: int) -> list[int]:
        rng = np.random.default_rng([part % 2**64 for part in (seed, *key)])
        tokens: list[int] = rng.integers(_FIRST_ID, vocab_size, count).tolist()
        return tokens

    shared = [token for id in arrival.hash_ids for token in draw(TOKENS_PER_HASH, 1, id)]
    own = draw(max(0, arrival.prompt_tokens - len(shared)), 2, number)
    return shared[: arrival.prompt_tokens] + own
