"""Drains, role switches and suspensions, between a sharded and a whole hybrid worker."""

import contextlib
import os
import signal
import sys
from functools import partial

import pytest

from splitserve.common.sampling.params import SamplingParams
from tests.support.checkpoints import TINY
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.processes import FREE_PORTS, Process, Server, assert_handed_off, eventually
from tests.support.streams import Stream, all_ready, control, describe, under_way
from tests.support.workers import WorkerProcess

PROMPTS = [random_prompt(n, 5 + 9 * n) for n in range(16)]
LENGTH = 400


@pytest.fixture(scope="module")
def hybrid(models):
    return models.target("nemotron_h")


@pytest.fixture(scope="module")
def brake(tmp_path_factory):
    return tmp_path_factory.mktemp("brake") / "on"


def braked_worker(model, brake, flags=""):
    command = sys.executable, "-m", "tests.support.slow_worker"
    return WorkerProcess("decode", model, flags, env={"CRAWL": str(brake)}, command=command)


@pytest.fixture(scope="module")
def worker(hybrid, brake):
    return partial(braked_worker, hybrid, brake)


@pytest.fixture
def crawling(brake):
    """No reply ends within the block."""

    @contextlib.contextmanager
    def block():
        brake.touch()
        try:
            yield
        finally:
            brake.unlink()

    return block


@pytest.fixture(scope="module")
def steady(worker):
    """Two decode workers that no test ends."""
    with worker("--host-cache-gb=0.05") as with_host_tier, worker() as without:
        yield with_host_tier, without


@contextlib.contextmanager
def router(model, *workers, flags=""):
    addresses = ",".join(worker.worker_address() for worker in workers)
    with Process(
        "router", model, *FREE_PORTS, f"--decode-workers={addresses}", *flags.split()
    ) as p:
        server = Server(p)
        all_ready(server)
        with contextlib.closing(server.http):
            yield server


def start(server, prompts=PROMPTS, length=LENGTH, **options):
    options |= {"max_tokens": length, "temperature": 1.0, "logprobs": 0, "seed": 1}
    return under_way([Stream(server, prompt=prompt, **options) for prompt in prompts])


def outputs(streams):
    return [[(c["tokens"], c["logprobs"]) for c in stream.output()] for stream in streams]


def total(streams, count):
    return sum(stream.route[count] for stream in streams)


@pytest.fixture(scope="module")
def expected(hybrid):
    return expected_of(hybrid, PROMPTS)


def expected_of(model, prompts):
    params = SamplingParams(LENGTH, seed=1, logprobs=0)
    sequences = generate(make_engine(model, kv_cache_gb=0.05), [(p, params) for p in prompts])
    return [
        [([s.token for s in q.output.samples], [s.logprob for s in q.output.samples])]
        for q in sequences
    ]


def start_on_the_first(server, prompts):
    other = server.workers()[1]
    control(server, other, "suspend")
    streams = start(server, prompts)
    control(server, other, "resume")
    return streams


def test_a_drain_from_tp_2_to_tp_1_moves_16_requests_and_computes_nothing_again(
    hybrid, worker, steady, crawling
):
    with (
        worker("--tp 2 --block-size 24") as sharded,
        router(hybrid, sharded, steady[0]) as server,
    ):
        with crawling():
            streams = start_on_the_first(server, PROMPTS)
            assert control(server, server.workers()[0], "drain")["state"] == "draining"
            assert sharded.popen.wait(60) == 0
        replies = outputs(streams)
    moves = [(s.route["migrations"], s.route["failovers"]) for s in streams]
    assert (moves, total(streams, "recomputed_tokens")) == ([(1, 0)] * 16, 0)

    # The two round differently, so one engine scores the replies, and need not have picked them.
    texts = [prompt + tokens for prompt, [(tokens, _)] in zip(PROMPTS, replies, strict=True)]
    scoring = SamplingParams(1, prompt_logprobs=0)
    scored = generate(make_engine(hybrid), [(text, scoring) for text in texts])
    for sequence, [(_, logprobs)] in zip(scored, replies, strict=True):
        assert logprobs == pytest.approx(
            [s.logprob for s in sequence.output.scores[-LENGTH:]], abs=1e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize("family", TINY)
def test_a_drain_of_any_family_changes_no_bit(models, brake, crawling, family):
    folder, prompts = models.target(family), PROMPTS[::5]
    worker = partial(braked_worker, folder, brake)
    with (
        worker("--block-size 7") as first,
        worker() as other,
        router(folder, first, other) as server,
    ):
        with crawling():
            streams = start_on_the_first(server, prompts)
            control(server, server.workers()[0], "drain")
            assert first.popen.wait(60) == 0
        assert outputs(streams) == expected_of(folder, prompts)
    assert (total(streams, "migrations"), total(streams, "recomputed_tokens")) == (len(prompts), 0)


def test_a_stopped_rank_ends_its_worker_and_its_requests_finish_elsewhere(
    hybrid, worker, steady, crawling, expected
):
    with (
        worker("--pp 2 --peer-timeout=4") as pipeline,
        router(hybrid, pipeline, steady[0]) as server,
    ):
        with crawling():
            streams = start_on_the_first(server, PROMPTS[:3])
            os.kill(server.workers()[0]["pids"][1], signal.SIGSTOP)
        assert outputs(streams) == expected[:3]
        assert (total(streams, "failovers"), pipeline.popen.wait(60)) == (3, 1)
        eventually(lambda: server.workers()[0]["state"] == "dead")


def test_a_drain_with_nowhere_to_go_finishes_in_place_and_so_does_a_routers(
    hybrid, worker, crawling, expected
):
    with worker() as only, router(hybrid, only) as server:
        with crawling():
            streams = start(server, PROMPTS[:3])
            for process, said in [(only, "is draining"), (server.process, "finishing the open")]:
                process.popen.terminate()
                process.wait_for(said)
        assert (outputs(streams), total(streams, "migrations")) == (expected[:3], 0)
        assert (only.popen.wait(60), server.process.popen.wait(60)) == (0, 0)


def test_a_role_switch_under_load_moves_the_requests_and_keeps_the_process(
    hybrid, steady, crawling, expected
):
    with router(hybrid, *steady, flags="--router-policy=round-robin") as server:
        first, second = server.workers()
        with crawling():
            streams = start(server, PROMPTS[:6])
            assert control(server, first, "role", role="prefill")["role"] == "prefill"
            eventually(lambda: describe(second["address"]).running == 6)
        assert outputs(streams) == expected[:6]
        assert (total(streams, "migrations"), total(streams, "recomputed_tokens")) == (3, 0)

        route = server.complete(random_prompt("role", 200))["splitserve"]
        assert (route["prefill_worker"], route["decode_worker"]) == (first["id"], second["id"])
        for target, body, status in [
            (second, {"role": "prefill"}, 409),
            (second, {"role": "both"}, 400),
            ({"id": "nobody"}, {"role": "decode"}, 404),
        ]:
            response = server.http.post(f"/v1/workers/{target['id']}/role", json=body)
            assert response.status_code == status

        assert control(server, first, "role", role="decode")["pids"] == first["pids"]
        served = {server.complete([5])["splitserve"]["decode_worker"] for _ in range(2)}
        assert served == {first["id"], second["id"]}


def moved_to_the_second(server):
    """Two streams. The worker that they left is ready for them again."""
    streams, (first, second) = start_on_the_first(server, PROMPTS[:2]), server.workers()
    control(server, first, "role", role="prefill")
    eventually(lambda: describe(second["address"]).running == 2)
    control(server, first, "role", role="decode")
    eventually(lambda: not describe(first["address"]).running)
    return streams


def test_a_stream_that_has_moved_fails_over_when_its_new_worker_dies(
    hybrid, worker, steady, crawling, expected
):
    with worker() as doomed, router(hybrid, steady[0], doomed) as server:
        with crawling():
            streams = moved_to_the_second(server)
            doomed.popen.kill()
        assert outputs(streams) == expected[:2]
        assert (total(streams, "migrations"), total(streams, "failovers")) == (2, 2)


def test_a_stream_that_has_moved_moves_again_when_its_new_worker_freezes(
    hybrid, steady, crawling, expected
):
    with router(hybrid, *steady, flags="--peer-timeout=60") as server:
        with crawling():
            streams, first = moved_to_the_second(server), server.workers()[0]
            steady[1].popen.send_signal(signal.SIGSTOP)
            try:
                eventually(lambda: describe(first["address"]).running == 2)
            finally:
                steady[1].popen.send_signal(signal.SIGCONT)
        assert outputs(streams) == expected[:2]
        assert (total(streams, "migrations"), total(streams, "failovers")) == (4, 0)


@pytest.mark.parametrize("has_host_tier", [True, False])
def test_a_suspended_worker_holds_nothing_and_goes_on_later(
    hybrid, steady, crawling, expected, has_host_tier
):
    process = steady[not has_host_tier]
    with router(hybrid, process) as server:
        with crawling():
            streams, [only] = start(server, PROMPTS[:4]), server.workers()
            asleep = control(server, only, "suspend")
        assert (asleep["state"], asleep["waiting"], asleep["blocks_held"]) == ("suspended", 4, 0)
        assert (asleep["state_slots_held"], bool(asleep["host_blocks_used"])) == (0, has_host_tier)
        assert server.http.get("/health").status_code == 503
        assert describe(only["address"]).steps == asleep["steps"]
        control(server, only, "resume")
        assert (outputs(streams), total(streams, "failovers")) == (expected[:4], 0)


def test_a_peer_reads_from_a_worker_whose_memory_was_given_back(hybrid, steady):
    with (
        WorkerProcess("prefill", hybrid) as prefill,
        router(
            hybrid, steady[0], flags=f"--disagg=always --prefill-workers={prefill.worker_address()}"
        ) as server,
    ):
        before = server.complete(PROMPTS[9], logprobs=0, cache_salt="before")
        for action in ("suspend", "resume"):
            control(server, server.workers("prefill")[0], action)
        after = server.complete(PROMPTS[9], logprobs=0, cache_salt="after")
        assert_handed_off(after)
        assert after["choices"] == before["choices"]

        for process in (prefill, server.process):
            process.popen.send_signal(signal.SIGUSR1)
            process.wait_for(r"(?s)Current thread .*Task .* in (run|_watch)\n")
        assert_handed_off(server.complete(PROMPTS[9], cache_salt="still"))


@pytest.mark.parametrize(
    "flags", ["--host-cache-gb=0.05 --pp 2", pytest.param("", marks=pytest.mark.slow)]
)
def test_a_pool_a_quarter_the_size_of_the_load_changes_no_output(hybrid, expected, flags):
    block_bytes = make_engine(hybrid).info.group_bytes[0]
    length = 240  # shorter replies are preempted about 8 times, by how they happen to arrive
    load = sum(len(prompt) + length for prompt in PROMPTS) // 16 * block_bytes
    flags += f" --kv-cache-gb={load / 4 / 2**30} --state-cache-gb=0.01"
    with WorkerProcess("decode", hybrid, flags) as small, router(hybrid, small) as server:
        streams = start(server, length=length)
        assert outputs(streams) == [
            [(t[:length], logprobs[:length])] for [(t, logprobs)] in expected
        ]
        assert total(streams, "preemptions") >= 8
        assert bool(small.describe().host_blocks_used) == ("host" in flags)
        small.wait_until_nothing_is_held()
