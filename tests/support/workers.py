"""Worker processes, called as a router would call them, so that any two can be paired."""

import asyncio
import contextlib

import grpc

from splitserve.common.rpc.channels import connect
from splitserve.common.wire.messages import sampling_to_proto
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse
from splitserve.protos.v1.worker_pb2 import DescribeRequest
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from splitserve.router.fleet.token_feed import DecodeClient
from tests.support.processes import Process, eventually

DEFAULT_FLAGS = ["--grpc-port=0", "--kv-cache-gb=0.02", "--threads=1", "--max-batch-tokens=50"]


class WorkerProcess(Process):
    def __init__(self, role, model, flags="", **options):
        super().__init__(role, model, *DEFAULT_FLAGS, *flags.split(), **options)

    def steps_of_each_replica(self):
        return [self.describe(at).steps for at in [None, *self.describe().replica_addresses]]

    def describe(self, replica_address=None):
        with grpc.insecure_channel(replica_address or self.worker_address()) as channel:
            return WorkerStub(channel).Describe(DescribeRequest(), timeout=60)

    def generate(self, requests, prefill=None, at_once=1, **fields):
        address, source = self.worker_address(), prefill and prefill.worker_address()
        return asyncio.run(decode_all(address, requests, source, at_once, **fields))

    def wait_until_nothing_is_held(self):
        eventually(
            lambda: (
                not ((info := self.describe()).blocks_held or info.leases or info.state_slots_held)
            )
        )


async def decode_all(address, requests, source=None, at_once=1, **fields):
    """Takes (prompt, sampling parameters) pairs. Each reply is merged into one message."""

    async def one(client, places, prompt, params):
        message = DecodeRequest(
            prompt_token_ids=prompt, sampling=sampling_to_proto(params), **fields
        )
        if source:
            message.prefill.address, message.prefill.always = source, True
        whole = DecodeResponse()
        async with places:
            async for part in client.decode(message, 240):
                if part.HasField("route"):
                    whole.ClearField("route")
                whole.MergeFrom(part)
        return whole

    async with connect(address) as channel:
        shared = DecodeClient(channel), asyncio.Semaphore(at_once)
        return await asyncio.gather(*(one(*shared, *request) for request in requests))


class Workers(contextlib.ExitStack):
    """Starts each distinct worker of one model once."""

    def __init__(self, model, flags=""):
        super().__init__()
        self._model, self._flags, self._started = model, flags, {}

    def __call__(self, role, flags=""):
        if (role, flags) not in self._started:
            worker = WorkerProcess(role, self._model, f"{self._flags} {flags}")
            self._started[role, flags] = self.enter_context(worker)
        return self._started[role, flags]


def outputs(replies):
    return [(list(r.token_ids), [entry.logprob for entry in r.logprobs]) for r in replies]


def outputs_of_sequences(sequences):
    return [
        ([s.token for s in q.output.samples], [s.logprob for s in q.output.samples])
        for q in sequences
    ]


def assert_close_outputs(actual, expected, tolerance=1e-3):
    for (tokens, logprobs), (expected_tokens, expected_logprobs) in zip(
        actual, expected, strict=True
    ):
        assert tokens == expected_tokens
        assert max(abs(a - b) for a, b in zip(logprobs, expected_logprobs, strict=True)) < tolerance


def assert_all_handed_off(replies, transport="nixl"):
    for reply in replies:
        assert reply.route.prefill_worker.startswith("prefill-")
        assert reply.route.transport == transport
        assert reply.route.transferred_bytes > 0
