"""Runs the real command line, and talks to it."""

import atexit
import contextlib
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

from splitserve.common.rpc.channels import Access, connect_blocking
from splitserve.supervisor.tokens import saved_token
from tests.support.fork_server import Fork, can_fork, forks_of

COMMAND = (sys.executable, "-P", "-m", "splitserve")
FREE_PORTS = ("--http-port", "0", "--grpc-port", "0")
# 48 blocks of the tiny model in float32, which is 768 tokens.
TINY_STACK_FLAGS = ("--kv-cache-gb", str(48.5 * 9216 / 2**30), "--max-batch-tokens", "40")
TINY_POOL_TOKENS = 768


def eventually(condition, timeout=60, pause=0.02):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(pause)
    return result


def patiently(condition):
    """For what is slow to come, and costly to ask about."""
    return eventually(condition, timeout=240, pause=0.3)


def free_port():
    """One that stays free until the test binds it, however many tests run beside it.

    The system hands out no port this low by itself. Other test processes pass it over, as this one
    holds the UDP port of the same number from now on.
    """
    for port in random.SystemRandom().sample(range(20_000, 29_000), 100):
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            atexit.register(claim.close)
            return port
    raise AssertionError("no port is free")


def channel_to(address):
    """With the token that `up` has made, if that is the address of one of its workers."""
    return contextlib.closing(connect_blocking(address, Access(saved_token(address))))


def _start(command, streams, env, cwd, from_scratch):
    command, env = list(map(str, command)), os.environ | (env or {})
    if not from_scratch and can_fork(command, env):
        return Fork(command, env, {n: file.fileno() for n, file in enumerate(streams)}, cwd)
    stdin, stdout, stderr = streams
    return subprocess.Popen(command, stdin=stdin, stdout=stdout, stderr=stderr, env=env, cwd=cwd)


def run_command(*arguments, typed="", env=None, cwd=None, from_scratch=False):
    """Runs `splitserve` to its end. `env` adds to the environment."""
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(3)]
        stdin, stdout, stderr = streams
        stdin.write(typed)
        stdin.seek(0)
        process = _start([*COMMAND, *arguments], streams, env, cwd, from_scratch)
        stack.callback(process.kill)
        status = process.wait(300)
        stdout.seek(0)
        stderr.seek(0)
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


def _children_of(process):
    return {child: child.cmdline() for child in process.children()} | forks_of(process.pid)


class Process:
    """Our own commands come from the fork server, unless `from_scratch` is set."""

    def __init__(self, *arguments, command=COMMAND, env=None, cwd=None, from_scratch=False):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with Path(os.devnull).open() as nothing, self._log.open("w") as log:
            self.popen = _start([*command, *arguments], [nothing, log, log], env, cwd, from_scratch)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.send_signal(signal.SIGCONT)
        self.popen.terminate()
        try:
            self.popen.wait(30)
        finally:
            self.popen.kill()
            print(self.output)  # pytest shows it after a failure
            self._folder.cleanup()

    @property
    def output(self):
        return self._log.read_text()

    def descendants(self):
        """Each `psutil.Process` that it has started, directly or not, with its command line."""
        found, parents = {}, [psutil.Process(self.popen.pid)]
        while parents:
            children = _children_of(parents.pop())
            found |= children
            parents += children
        return found

    def child(self, word):
        """The one with that word in its command line."""
        [child] = [child for child, command in self.descendants().items() if word in command]
        return child

    def wait_for(self, pattern):
        def found():
            running = self.popen.poll() is None
            match = re.search(pattern, self.output)
            assert match or running, self.output
            return match

        return eventually(found, timeout=180)

    def worker_address(self):
        return self.wait_for(r'is serving on ([^\s"]+)["\n]')[1]


class Server:
    """A client of a running router."""

    def __init__(self, process):
        self.process = process
        self.url, self.grpc = process.wait_for(
            r'Serving HTTP on (\S+) and gRPC on ([^\s"]+)["\n]'
        ).groups()
        self.http = httpx.Client(
            base_url=self.url,
            timeout=180,
            limits=httpx.Limits(max_connections=None),
            # Its pool may close an idle connection just as another thread takes it.
            headers={"Connection": "close"},
        )

    def complete(self, prompt, **options):
        body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
        response = self.http.post("/v1/completions", json=body | options)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, prompt, headers=None, **options):
        body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, "stream": True}
        return self.http.stream("POST", "/v1/completions", json=body | options, headers=headers)

    def workers(self, role=None):
        return [w for w in self.http.get("/v1/workers").json() if role in (None, w["role"])]

    def wait_until_nothing_is_held(self):
        counts = ("blocks_held", "state_slots_held", "leases", "running", "waiting")
        eventually(
            lambda: not any(w[n] for w in self.workers() if w["state"] == "ready" for n in counts)
        )


@contextlib.contextmanager
def up(model, *flags, **options):
    with Process("up", model, *FREE_PORTS, *flags, **options) as process:
        process.wait_for("Inference/Generate\n")
        server = Server(process)
        with server.http:
            yield server


@contextlib.contextmanager
def another_router(server, model, *flags):
    """For the workers of a stack."""
    listed = {role: [w["address"] for w in server.workers(role)] for role in ("prefill", "decode")}
    workers = [f"--{role}-workers={','.join(of)}" for role, of in listed.items() if of]
    env = {"SPLITSERVE_SERVICE_TOKEN": saved_token(listed["decode"][0])}
    with Process("router", model, *FREE_PORTS, *workers, *flags, env=env) as process:
        router = Server(process)
        with router.http:
            yield router


def assert_handed_off(reply, transport="nixl"):
    route = reply["splitserve"]
    assert route["prefill_worker"].startswith("prefill-")
    assert route["transport"] == transport
    assert route["transferred_bytes"] > 0


def output_of(reply):
    """All that must not depend on the route."""
    [choice] = reply["choices"]
    return choice["token_ids"], choice["logprobs"], choice["text"]
