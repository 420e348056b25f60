"""`splitserve bench routing`: how much of a trace each policy finds cached, on real workers.

The yardstick is one prefill worker whose cache is as large as the others' together. All runs use
the same workers, and each has its own cache salt, so that it starts as if their caches were empty.
"""

import logging
import random
import statistics
import time
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import grpc
from tqdm import tqdm

from splitserve.bench.settings import RoutingSettings
from splitserve.common.base.errors import StartupError
from splitserve.common.base.resources import GIB, available_cores
from splitserve.common.base.tasks import together
from splitserve.common.cache.layout import group_bytes
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.config.settings import Role, WorkerSettings
from splitserve.common.rpc.channels import connect
from splitserve.common.rpc.status import error_from_status
from splitserve.common.scheduler.sizing import cache_layouts
from splitserve.common.spec.model import ModelSpec
from splitserve.common.spec.registry import read_spec
from splitserve.figures import table
from splitserve.load.traces import hash_ids, json_row, read_lines
from splitserve.protos.v1.inference_pb2 import GenerateRequest, SamplingParams, TokenIds
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub
from splitserve.router.core.settings import RouterSettings
from splitserve.router.routing.types import Policy
from splitserve.supervisor.child import Child, ask_all_to_stop, spawn

logger = logging.getLogger(__name__)

TOKENS_PER_BLOCK = 16
_REQUEST_SECONDS = 600
_HEADER = [
    "Policy", "Cached", "Of one cache", "Borrowed", "Busiest worker",
    "First token p50, ms", "p90", "p99",
]  # fmt: skip


@dataclass(frozen=True, slots=True)
class Served:
    cached_tokens: int
    borrowed_tokens: int
    prefill_worker: str
    milliseconds: float


async def compare_policies(settings: RoutingSettings) -> None:
    trace = read_trace(settings.trace, settings.requests)
    checkpoint = Checkpoint.locate(settings.model, settings.revision)
    spec, folder = read_spec(checkpoint.read_json("config.json")), str(checkpoint.folder)
    distinct = len(set().union(*trace))
    each, decode_blocks = _pool_sizes(settings, spec, distinct, longest=max(map(len, trace)))
    prompts = prompts_of(trace, spec.vocab_size)
    pools: list[tuple[Role, int]] = [("decode", decode_blocks)]
    pools += [
        ("prefill", blocks) for blocks in [each * settings.prefill] + [each] * settings.prefill
    ]

    async with AsyncExitStack() as processes:
        logger.info("Starting %d workers", len(pools))
        children = [
            await processes.enter_async_context(spawn(role, _worker(folder, spec, blocks)))
            for role, blocks in pools
        ]
        processes.callback(ask_all_to_stop, children)
        decode, single, *several = [
            ready.grpc for ready in await together(map(Child.ready, children))
        ]

        async def run(name: str, policy: Policy, prefill: list[str]) -> list[Served]:
            router = RouterSettings(
                model=folder,
                http_port=0,
                grpc_port=0,
                log_level="warning",
                disagg="always",
                router_policy=policy,
                prefill_workers=tuple(prefill),
                decode_workers=(decode,),
            )
            async with spawn("router", router) as child:
                return await _replay((await child.ready()).grpc, prompts, name, settings.streams)

        runs = {"one cache": await run("one cache", "kv", [single])}
        runs |= {policy: await run(policy, policy, several) for policy in get_args(Policy)}

    tokens = sum(map(len, prompts))
    print(
        f"\n{len(prompts)} requests, {tokens} prompt tokens, {distinct} distinct blocks. "
        f"{settings.prefill} prefill workers of {each} blocks and a decode worker of "
        f"{decode_blocks}. {settings.streams} streams, {available_cores()} cores.\n"
    )
    best = sum(served.cached_tokens for served in runs["one cache"])
    print(table(_HEADER, [[name, *_figures(run, tokens, best)] for name, run in runs.items()]))


def read_trace(path: Path, limit: int) -> list[list[int]]:
    """The block ids of each of the first requests."""
    return [list(hash_ids(at, json_row(at, line))) for at, line in read_lines(path)[:limit]]


def prompts_of(trace: list[list[int]], vocab_size: int) -> list[list[int]]:
    blocks = {
        block: random.Random(str(block)).choices(range(vocab_size), k=TOKENS_PER_BLOCK)
        for block in set().union(*trace)
    }
    return [[token for block in row for token in blocks[block]] for row in trace]


def _pool_sizes(
    settings: RoutingSettings, spec: ModelSpec, distinct: int, longest: int
) -> tuple[int, int]:
    """Of each prefill worker and of the decode worker, whose cache is part of the budget."""
    if longest * TOKENS_PER_BLOCK >= spec.context:
        raise StartupError(
            f"the trace has a prompt of {longest * TOKENS_PER_BLOCK} tokens, and the model a "
            f"context of {spec.context}. Use another model, or fewer --requests."
        )
    decode = 2 * (longest + 1)
    each = (int(distinct * settings.cache_share) - decode) // settings.prefill
    if each <= longest:
        raise StartupError(
            f"these requests have {distinct} distinct blocks, so a worker's share would not hold "
            f"the longest prompt, of {longest}. Raise --requests or --cache-share."
        )
    return each, decode


def _worker(folder: str, spec: ModelSpec, blocks: int) -> WorkerSettings:
    worker = WorkerSettings(
        model=folder,
        device="cpu",
        grpc_port=0,
        threads=1,
        block_size=TOKENS_PER_BLOCK,
        log_level="warning",
    )
    if not all(retention.paged for retention in spec.retentions):
        raise StartupError(
            "this benchmark sizes only KV caches. Use a model with no recurrent layer."
        )
    size = (blocks + 0.5) * sum(group_bytes(cache_layouts(worker, spec)))
    return worker.model_copy(update={"kv_cache_gb": size / GIB})


async def _replay(address: str, prompts: list[list[int]], name: str, streams: int) -> list[Served]:
    results: list[Served] = []
    remaining = iter(prompts)

    async def stream(channel: grpc.aio.Channel) -> None:
        for prompt in remaining:
            request = GenerateRequest(
                prompt_token_ids=TokenIds(ids=prompt),
                sampling=SamplingParams(max_tokens=1),
                cache_salt=name,
            )
            results.append(await _serve(channel, request))
            progress.update()

    async with connect(address) as channel:
        with tqdm(total=len(prompts), desc=name, unit=" requests", disable=None) as progress:
            await together(stream(channel) for _ in range(streams))
    return results


async def _serve(channel: grpc.aio.Channel, request: GenerateRequest) -> Served:
    started = time.perf_counter()
    call = InferenceStub(channel).Generate(request, timeout=_REQUEST_SECONDS)
    try:
        arrivals = [(time.perf_counter(), response) async for response in call]
    except grpc.aio.AioRpcError as error:
        raise error_from_status(error, "the router") from None
    (first, _), (_, response) = arrivals[0], arrivals[-1]
    route = response.route
    return Served(
        response.usage.cached_tokens,
        route.borrowed_prompt_tokens,
        route.prefill_worker,
        1000 * (first - started),
    )


def _figures(run: list[Served], tokens: int, best: int) -> list[str]:
    cached = sum(served.cached_tokens for served in run)
    busiest = max(Counter(served.prefill_worker for served in run).values())
    waits = statistics.quantiles((served.milliseconds for served in run), n=100, method="inclusive")
    return [
        f"{cached / tokens:.1%}",
        f"{cached / best:.1%}" if best else "-",
        f"{sum(served.borrowed_tokens for served in run) / tokens:.1%}",
        f"{busiest / len(run):.1%}",
        *(f"{waits[percent - 1]:.0f}" for percent in (50, 90, 99)),
    ]
