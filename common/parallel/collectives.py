"""What ranks send each other within a step. For a rank that is alone, it is all free."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from splitserve.common.base.errors import RankError
from splitserve.common.base.spans import Span
from splitserve.common.parallel.experts import (
    CompactExchange,
    Exchange,
    Mixture,
    PaddedExchange,
    SummedExchange,
)
from splitserve.common.parallel.links import Links
from splitserve.common.parallel.mesh import Group, Mesh
from splitserve.kernels.ops import Ops

logger = logging.getLogger(__name__)


class Collectives:
    def __init__(self, ops: Ops, mesh: Mesh, fixed_sizes: bool = False) -> None:
        """With `fixed_sizes`, no message's size depends on a tensor's contents."""
        self.expert_rows = 0  # of the step that is being run or captured
        self._ops = ops
        self._partition = partition = mesh.partition
        self._on_cpu = ops.device.type == "cpu"
        topology, first = partition.topology, mesh.rank - partition.column
        group = partial(mesh.group, device=ops.device)
        self._columns: Group = group(range(first, first + topology.tp))
        self._stages: Group = group(partition.replica_ranks[partition.column :: topology.tp])
        self._links = Links(mesh) if self._on_cpu and topology.tp > 1 else None
        self._sending: Any = None
        alike = range(partition.rank_in_replica, topology.size, topology.replica_size)
        exact: type[Exchange] = PaddedExchange if fixed_sizes else CompactExchange
        exchange = exact if ops.is_invariant else SummedExchange
        self._experts = exchange(ops, group(alike), self._call_out) if topology.ep else None

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum of every column's `x`, which it may overwrite, on every column.

        The order of the sum is not fixed.
        """
        if self._columns is not None:
            self._call(self._sum_in_place, x := x.contiguous())
        return x

    def gather(self, x: Tensor, shares: list[Span]) -> Tensor:
        """The columns' `x` side by side, on column 0. The others get no rows."""
        if self._columns is None:
            return x
        out = self._ops.empty(0 if self._partition.column else len(x), shares[-1].stop, x.dtype)
        self._call(partial(self._gather, shares), x, out)
        return out

    def all_gather(self, x: Tensor, shares: list[Span]) -> Tensor:
        """The columns' `x` side by side, on every column. Any more of `x` is left out."""
        if self._columns is None:
            return x
        if self._links:
            parts = [self._ops.empty(len(x), len(share), x.dtype) for share in shares]
            parts[self._partition.column] = x[:, : len(shares[self._partition.column])]
            self._call(self._swap, *parts)
            return self._ops.concatenate(parts)
        out = self._ops.empty(len(x), shares[-1].stop, x.dtype)
        self._call(partial(self._all_gather, shares), x, out)
        return out

    def broadcast(self, x: Tensor) -> None:
        """From column 0, in place."""
        if self._columns is not None:
            self._call(self._broadcast, x)

    def mix_experts(self, mixture: Mixture) -> Tensor:
        """Each row's weighted sum of its experts' outputs, as if this rank held them all."""
        if self._experts is not None:
            return self._experts.mix(mixture, self.expert_rows)
        outputs = mixture.run(mixture.x, mixture.ids)
        return self._ops.combine(outputs, mixture.weights, mixture.shared)

    def send_onward(self, *parts: Tensor) -> None:
        """They arrive side by side."""
        self._call(self._send, *parts)

    def receive(self, rows: int, width: int) -> Tensor:
        out = self._ops.empty(rows, width, torch.float32)
        self._call(self._receive, out)
        return out

    def _call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        if len(tensors[0]):
            self._call_out(function, *tensors)

    def _call_out(self, function: Callable[..., None], *tensors: Tensor) -> None:
        self._ops.call_out(partial(_failing_as_a_rank, function), *tensors)

    def _sum_in_place(self, x: Tensor) -> None:
        self._columns.allreduce([x]).wait()

    def _swap(self, *parts: Tensor) -> None:
        assert self._links is not None
        runs = [part.numpy().ravel().data.cast("B") for part in parts]  # copies only a strided one
        self._links.all_gather(self._partition.column, runs)

    def _gather(self, shares: list[Span], x: Tensor, out: Tensor) -> None:
        if self._partition.column:
            self._columns.send([x.contiguous()], 0, 0).wait()
            return
        parts = [x, *(x.new_empty(len(x), len(share)) for share in shares[1:])]
        for work in [self._columns.recv([parts[n]], n, 0) for n in range(1, len(parts))]:
            work.wait()
        torch.cat(parts, dim=1, out=out)

    def _all_gather(self, shares: list[Span], x: Tensor, out: Tensor) -> None:
        widest = max(map(len, shares))
        padded = x if x.shape[1] == widest else functional.pad(x, (0, widest - x.shape[1]))
        stacked = x.new_empty(len(shares) * len(x), widest)
        self._columns._allgather_base(stacked, padded.contiguous()).wait()
        parts = zip(stacked.chunk(len(shares)), shares, strict=True)
        torch.cat([part[:, : len(share)] for part, share in parts], dim=1, out=out)

    def _broadcast(self, x: Tensor) -> None:
        self._columns.broadcast(x, 0).wait()

    def _send(self, *parts: Tensor) -> None:
        if self._sending is not None:
            self._sending.wait()
        sending = self._stages.send([torch.cat(parts, dim=1)], self._stages.rank() - 1, 0)
        if self._on_cpu:
            # Waited for a step later, so that this stage can go on while the next is still busy.
            self._sending = sending
        else:
            sending.wait()  # only the stream waits, and a graph must hold both ends

    def _receive(self, out: Tensor) -> None:
        self._stages.recv([out], self._stages.rank() + 1, 0).wait()


def _failing_as_a_rank(function: Callable[..., None], *tensors: Tensor) -> None:
    try:
        function(*tensors)
    except torch.OutOfMemoryError:
        raise
    except (OSError, RuntimeError, distributed.DistError) as error:
        logger.debug("A collective failed", exc_info=True)
        cause = str(error).partition("] ")[2].partition(". ")[0] or error
        raise RankError(f"a collective failed, as when another rank dies ({cause}).") from None
