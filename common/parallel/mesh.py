"""How the ranks of a worker find each other, and their `torch.distributed` groups."""

import contextlib
import logging
import os
import socket
import time
from dataclasses import dataclass
from datetime import timedelta
from importlib.metadata import version
from typing import Any, TypeVar

import grpc
import msgspec
import psutil
import torch.distributed

from splitserve.common.base.addresses import join_address, split_address
from splitserve.common.base.errors import RankError, StartupError
from splitserve.common.base.spans import Span
from splitserve.common.config.settings import Role, WorkerSettings, flag_name
from splitserve.common.parallel.store import LeaderStore
from splitserve.common.rpc.channels import describe_failure
from splitserve.common.spec.topology import Partition

logger = logging.getLogger(__name__)

T = TypeVar("T")
# torch's stubs lack the stores and the back ends.
distributed: Any = torch.distributed
Group = Any
Store = Any

# Its port is open a moment before it answers.
_GREETINGS = 5
_SHARED_SETTINGS = (
    "nnodes", "tp", "pp", "dp", "ep", "dtype", "kv_dtype", "kernels", "deterministic",
    "no_cuda_graphs", "pad_steps", "overlap_steps",
    "block_size", "max_model_len", "max_batch_tokens", "max_running", "host_cache_gb", "quantize",
    "max_loras", "max_lora_rank", "enable_return_routed_experts", "language_model_only",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Mesh:
    """The default is a worker of one rank, which needs no network. Its methods block."""

    partition: Partition = Partition()
    local_ranks: Span = Span(0, 1)  # the ranks on this node
    host: str = "127.0.0.1"  # where the other ranks reach this one
    store: Store | None = None
    join_timeout: float = 0
    step_timeout: float = 0

    @property
    def rank(self) -> int:
        return self.partition.rank

    def exchange(self, topic: str, value: T, kind: Any) -> list[T]:
        """Every rank's value, once all have given theirs. For start-up only."""
        if self.store is None:
            return [value]
        keys = [f"{topic}/{rank}" for rank in range(self.partition.topology.size)]
        self.store.set(keys[self.rank], msgspec.json.encode(value).decode())
        with contextlib.suppress(distributed.DistStoreError):
            self.store.wait(keys, timedelta(seconds=self.join_timeout))
        if late := [rank for rank, key in enumerate(keys) if not self.store.check([key])]:
            raise StartupError(
                f"ranks {late} were not there after {self.join_timeout:g} s. "
                "Start every node with the same --leader, or raise --join-timeout."
            )
        return [msgspec.json.decode(self.store.get(key), type=kind) for key in keys]

    def group(self, ranks: range, device: torch.device) -> Group | None:
        """All of those ranks must ask at once. None if this one is the only member."""
        if self.store is None or len(ranks) == 1:
            return None
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={_interface_of(self.host)}")
            backend = distributed.ProcessGroupNCCL
            options = backend.Options()
        else:
            backend = distributed.ProcessGroupGloo
            # Left to itself, gloo listens on whatever the host name resolves to.
            options = backend._Options()
            options._devices = [backend.create_device(hostname=self.host)]
        options._timeout = timedelta(seconds=self.step_timeout)
        store = distributed.PrefixStore(f"group/{ranks}", self.store)
        # Newer releases of torch connect at once, and would guess the GPU from the rank.
        bound = [device] if backend is getattr(distributed, "ProcessGroupNCCL2", None) else []
        try:
            return backend(store, ranks.index(self.rank), len(ranks), options, *bound)
        except RuntimeError as error:
            raise RankError(f"ranks {list(ranks)} could not connect: {error}") from None


def join_mesh(role: Role, settings: WorkerSettings, rank: int, token: str | None) -> Mesh:
    """Through the rendezvous at `--leader`."""
    topology = settings.topology
    if topology.size == 1:
        return Mesh()
    ours = {flag_name(name): getattr(settings, name) for name in _SHARED_SETTINGS}
    ours["--speculate"] = settings.speculate and settings.speculate.partition(":")[0]
    ours["--lora-target-modules"] = ",".join(sorted(settings.lora_target_modules)) or "all"
    ours |= {"the role": role, "splitserve's version": version("splitserve")}
    assert settings.leader is not None
    leader, port = split_address(settings.leader)
    host = _wait_for_route(leader, port, settings.join_timeout)
    store = LeaderStore(join_address(leader, port), token, settings.join_timeout)
    _greet(store, settings.leader)
    if rank == 0:
        store.set("settings", msgspec.json.encode(ours))
    else:
        try:
            _check_same(ours, msgspec.json.decode(store.get("settings")))
        except distributed.DistStoreError:
            raise StartupError(
                f"rank 0 was not there after {settings.join_timeout:g} s. Raise --join-timeout."
            ) from None
        if store.add(f"joined/{rank}", 1) > 1:
            raise StartupError(
                f"the worker at {settings.leader} already has a node {settings.node_rank}. "
                "Give each node its own --node-rank, and restart them together."
            )
    local_ranks = topology.ranks_on(settings.node_rank, settings.nnodes)
    partition = Partition(topology, rank)
    return Mesh(partition, local_ranks, host, store, settings.join_timeout, settings.step_timeout)


def _wait_for_route(leader: str, port: int, timeout: float) -> str:
    """Our own address on the way to the leader, once that listens. Nodes start in any order."""
    deadline, told = time.monotonic() + timeout, False
    while True:
        try:
            with socket.create_connection((leader, port), timeout=min(timeout, 5)) as probe:
                return str(probe.getsockname()[0])
        except OSError as error:
            if time.monotonic() > deadline:
                raise StartupError(
                    f"cannot reach the leader at {leader}:{port} after {timeout:g} s ({error}). "
                    "Start node 0, check --leader, or raise --join-timeout."
                ) from None
            if not told:
                logger.info("Waiting for the leader at %s:%d", leader, port)
            told = True
            time.sleep(0.2)


def _greet(store: LeaderStore, leader: str) -> None:
    for tries_left in reversed(range(_GREETINGS)):
        try:
            store.greet()
            return
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE or not tries_left:
                raise StartupError(
                    f"the leader at {leader} {describe_failure(error)}. Check --leader, and that "
                    "every node has the same --service-* flags."
                ) from None
            time.sleep(1)


def _interface_of(host: str) -> str:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, all_ in interfaces if any(a.address == host for a in all_)), "lo")


def _check_same(ours: dict[str, Any], leaders: dict[str, Any]) -> None:
    for name, value in ours.items():
        if leaders.get(name) != value:
            raise StartupError(
                f"{name} is {value} here and {leaders.get(name)} on the leader. "
                "Start every node of a worker alike."
            )
