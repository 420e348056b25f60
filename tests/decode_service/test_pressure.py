"""Two workers in this process, one of which is short of blocks or loses its client."""

import asyncio
import contextlib

import pytest

from splitserve.common.rpc.channels import connect
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.wire.messages import sampling_to_proto
from splitserve.protos.v1.decode_pb2 import DecodeRequest
from splitserve.router.fleet.token_feed import DecodeClient
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.services import blocks_held, local_worker, soon

pytestmark = pytest.mark.anyio
PARAMS = SamplingParams(max_tokens=5, seed=4)
PROMPTS = [random_prompt(n, 300) for n in range(4)]


class Side:
    def __init__(self, worker, address, channel):
        self.worker, self.address, self._client = worker, address, DecodeClient(channel)
        self.scheduler = worker.engine.scheduler

    def call(self, prompt, prefill):
        request = DecodeRequest(prompt_token_ids=prompt, sampling=sampling_to_proto(PARAMS))
        request.prefill.address, request.prefill.always = prefill.address, True
        return self._client.decode(request)


async def tokens_of(call):
    return [token async for response in call for token in response.token_ids]


@pytest.fixture(scope="module")
def expected(tiny):
    return [s.tokens[300:] for s in generate(make_engine(tiny), [(p, PARAMS) for p in PROMPTS])]


@pytest.fixture
async def pair(tiny):
    """Each has room for one of the prompts, and computes it in 30 chunks."""
    settings = {"kv_cache_gb": 24.5 * 9216 / 2**30, "max_batch_tokens": 10, "threads": 1}
    async with contextlib.AsyncExitStack() as stack:
        sides = []
        for role in ("prefill", "decode"):
            worker, address = await stack.enter_async_context(local_worker(role, tiny, **settings))
            sides.append(Side(worker, address, await stack.enter_async_context(connect(address))))
        yield sides
        await soon(lambda: not any(blocks_held(side.worker) for side in sides))


async def test_prefill_stops_within_a_chunk_of_its_clients_leaving(pair, monkeypatch):
    prefill, decode = pair
    loop, launch = asyncio.get_running_loop(), prefill.worker.engine.runner.launch

    async def leave():
        call.close()
        await soon(lambda: not prefill.scheduler.running)

    def launch_and_lose_the_client(chunks, *rest):
        if chunks[0].start == 50:
            asyncio.run_coroutine_threadsafe(leave(), loop).result()
        return launch(chunks, *rest)

    monkeypatch.setattr(prefill.worker.engine.runner, "launch", launch_and_lose_the_client)
    call = decode.call(PROMPTS[0], prefill)
    await soon(lambda: prefill.worker.loop.stats().steps >= 6 and not blocks_held(prefill.worker))
    assert (prefill.worker.loop.stats().steps, len(prefill.worker.rank.leases)) == (6, 0)


async def test_requests_wait_before_prefill_while_decode_is_full(pair, expected):
    prefill, decode = pair
    taken = decode.scheduler.cache.pools[0].allocate(20)
    calls = [decode.call(prompt, prefill) for prompt in PROMPTS]
    await soon(lambda: len(decode.scheduler.waiting) == len(PROMPTS))
    assert (prefill.worker.loop.stats().steps, len(prefill.worker.rank.leases)) == (0, 0)

    decode.scheduler.cache.pools[0].release(taken)
    decode.worker.loop.wake()
    replies, most_leases = asyncio.gather(*map(tokens_of, calls)), 0
    while not replies.done():
        most_leases = max(most_leases, len(prefill.scheduler.running + prefill.scheduler.waiting))
        await asyncio.sleep(0.001)
    assert (replies.result(), most_leases) == (expected, 1)


async def test_two_workers_that_wait_for_each_others_blocks_do_not_deadlock(pair, expected, caplog):
    """As after both have changed roles."""
    for side in pair:
        side.scheduler.suspended = True
    calls = [pair[n].call(PROMPTS[n], prefill=pair[1 - n]) for n in range(2)]
    await soon(lambda: all(side.scheduler.waiting for side in pair))
    for side in pair:
        side.scheduler.suspended = False
        side.worker.loop.wake()
    async with asyncio.timeout(60):
        assert await asyncio.gather(*map(tokens_of, calls)) == expected[:2]
    assert "the KV pool is held by reads" in caplog.text
