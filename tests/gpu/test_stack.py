"""Whole workers on a GPU: the handoff, suspension and failover."""

import contextlib
import sys

import pytest
import torch

from splitserve.common.device.machine import rdma_devices
from splitserve.common.sampling.params import SamplingParams
from tests.support.engines import random_prompt
from tests.support.oracle import Oracle
from tests.support.processes import (
    FREE_PORTS,
    Process,
    Server,
    assert_handed_off,
    eventually,
    output_of,
    up,
)
from tests.support.streams import Stream, all_ready, control, under_way
from tests.support.workers import (
    WorkerProcess,
    Workers,
    assert_all_handed_off,
    assert_close_outputs,
    outputs,
)

GREEDY = SamplingParams(max_tokens=12, temperature=0, logprobs=0)
REQUESTS = [(random_prompt(length, length), GREEDY) for length in (1, 2, 17, 64, 150)]
SMALL = "--max-running 8 --peer-timeout 60"


@pytest.fixture
def hybrid(models):
    return models.target("nemotron_h")


@pytest.fixture
def brake(tmp_path):
    """No reply ends while this file exists."""
    return tmp_path / "brake"


@pytest.fixture
def decode_worker(hybrid, device, brake):
    def start(flags=""):
        slow = {"command": (sys.executable, "-m", "tests.support.slow_worker")}
        flags = f"--device {device} --deterministic {SMALL} {flags}"
        return WorkerProcess("decode", hybrid, flags, env={"CRAWL": str(brake)}, **slow)

    return start


@contextlib.contextmanager
def router(model, decode, prefill=None):
    flags = ["--decode-workers", ",".join(worker.worker_address() for worker in decode)]
    if prefill:
        flags += ["--disagg", "always", "--prefill-workers", prefill.worker_address()]
    with Process("router", model, *FREE_PORTS, "--peer-timeout", "60", *flags) as process:
        server = Server(process)
        with server.http:
            all_ready(server)
            yield server


def long_replies(server):
    options = {"max_tokens": 400, "temperature": 1.0, "logprobs": 0, "seed": 1}
    return under_way([Stream(server, prompt=prompt, **options) for prompt, _ in REQUESTS])


def results(streams):
    return [stream.output() for stream in streams]


@pytest.mark.parametrize("family", ["llama", "nemotron_h", "deepseek_v3"])
def test_the_whole_stack_hands_off_in_the_devices_memory(models, device, family):
    folder = models.target(family)
    flags = f"--device {device} --prefill 1 --disagg always --verify-transfers {SMALL}"
    with up(folder, *f"{flags} --kv-cache-gb 0.02 --max-batch-tokens 64".split()) as server:
        replies = [server.complete(prompt, max_tokens=12, logprobs=0) for prompt, _ in REQUESTS]
        assert all(("triton-sm" in w["numerics"]) == (device == "cuda") for w in server.workers())
        server.wait_until_nothing_is_held()
    for reply in replies:
        assert_handed_off(reply)
    seen = [(tokens, logprobs["token_logprobs"]) for tokens, logprobs, _ in map(output_of, replies)]
    assert_close_outputs(seen, Oracle(folder).outputs(REQUESTS))


@pytest.mark.parametrize(
    ("gpus", "source", "target", "transport"),
    [
        (1, "--block-size 24", "--transport grpc", "grpc"),
        (1, "--block-size 24", "--verify-transfers", "nixl"),
        (1, "", "--device cpu", "nixl"),
        (2, "--tp 2 --first-gpu 1", "--pp 2", "nixl"),
        (2, "", "--dp 2 --ep", "nixl"),
    ],
)
def test_a_hybrid_is_handed_off_between_devices(hybrid, device, gpus, source, target, transport):
    if device == "cuda" and torch.cuda.device_count() < gpus:
        pytest.skip(f"it needs {gpus} GPUs")
    if (device, target) == ("cuda", "--device cpu") and not rdma_devices():
        transport = "grpc"
    with Workers(hybrid, f"--device {device} {SMALL}") as start:
        prefill, decode = start("prefill", source), start("decode", target)
        replies = decode.generate(REQUESTS, prefill, at_once=5)
    assert_all_handed_off(replies, transport)
    assert_close_outputs(outputs(replies), Oracle(hybrid).outputs(REQUESTS))


@pytest.mark.parametrize("flags", ["--host-cache-gb 0.05", ""])
def test_a_suspended_worker_goes_on_with_the_same_output(hybrid, decode_worker, brake, flags):
    with decode_worker(flags) as worker, router(hybrid, [worker]) as server:
        expected, [only] = results(long_replies(server)), server.workers()
        for _ in range(2):  # the second replaces graphs that were themselves captured again
            brake.touch()
            streams = long_replies(server)
            asleep = control(server, only, "suspend")
            brake.unlink()
            assert (asleep["waiting"], asleep["blocks_held"]) == (len(streams), 0)
            control(server, only, "resume")
            assert results(streams) == expected


def test_the_requests_of_a_killed_worker_finish_on_another(hybrid, decode_worker, brake):
    with (
        decode_worker() as doomed,
        decode_worker() as other,
        router(hybrid, [doomed, other]) as server,
    ):
        expected = results(long_replies(server))
        brake.touch()
        streams = long_replies(server)
        lost = doomed.describe().running
        doomed.popen.kill()
        brake.unlink()
        assert results(streams) == expected
    assert sum(stream.route["failovers"] for stream in streams) == lost > 0


def test_a_pool_that_a_peer_has_read_is_freed_by_suspension_and_by_death(hybrid, device):
    """A reader's mapping of the pool would keep it in memory. Nothing else may use the GPU."""
    pool_gib = 8 if device == "cuda" else 0.02
    flags, prompt = f"--device {device} {SMALL}", REQUESTS[-1][0]

    @contextlib.contextmanager
    def freeing_the_pool():
        before = torch.cuda.mem_get_info()[0] if device == "cuda" else None
        yield
        if before is not None:
            eventually(lambda: torch.cuda.mem_get_info()[0] - before > 0.9 * pool_gib * 2**30, 20)

    with (
        WorkerProcess("prefill", hybrid, f"{flags} --kv-cache-gb {pool_gib}") as prefill,
        WorkerProcess("decode", hybrid, flags) as decode,
        router(hybrid, [decode], prefill) as server,
    ):
        assert_handed_off(first := server.complete(prompt, cache_salt="first"))
        with freeing_the_pool():
            control(server, server.workers("prefill")[0], "suspend")
        control(server, server.workers("prefill")[0], "resume")
        assert_handed_off(second := server.complete(prompt, cache_salt="second"))
        assert output_of(second) == output_of(first)
        with freeing_the_pool():
            prefill.popen.kill()
