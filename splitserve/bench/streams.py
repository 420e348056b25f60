"""`splitserve bench streams`: the router's CPU time for a token, and its memory for a stream.

The router is a real process, and the workers are simulated. They either keep a pace, or take a
step only once every client has the token before. That is the worst case: no message brings two.
"""

import asyncio
import logging
import statistics
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import product
from typing import NamedTuple, NoReturn

import psutil

from splitserve.bench.settings import StreamApi, StreamCase, StreamsSettings
from splitserve.bench.stream_clients import Ask, connected
from splitserve.common.base.errors import FatalError
from splitserve.common.base.tasks import task_group
from splitserve.common.rpc.channels import grpc_server
from splitserve.common.rpc.status import ACCEPTED, Context
from splitserve.decode_service.feed import Feeds, Messages, Outlet
from splitserve.figures import spread, table
from splitserve.protos.v1 import cache_pb2, cache_pb2_grpc, decode_pb2_grpc, worker_pb2
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH, FINISH_REASON_UNSPECIFIED
from splitserve.protos.v1.worker_pb2_grpc import WorkerServicer
from splitserve.router.core.settings import RouterSettings
from splitserve.router.text.served_model import ServedModel
from splitserve.router.text.tokenizer import Tokenizer
from splitserve.supervisor.child import spawn

logger = logging.getLogger(__name__)

_WORKERS = 8
_OPENING_AT_ONCE = 50
_PROMPT_DIGITS = 128
_PATIENCE_SECONDS = 120
_PROBE_SECONDS = 0.25
_HEADER = [
    "API", "Steps", "Streams", "µs a token", "Tokens a message", "Tokens/s", "First token, ms",
    "KiB a stream",
]  # fmt: skip


class _Cost(NamedTuple):
    microseconds: float
    tokens_per_message: float
    tokens_per_second: float
    first_token_ms: float  # of a request that comes meanwhile
    kibibytes: float


class _Clock:
    def __init__(self) -> None:
        self.steps = 0
        self.outlets: set[Outlet] = set()

    def step(self) -> None:
        self.steps += 1
        for outlet in self.outlets:
            outlet.wake()


class _Worker(WorkerServicer, cache_pb2_grpc.CacheServicer, decode_pb2_grpc.DecodeServicer):
    def __init__(self, name: str, tokenizer: Tokenizer, clock: _Clock) -> None:
        # Some APIs send nothing for a token without text, which a client could then not count.
        texts = map(tokenizer.token_bytes, range(min(tokenizer.size, 4096)))
        self._words = [token for token, text in enumerate(texts) if text.strip().isalpha()]
        self._clock = clock
        self._feeds = Feeds()
        model = worker_pb2.ServedModel(
            vocab_size=tokenizer.size, max_model_len=2**20, pool_tokens=2**40
        )
        self._info = worker_pb2.DescribeResponse(id=name, model=model, max_requests=2**31)
        self._info.role = self._info.first_role = worker_pb2.ROLE_DECODE
        self._info.layout.block_size = 16
        self._info.groups.add(kind="full_attention", paged=True)

    async def _refuse(self, request: object, context: Context) -> NoReturn:
        raise NotImplementedError

    Control = Profile = MergeCatalog = StageWeights = Lend = Steer = _refuse  # type: ignore[assignment]
    Transcript = _refuse  # type: ignore[assignment]

    async def Describe(self, request: object, context: Context) -> worker_pb2.DescribeResponse:
        return self._info

    async def Snapshot(self, request: object, context: Context) -> None:  # type: ignore[override]
        await context.write(cache_pb2.SnapshotResponse(worker_id=self._info.id))

    async def Watch(self, request: object, context: Context) -> None:  # type: ignore[override]
        await asyncio.Event().wait()

    async def Feed(self, requests: object, context: Context) -> None:  # type: ignore[override]
        await self._feeds.serve(context)

    async def Decode(self, request: DecodeRequest, context: Context) -> None:  # type: ignore[override]
        await context.send_initial_metadata([ACCEPTED])
        with self._feeds.outlet(request) as outlet:
            self._clock.outlets.add(outlet)
            try:
                await outlet.send(self._messages(self._clock.steps, request.sampling.max_tokens))
            finally:
                self._clock.outlets.remove(outlet)

    def _messages(self, start: int, count: int) -> Messages:
        """A token now, and one for each step from now on. Those that wait merge, as usual."""
        words, sent = self._words, 0
        while sent < count:
            if (due := min(count, self._clock.steps - start + 1)) > sent:
                tokens = [words[7919 * number % len(words)] for number in range(sent, due)]
                reason = FINISH_REASON_LENGTH if due == count else FINISH_REASON_UNSPECIFIED
                sent = due
                yield DecodeResponse(token_ids=tokens, finish_reason=reason)
            else:
                yield None


async def measure_router(settings: StreamsSettings) -> None:
    costs = {pair: list[_Cost]() for pair in product(settings.apis, settings.cases)}
    clock, model = _Clock(), await asyncio.to_thread(ServedModel.load, _router_settings(settings))
    async with _running_workers(model.tokenizer, clock) as addresses:
        for number in range(1, settings.rounds + 1):
            logger.info("Round %d of %d", number, settings.rounds)
            for (api, case), measured in costs.items():
                measured.append(await _measure(settings, addresses, clock, api, case))
                logger.info("%s, %s: %.1f µs", api, case, measured[-1].microseconds)
    pace = f"{1000 * settings.step_seconds:g} ms apart"
    rows = [
        [
            api,
            "one at a time" if case == "lockstep" else pace,
            _stream_count(settings, case),
            *map(spread, zip(*measured, strict=True), [".1f", ".1f", ".0f", ".0f", ".0f"]),
        ]
        for (api, case), measured in costs.items()
    ]
    print(f"\n{table(_HEADER, rows)}")


def _stream_count(settings: StreamsSettings, case: StreamCase) -> int:
    return settings.streams * (10 if case == "tenfold" else 1)


async def _measure(
    settings: StreamsSettings, workers: list[str], clock: _Clock, api: StreamApi, case: StreamCase
) -> _Cost:
    """With a new router, whose memory has not been used before."""
    async with spawn("router", _router_settings(settings, *workers)) as router:
        endpoints, process = await router.ready(), psutil.Process(router.process.pid)
        streams = _stream_count(settings, case)
        messages, awaited, caught_up = 0, 0, asyncio.Event()

        def count_messages(count: int) -> None:
            nonlocal messages
            messages += count
            if messages >= awaited:
                caught_up.set()

        async def messages_reach(count: int) -> None:
            nonlocal awaited
            if messages < (awaited := count):
                caught_up.clear()
                try:
                    await asyncio.wait_for(caught_up.wait(), _PATIENCE_SECONDS)
                except TimeoutError:
                    raise FatalError(f"only {messages} of {count} messages came.") from None

        async def take_steps() -> None:
            for step in range(settings.output_tokens):
                if case == "lockstep":
                    await messages_reach((1 + step) * streams)
                else:
                    await asyncio.sleep(started + step * settings.step_seconds - time.monotonic())
                clock.step()

        async with (
            connected(api, endpoints, settings.model) as ask,
            task_group() as clients,
        ):
            await ask("a", 1, lambda _: None)
            empty = _allocated(process)
            for number in range(streams):
                await messages_reach(number - _OPENING_AT_ONCE)
                prompt = f"{number:0{_PROMPT_DIGITS}}"[::-1]
                clients.create_task(ask(prompt, 1 + settings.output_tokens, count_messages))
            await messages_reach(streams)
            full, started, before = _allocated(process), time.monotonic(), _cpu_seconds(process)
            first_tokens = await _probe_until(clients.create_task(take_steps()), ask)
        tokens = streams * settings.output_tokens
        return _Cost(
            1e6 * (_cpu_seconds(process) - before) / tokens,
            tokens / (messages - streams),
            tokens / (time.monotonic() - started),
            1000 * statistics.median(first_tokens),
            (full - empty) / streams / 1024,
        )


async def _probe_until(end: asyncio.Task[None], ask: Ask) -> list[float]:
    """The seconds that each of a few requests for one token took."""
    seconds: list[float] = []
    while not (seconds and end.done()):
        await asyncio.wait([end], timeout=_PROBE_SECONDS)
        asked = time.monotonic()
        await ask("a", 1, lambda _: None)
        seconds.append(time.monotonic() - asked)
    return seconds


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def _allocated(process: psutil.Process) -> int:
    """Without mapped files, which the system drops as it likes."""
    memory = process.memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _router_settings(settings: StreamsSettings, *workers: str) -> RouterSettings:
    return RouterSettings(
        model=settings.model,
        revision=settings.revision,
        decode_workers=workers or ("127.0.0.1:1",),
        max_requests=20 * settings.streams,
        peer_timeout=_PATIENCE_SECONDS,  # the workers share one busy loop with the clients
        http_port=0,
        grpc_port=0,
        log_level="error",
    )


@asynccontextmanager
async def _running_workers(tokenizer: Tokenizer, clock: _Clock) -> AsyncIterator[list[str]]:
    async with AsyncExitStack() as servers:
        addresses = []
        for number in range(_WORKERS):
            worker = _Worker(f"simulated-{number}", tokenizer, clock)
            server = await servers.enter_async_context(grpc_server("127.0.0.1", 0, [worker]))
            addresses.append(f"127.0.0.1:{server.port}")
        yield addresses
