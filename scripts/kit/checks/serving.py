"""Times a model with random weights through the router, against the targets."""

import asyncio
import itertools
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from kit.checks.ceilings import Ceilings, measure_ceilings
from kit.checks.models import Config, bytes_per_token, model_config, prompt_flops, save
from kit.results import report
from splitserve.load.latency import Observation, pooled
from splitserve.load.serve import run_load
from splitserve.load.settings import ServeSettings
from splitserve.load.workload import plan_load
from tests.support.processes import up
from tests.support.streams import describe


@dataclass(frozen=True, slots=True)
class _Sizes:
    streams: int
    long_prompt: int
    reply: int
    short_prompt: int = 128


@dataclass(frozen=True, slots=True)
class _Sample:
    time: float
    busy: float  # the share of the time in which a kernel ran
    step_seconds: float


_SIZES = {"cuda": _Sizes(256, 8192, 768), "cpu": _Sizes(8, 512, 1536, 16)}
# In percent, for a model and its --quantize.
_TARGETS = {("8b", "none"): {"stream": 85, "prompt": 55, "idle": 3}, ("8b", "fp8"): {"stream": 80}}
_ROUNDS = 3
_SAMPLE_SECONDS = 0.2


class _Timer:
    def __init__(self, url: str, config: Config, device: str, targets: dict[str, int]) -> None:
        self._url, self._config, self._sizes = url, config, _SIZES[device]
        self._on_gpu, self._targets = device == "cuda", targets
        self._seeds = itertools.count()  # so that no prompt is found in the cache

    def one_stream(self, ceilings: Ceilings, quantize: str) -> None:
        sizes = self._sizes
        self._load(1, 1, sizes.short_prompt, 8)
        seen = self._load(_ROUNDS, 1, sizes.short_prompt, sizes.reply // 6)
        speed = 1 / statistics.median(pooled(seen)["per_token"])
        limit = ceilings.bandwidth / bytes_per_token(self._config, quantize)
        report("1 stream, tokens/s", round(speed, 1))
        self._judge(
            "1 stream, % of the limit that reading the weights sets", speed / limit, "stream"
        )

    def long_prompt(self, ceilings: Ceilings) -> None:
        tokens = self._sizes.long_prompt
        seen = self._load(1 + _ROUNDS, 1, tokens, 1)
        seconds = statistics.median(pooled(seen[1:])["first_token"])
        share = prompt_flops(self._config, tokens) / seconds / ceilings.flops
        report(f"a prompt of {tokens}, ms to the first token", round(1000 * seconds, 1))
        self._judge(f"a prompt of {tokens}, % of dense bfloat16 peak", share, "prompt")

    def many_streams(self, address: str) -> None:
        """The worker says when every stream is generating, since the client may lag behind it."""
        streams, prompt, worker = self._sizes.streams, self._sizes.short_prompt, describe(address)
        room = (worker.blocks_total // streams - 1) * worker.layout.block_size
        reply, samples = min(self._sizes.reply, room - prompt), []
        report(f"{streams} streams, tokens of prompt and reply", [prompt, reply])
        with ThreadPoolExecutor(1) as thread:
            load = thread.submit(self._load, streams, streams, prompt, reply)
            while not load.done():
                time.sleep(_SAMPLE_SECONDS)
                busy = torch.cuda.utilization() / 100 if self._on_gpu else 0
                if (worker := describe(address)).running == streams and not worker.queued_tokens:
                    samples.append(_Sample(time.perf_counter(), busy, worker.totals.step_seconds))
        seconds = max(one.times[-1] for one in load.result())
        report(f"{streams} streams, output tokens/s", round(streams * reply / seconds, 1))
        # The driver's figure is of a period before it was read, which may hold prompts.
        if len(samples := samples[len(samples) // 4 :]) < 2:
            sys.exit(f"The {streams} streams did not generate side by side for long enough.")
        first, last = samples[0], samples[-1]
        busy = statistics.mean(sample.busy for sample in samples)
        if not self._on_gpu:  # the time with a step in flight stands in
            busy = (last.step_seconds - first.step_seconds) / (last.time - first.time)
        self._judge(f"{streams} streams, % of the time idle", 1 - busy, "idle", is_ceiling=True)

    def _judge(self, name: str, share: float, key: str, is_ceiling: bool = False) -> None:
        percent = 100 * share
        if (target := self._targets.get(key)) is None:
            report(name, round(percent, 1))
            return
        met = percent < target if is_ceiling else percent >= target
        wording = f"under {target}" if is_ceiling else f"{target} or more"
        report(name, round(percent, 1), wording, met if self._on_gpu else None)

    def _load(self, requests: int, streams: int, prompt: int, reply: int) -> list[Observation]:
        settings = ServeSettings(
            url=self._url,
            requests=requests,
            streams=streams,
            prompt_tokens=prompt,
            output_tokens=reply,
            seed=next(self._seeds),
            vocab_size=self._config["vocab_size"],
        )
        seen, _ = asyncio.run(run_load(settings, plan_load(settings), progress=False))
        if errors := {one.error for one in seen if one.error}:
            sys.exit(f"Requests failed: {errors}")
        return seen


def main(device: str, model: str, quantize: str = "none") -> None:
    config, ceilings = model_config(model, device), measure_ceilings(device)
    torch.cuda.empty_cache()
    flags = f"--device={device}", "--load-format=random", "--prefill=0", f"--quantize={quantize}"
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, up(save(config, Path(folder)), *flags) as server:
        report("seconds to start", round(time.monotonic() - started, 1))
        timer = _Timer(server.url, config, device, _TARGETS.get((model, quantize), {}))
        timer.one_stream(ceilings, quantize)
        timer.long_prompt(ceilings)
        timer.many_streams(server.workers()[0]["address"])


if __name__ == "__main__":
    main(*sys.argv[1:])
