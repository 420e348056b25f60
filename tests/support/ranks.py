"""Runs a model on ranks that are threads of this process, joined by real groups."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import distributed
from torch.testing import assert_close

from splitserve.common.base.spans import Span
from splitserve.common.config.settings import EngineSettings
from splitserve.common.engine.loading import load_engine
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.scheduler.step import NO_SLOT, Chunk, StepSize
from tests.support.engines import random_prompt
from tests.support.oracle import Oracle

TOKENS = random_prompt(0, 24)
STOPS = [2, 21, 22, 23, 24]  # under a conv's taps, across a block, then single tokens


def logits_at_stops(folder, kernels="native", adapter=None, **degrees):
    """[len(STOPS), vocab], from the first replica. Any other has steps with no rows."""
    settings = EngineSettings(
        device="cpu", model=str(folder), kv_cache_gb=0.01, threads=1, kernels=kernels, **degrees
    )
    topology, store = settings.topology, distributed.HashStore()
    slot = 1 if adapter else NO_SLOT

    def run(partition):
        mesh = Mesh(partition, Span(0, topology.size), "127.0.0.1", store, 30, 30)
        engine, logits = load_engine(settings, mesh), []
        runner, groups = engine.runner, engine.info.layouts[0]
        if adapter:
            engine.install_adapter(1, runner.adapters.stage(adapter))
        tables = tuple([1, 0] for group in groups if group.retention.paged)
        for start, stop in zip([0, *STOPS], STOPS, strict=False):
            source = 0 if start else NO_SLOT
            chunk = Chunk(TOKENS[start:stop], start, tables, 1, source, ((stop, 0),), 0, slot)
            size = StepSize(stop - start, 1, 0)
            logits.append(runner.forward([] if partition.replica else [chunk], size)[:1].clone())
        mesh.exchange("finished", None, None)  # a stage may still be sending
        return torch.cat(logits)

    with ThreadPoolExecutor(topology.size) as threads:
        leader, *_ = threads.map(run, topology.partitions)
    return leader


def assert_matches_transformers(logits, folder):
    expected = Oracle(folder).logprobs(TOKENS)[[stop - 1 for stop in STOPS]]
    assert_close(logits.log_softmax(dim=1), expected, atol=1e-3, rtol=0)
