"""One stack for several teams, whose routers and workers are lost under them."""

import asyncio
import contextlib
import json
import os
import signal
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from splitserve import AsyncClient, Client
from splitserve.common.base.errors import UnavailableError
from tests.support.checkpoints import copy_with
from tests.support.engines import random_prompt
from tests.support.processes import another_router, eventually, output_of, up
from tests.support.streams import Stream, all_ready, control, describe, under_way

FLAGS = "--disagg=always", "--threads=1", "--kv-cache-gb=0.1"
TENANTS = 'tenants = [{name = "red", keys = ["red"]}, {name = "blue", keys = ["blue"]}]'
SAMPLED = {"max_tokens": 600, "seed": 1, "temperature": 1.0, "ignore_eos": True, "logprobs": 0}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    return copy_with(tiny, tmp_path_factory.mktemp("long") / "m", max_position_embeddings=20_000)


@pytest.fixture(scope="module")
def tenants(tmp_path_factory):
    (path := tmp_path_factory.mktemp("tenants") / "tenants.toml").write_text(TENANTS)
    return path


@pytest.fixture(scope="module")
def started(model, tenants, tmp_path_factory):
    own = f"--tenants={tenants}", f"--disk-cache={tmp_path_factory.mktemp('disk')}", "--api-key=op"
    # No test waits for a worker to count as dead.
    with up(model, *FLAGS, *own, "--decode=2", "--peer-timeout=600") as server:
        server.http.headers["Authorization"] = "Bearer op"
        yield server


@pytest.fixture
def server(started):
    all_ready(started)
    return started


def ask(server, key, prompt):
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 0}
    headers = {"Authorization": f"Bearer {key}"}
    return server.http.post(
        "/v1/completions", json=body | {"return_token_ids": True}, headers=headers
    )


def forget_memory(server):
    for worker in server.workers():
        control(server, worker, "suspend")
        control(server, worker, "resume")


def test_no_tenant_finds_anothers_prompt_in_memory_or_on_disk(server):
    def cached(key):
        replies.append(ask(server, key, random_prompt("secret", 300)).json())
        return replies[-1]["usage"]["prompt_tokens_details"]["cached_tokens"]

    replies = []
    assert [cached("red"), cached("red"), cached("op")] == [0, 288, 0]
    eventually(lambda: all(w["disk"]["indexed_tokens"] == 512 for w in server.workers()))
    forget_memory(server)
    assert [cached("blue"), cached("red")] == [0, 256]
    assert all(output_of(reply) == output_of(replies[0]) for reply in replies)


def test_keys_rotate_without_a_restart(server, tenants):
    tenants.write_text(TENANTS.replace('["blue"]', '["navy"]'))
    eventually(lambda: ask(server, "navy", [5]).status_code == 200)
    assert ask(server, "blue", [5]).status_code == 401


@contextlib.contextmanager
def two_routers(server, model, tenants):
    """The address of both, and a way to kill the one that a client finds first."""
    with another_router(server, model, f"--tenants={tenants}", "--disagg=always") as doomed:
        yield f"ipv4:{doomed.grpc},{server.grpc}", doomed.process.popen.kill


def steps_of(server):
    return sum(worker["steps"] for worker in server.workers("decode"))


def test_both_clients_go_on_at_another_router_and_generate_nothing_twice(server, model, tenants):
    with Client(server.grpc, api_key="red") as client:
        calm = client.generate([7] * 20, **SAMPLED)

    async def with_asyncio(address, kill):
        async with AsyncClient(address, api_key="red") as client:
            stream = client.stream([7] * 20, **SAMPLED)
            async for delta in stream:
                tokens.extend(delta.token_ids)
                if len(tokens) > 300:
                    kill()
            return await stream.result()

    def with_threads(address, kill):
        with Client(address, api_key="red") as client:
            for delta in (stream := client.stream([7] * 20, **SAMPLED)):
                tokens.extend(delta.token_ids)
                if len(tokens) > 300:
                    kill()
            return stream.result()

    for read in with_threads, lambda *given: asyncio.run(with_asyncio(*given)):
        tokens, before = [], steps_of(server)
        with two_routers(server, model, tenants) as both:
            result = read(*both)
        assert (result.choices, result.usage.completion_tokens) == (calm.choices, 600)
        assert steps_of(server) - before < 700
        [seen] = server.http.get(f"/v1/activity?id={result.request_id}").json()["requests"]
        assert (seen["resumed"], seen["tenant"]) == (True, "red")


def test_a_client_gives_up_when_no_router_comes_back(server, model):
    with (
        another_router(server, model) as doomed,
        Client(doomed.grpc, resume_timeout=0.5) as client,
    ):
        next(stream := client.stream([5], max_tokens=9000, ignore_eos=True))
        doomed.process.popen.kill()
        with pytest.raises(UnavailableError):
            stream.result()


@pytest.mark.parametrize("role", ["decode", "prefill"])
def test_a_frozen_worker_is_left_long_before_it_counts_as_dead(server, role):
    body = SAMPLED | {"prompt": random_prompt(role, 100)}
    streams = under_way([Stream(server, **body)]) if role == "decode" else []
    workers = server.workers(role)
    pid = max(workers, key=lambda worker: worker["running"])["pids"][0]
    os.kill(pid, signal.SIGSTOP)
    try:
        [stream] = streams or [Stream(server, **body)]
        output = stream.output()
    finally:
        os.kill(pid, signal.SIGCONT)
    assert (stream.route["failovers"], stream.route["migrations"] > 0) == (0, True)
    assert output == Stream(server, **body).output()


def test_a_drain_does_not_wait_for_a_client_that_is_not_reading(server):
    body = SAMPLED | {"prompt": [5] * 10, "logprobs": 100, "max_tokens": 5000}
    with server.stream(**body) as response:
        events = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        first = next(events)
        [worker] = [worker for worker in server.workers("decode") if worker["running"]]
        eventually(lambda: not describe(worker["address"]).running)
        control(server, worker, "drain")
        eventually(lambda: worker["id"] not in (w["id"] for w in all_ready(server)), timeout=45)
        *chunks, done = [first, *events]
    assert "Leaving" not in server.process.output
    assert (done, '"migrations":1' in chunks[-1]) == ("[DONE]", True)
    assert sum(len(json.loads(c)["choices"][0]["logprobs"]["tokens"]) for c in chunks) == 5000


def desired(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    [gauge] = [family for family in families if family.name == "splitserve_desired_workers"]
    return {sample.labels["role"]: sample.value for sample in gauge.samples}


@contextlib.contextmanager
def load(server, clients, prompt_tokens, max_tokens):
    def client(number):
        while not done.is_set():
            prompt = random_prompt(f"{number} {len(replies)}", prompt_tokens)
            replies.append(None)
            server.complete(prompt, max_tokens=max_tokens)

    done, replies = threading.Event(), []
    threads = [threading.Thread(target=client, args=[n]) for n in range(clients)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join()


def test_three_workers_switch_roles_as_the_load_turns(model):
    goals = "--first-token-limit=0.2", "--gap-limit=0.1", "--max-running=8"
    with up(model, *FLAGS, *goals, "--decode=2") as server:
        assert eventually(lambda: desired(server)) == {"prefill": 1, "decode": 2}
        with load(server, 6, 3000, 1):
            eventually(lambda: len(server.workers("prefill")) == 2)
            assert desired(server)["prefill"] > 1
        with load(server, 16, 4, 200):
            eventually(lambda: len(server.workers("decode")) == 2)
        assert server.process.output.count("Switching") == 2
        assert '"failed"' not in server.http.get("/v1/activity").text
