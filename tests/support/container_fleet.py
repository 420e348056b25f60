"""A router and its workers in containers, which find each other by DNS."""

import contextlib
import shutil

from tests.support.containers import LOCKED_DOWN, Router, private_network
from tests.support.images import image_name

# What Kubernetes puts in a pod for a Service called splitserve.
_SERVICE_LINKS = {
    "PORT": "tcp://192.0.2.1:8000",
    "PORT_8000_TCP": "tcp://192.0.2.1:8000",
    "SERVICE_HOST": "192.0.2.1",
    "SERVICE_PORT": "8000",
    "SERVICE_PORT_HTTP": "8000",
}


class Fleet:
    def __init__(self, network, model, variables):
        self.router = None
        self.workers = {"prefill": [], "decode": []}
        self._network = network
        self._options = [
            *LOCKED_DOWN,
            "--tmpfs=/tmp",
            "--tmpfs=/cache:mode=1777",
            f"--volume={model}:/model:ro",
            f"--env=SPLITSERVE_SERVICE_TOKEN={network.name}",
            *(f"--env=SPLITSERVE_{name}={value}" for name, value in _SERVICE_LINKS.items()),
            *(f"--env={name}={value}" for name, value in variables.items()),
        ]

    def start_router(self):
        flags = [f"--{role}-workers=dns:///{role}:50051" for role in self.workers]
        arguments = ("router", "/model", "--disagg=always", *flags)
        container = self._network.run(image_name("router"), *arguments, options=self._options)
        self.router = Router(container)

    def start_worker(self, role, *flags, aliases=(), **options):
        self.workers[role].append(
            self.start_node(role, *flags, aliases=[role, *aliases], **options)
        )
        return self.workers[role][-1]

    def start_node(self, role, *flags, aliases=(), variant="cpu"):
        options = [*self._options, "--cpus=1", "--memory=2g"]
        return self._network.run(
            image_name(variant), role, "/model", *flags, aliases=aliases, options=options
        )

    def start_in_order(self, order, **options):
        """Each is serving before the next one starts."""
        for service in order:
            if service == "router":
                self.start_router()
            else:
                self.start_worker(service, **options).wait_for("is serving on")

    def stop_worker(self, role, container):
        container.signal("TERM")
        assert container.exit_status() == 0, container.output
        self.workers[role].remove(container)

    def settle(self):
        """Until the router has just the running workers as ready. Returns their ids, by role."""
        return {role: self.router.wait_for_workers(role, of) for role, of in self.workers.items()}


@contextlib.contextmanager
def container_fleet(model, **variables):
    with private_network() as network:
        fleet = Fleet(network, model, variables)
        try:
            yield fleet
        finally:
            if fleet.router is not None:
                fleet.router.http.close()


def open_to_all(source, target):
    """A copy that the images' user can read."""
    shutil.copytree(source, target, symlinks=True)
    for path in [target, *target.rglob("*")]:
        if not path.is_symlink():
            path.chmod(0o777 if path.is_dir() else 0o644)
    return target
