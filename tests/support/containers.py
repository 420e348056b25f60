"""Containers on a private network, which the tests reach at their own addresses."""

import contextlib
import json
import os
import re
import secrets
import subprocess

import httpx
import pytest

from tests.support.processes import Server, patiently
from tests.support.programs import require_program

LOCKED_DOWN = ("--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges")
# What every container of an image needs beside its own options.
OPTIONS_OF_IMAGES = {}


def require_engine():
    require_program("docker")
    result = _run("version")
    if result.returncode:
        _cannot_run(f"no Docker engine answers: {result.stderr.strip()}")


def require_root(purpose):
    if os.geteuid():
        _cannot_run(f"{purpose} needs root")


def _cannot_run(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def docker(*arguments, **options):
    result = _run(*arguments, **options)
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    return result.stdout.strip()


def succeeds(*arguments):
    return _run(*arguments).returncode == 0


def _run(*arguments, timeout=300, **options):
    command = ["docker", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def unique_name():
    return f"splitserve-test-{secrets.token_hex(4)}"


class Container:
    def __init__(self, name):
        self.name = name

    def inspect(self):
        return json.loads(docker("container", "inspect", self.name))[0]

    @property
    def address(self):
        [network] = self.inspect()["NetworkSettings"]["Networks"].values()
        return network["IPAddress"]

    @property
    def is_running(self):
        return self.inspect()["State"]["Running"]

    @property
    def output(self):
        result = _run("logs", self.name)
        return result.stdout + result.stderr

    def wait_for(self, pattern):
        def found():
            running = self.is_running
            match = re.search(pattern, self.output)
            assert match or running, self.output
            return match

        return patiently(found)

    def signal(self, name):
        docker("kill", f"--signal={name}", self.name)

    def exit_status(self):
        return int(docker("wait", self.name))


class Router(Server):
    """A client of a router's container."""

    def __init__(self, container, api_key=None, host=None):
        container.wait_for("Serving HTTP on")
        self.process, host = container, host or container.address
        self.url, self.grpc = f"http://{host}:8000", f"{host}:50051"
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=180, trust_env=False)

    def ready(self, role):
        """The ids of those workers, by their hosts."""
        workers = [worker for worker in self.workers(role) if worker["state"] == "ready"]
        return {worker["address"].rpartition(":")[0]: worker["id"] for worker in workers}

    def wait_for_workers(self, role, containers):
        """Until just those are ready. Returns their ids."""
        hosts = [container.address for container in containers]

        def found():
            for container in containers:
                assert container.is_running, container.output
            ready = self.ready(role)
            return set(ready) == set(hosts) and [ready[host] for host in hosts]

        return patiently(found)


class Network:
    def __init__(self, name):
        self.name = name
        self.containers = []

    def run(self, image, *arguments, aliases=(), options=(), beside=None):
        """DNS lists every running container of an alias, as it does for a headless Service."""
        container = Container(f"{self.name}-{len(self.containers)}-{secrets.token_hex(2)}")
        self.containers.append(container)
        names = [f"--network-alias={alias}" for alias in aliases]
        network = f"container:{beside.name}" if beside else self.name
        where = [f"--name={container.name}", f"--network={network}", *names]
        options = [*OPTIONS_OF_IMAGES.get(image, ()), *options]
        docker("run", "--detach", *where, *options, image, *arguments)
        return container


@contextlib.contextmanager
def private_network():
    """With no route out. It is removed with its containers."""
    network = Network(unique_name())
    docker("network", "create", "--internal", network.name)
    try:
        yield network
    finally:
        for container in network.containers:
            print(f"--- {container.name}\n{container.output}")  # pytest shows it after a failure
        if network.containers:
            _run("rm", "--force", "--volumes", *(c.name for c in network.containers))
        docker("network", "rm", network.name)
