"""What ranks send each other within a step. For a rank that is alone, it is all free."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from splitserve.common.engine.step import StepSize
from splitserve.common.errors import RankError
from splitserve.common.parallel.experts import ExpertExchange
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.spans import Span
from splitserve.kernels.ops import Ops


class Collectives:
    def __init__(self, ops: Ops, mesh: Mesh) -> None:
        self._ops = ops
        self._partition = partition = mesh.partition
        tp = partition.topology.tp
        first = mesh.rank - partition.column
        self._columns = mesh.group(range(first, first + tp))
        self._stages = mesh.group(partition.replica_ranks[partition.column :: tp])
        self._sending: Any = None
        topology = partition.topology
        alike = range(partition.rank_in_replica, topology.size, topology.replica_size)
        self._experts = ExpertExchange(mesh.group(alike)) if topology.ep else None
        self._padded_rows = 0

    def pad_to(self, size: StepSize | None) -> int:
        """Takes the next step's agreed size, and returns what of it shapes the program."""
        self._padded_rows = size.tokens if size and self._experts else 0
        return self._padded_rows

    def sum(self, x: Tensor) -> Tensor:
        """Of every column's `x`, on every column."""
        if self._columns is None:
            return x
        out = self._ops.empty(*x.shape)
        self._call(self._sum, x, out)
        return out

    def join(self, x: Tensor, shares: list[Span]) -> Tensor:
        """The columns' `x` side by side, on column 0. The others get no rows."""
        if self._columns is None:
            return x
        out = self._ops.empty(0 if self._partition.column else len(x), shares[-1].stop)
        self._call(partial(self._join, shares), x, out)
        return out

    def gather(self, x: Tensor, shares: list[Span]) -> Tensor:
        """The columns' `x` side by side, on every column."""
        if self._columns is None:
            return x
        out = self._ops.empty(len(x), shares[-1].stop)
        self._call(partial(self._gather, shares), x, out)
        return out

    def with_experts(
        self, x: Tensor, ids: Tensor, experts: int, run: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """`run(x, ids)` as if this rank held all the experts: a row for each of `ids` [rows, k].

        `run` is given any rows and ids, and must skip the ids of -1.
        """
        if self._experts is None:
            return run(x, ids)
        ops, room = self._ops, self._experts.replicas * self._padded_rows
        guests, out = ops.empty(room, x.shape[1]), ops.empty(ids.numel(), x.shape[1])
        guest_ids = ops.empty(room, ids.shape[1]).view(torch.int32)
        # Even with no rows of our own, as the others need our experts.
        dispatch = partial(_failing_as_a_rank, partial(self._experts.dispatch, experts))
        ops.call_out(dispatch, x, ids, guests, guest_ids)
        results = run(guests, guest_ids)
        ops.call_out(partial(_failing_as_a_rank, self._experts.collect), results, guest_ids, out)
        return out

    def send_onward(self, residual: Tensor, x: Tensor) -> None:
        """Their sum, to the next stage."""
        self._call(self._send, residual, x)

    def receive(self, rows: int, width: int) -> Tensor:
        out = self._ops.empty(rows, width)
        self._call(self._receive, out)
        return out

    def _call(self, function: Callable[..., None], *tensors: Tensor) -> None:
        if len(tensors[0]):
            self._ops.call_out(partial(_failing_as_a_rank, function), *tensors)

    def _sum(self, x: Tensor, out: Tensor) -> None:
        assert self._columns is not None
        parts = torch.empty(self._partition.topology.tp, *x.shape).unbind()
        self._columns.allgather([list(parts)], [x.contiguous()]).wait()
        # In rank order. A ring all-reduce's order would depend on a row's place in the batch.
        torch.add(parts[0], parts[1], out=out)
        for part in parts[2:]:
            out += part

    def _join(self, shares: list[Span], x: Tensor, out: Tensor) -> None:
        assert self._columns is not None
        if self._partition.column:
            self._columns.send([x.contiguous()], 0, 0).wait()
            return
        parts = [x, *(torch.empty(len(x), len(share)) for share in shares[1:])]
        for work in [self._columns.recv([parts[n]], n, 0) for n in range(1, len(parts))]:
            work.wait()
        torch.cat(parts, dim=1, out=out)

    def _gather(self, shares: list[Span], x: Tensor, out: Tensor) -> None:
        assert self._columns is not None
        parts = torch.empty(len(shares), len(x), max(map(len, shares))).unbind()
        padded = functional.pad(x, (0, parts[0].shape[1] - x.shape[1])).contiguous()
        self._columns.allgather([list(parts)], [padded]).wait()
        torch.cat([p[:, : len(s)] for p, s in zip(parts, shares, strict=True)], dim=1, out=out)

    def _send(self, residual: Tensor, x: Tensor) -> None:
        assert self._stages is not None
        # Waited for a step later, so that this stage can go on while the next is still busy.
        if self._sending is not None:
            self._sending.wait()
        self._sending = self._stages.send([residual + x], self._stages.rank() - 1, 0)

    def _receive(self, out: Tensor) -> None:
        assert self._stages is not None
        self._stages.recv([out], self._stages.rank() + 1, 0).wait()


def _failing_as_a_rank(function: Callable[..., None], *tensors: Tensor) -> None:
    try:
        function(*tensors)
    except (RuntimeError, distributed.DistError) as error:
        cause = str(error).partition("] ")[2].partition(". ")[0] or error
        raise RankError(f"another rank died or hung during a step ({cause}).") from None
