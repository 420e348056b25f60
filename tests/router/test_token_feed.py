"""Both ends of the stream that carries many calls' messages, over real gRPC."""

import asyncio
import contextlib
from functools import partial

import grpc
import pytest

from splitserve.common.rpc.channels import connect, grpc_server
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.wire.messages import FEED_WINDOW, sampling_to_proto
from splitserve.decode_service.feed import Feeds
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse, FeedRequest
from splitserve.protos.v1.decode_pb2_grpc import DecodeStub, add_DecodeServicer_to_server
from splitserve.protos.v1.inference_pb2 import FINISH_REASON_LENGTH
from splitserve.router.fleet.token_feed import DecodeClient
from tests.support.services import local_worker, soon

pytestmark = pytest.mark.anyio


class Echo:
    """Sends a prompt's tokens back one by one, with a route that counts them."""

    Steer = None

    def __init__(self):
        self.feeds, self.finished, self.is_broken = Feeds(), 0, False

    async def Feed(self, requests, context):
        if self.is_broken:
            await context.abort(grpc.StatusCode.INTERNAL)
        await self.feeds.serve(context)

    async def Decode(self, request, context):
        if request.cache_salt == "refuse":
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "full")
        async with self.feeds.outlet(request, context.write) as write:
            for count, token in enumerate(request.prompt_token_ids, 1):
                await write(DecodeResponse(token_ids=[token], route={"drafted_tokens": [count]}))
                await asyncio.sleep(0)
            await write(DecodeResponse(finish_reason=FINISH_REASON_LENGTH))
        self.finished += 1


@contextlib.asynccontextmanager
async def echoing():
    worker = Echo()
    services = {"Decode": partial(add_DecodeServicer_to_server, worker)}
    async with (
        grpc_server("127.0.0.1", 0, services) as server,
        connect(f"127.0.0.1:{server.port}") as channel,
    ):
        yield worker, DecodeClient(channel)


async def messages_of(inbox):
    messages = [await inbox.read()]
    while not messages[-1].finish_reason:
        messages.append(await inbox.read())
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
        inbox = client.decode(DecodeRequest())
        for number in range(1000):
            inbox.put(DecodeResponse(token_ids=[7], choice=number % 2).SerializeToString())
        turns = []
        for _ in range(10):
            asyncio.get_running_loop().call_soon(turns.append, None)
            for _ in range(100):
                await inbox.read()
            assert turns.pop() is None


async def test_a_refusal_reaches_only_its_own_call():
    async with echoing() as (_, client):
        refused = client.decode(DecodeRequest(cache_salt="refuse"))
        served = client.decode(DecodeRequest(prompt_token_ids=[7]))
        with pytest.raises(grpc.aio.AioRpcError, match="full"):
            await refused.read()
        assert (await messages_of(served))[0].token_ids == [7]


async def test_the_loss_of_the_feed_ends_calls_that_have_ended_well():
    async with echoing() as (worker, client):
        worker.is_broken = True
        assert await client.decode(DecodeRequest(prompt_token_ids=[7])).read() is None
        assert not client._feed.is_open


async def test_a_reply_that_is_complete_before_its_feed_opens_still_arrives():
    async with echoing() as (_, client):
        call = client.stub.Decode(DecodeRequest(prompt_token_ids=[7], feed_id="a"))
        await asyncio.wait([ended := asyncio.create_task(call.code())], timeout=0.3)
        await (stream := client.stub.Feed(timeout=10)).write(FeedRequest(feed_id="a"))
        assert DecodeResponse.FromString((await stream.read()).messages[0]).token_ids == [7]
        assert await ended == grpc.StatusCode.OK


async def test_a_call_whose_feed_never_opens_fails(tiny, monkeypatch):
    monkeypatch.setattr("splitserve.decode_service.feed._OPENING_SECONDS", 0.01)
    async with local_worker("decode", tiny) as (_, address), connect(address) as channel:
        sampling = sampling_to_proto(SamplingParams(max_tokens=1, seed=0))
        request = DecodeRequest(prompt_token_ids=[7], sampling=sampling, feed_id="a")
        assert await DecodeStub(channel).Decode(request).code() == grpc.StatusCode.UNAVAILABLE


async def test_a_worker_holds_messages_back_until_the_router_has_had_the_earlier_ones():
    async with echoing() as (_, client):
        await (stream := client.stub.Feed()).write(FeedRequest(feed_id="a"))
        await client.stub.Decode(DecodeRequest(prompt_token_ids=range(9), feed_id="a")).code()
        received = len((await stream.read()).calls)
        await client.stub.Decode(DecodeRequest(prompt_token_ids=range(5000), feed_id="a")).code()
        while received < FEED_WINDOW:
            received += len((await stream.read()).calls)
        await stream.write(FeedRequest(received=received))
        assert (
            received + len((await stream.read()).calls) == 9 + 5000 + 2 * 2
        )  # a finish and an end each


async def test_a_drain_waits_for_the_tokens_that_a_feed_holds_back(tiny):
    async with local_worker("decode", tiny) as (worker, address), connect(address) as channel:
        await (stream := DecodeStub(channel).Feed()).write(FeedRequest(feed_id="a"))
        sampling = sampling_to_proto(SamplingParams(max_tokens=4 * FEED_WINDOW, seed=0))
        request = DecodeRequest(prompt_token_ids=[7], sampling=sampling, feed_id="a")
        assert await DecodeStub(channel).Decode(request).code() == grpc.StatusCode.OK
        drain = asyncio.create_task(worker.lifecycle._drain())
        assert not (await asyncio.wait([drain], timeout=0.3))[0]
        stream.cancel()
        await drain
