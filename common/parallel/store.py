"""The rendezvous as a `torch.distributed` store, so that Gloo and NCCL meet there too."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, Self

import grpc
import torch.distributed

from splitserve.common.base.errors import RankError
from splitserve.common.parallel.rendezvous import rendezvous_access
from splitserve.common.rpc.channels import connect_blocking
from splitserve.protos.v1.rendezvous_pb2 import AddRequest, GetRequest, SetRequest
from splitserve.protos.v1.rendezvous_pb2_grpc import RendezvousStub

# The leader answers from its event loop, which stands still while it imports torch.
_ANSWER_SECONDS = 600


class LeaderStore(torch.distributed.Store):  # type: ignore[name-defined, misc]
    """torch calls it from C++, and only for as long as Python keeps a reference to it."""

    def __init__(self, leader: str, token: str | None, timeout: float) -> None:
        super().__init__()
        self._stub = RendezvousStub(connect_blocking(leader, rendezvous_access(token)))
        self._timeout = timeout

    def greet(self) -> None:
        """Raises gRPC's own error, which says why the leader will not have us."""
        self._stub.Get(GetRequest(), timeout=_ANSWER_SECONDS)

    def set(self, key: str, value: str | bytes) -> None:
        raw = value.encode() if isinstance(value, str) else value
        _call(self._stub.Set, SetRequest(key=key, value=raw))

    def add(self, key: str, value: int) -> int:
        return int(_call(self._stub.Add, AddRequest(key=key, amount=value)).sum)

    def check(self, keys: list[str]) -> bool:
        return self._values(keys, 0).keys() >= {*keys}

    def get(self, key: str) -> bytes:
        return self._all_values([key], self._timeout)[key]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._all_values(keys, timeout.total_seconds() if timeout else self._timeout)

    def clone(self) -> Self:
        return self  # its calls do not wait for each other

    def _all_values(self, keys: list[str], seconds: float) -> Mapping[str, bytes]:
        values = self._values(keys, seconds)
        if missing := {*keys} - values.keys():
            raise torch.distributed.DistStoreError(f"no rank set {min(missing)} in {seconds:g} s")
        return values

    def _values(self, keys: list[str], seconds: float) -> Mapping[str, bytes]:
        return dict(_call(self._stub.Get, GetRequest(keys=keys, seconds=seconds), seconds).values)


def _call(method: Callable[..., Any], request: object, wait: float = 0) -> Any:
    try:
        return method(request, timeout=wait + _ANSWER_SECONDS)
    except grpc.RpcError:
        raise RankError("the leader went away while the worker was starting.") from None
