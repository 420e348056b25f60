"""What our routers, llm-d and Dynamo are each told of a worker's cache."""

import asyncio
import contextlib
import socket

import grpc
import msgspec
import pytest
import zmq
import zmq.asyncio

from splitserve.common.base.errors import StartupError
from splitserve.common.cache.events import KVEventJournal
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.config.settings import WorkerSettings
from splitserve.common.rpc.channels import connect
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.wire.messages import sampling_to_proto
from splitserve.common.wire.worker_metrics import exposition, picker_metrics
from splitserve.common.worker.event_log import EventLog
from splitserve.common.worker.publisher import endpoint_in, publishing
from splitserve.dynamo.settings import DynamoSettings
from splitserve.protos.v1.cache_pb2 import WatchRequest
from splitserve.protos.v1.cache_pb2_grpc import CacheStub
from splitserve.protos.v1.decode_pb2 import DecodeRequest
from splitserve.protos.v1.worker_pb2 import ROLE_DECODE, ROLE_PREFILL, DescribeResponse
from splitserve.router.fleet.token_feed import DecodeClient
from splitserve.router.routing.hashes import BlockHashes
from tests.support.services import local_worker

pytestmark = pytest.mark.anyio

KEYS = [bytes([n]) * 32 for n in (1, 2, 3)]
HASHES = [int.from_bytes(key[:8]) for key in KEYS]


@contextlib.asynccontextmanager
async def subscribed(host="127.0.0.1", **settings):
    """Yields a journal of replica 3, and what reads the next message as llm-d would."""
    settings = WorkerSettings(model="folder", served_model_name="org/name", **settings)
    with (
        publishing(settings, host, 3) as (publishers, address),
        zmq.asyncio.Context() as context,
        context.socket(zmq.SUB) as reader,
    ):
        log = EventLog(journal := KVEventJournal(2, ["full_attention", "mamba"]), 3, publishers)
        reader.subscribe(b"kv@")
        folder, port = settings.kv_events_dir, address.rpartition(":")[2]
        reader.connect(endpoint_in(folder, 3) if folder else f"tcp://127.0.0.1:{port}")

        async def read():
            topic, number, payload = await reader.recv_multipart()
            return topic.decode(), int.from_bytes(number), msgspec.msgpack.decode(payload)

        async with asyncio.timeout(60):
            while not await reader.poll(20):  # until the subscription has arrived
                journal.cleared()
            journal.removed(0, KEYS[2])
            while (await read())[2][1][-1]["type"] != "BlockRemoved":
                pass
            yield journal, read
        log.close()


async def test_a_named_port_publishes_maps_in_an_array_under_the_topic_that_llm_d_reads():
    async with subscribed(kv_events_port=0) as (journal, read):
        journal.cleared()
        for index in (0, 1):
            journal.stored(0, KEYS, [5, 6, 7, 8], index, "")
        journal.removed(0, KEYS[0])
        topic, _, (timestamp, events, dp_rank) = await read()
    assert (topic, type(timestamp), dp_rank) == ("kv@127.0.0.1@org/name", float, 3)
    assert events == [
        {"type": "AllBlocksCleared"},
        {
            "type": "BlockStored",
            "block_hashes": HASHES[:2],
            "parent_block_hash": None,
            "token_ids": [5, 6, 7, 8],
            "block_size": 2,
            "lora_id": None,
            "medium": "GPU",
            "lora_name": None,
            "extra_keys": None,
            "group_idx": 0,
            "kv_cache_spec_kind": "full_attention",
        },
        {"type": "BlockRemoved", "block_hashes": HASHES[:1], "medium": "GPU", "group_idx": 0},
    ]


async def test_a_port_tells_nothing_of_a_salted_prompt_and_skips_no_number():
    async with subscribed(kv_events_port=0, kv_events_topic="kv@pod@m") as (journal, read):
        journal.cleared()
        _, before, _ = await read()
        for index in (0, 1):  # each in a batch of its own
            journal.stored(0, KEYS, [5, 6, 7, 8], index, "tenant")
            await asyncio.sleep(0)
        journal.stored(0, KEYS[2:], [1, 2], 0, "")
        topic, number, (_, [event], _) = await read()
    assert (topic, number, event["token_ids"]) == ("kv@pod@m", before + 1, [1, 2])


async def test_a_private_folder_has_salted_prompts_too_and_any_other_is_refused(tmp_path_factory):
    folder = tmp_path_factory.mktemp("e")
    async with subscribed("0.0.0.0", kv_events_dir=folder) as (journal, read):
        journal.stored(0, KEYS, [5, 6], 0, "tenant")
        topic, _, (_, [event], _) = await read()
    assert (topic, event["extra_keys"]) == (f"kv@{socket.gethostname()}@org/name", [["tenant"]])
    folder.chmod(0o750)
    with pytest.raises(StartupError, match="--kv-events-dir: other users"):
        async with subscribed(kv_events_dir=folder):
            pass


def test_dynamo_needs_a_named_port_only_for_replicas_on_other_nodes():
    nodes = {"model": "m", "nnodes": 2, "leader": "node:1"}
    assert DynamoSettings(**nodes, tp=2).kv_events_port is None
    assert DynamoSettings(**nodes, dp=2, kv_events_port=0).spreads_replicas
    with pytest.raises(ValueError, match="Add --kv-events-port"):
        DynamoSettings(**nodes, dp=2)


async def test_a_router_is_sent_the_hashes_of_a_prompt_and_neither_its_tokens_nor_its_salt(tiny):
    prompt = list(range(10, 43))
    async with local_worker("decode", tiny) as (worker, address), connect(address) as channel:
        request = DecodeRequest(prompt_token_ids=prompt, cache_salt="tenant")
        request.sampling.CopyFrom(sampling_to_proto(SamplingParams(max_tokens=1)))
        assert [part async for part in DecodeClient(channel).decode(request)]
        watch = CacheStub(channel).Watch
        message = await watch(WatchRequest(worker_id=worker.id, next_event=1), timeout=60).read()
        with pytest.raises(grpc.RpcError, match="worker_id"):
            await watch(WatchRequest(worker_id="its predecessor"), timeout=60).read()
        expected = BlockHashes(
            prompt, CacheNamespace(worker.loop.info.identity.fingerprint, "tenant")
        ).reusable(16)
    [event] = msgspec.msgpack.decode(message.batches[0])[1]
    assert (event["block_hashes"], event["token_ids"], event["extra_keys"]) == (expected, [], None)


async def test_a_follower_that_lags_far_goes_on_from_the_oldest_batch_that_is_kept():
    log = EventLog(journal := KVEventJournal(2, ["full_attention"]), 0, [])
    for _ in range(1030):
        journal.cleared()
        log.flush()
    numbers = []
    async for first, batches in log.follow(2):
        numbers += range(first, first + len(batches))
        if numbers[-1] == 1029:
            log.close()
    assert numbers == list(range(6, 1030))


def test_cache_config_info_gives_the_block_size_and_the_blocks_of_those_that_decode():
    def replica(role, blocks, size):
        return DescribeResponse(role=role, blocks_total=blocks, layout={"block_size": size})

    fleet = [
        replica(ROLE_PREFILL, 7, 64),
        replica(ROLE_DECODE, 10, 32),
        replica(ROLE_DECODE, 8, 16),
    ]
    lines = exposition(picker_metrics({"m": fleet, "no workers": []})).decode().splitlines()
    assert [line for line in lines if line.startswith("vllm:cache_config_info")] == [
        'vllm:cache_config_info{block_size="32",engine="0",model_name="m",num_gpu_blocks="14"} 1.0'
    ]
