"""Services started one by one, which then stop, die and come back."""

import contextlib
import json
import signal

import pytest

from tests.support.checkpoints import copy_with, save_tiny_checkpoint
from tests.support.engines import random_prompt
from tests.support.processes import (
    FREE_PORTS,
    Process,
    Server,
    assert_handed_off,
    eventually,
    free_port,
    output_of,
)

PROMPT = random_prompt("faults", 50)
LONG = 200_000


class Fleet:
    def __init__(self, model, processes):
        self._model, self._processes = model, processes
        self.ports = {"prefill": free_port(), "decode": free_port()}
        self.workers = {}
        addresses = [f"--{role}-workers=127.0.0.1:{port}" for role, port in self.ports.items()]
        self.server = Server(
            self._start(
                "router", model, *FREE_PORTS, "--disagg=always", "--failover-timeout=1", *addresses
            )
        )

    def start(self, role, model=None):
        limits = ["--kv-cache-gb=0.2", "--threads=1", "--max-running=1", "--max-queue=0"]
        port = f"--grpc-port={self.ports[role]}"
        self.workers[role] = self._start(role, model or self._model, port, *limits).popen

    def restart(self, role, model=None):
        self.workers[role].kill()
        self.wait_for(role, "dead")
        self.start(role, model)
        self.wait_for(role, "ready")

    def wait_for(self, role, state):
        eventually(lambda: self.server.workers(role)[0]["state"] == state, timeout=180)

    @contextlib.contextmanager
    def stopped(self, role):
        self.workers[role].send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.workers[role].send_signal(signal.SIGCONT)

    def _start(self, *arguments):
        return self._processes.enter_context(Process(*arguments, "--peer-timeout=3"))


@pytest.fixture(scope="module")
def started(tiny, tmp_path_factory):
    model = copy_with(tiny, tmp_path_factory.mktemp("long") / "m", max_position_embeddings=2 * LONG)
    with contextlib.ExitStack() as processes:
        fleet = Fleet(model, processes)
        early = [
            fleet.server.http.get("/health"),
            fleet.server.http.post("/v1/completions", json={"prompt": "a"}),
        ]
        fleet.start("decode")
        fleet.start("prefill")
        yield fleet, early


@pytest.fixture
def fleet(started):
    fleet, _ = started
    fleet.wait_for("prefill", "ready")
    fleet.wait_for("decode", "ready")
    yield fleet
    fleet.server.wait_until_nothing_is_held()


@pytest.fixture
def calm(fleet):
    reply = fleet.server.complete(PROMPT, logprobs=1)
    assert_handed_off(reply)
    fleet.server.wait_until_nothing_is_held()
    return output_of(reply)


def test_a_router_without_workers_says_why_it_cannot_serve(started):
    for response in started[1]:
        assert response.status_code == 503
        assert "no decode worker is ready" in response.text


@pytest.mark.parametrize("restarts", [1, pytest.param(5, marks=pytest.mark.slow)])
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_new_process_at_an_old_address_is_a_new_worker(fleet, calm, role, restarts):
    ids = {fleet.server.workers(role)[0]["id"]}
    for _ in range(restarts):
        fleet.restart(role)
        reply = fleet.server.complete(PROMPT, logprobs=1)
        assert_handed_off(reply)
        assert output_of(reply) == calm
        ids.add(reply["splitserve"][f"{role}_worker"])
    assert len(ids) == restarts + 1


def test_a_silent_prefill_worker_does_not_show_in_the_output(fleet, calm):
    with fleet.stopped("prefill"):
        reply = fleet.server.complete(PROMPT, logprobs=1)
    assert output_of(reply) == calm
    assert reply["splitserve"]["prefill_worker"] is None


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL])
def test_a_stream_that_no_worker_can_continue_ends_with_an_error(fleet, number):
    with fleet.server.stream(PROMPT, max_tokens=LONG) as response:
        events = (line.removeprefix("data: ") for line in response.iter_lines() if line)
        first = next(events)
        fleet.workers["decode"].send_signal(number)
        *chunks, error, done = events
    assert not any(json.loads(chunk)["choices"][0]["finish_reason"] for chunk in [first, *chunks])
    assert (json.loads(error)["error"]["code"], done) == ("service_unavailable", "[DONE]")
    eventually(lambda: fleet.server.http.get("/health").status_code == 503)
    if number == signal.SIGKILL:
        fleet.start("decode")
    else:
        fleet.workers["decode"].send_signal(signal.SIGCONT)
    fleet.wait_for("decode", "ready")


def test_a_full_worker_answers_429_before_any_prefill(fleet):
    with fleet.server.stream(PROMPT, max_tokens=LONG):
        response = fleet.server.http.post("/v1/completions", json={"prompt": "a"})
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")


def test_workers_with_different_weights_are_not_paired(fleet, calm, tmp_path):
    fleet.restart(
        "prefill", save_tiny_checkpoint(tmp_path, "llama", seed=1, max_position_embeddings=2 * LONG)
    )
    reply = fleet.server.complete(PROMPT, logprobs=1)
    assert (output_of(reply), reply["splitserve"]["prefill_worker"]) == (calm, None)
    assert "different models" in fleet.server.process.output
    fleet.restart("prefill")


def test_a_router_for_another_model_does_not_use_the_workers(fleet, tiny):
    workers = f"--decode-workers=127.0.0.1:{fleet.ports['decode']}"
    with Process("router", tiny, *FREE_PORTS, workers) as process:
        assert Server(process).http.get("/health").status_code == 503
        assert "serves another model" in process.output
