"""The exchanges that take rows to the replicas that hold their experts, and bring results back."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.common.base.spans import Span
from splitserve.common.parallel.mesh import Group
from splitserve.kernels.ops import Ops


@dataclass(frozen=True, slots=True)
class Mixture:
    """One layer's rows, with their choice of experts."""

    x: Tensor
    ids: Tensor  # [rows, k]
    weights: Tensor  # [rows, k]
    shared: Tensor | None  # is added to each row's sum
    experts: int  # on all the replicas
    # From any rows and ids to a row for each id: zeros for an expert that is not held here.
    run: Callable[[Tensor, Tensor], Tensor]


class Exchange(ABC):
    def __init__(self, ops: Ops, group: Group, call_out: Callable[..., None]) -> None:
        """`call_out` is as `Ops.call_out`."""
        self.replicas: int = group.size()
        self._ops = ops
        self._group = group
        self._call_out = call_out

    @abstractmethod
    def mix(self, mixture: Mixture, padded_rows: int) -> Tensor:
        """Each row's weighted sum. A replica with no rows calls it too, to serve the others."""

    def _gather(self, rows: Tensor, incoming: Tensor, padding: int = 0) -> None:
        missing = len(incoming) // self.replicas - len(rows)
        padded = functional.pad(rows, (0, 0, 0, missing), value=padding) if missing else rows
        self._group._allgather_base(incoming, padded.contiguous()).wait()

    def _return_all(self, results: Tensor) -> Tensor:
        received = results.new_empty(results.shape)
        self._group.alltoall_base(received, results.contiguous(), [], []).wait()
        return received


class SummedExchange(Exchange):
    """Every replica gets every row, and returns one row for it: the sum over its own experts.

    That regroups the sum, so the result differs by rounding from one without expert parallelism.
    """

    def mix(self, mixture: Mixture, padded_rows: int) -> Tensor:
        ops, x, top_k = self._ops, mixture.x, mixture.ids.shape[1]
        room = self.replicas * padded_rows
        incoming, routes = (
            ops.empty(room, x.shape[1], x.dtype),
            ops.empty(room, 2 * top_k, torch.int32),
        )
        self._call_out(self._dispatch, x, mixture.ids, mixture.weights, incoming, routes)
        ids, weights = routes.chunk(2, dim=1)
        sums = ops.combine(mixture.run(incoming, ids), weights.view(torch.float32))
        out = ops.empty(len(x), x.shape[1], sums.dtype)
        self._call_out(self._collect, sums, out)
        return out if mixture.shared is None else ops.add(out, mixture.shared)

    def _dispatch(
        self, x: Tensor, ids: Tensor, weights: Tensor, incoming: Tensor, routes: Tensor
    ) -> None:
        # The weights travel with the ids. A padding row's are NaN, and its sum is dropped.
        self._gather(torch.cat([ids, weights.view(torch.int32)], dim=1), routes, padding=-1)
        self._gather(x, incoming)

    def _collect(self, sums: Tensor, out: Tensor) -> None:
        parts = torch.unflatten(self._return_all(sums), 0, (self.replicas, -1))
        torch.sum(parts.narrow(1, 0, len(out)), dim=0, out=out)


class _ExactExchange(Exchange):
    """Each expert's output comes back by itself, so the sum over them is made at home, in expert
    order, exactly as without expert parallelism."""

    _sent: Tensor  # [replicas, padded rows, k]: which ids went where

    def mix(self, mixture: Mixture, padded_rows: int) -> Tensor:
        ops, x, ids, room = self._ops, mixture.x, mixture.ids, self.replicas * padded_rows
        incoming, incoming_ids = (ops.empty(room, own.shape[1], own.dtype) for own in (x, ids))
        self._call_out(partial(self._dispatch, mixture.experts), x, ids, incoming, incoming_ids)
        results = mixture.run(incoming, incoming_ids)
        outputs = ops.empty(ids.numel(), results.shape[1], results.dtype)
        self._call_out(self._collect, results, incoming_ids, outputs)
        return ops.combine(outputs, mixture.weights, mixture.shared)

    def _dispatch(
        self, experts: int, x: Tensor, ids: Tensor, incoming: Tensor, incoming_ids: Tensor
    ) -> None:
        """`incoming` has room for all replicas' padded rows. Ids that are not ours arrive as -1."""
        arrivals = incoming_ids.view(self.replicas, -1, ids.shape[1])
        departures = torch.full_like(arrivals, -1)
        for replica, held in enumerate(Span(0, experts).split(self.replicas)):
            departures[replica, : len(ids)] = ids.where((ids >= held.start) & (ids < held.stop), -1)
        self._group.alltoall_base(arrivals, departures, [], []).wait()
        self._sent = departures >= 0
        self._move_rows(x, incoming, arrivals)

    @abstractmethod
    def _move_rows(self, x: Tensor, incoming: Tensor, arrivals: Tensor) -> None: ...

    @abstractmethod
    def _collect(self, results: Tensor, incoming_ids: Tensor, out: Tensor) -> None:
        """`results` and `out` have a row for each id."""


class CompactExchange(_ExactExchange):
    """A row travels only to where it is needed, so the host must look at the ids."""

    def _move_rows(self, x: Tensor, incoming: Tensor, arrivals: Tensor) -> None:
        going, coming = self._sent.any(dim=2), (arrivals >= 0).any(dim=2)
        incoming[coming.flatten()] = self._swap(x[going.nonzero()[:, 1]], going, coming)

    def _collect(self, results: Tensor, incoming_ids: Tensor, out: Tensor) -> None:
        going, coming = incoming_ids.view(self.replicas, -1) >= 0, self._sent.flatten(1)
        out[coming.nonzero()[:, 1]] = self._swap(results[going.flatten()], going, coming)

    def _swap(self, rows: Tensor, going: Tensor, coming: Tensor) -> Tensor:
        sizes = [mask.sum(dim=1).tolist() for mask in (coming, going)]
        received = rows.new_empty(sum(sizes[0]), rows.shape[1])
        self._group.alltoall_base(received, rows, *sizes).wait()
        return received


class PaddedExchange(_ExactExchange):
    """Every replica gets every row. It moves more, and a CUDA graph can hold it."""

    def _move_rows(self, x: Tensor, incoming: Tensor, arrivals: Tensor) -> None:
        self._gather(x, incoming)

    def _collect(self, results: Tensor, incoming_ids: Tensor, out: Tensor) -> None:
        received = self._return_all(results)
        holders = self._sent.flatten(1)[:, : len(out)].int().argmax(dim=0)
        own_rows = torch.arange(len(out), device=out.device)
        torch.index_select(
            received, 0, holders * (len(results) // self.replicas) + own_rows, out=out
        )
