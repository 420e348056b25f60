"""Starting, refusing to start, and stopping."""

import json
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.checkpoints import copy_with
from tests.support.processes import FREE_PORTS, Process, eventually, free_port, run_command, up


def assert_one_line_error(arguments, *expected, env=None):
    result = run_command(*arguments, env=env)
    assert result.returncode != 0
    [line] = (result.stdout + result.stderr).splitlines()
    assert line.startswith("error: ")
    assert all(part in line for part in expected), line


def test_an_unknown_model(tmp_path):
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", "HF_HOME": str(tmp_path)}
    hub["SPLITSERVE_LOG_LEVEL"] = "warning"  # a hub that is slow to fail earns a progress line
    assert_one_line_error(["up", "no/such-model", *FREE_PORTS], "no/such-model", "name", env=hub)
    assert_one_line_error(["up", tmp_path / "gone", *FREE_PORTS], "gone is not a folder")
    assert_one_line_error(["up", tmp_path, *FREE_PORTS], "no config.json")


@pytest.mark.parametrize(
    ("changes", "expected"),
    [({"model_type": "gpt2"}, ["'gpt2'", "llama"]), ({"hidden_act": "relu"}, ["hidden_act"])],
)
def test_an_unsupported_config(tiny, tmp_path, changes, expected):
    assert_one_line_error(
        ["up", copy_with(tiny, tmp_path / "m", **changes), *FREE_PORTS], *expected
    )


def test_a_truncated_weights_file(tiny, tmp_path):
    weights = copy_with(tiny, tmp_path / "m") / "model.safetensors"
    os.truncate(weights, weights.stat().st_size - 100)
    assert_one_line_error(["up", weights.parent, *FREE_PORTS], str(weights), "download it again")


@pytest.mark.parametrize(
    ("command", "flag"),
    [("up", "--http-port"), ("up", "--grpc-port"), ("decode", "--grpc-port")],
)
def test_a_port_in_use(tiny, command, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        free = FREE_PORTS if command == "up" else ()
        assert_one_line_error([command, tiny, *free, flag, port], f"port {port}", "in use", flag)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--kv-cache-gb 1e-6", ["--kv-cache-gb", "one block", "or more"]),
        ("--max-model-len 5000", ["--max-model-len", "1024 or less"]),
        ("--no-such-flag", ["--no-such-flag", "--help"]),
    ],
)
def test_a_setting_that_cannot_work(tiny, flags, expected):
    assert_one_line_error(["up", tiny, *FREE_PORTS, *flags.split()], *expected)


def test_an_error_that_every_worker_finds_is_printed_once(tiny, tmp_path):
    model = copy_with(tiny, tmp_path / "m", num_hidden_layers=4)
    assert_one_line_error(["up", model, *FREE_PORTS, "--log-level=warning"], "model.layers.3")


def test_chat_without_a_server():
    result = run_command("chat", "--url", f"http://127.0.0.1:{free_port()}", typed="hi\n")
    assert result.returncode == 1
    assert "Start `splitserve up`" in result.stderr


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_supervisor(tiny, number):
    with up(tiny, "--kv-cache-gb", "0.01") as server:
        supervisor = server.process.popen
        children = server.process.descendants()
        assert len(children) == 3
        supervisor.send_signal(number)
        if number == signal.SIGKILL:
            eventually(lambda: not any(map(is_running, children)))
        else:
            assert supervisor.wait(60) == 0
            assert not any(map(is_running, children))
        assert "Traceback" not in server.process.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nor_when_it_is_stopped_while_they_start(tiny, number):
    with Process("up", tiny, *FREE_PORTS, from_scratch=True) as process:
        supervisor = psutil.Process(process.popen.pid)
        eventually(lambda: len(supervisor.children()) == 3)
        children = supervisor.children()
        supervisor.send_signal(number)
        eventually(lambda: not any(map(is_running, children)))
        assert "Traceback" not in process.output


def test_stopping_ends_open_requests_with_proper_errors(tiny, tmp_path):
    model = copy_with(tiny, tmp_path / "long", max_position_embeddings=200_000)
    body = {"prompt": "a", "max_tokens": 150_000, "ignore_eos": True}
    with up(model, "--prefill=0", "--kv-cache-gb=0.2") as server, ThreadPoolExecutor() as pool:
        whole = pool.submit(server.http.post, "/v1/completions", json=body)
        with server.stream(**body) as response:
            eventually(lambda: server.workers()[0]["running"] == 2)
            server.process.popen.send_signal(signal.SIGINT)
            *_, error, _ = filter(None, response.iter_lines())
        assert json.loads(error.removeprefix("data: ")) == whole.result().json()
        assert whole.result().json()["error"]["message"] == "the server is stopping"
        assert whole.result().status_code == 503
        assert server.process.popen.wait(60) == 0
        assert not re.search("dead|WARNING", server.process.output)
        assert "Traceback" not in server.process.output


def test_workers_are_started_again_and_the_stack_stops_without_its_router(tiny):
    with up(tiny, "--kv-cache-gb", "0.01", env={"SPLITSERVE_MAX_MODEL_LEN": "64"}) as server:
        too_long = server.http.post("/v1/completions", json={"prompt": [5] * 64})
        assert "context length is 64" in too_long.text
        first = server.complete("the quick brown fox", max_tokens=5)
        assert first["splitserve"]["transport"] == "nixl"

        before = server.workers()
        for worker in before:
            os.kill(worker["pids"][0], signal.SIGKILL)
        again = server.complete("the quick brown fox", max_tokens=5)
        assert again["choices"] == first["choices"]
        eventually(lambda: {worker["state"] for worker in server.workers()} == {"ready"})
        for old, new in zip(before, server.workers(), strict=True):
            assert (old["address"], old["id"] == new["id"]) == (new["address"], False)

        server.process.child("router").kill()
        assert server.process.popen.wait(60) == 1
        assert "error: the router process" in server.process.output


def test_everything_listens_on_loopback_and_only_workers_load_torch(stack):
    workers = {pid for worker in stack.workers() for pid in worker["pids"]}
    supervisor = psutil.Process(stack.process.popen.pid)
    children = supervisor.children()
    assert len(children) == 3
    for process in [supervisor, *children]:
        hosts = {c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
        assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1"}
        if psutil.LINUX:
            has_torch = any("libtorch" in mapping.path for mapping in process.memory_maps())
            assert has_torch == (process.pid in workers)
