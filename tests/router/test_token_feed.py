"""Both ends of the stream that carries many calls' messages, over real gRPC."""

import asyncio
import contextlib

import grpc
import pytest

from splitserve.common.base.errors import RequestError, UnavailableError
from splitserve.common.rpc.channels import connect, grpc_server
from splitserve.common.rpc.status import errors_as_status
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.wire.messages import FEED_WINDOW, sampling_to_proto
from splitserve.decode_service.feed import Feeds
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse, FeedRequest
from splitserve.protos.v1.decode_pb2_grpc import (
    DecodeServicer,
    DecodeStub,
)
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH
from splitserve.router.fleet.token_feed import CALL_WINDOW, DecodeClient
from tests.support.services import blocks_held, local_worker, soon

pytestmark = pytest.mark.anyio


class Echo(DecodeServicer):
    """Sends a prompt's tokens back one by one, with a route that counts them."""

    Steer = None

    def __init__(self):
        self.feeds, self.taken, self.finished, self.is_broken = Feeds(), 0, 0, False

    async def Feed(self, requests, context):
        if self.is_broken:
            await context.abort(grpc.StatusCode.INTERNAL)
        await self.feeds.serve(context)

    async def Decode(self, request, context):
        if request.cache_salt == "refuse":
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "full")
        async with errors_as_status(context):
            with self.feeds.outlet(request) as outlet:
                await outlet.send(self._messages(request, outlet.wake))
        self.finished += 1

    def _messages(self, request, wake):
        logprobs = [{"top": [{"token_id": 1, "logprob": -1}] * request.sampling.logprobs}]
        for count, token in enumerate(request.prompt_token_ids, 1):
            if token < 0:
                raise RequestError("a broken token")
            yield DecodeResponse(
                token_ids=[token], logprobs=logprobs, route={"drafted_tokens": [count]}
            )
            self.taken += 1
            wake()
            yield None
        yield DecodeResponse(finish_reason=FINISH_REASON_LENGTH)


@contextlib.asynccontextmanager
async def echoing():
    worker = Echo()
    services = [worker]
    async with (
        grpc_server("127.0.0.1", 0, services) as server,
        connect(f"127.0.0.1:{server.port}") as channel,
    ):
        yield worker, DecodeClient(channel)


async def messages_of(call):
    messages = [await call.read()]
    while not messages[-1].finish_reason:
        messages.append(await call.read())
    return messages


async def test_each_call_gets_its_own_tokens_and_one_that_lags_holds_up_no_other():
    prompts = [list(range(1000 * n, 1000 * n + 300)) for n in range(20)]
    async with echoing() as (worker, client):
        lagging, *eager = [client.decode(DecodeRequest(prompt_token_ids=p)) for p in prompts]
        replies = await asyncio.gather(*map(messages_of, eager))
        await soon(lambda: worker.finished == len(prompts) and not worker.feeds._feeds)
        assert not client._feed.is_open
        late = await messages_of(lagging)
        assert [[t for m in reply for t in m.token_ids] for reply in [late, *replies]] == prompts
        assert len(late) < 30
        assert late[-2].route.drafted_tokens == [300]


async def test_a_backlog_of_several_choices_is_read_in_turns_with_other_work():
    async with echoing() as (_, client):
        call = client.decode(DecodeRequest())
        for number in range(1000):
            call.put(DecodeResponse(token_ids=[7], choice=number % 2).SerializeToString())
        turns = []
        for _ in range(10):
            asyncio.get_running_loop().call_soon(turns.append, None)
            for _ in range(100):
                await call.read()
            assert turns.pop() is None


async def test_what_a_client_leaves_unread_is_bounded_and_holds_up_no_other():
    prompt = list(range(4000))
    async with echoing() as (worker, client):
        slow = client.decode(DecodeRequest(prompt_token_ids=prompt, sampling={"logprobs": 20}))
        await soon(lambda: sum(map(len, slow._messages)) >= CALL_WINDOW)
        held_back_at = worker.taken
        assert len(await messages_of(client.decode(DecodeRequest(prompt_token_ids=[7])))) <= 2
        assert worker.taken == held_back_at + 1 < len(prompt) // 2
        assert sum(map(len, slow._messages)) < CALL_WINDOW + 300
        messages = await messages_of(slow)
        assert [token for message in messages for token in message.token_ids] == prompt
        assert sum(len(message.logprobs) for message in messages) == len(prompt)


@pytest.mark.parametrize(
    ("request_", "details"),
    [({"cache_salt": "refuse"}, "full"), ({"prompt_token_ids": [-1]}, "broken")],
)
async def test_an_error_reaches_only_its_own_call(request_, details):
    async with echoing() as (_, client):
        failing = client.decode(DecodeRequest(**request_))
        served = client.decode(DecodeRequest(prompt_token_ids=[7]))
        with pytest.raises(RequestError, match=details):
            await failing.read()
        assert (await messages_of(served))[0].token_ids == [7]


async def test_a_call_without_a_feed_is_refused_so_that_its_router_tries_another_worker():
    async with echoing() as (_, client):
        call = client.stub.Decode(DecodeRequest(prompt_token_ids=[7]))
        assert await call.code() == grpc.StatusCode.UNAVAILABLE
        assert "Upgrade the router" in await call.details()


async def test_the_loss_of_the_feed_is_an_error_and_not_an_end():
    async with echoing() as (worker, client):
        worker.is_broken = True
        with pytest.raises(UnavailableError):
            _ = [message async for message in client.decode(DecodeRequest(prompt_token_ids=[7]))]
        assert not client._feed.is_open


async def test_a_call_may_arrive_before_its_feed_and_ends_with_it():
    async with echoing() as (worker, client):
        bulky = {"prompt_token_ids": range(4000), "sampling": {"logprobs": 20}}
        call = client.stub.Decode(DecodeRequest(**bulky, feed_id="a", window_bytes=CALL_WINDOW))
        await soon(lambda: worker.feeds._feeds)
        await (stream := client.stub.Feed(timeout=10)).write(FeedRequest(feed_id="a"))
        assert DecodeResponse.FromString((await stream.read()).messages[0]).token_ids == [0]
        stream.cancel()
        assert await call.code() == grpc.StatusCode.UNAVAILABLE


async def test_a_call_that_comes_after_its_feed_has_closed_is_refused():
    async with echoing() as (worker, client):
        with worker.feeds.outlet(DecodeRequest(feed_id="a", number_in_feed=1)) as other:
            await (stream := client.stub.Feed()).write(FeedRequest(feed_id="a"))
            await stream.done_writing()
            await other.done
            call = client.stub.Decode(DecodeRequest(prompt_token_ids=[7], feed_id="a"), timeout=10)
            assert await call.code() == grpc.StatusCode.UNAVAILABLE


async def test_a_router_that_sets_no_window_gets_a_long_reply_without_saying_what_it_has_read():
    async with echoing() as (_, client):
        bulky = {"prompt_token_ids": range(2000), "sampling": {"logprobs": 20}}
        call, messages = client.stub.Decode(DecodeRequest(**bulky, feed_id="a")), []
        await (stream := client.stub.Feed(timeout=20)).write(FeedRequest(feed_id="a"))
        while b"" not in messages:
            messages += (await stream.read()).messages
            await stream.write(FeedRequest(received=len(messages)))
        assert sum(map(len, messages)) > CALL_WINDOW
        assert await call.code() == grpc.StatusCode.OK


async def test_a_call_whose_feed_never_opens_fails(tiny, monkeypatch):
    monkeypatch.setattr("splitserve.decode_service.feed._OPENING_SECONDS", 0.01)
    async with local_worker("decode", tiny) as (_, address), connect(address) as channel:
        sampling = sampling_to_proto(SamplingParams(max_tokens=1, seed=0))
        request = DecodeRequest(prompt_token_ids=[7], sampling=sampling, feed_id="a")
        assert await DecodeStub(channel).Decode(request).code() == grpc.StatusCode.UNAVAILABLE


async def test_a_busy_router_gets_larger_messages_and_a_drain_waits_for_them(tiny):
    async with local_worker("decode", tiny) as (worker, address), connect(address) as channel:
        await (stream := DecodeStub(channel).Feed()).write(FeedRequest(feed_id="a"))
        sampling = sampling_to_proto(SamplingParams(max_tokens=4 * FEED_WINDOW, seed=0))
        request = DecodeRequest(prompt_token_ids=[7], sampling=sampling, feed_id="a")
        call, messages = DecodeStub(channel).Decode(request), []
        while len(messages) < FEED_WINDOW:
            messages += (await stream.read()).messages
        await soon(lambda: not worker.loop.stats().running)
        await stream.write(FeedRequest(received=len(messages)))
        rest, end = (await stream.read()).messages
        tokens = [t for one in (*messages, rest) for t in DecodeResponse.FromString(one).token_ids]
        assert (len(tokens), end, await call.code()) == (4 * FEED_WINDOW, b"", grpc.StatusCode.OK)
        drain = asyncio.create_task(worker.lifecycle._drain())
        assert not (await asyncio.wait([drain], timeout=0.3))[0]
        stream.cancel()
        await drain


async def test_a_slow_client_holds_no_blocks_and_still_gets_every_logprob(tiny, monkeypatch):
    monkeypatch.setattr("splitserve.router.fleet.token_feed.CALL_WINDOW", 2000)
    sampling = sampling_to_proto(SamplingParams(max_tokens=60, seed=0, logprobs=20))
    async with local_worker("decode", tiny) as (worker, address), connect(address) as channel:
        client = DecodeClient(channel)
        slow, eager, gone = (
            client.decode(DecodeRequest(prompt_token_ids=[7], sampling=sampling)) for _ in range(3)
        )
        await gone.read()
        gone.close()
        expected = [entry async for message in eager for entry in message.logprobs]
        await soon(lambda: not blocks_held(worker))
        assert slow.is_open
        assert [entry async for message in slow for entry in message.logprobs] == expected
        assert len(expected) == 60


async def test_a_first_token_passes_the_streams_that_wait_for_their_turn():
    async with echoing() as (_worker, client):
        waiting = []
        client.pacer.schedule = waiting.extend
        long = client.decode(DecodeRequest(prompt_token_ids=[7] * 4000, sampling={"logprobs": 20}))
        await soon(lambda: len(long._messages) >= FEED_WINDOW)
        short = client.decode(DecodeRequest(prompt_token_ids=[7, 8]))
        assert (await short.read()).token_ids == [7]
        for wake in waiting[:]:
            wake()
        await soon(lambda: short._is_complete)
        assert (await short.read()).token_ids == [8]
