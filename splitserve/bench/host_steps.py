"""A program that times the host's share of decode steps, and prints the seconds of one as JSON.

The model is left out, as on a GPU it runs from a graph.
"""

import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from splitserve.common.config.settings import EngineSettings
from splitserve.common.engine.engine import Engine
from splitserve.common.engine.loading import load_engine
from splitserve.common.runner.runner import Runner
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler.request import EngineRequest
from splitserve.common.scheduler.sequence import Sequence

_VOCABULARY = 16
_LLAMA = {
    "model_type": "llama",
    "vocab_size": _VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 2**15,
}


class _NoModel:
    def __init__(self, engine: Engine) -> None:
        self.ops, self.collectives = engine.ops, engine.runner._model.collectives
        self._logits = torch.zeros(engine.runner.config.max_logit_rows, _VOCABULARY)

    def __call__(self, *inputs: object, **named: object) -> Tensor:
        return self._logits


def _load(requests: int) -> Engine:
    options = {"max_running": requests, "max_batch_tokens": 8192, "kv_cache_gb": 2, "threads": 1}
    like_a_gpu = {"pad_steps": True, "overlap_steps": "on", "device": "cpu"}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_LLAMA))
        model = {"model": folder, "load_format": "random"}
        engine = load_engine(EngineSettings.model_validate(model | options | like_a_gpu))
    config = replace(engine.runner.config, captured=False)
    return replace(engine, runner=Runner(config, _NoModel(engine), engine.storage))


def _time_steps(requests: int, tokens: int, steps: int) -> dict[str, float]:
    engine, sequences = _load(requests), []
    scheduler, runner = engine.scheduler, engine.runner
    for number in range(requests):  # of uneven lengths, so that they fill their blocks in turn
        prompt = torch.randint(_VOCABULARY, [tokens - number % 16]).tolist()
        sequences.append(Sequence(EngineRequest(prompt, SamplingParams(2**14, seed=number))))
        engine.add(sequences[-1])
    while not all(sequence.generated for sequence in sequences):
        engine.step()

    building, forward = 0.0, runner.forward

    def timed_forward(*arguments: object) -> Tensor:
        nonlocal building
        started = time.thread_time()
        logits = forward(*arguments)  # type: ignore[arg-type]
        building += time.thread_time() - started
        return logits

    runner.forward = timed_forward  # type: ignore[assignment, method-assign]
    earlier = scheduler.next_step()
    outcomes = engine.launch(earlier)()
    building, launching, began = 0.0, 0.0, time.thread_time()
    for _ in range(steps):
        step = scheduler.next_step()
        assert len(step.chunks) == requests
        scheduler.commit(earlier, outcomes)
        started = time.thread_time()
        earlier, outcomes = step, engine.launch(step)()
        launching += time.thread_time() - started
    whole = time.thread_time() - began
    return {"step": (whole - launching + building) / steps, "with_sampling": whole / steps}


if __name__ == "__main__":
    print(json.dumps(_time_steps(*map(int, sys.argv[1:]))))
