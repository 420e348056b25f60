"""`splitserve bench peers`: aggregated serving over HTTP against `transformers`' `generate`.

Both get the same cores and the same fresh random prompts, and take turns, because a machine's
speed drifts. The HTTP client and the router run on those cores too.
"""

import asyncio
import logging
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import psutil
import torch

from splitserve.bench.settings import PeersSettings, WorkloadSettings
from splitserve.common.errors import RequestError, StartupError
from splitserve.common.extras import require_extra
from splitserve.common.resources import available_cores
from splitserve.figures import spread, table
from splitserve.http_stream import stream_chunks
from splitserve.supervisor.settings import StackSettings
from splitserve.supervisor.stack import running_stack

logger = logging.getLogger(__name__)

Prompts = list[list[int]]
Generate = Callable[[Prompts, int], None]

_PEER_DTYPES = ("float32", "bfloat16")
_CLEARLY_SLOWER = 1.5
_IDLE_SECONDS = 10
COLUMNS = ["Streams", "splitserve", "transformers", "Its faster dtype", "Ratio"]


async def compare(settings: PeersSettings) -> None:
    rows = await race(settings, [1, settings.streams])
    async with running_stack(_stack(settings, prefill=1)) as stack:
        url = f"{stack.endpoints.http}/v1/completions"
        await asyncio.to_thread(_generate_over_http, url, [[1] * settings.prompt_tokens], 2)
        idle = await _cpu_share([psutil.Process(), *psutil.Process().children()])

    print(f"\n{settings.model}, {describe_workload(settings)}\n")
    print(table(COLUMNS, rows))
    print(f"\nAn idle stack of one prefill and one decode worker uses {idle:.1%} of a core.")


async def race(settings: PeersSettings, stream_counts: list[int]) -> list[list[object]]:
    peers, vocab_size = await asyncio.to_thread(_load_transformers, settings)
    async with running_stack(_stack(settings, prefill=0)) as stack:
        ours = partial(_generate_over_http, f"{stack.endpoints.http}/v1/completions")
        return [
            await asyncio.to_thread(_race, settings, streams, ours, peers, vocab_size)
            for streams in stream_counts
        ]


def describe_workload(settings: WorkloadSettings) -> str:
    return (
        f"{settings.prompt_tokens} tokens in and {settings.output_tokens} out, "
        f"{available_cores()} cores. Output tokens/s: median (range) of {settings.rounds} rounds."
    )


def import_transformers() -> Any:
    require_extra("bench", "this benchmark", "transformers")
    import transformers

    return transformers


def _stack(settings: PeersSettings, prefill: int) -> StackSettings:
    """On the CPU, where the peer runs."""
    model: dict[str, Any] = {"model": settings.model, "revision": settings.revision}
    return StackSettings(**model, prefill=prefill, device="cpu", http_port=0, grpc_port=0)


def _race(
    settings: PeersSettings, streams: int, ours: Generate, peers: dict[str, Generate], vocab: int
) -> list[object]:
    rng = random.Random(streams)

    def fresh_prompts() -> Prompts:
        return [rng.choices(range(vocab), k=settings.prompt_tokens) for _ in range(streams)]

    engines = {"splitserve": ours, **peers}
    for generate in engines.values():
        generate([fresh_prompts()[0][:16]] * streams, 2)  # warms up
    speeds: dict[str, list[float]] = {name: [] for name in engines}
    for round_number in range(1, settings.rounds + 1):
        prompts = fresh_prompts()
        for name in speeds:
            started = time.perf_counter()
            engines[name](prompts, settings.output_tokens)
            speeds[name].append(streams * settings.output_tokens / (time.perf_counter() - started))
        latest = ", ".join(f"{name} {values[-1]:.1f}" for name, values in speeds.items())
        logger.info("Streams: %d, round %d, tokens/s: %s", streams, round_number, latest)
        medians = {name: statistics.median(speeds[name]) for name in peers if name in speeds}
        best = max(medians, key=medians.__getitem__)
        for name, median in medians.items():
            if median * _CLEARLY_SLOWER < medians[best]:
                del speeds[name]

    ratios = [a / b for a, b in zip(speeds["splitserve"], speeds[best], strict=True)]
    return [
        streams,
        spread(speeds["splitserve"], ".0f"),
        spread(speeds[best], ".0f"),
        best,
        spread(ratios, ".2f"),
    ]


def _generate_over_http(url: str, prompts: Prompts, tokens: int) -> None:
    def one(prompt: list[int]) -> None:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        *_, last = stream_chunks(url, body | {"stream_options": {"include_usage": True}})
        if last["usage"]["completion_tokens"] != tokens:
            raise RequestError(f"a request for {tokens} tokens ended early: {last}")

    with ThreadPoolExecutor(len(prompts)) as clients:
        list(clients.map(one, prompts))


def _load_transformers(settings: PeersSettings) -> tuple[dict[str, Generate], int]:
    torch.set_num_threads(available_cores())
    load = partial(
        import_transformers().AutoModelForCausalLM.from_pretrained,
        settings.model,
        revision=settings.revision,
    )
    try:
        models = {dtype: load(dtype=dtype) for dtype in _PEER_DTYPES}
    except (OSError, ValueError) as error:
        raise StartupError(f"transformers cannot load {settings.model}: {error}") from None
    peers: dict[str, Generate] = {k: partial(_generate_in_process, m) for k, m in models.items()}
    return peers, models["float32"].config.vocab_size


def _generate_in_process(model: Any, prompts: Prompts, tokens: int) -> None:
    ids = torch.tensor(prompts)
    with torch.inference_mode():
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=tokens,
            max_new_tokens=tokens,
            pad_token_id=0,
        )


async def _cpu_share(processes: list[psutil.Process]) -> float:
    def used() -> float:
        return sum(times.user + times.system for times in map(psutil.Process.cpu_times, processes))

    before = used()
    await asyncio.sleep(_IDLE_SECONDS)
    return (used() - before) / _IDLE_SECONDS
