"""`splitserve bench streams`: the router's CPU time for a token, and its memory for a stream.

The router is a real process. The workers are simulated, and take a step only once every client
has the token of the step before, so no message ever brings two.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple, NoReturn

import psutil

from splitserve.bench.settings import StreamsSettings
from splitserve.common.rpc.channels import AddService, grpc_server
from splitserve.common.rpc.messages import ACCEPTED
from splitserve.common.rpc.status import Context
from splitserve.common.tasks import task_group
from splitserve.decode_service.feed import Feeds
from splitserve.figures import spread, table
from splitserve.load.endpoints import connected
from splitserve.load.settings import ServeSettings
from splitserve.protos.v1 import cache_pb2, cache_pb2_grpc, decode_pb2_grpc, worker_pb2
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse, FeedRequest
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH
from splitserve.protos.v1.worker_pb2_grpc import WorkerServicer, add_WorkerServicer_to_server
from splitserve.router.served_model import ServedModel
from splitserve.router.settings import RouterSettings
from splitserve.supervisor.child import spawn

logger = logging.getLogger(__name__)

_WORKERS = 8
_PROMPT_TOKENS = 128
_HEADER = ["API", "Streams", "µs a token", "KiB a stream", "Time, times", "Memory, times"]


class _Cost(NamedTuple):
    seconds: float
    bytes: int


class _Clock:
    def __init__(self) -> None:
        self._tick = asyncio.Event()

    async def next_step(self) -> None:
        await self._tick.wait()

    def step(self) -> None:
        self._tick.set()
        self._tick.clear()


class _Worker(WorkerServicer, cache_pb2_grpc.CacheServicer, decode_pb2_grpc.DecodeServicer):
    def __init__(self, name: str, vocab_size: int, clock: _Clock) -> None:
        self._vocab_size = vocab_size
        self._clock = clock
        self._feeds = Feeds()
        model = worker_pb2.ServedModel(
            vocab_size=vocab_size, max_model_len=2**20, pool_tokens=2**40
        )
        self._info = worker_pb2.DescribeResponse(
            id=name, role=worker_pb2.ROLE_DECODE, model=model, has_feed=True
        )

    async def _refuse(self, request: object, context: Context) -> NoReturn:
        raise NotImplementedError

    Control = Profile = Lend = Steer = _refuse  # type: ignore[assignment]

    async def Describe(self, request: object, context: Context) -> worker_pb2.DescribeResponse:
        return self._info

    async def Snapshot(self, request: object, context: Context) -> None:  # type: ignore[override]
        await context.write(cache_pb2.SnapshotResponse(worker_id=self._info.id))

    async def Feed(self, request: FeedRequest, context: Context) -> None:  # type: ignore[override]
        await self._feeds.serve(request.feed_id, context.write)

    async def Decode(self, request: DecodeRequest, context: Context) -> None:  # type: ignore[override]
        await context.send_initial_metadata([ACCEPTED])
        with self._feeds.outlet(request, context.write) as write:
            for number in range(1, request.sampling.max_tokens):
                await write(DecodeResponse(token_ids=[7919 * number % self._vocab_size]))
                await self._clock.next_step()
            await write(DecodeResponse(token_ids=[0], finish_reason=FINISH_REASON_LENGTH))


async def measure_router(settings: StreamsSettings) -> None:
    few, many = settings.streams // 10, settings.streams
    costs: dict[tuple[str, int], list[_Cost]] = {
        (api, streams): [] for api in ("HTTP", "gRPC") for streams in (few, many)
    }
    clock, model = _Clock(), await asyncio.to_thread(ServedModel.load, _router_settings(settings))
    async with _running_workers(model.tokenizer.size, clock) as addresses:
        for number in range(1, settings.rounds + 1):
            logger.info("Round %d of %d", number, settings.rounds)
            for (api, streams), measured in costs.items():
                measured.append(await _measure(settings, addresses, clock, api, streams))
    rows = []
    for (api, streams), measured in costs.items():
        pairs = list(zip(measured, costs[api, few], strict=True))
        tokens = streams * settings.output_tokens
        rows.append([
            api,
            streams,
            spread([1e6 * cost.seconds / tokens for cost in measured], ".0f"),
            spread([cost.bytes / streams / 1024 for cost in measured], ".0f"),
            spread([cost.seconds / max(base.seconds, 1e-3) for cost, base in pairs], ".1f"),
            spread([cost.bytes / max(base.bytes, 1) for cost, base in pairs], ".1f"),
        ])  # fmt: skip
    print(f"\n{table(_HEADER, rows)}")


async def _measure(
    settings: StreamsSettings, workers: list[str], clock: _Clock, api: str, streams: int
) -> _Cost:
    """With a new router, whose memory has not been used before."""
    async with spawn("router", _router_settings(settings, *workers)) as router:
        endpoints, process = await router.ready(), psutil.Process(router.process.pid)
        url = f"grpc://{endpoints.grpc}" if api == "gRPC" else str(endpoints.http)
        received = asyncio.Semaphore(0)

        async def all_received() -> None:
            for _ in range(streams):
                await received.acquire()

        async with connected(ServeSettings(url=url)) as ask, task_group() as clients:
            await ask([0], 1, lambda: None)
            empty = process.memory_info().rss
            for number in range(streams):
                prompt = [int(digit) for digit in f"{number:0{_PROMPT_TOKENS}}"[::-1]]
                clients.create_task(ask(prompt, settings.output_tokens + 2, received.release))  # type: ignore[arg-type]
            await all_received()
            before = sum(process.cpu_times()[:2])
            for _ in range(settings.output_tokens):
                clock.step()
                await all_received()
            cost = _Cost(sum(process.cpu_times()[:2]) - before, process.memory_info().rss - empty)
            clock.step()
    return cost


def _router_settings(settings: StreamsSettings, *workers: str) -> RouterSettings:
    return RouterSettings(
        model=settings.model,
        revision=settings.revision,
        decode_workers=workers or ("127.0.0.1:1",),
        max_requests=settings.streams,
        http_port=0,
        grpc_port=0,
        log_level="error",
    )


@asynccontextmanager
async def _running_workers(vocab_size: int, clock: _Clock) -> AsyncIterator[list[str]]:
    async with AsyncExitStack() as servers:
        addresses = []
        for number in range(_WORKERS):
            worker = _Worker(f"simulated-{number}", vocab_size, clock)
            services: dict[str, AddService] = {
                "Worker": partial(add_WorkerServicer_to_server, worker),
                "Cache": partial(cache_pb2_grpc.add_CacheServicer_to_server, worker),
                "Decode": partial(decode_pb2_grpc.add_DecodeServicer_to_server, worker),
            }
            server = await servers.enter_async_context(grpc_server("127.0.0.1", 0, services))
            addresses.append(f"127.0.0.1:{server.port}")
        yield addresses
