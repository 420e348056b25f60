"""The all-to-all that takes rows to the replicas that hold their experts, and brings results back.

Each expert's output comes back by itself, so the sum over them is made at home, in expert order,
exactly as without expert parallelism.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from splitserve.common.parallel.mesh import Group
from splitserve.common.spans import Span


class _Exchange(ABC):
    def __init__(self, group: Group) -> None:
        self.replicas: int = group.size()
        self._group = group
        self._sent = torch.empty(0)  # [replicas, padded rows, k]: which ids went where

    def dispatch(
        self, experts: int, x: Tensor, ids: Tensor, guests: Tensor, guest_ids: Tensor
    ) -> None:
        """`guests` has room for every replica's padded rows. Ids that are not ours arrive as -1."""
        arrivals = guest_ids.view(self.replicas, -1, ids.shape[1])
        departures = torch.full_like(arrivals, -1)
        for replica, held in enumerate(Span(0, experts).split(self.replicas)):
            departures[replica, : len(ids)] = ids.where((ids >= held.start) & (ids < held.stop), -1)
        self._group.alltoall_base(arrivals, departures, [], []).wait()
        self._sent = departures >= 0
        self._move_rows(x, guests, arrivals)

    @abstractmethod
    def _move_rows(self, x: Tensor, guests: Tensor, arrivals: Tensor) -> None: ...

    @abstractmethod
    def collect(self, results: Tensor, guest_ids: Tensor, out: Tensor) -> None:
        """`results` and `out` have a row for each id."""


class CompactExchange(_Exchange):
    """A row travels only to where it is needed, so the host must look at the ids."""

    def _move_rows(self, x: Tensor, guests: Tensor, arrivals: Tensor) -> None:
        going, coming = self._sent.any(dim=2), (arrivals >= 0).any(dim=2)
        guests[coming.flatten()] = self._swap(x[going.nonzero()[:, 1]], going, coming)

    def collect(self, results: Tensor, guest_ids: Tensor, out: Tensor) -> None:
        going, coming = guest_ids.view(self.replicas, -1) >= 0, self._sent.flatten(1)
        out[coming.nonzero()[:, 1]] = self._swap(results[going.flatten()], going, coming)

    def _swap(self, rows: Tensor, going: Tensor, coming: Tensor) -> Tensor:
        sizes = [mask.sum(dim=1).tolist() for mask in (coming, going)]
        received = rows.new_empty(sum(sizes[0]), rows.shape[1])
        self._group.alltoall_base(received, rows, *sizes).wait()
        return received


class PaddedExchange(_Exchange):
    """Every replica gets every row. It moves more, and a CUDA graph can hold it."""

    def _move_rows(self, x: Tensor, guests: Tensor, arrivals: Tensor) -> None:
        padded = x.new_zeros(arrivals.shape[1], x.shape[1])
        padded[: len(x)] = x
        self._group._allgather_base(guests, padded).wait()

    def collect(self, results: Tensor, guest_ids: Tensor, out: Tensor) -> None:
        received = results.new_empty(results.shape)
        self._group.alltoall_base(received, results.contiguous(), [], []).wait()
        holders = self._sent.flatten(1)[:, : len(out)].int().argmax(dim=0)
        own_rows = torch.arange(len(out), device=out.device)
        torch.index_select(
            received, 0, holders * (len(results) // self.replicas) + own_rows, out=out
        )
