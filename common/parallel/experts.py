"""The all-to-all that takes rows to the replicas that hold their experts, and brings results back.

Each expert's output comes back by itself, so the sum over them is made at home, in expert order,
exactly as without expert parallelism.
"""

import torch
from torch import Tensor

from splitserve.common.parallel.mesh import Group
from splitserve.common.spans import Span


class ExpertExchange:
    def __init__(self, group: Group) -> None:
        self.replicas: int = group.size()
        self._group = group
        self._sent = torch.empty(0)  # [replicas, padded rows, k]: which ids went where

    def dispatch(
        self, experts: int, x: Tensor, ids: Tensor, guests: Tensor, guest_ids: Tensor
    ) -> None:
        """`guests` has room for every replica's padded rows. A row travels only where it is needed,
        and the rest of the room gets ids of -1.
        """
        arrivals = guest_ids.view(self.replicas, -1, ids.shape[1])
        departures = torch.full_like(arrivals, -1)
        for replica, held in enumerate(Span(0, experts).split(self.replicas)):
            departures[replica, : len(ids)] = ids.where((ids >= held.start) & (ids < held.stop), -1)
        self._group.alltoall_base(arrivals, departures, [], []).wait()
        self._sent = departures >= 0
        going, coming = self._sent.any(dim=2), (arrivals >= 0).any(dim=2)
        guests[coming.flatten()] = self._swap(x[going.nonzero()[:, 1]], going, coming)

    def collect(self, results: Tensor, guest_ids: Tensor, out: Tensor) -> None:
        """`results` and `out` have a row for each id."""
        going, coming = guest_ids.view(self.replicas, -1) >= 0, self._sent.flatten(1)
        out[coming.nonzero()[:, 1]] = self._swap(results[going.flatten()], going, coming)

    def _swap(self, rows: Tensor, going: Tensor, coming: Tensor) -> Tensor:
        sizes = [mask.sum(dim=1).tolist() for mask in (coming, going)]
        received = torch.empty(sum(sizes[0]), rows.shape[1])
        self._group.alltoall_base(received, rows, *sizes).wait()
        return received
