"""Routers over real workers, two of each role for a dense and for a hybrid model."""

import contextlib
import itertools
import json
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from operator import xor

import grpc
import pytest

from splitserve.protos.v1.cache_pb2 import SnapshotRequest
from splitserve.protos.v1.cache_pb2_grpc import CacheStub
from splitserve.protos.v1.inference_pb2 import GenerateRequest
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import random_prompt
from tests.support.processes import (
    COMMAND,
    FREE_PORTS,
    Process,
    Server,
    assert_handed_off,
    eventually,
    free_port,
    output_of,
)
from tests.support.programs import require_program
from tests.support.workers import WorkerProcess

BLOCK = 16
LONG = 200_000


class Pool:
    """The workers of one model. Prefill's caches are small, so that they evict, and differ in
    block size.
    """

    def __init__(self, folder, family, decode_flags, processes):
        self.model = save_tiny_checkpoint(folder / "m", family, max_position_embeddings=2 * LONG)
        self.lossy = folder / "lossy"
        options = {
            "command": (sys.executable, "-m", "tests.support.lossy_worker"),
            "env": {"LOSSY_EVENTS": str(self.lossy)},
        }
        flags = {
            "prefill": [
                f"--kv-cache-gb=0.001 --state-cache-gb=0.001 --block-size={size}"
                for size in (BLOCK, BLOCK // 2)
            ],
            "decode": [f"--kv-cache-gb=0.2 {own}" for own in decode_flags],
        }
        self.workers = {
            role: [
                processes.enter_context(
                    WorkerProcess(role, self.model, f"--peer-timeout=60 {own}", **options)
                )
                for own in flags[role]
            ]
            for role in flags
        }

    def addresses(self, role):
        return [worker.worker_address() for worker in self.workers[role]]

    @contextlib.contextmanager
    def router(self, *flags, ready=4, **options):
        workers = [f"--{role}-workers={','.join(self.addresses(role))}" for role in self.workers]
        arguments = [*FREE_PORTS, "--peer-timeout=60", *workers, *flags]
        with Process("router", self.model, *arguments, **options) as process:
            server = Server(process)
            with server.http:
                eventually(lambda: len(in_sync(server)) == ready)
                yield server


def in_sync(server):
    return [w for w in server.workers() if w["state"] == "ready" and w["index"]["in_sync"]]


@pytest.fixture(scope="module")
def pools(tmp_path_factory):
    # The dense decode workers share a port, as the pods behind one name do.
    port = free_port()
    decode_flags = {
        "llama": [f"--host={host} --grpc-port={port}" for host in ("127.0.0.1", "::1")],
        "nemotron_h": ["--max-running=1 --max-queue=2 --state-cache-gb=0.01"] * 2,
    }
    with contextlib.ExitStack() as processes:
        yield [
            Pool(tmp_path_factory.mktemp(family), family, flags, processes)
            for family, flags in decode_flags.items()
        ]


@pytest.fixture(scope="module")
def dense(pools):
    return pools[0]


@pytest.fixture(scope="module")
def hybrid(pools):
    """Its decode workers each run one request, and queue two."""
    return pools[1]


@pytest.fixture(scope="module")
def servers(dense, hybrid, tmp_path_factory):
    """Two routers side by side, each for both models."""
    file = tmp_path_factory.mktemp("catalog") / "models.toml"
    keys = {"model": str(hybrid.model), "served_model_name": "hybrid"}
    keys |= {f"{role}_workers": hybrid.addresses(role) for role in hybrid.workers}
    file.write_text("[[models]]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in keys.items()))
    flags = ["--served-model-name=dense", f"--more-models={file}"]
    with contextlib.ExitStack() as routers:
        yield {
            disagg: routers.enter_context(dense.router(*flags, f"--disagg={disagg}", ready=8))
            for disagg in ("auto", "always")
        }


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@contextlib.contextmanager
def endless_stream(server, **options):
    with server.stream([5] * 20, max_tokens=LONG, **options) as response:
        assert response.status_code == 200
        yield (line for line in response.iter_lines() if line)


@pytest.mark.parametrize("disagg", ["auto", "always"])
@pytest.mark.parametrize("model", ["dense", "hybrid"])
@pytest.mark.parametrize(("asked", "answered"), [(37, 45), (5, 16)])
def test_each_turn_computes_its_new_tokens_and_at_most_one_block(
    servers, model, disagg, asked, answered
):
    server, prompt, turns = servers[disagg], [], []
    options = {"model": model, "max_tokens": answered, "logprobs": 1}
    for turn in range(5):
        prompt = prompt + random_prompt(f"{disagg} {asked} {turn}", asked)
        reply = server.complete(prompt, **options)
        turns.append((prompt, reply))
        prompt = prompt + reply["choices"][0]["token_ids"]
    for number, (prompt, reply) in enumerate(turns):
        assert reply["splitserve"]["computed_prompt_tokens"] <= asked + BLOCK
        if disagg == "always" or number == 0:
            assert_handed_off(reply)
        afresh = server.complete(prompt, **options, cache_salt=f"afresh {disagg} {number}")
        assert (cached(afresh), output_of(afresh)) == (0, output_of(reply))
    if disagg == "always":
        assert all(reply["splitserve"]["borrowed_prompt_tokens"] for _, reply in turns[1:])
    server.wait_until_nothing_is_held()


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(("disagg", "own_tokens"), [("always", 3), ("auto", 40)])
def test_a_herd_with_one_prefix_is_shared_between_the_prefill_workers(
    servers, disagg, own_tokens, warm
):
    server, prefix = servers[disagg], random_prompt(f"herd {disagg} {warm}", 400)
    if warm:
        server.complete(prefix, max_tokens=1)
    server.wait_until_nothing_is_held()  # or its last poll may show the other router's herd
    together = threading.Barrier(32)

    def one(number):
        together.wait()
        return server.complete(prefix + random_prompt(number, own_tokens), max_tokens=4)

    with ThreadPoolExecutor(32) as clients:
        replies = list(clients.map(one, range(32)))
    counts = Counter(reply["splitserve"]["prefill_worker"] for reply in replies)
    fewest, most = sorted(counts[worker["id"]] for worker in server.workers("prefill")[:2])
    # How many `auto` leaves to decode follows from measured speeds, and so from the machine's load.
    assert fewest + most + counts[None] * (disagg == "auto") == 32
    assert 0 < most <= 3 * fewest, counts
    server.wait_until_nothing_is_held()


def over_grpc(server, prompt, timeout=60, **fields):
    fields.setdefault("sampling", {"max_tokens": 1})
    with grpc.insecure_channel(server.grpc) as channel:
        request = GenerateRequest(prompt_token_ids={"ids": prompt}, **fields)
        try:
            return list(InferenceStub(channel).Generate(request, timeout=timeout))[-1]
        except grpc.RpcError as error:
            return error.code()


@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_a_salt_keeps_prefixes_apart_over_both_apis(servers, model):
    server, prompt = servers["always"], random_prompt("salted", 65)
    salts = ["a", "b", None, "a", None]
    replies = [server.complete(prompt, model=model, max_tokens=1, cache_salt=s) for s in salts]
    assert list(map(cached, replies)) == [0, 0, 0, 64, 64]
    last = [over_grpc(server, prompt, model=model, cache_salt=salt) for salt in ("b", "é")]
    assert [message.usage.cached_tokens for message in last] == [64, 0]


def test_a_second_router_finds_what_the_first_has_had_cached(servers):
    first, second = servers["auto"], servers["always"]
    prompts = [random_prompt(f"shared {number}", 65) for number in range(6)]
    for prompt in prompts:
        first.complete(prompt, max_tokens=1)
    eventually(lambda: len(in_sync(second)) == 8)
    assert [cached(second.complete(prompt, max_tokens=1)) for prompt in prompts[::-1]] == [64] * 6


def test_models_are_listed_and_an_unknown_one_is_told_their_names(servers):
    http = servers["auto"].http
    assert [card["id"] for card in http.get("/v1/models").json()["data"]] == ["dense", "hybrid"]
    assert [w["model"] for w in servers["auto"].workers()] == ["dense"] * 4 + ["hybrid"] * 4
    assert [servers["auto"].complete("a", model=m)["model"] for m in (None, "hybrid")] == [
        "dense",
        "hybrid",
    ]
    response = http.post("/v1/completions", json={"model": "other", "prompt": "a"})
    assert response.status_code == 404
    assert "'dense' or 'hybrid'" in response.text


def test_a_model_without_workers_fails_alone_and_health_says_why(dense, tmp_path):
    file, nowhere = tmp_path / "models.toml", f"127.0.0.1:{free_port()}"
    file.write_text(
        f"[[models]]\nmodel = '{dense.model}'\nserved_model_name = 'absent'\n"
        f"decode_workers = '{nowhere}'\n"
    )
    with dense.router(f"--more-models={file}") as server:
        health = server.http.get("/health")
        assert (health.status_code, list(health.json()["unavailable"])) == (200, ["absent"])
        for response in [
            server.http.get("/health?model=absent"),
            server.http.post("/v1/completions", json={"model": "absent", "prompt": "a"}),
        ]:
            assert response.status_code == 503
            assert f"{nowhere} is starting and does not answer" in response.text
        assert_handed_off(server.complete(random_prompt("present", 20)))


def index_equals_the_caches(server):
    for worker in server.workers():
        with grpc.insecure_channel(worker["address"]) as channel:
            parts = list(CacheStub(channel).Snapshot(SnapshotRequest(), timeout=60))
        blocks = [block for part in parts for block in part.groups[0].hashes]
        checkpoints = [block for part in parts for g in part.groups[1:] for block in g.hashes]
        expected = len(blocks), len(checkpoints), f"{reduce(xor, blocks + checkpoints, 0):016x}"
        if tuple(map(worker["index"].get, ("blocks", "checkpoints", "checksum"))) != expected:
            return False
    return True


@pytest.mark.parametrize("model", [pytest.param("dense", marks=pytest.mark.slow), "hybrid"])
def test_after_churn_the_index_equals_the_caches_with_and_without_lost_events(request, model):
    pool = request.getfixturevalue(model)

    def churn(seed):
        def one(number):
            prompt = random_prompt(number % 3, 40) + random_prompt(f"{seed} {number}", 200)
            server.complete(prompt, max_tokens=20)

        with ThreadPoolExecutor(4) as clients:
            list(clients.map(one, range(32)))
        eventually(lambda: index_equals_the_caches(server))
        counters = ("resyncs", "dropped_events", "malformed_events")
        return [sum(worker["index"][name] for worker in server.workers()) for name in counters]

    with pool.router("--disagg=always") as server:
        assert churn("calm") == [4, 0, 0]
        pool.lossy.touch()
        try:
            resyncs, dropped, malformed = churn("lossy")
        finally:
            pool.lossy.unlink()
        assert (resyncs > 4, dropped > 0, malformed > 0) == (True, True, True)
        assert all(w["index"]["blocks"] > w["blocks_total"] / 2 for w in server.workers("prefill"))


@contextlib.contextmanager
def steady_load(server):
    """Every request must succeed. Yields the decode workers of those that have."""
    served, stop = [], threading.Event()

    def client():
        while not stop.wait(0.02):
            served.append(server.complete([7] * 20, max_tokens=8)["splitserve"]["decode_worker"])

    with ThreadPoolExecutor() as clients:
        running = [clients.submit(client) for _ in range(3)]
        try:
            yield served
        finally:
            stop.set()
        for future in running:
            future.result()


def test_a_router_killed_under_load_is_replaced_by_one_that_routes_by_cache(dense, servers):
    prompts = [random_prompt(f"restart {number}", 65) for number in range(6)]
    with steady_load(servers["always"]):
        with dense.router("--disagg=always") as server:
            for prompt in prompts:
                server.complete(prompt, max_tokens=1)
            with endless_stream(server):
                server.process.popen.kill()
        with dense.router("--disagg=always") as server:
            assert [cached(server.complete(p, max_tokens=1)) for p in prompts[::-1]] == [64] * 6
    servers["always"].wait_until_nothing_is_held()


def test_workers_join_and_leave_by_name_without_breaking_a_stream(dense, tmp_path):
    hosts, switch = tmp_path / "hosts", tmp_path / "nsswitch.conf"
    hosts.write_text("127.0.0.1 localhost\n")
    switch.write_text("hosts: files\n")
    mounts = f"mount --bind {hosts} /etc/hosts && mount --bind {switch} /etc/nsswitch.conf"
    private = [require_program("unshare"), "-rm", "sh", "-c", f'{mounts} && exec "$@"', "sh"]
    if subprocess.run([*private, "true"]).returncode:
        pytest.skip("there are no private mount namespaces here")

    def publish(*addresses):
        # In one write of one length, so that the resolver never sees half a file.
        with hosts.open("r+") as file:
            file.write("".join(f"{a} decode.test\n" for a in addresses).ljust(99) + "\n")

    def states():
        return {w["address"]: w["state"] for w in server.workers("decode")}

    four, six = dense.addresses("decode")
    name = f"dns:///decode.test:{four.rpartition(':')[2]}"
    with dense.router(f"--decode-workers={name}", ready=2, command=(*private, *COMMAND)) as server:
        assert f"{name} does not resolve" in server.http.get("/health").text
        publish("127.0.0.1")
        eventually(lambda: states() == {four: "ready"})
        with steady_load(server) as served:
            with endless_stream(server) as lines:
                publish("127.0.0.1", "::1")
                eventually(lambda: len(set(served)) == 2)
                publish("::1")
                eventually(lambda: states() == {four: "draining", six: "ready"})
                for line in itertools.islice(lines, 20):
                    assert json.loads(line.removeprefix("data: "))["choices"]
                since = len(served) + 3
                eventually(lambda: len(served) > since + 20)
                staying, leaving = server.workers("decode")
                assert (leaving["state"], leaving["running"]) == ("draining", 1)
                assert set(served[-10:]) == {staying["id"]}
            eventually(lambda: states() == {six: "ready"})
        eventually(lambda: index_equals_the_caches(server))
        assert "Traceback" not in server.process.output


def waiting(server):
    return sum(worker["waiting"] for worker in server.workers("decode"))


def test_overload_is_refused_only_when_every_worker_is_full_and_before_any_prefill(servers):
    server, other = servers["always"], servers["auto"]
    options = {"model": "hybrid", "max_tokens": 1}
    with ThreadPoolExecutor() as clients, contextlib.ExitStack() as streams:
        for _ in range(2):
            streams.enter_context(endless_stream(other, model="hybrid"))
        # This router has seen neither stream, and so has to find the room by asking.
        queued = [clients.submit(server.complete, [6] * 40, **options) for _ in range(4)]
        eventually(lambda: waiting(server) == 4)
        steps = [worker["steps"] for worker in server.workers("prefill")]
        response = server.http.post("/v1/completions", json={"prompt": [8] * 40, **options})
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert over_grpc(server, [8] * 40, model="hybrid") == grpc.StatusCode.RESOURCE_EXHAUSTED
        assert [worker["steps"] for worker in server.workers("prefill")] == steps
    for future in queued:
        assert_handed_off(future.result())
    server.wait_until_nothing_is_held()


@pytest.fixture(scope="module")
def narrow(hybrid):
    """Room for three requests, on one decode worker."""
    decode = f"--decode-workers={hybrid.addresses('decode')[0]}"
    with hybrid.router(decode, "--max-requests=3", ready=3) as server:
        yield server


@pytest.mark.parametrize("api", ["http", "grpc"])
def test_a_lower_priority_number_overtakes_and_the_router_has_a_limit(narrow, api):
    """Of two requests with one prompt, the one that runs second finds it cached."""
    prompt = random_prompt(f"priority {api}", 65)

    def cached_tokens(priority):
        if api == "grpc":
            return over_grpc(narrow, prompt, priority=priority).usage.cached_tokens
        return cached(narrow.complete(prompt, max_tokens=1, priority=priority))

    # The stream outranks both, or the urgent one would preempt it and never wait.
    with ThreadPoolExecutor() as clients, endless_stream(narrow, priority=-2):
        earlier = clients.submit(cached_tokens, 0)
        eventually(lambda: waiting(narrow) == 1)
        urgent = clients.submit(cached_tokens, -1)
        eventually(lambda: waiting(narrow) == 2)
        response = narrow.http.post("/v1/completions", json={"prompt": "a"})
        assert (response.status_code, "--max-requests" in response.text) == (429, True)
    assert (urgent.result(), earlier.result()) == (0, 64)
    narrow.wait_until_nothing_is_held()


def test_a_deadline_ends_a_request_in_the_queue_or_in_mid_stream(narrow):
    with endless_stream(narrow):
        response = narrow.http.post("/v1/completions", json={"prompt": "a", "timeout": 0.2})
        assert (response.status_code, response.json()["error"]["code"]) == (408, "request_timeout")
        assert over_grpc(narrow, [5], timeout=0.5) == grpc.StatusCode.DEADLINE_EXCEEDED
        eventually(lambda: waiting(narrow) == 0)
    with endless_stream(narrow, timeout=2) as lines:
        *chunks, error, _ = (line.removeprefix("data: ") for line in lines)
    assert json.loads(error)["error"]["code"] == "request_timeout"
    assert {json.loads(chunk)["choices"][0]["finish_reason"] for chunk in chunks} == {None}
    narrow.wait_until_nothing_is_held()
