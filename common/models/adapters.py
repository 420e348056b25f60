"""Slots for LoRA adapters, beside each of a rank's matrices.

A row's slot picks its factors from a stack, just as its experts are picked. So the experts' ops
compute any mix of adapters, on every back end and in a captured program. A row without an adapter
gains zeros, and a step without any skips them all.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.adapter import Adapter
from splitserve.common.checkpoint.adapter_weights import AdapterWeights, Factors
from splitserve.kernels.ops import Ops, PackedStack, Plans, planned

# For each expert or head, or just one: the factors of each part of the outputs, cut for this rank.
Contents = list[list[Factors | None]]


@dataclass(eq=False, slots=True)
class Site:
    """A product that adapters may add to."""

    adapters: "Adapters"
    heights: list[int]  # of the parts of its outputs, each with factors of its own
    inputs: int
    read: Callable[[AdapterWeights], Contents]
    count: int = 1  # of experts or heads
    _stacks: list[PackedStack] = field(default_factory=list)  # all the parts' `a`, then each `b`

    @property
    def is_active(self) -> bool:
        return bool(self._stacks) and self.adapters.rows is not None

    def add(
        self, x: Tensor, y: Tensor, ids: Tensor | None = None, by: Plans | None = None
    ) -> Tensor:
        """To `y`, the base's product of `x`. `ids` and their plans are as for `expert_linear`."""
        if not self.is_active:
            return y
        ops, rank, (down, *ups) = self.adapters.ops, self.adapters.rank, self._stacks
        choices, plans = self.adapters.choices(ids, self.count, by)
        low = ops.expert_linear(x, down, choices, plans=plans)
        pairs = zip(low.split_with_sizes([rank] * len(ups), dim=1), ups, strict=True)
        parts = [ops.expert_linear(own, up, choices, plans=plans) for own, up in pairs]
        gain = (parts[0] if len(parts) == 1 else ops.concatenate(parts)).view(y.shape)
        if gain.dtype == y.dtype:
            return ops.add(y, gain)
        ops.call_out(Tensor.add_, y, gain)  # a wide product stays so
        return y

    def allocate(self) -> bool:
        """False if it had its memory already."""
        if self._stacks:
            return False
        own = self.adapters
        shapes = [(len(self.heights) * own.rank, self.inputs)]
        for shape in shapes + [(height, own.rank) for height in self.heights]:
            self._stacks.append(own.ops.empty_stack(own.slots * self.count, *shape, own.dtype))
            self._stacks[-1].data.zero_()
        return True

    def padded(self, contents: Contents) -> list[list[Tensor]]:
        """The matrix for each expert and stack, or none if the adapter has nothing here."""
        if not any(factors for parts in contents for factors in parts):
            return []
        rank, dtype, padded = self.adapters.rank, self.adapters.dtype, []
        for parts in contents:
            downs, ups = [], []
            for factors, height in zip(parts, self.heights, strict=True):
                a, b = factors or (torch.empty(0, self.inputs), torch.empty(height, 0))
                downs.append(functional.pad(a, (0, 0, 0, rank - len(a))).to(dtype))
                ups.append(functional.pad(b, (0, rank - len(a))).to(dtype))
            padded.append([torch.cat(downs), *ups])
        return padded

    def fill(self, slot: int, padded: list[list[Tensor]]) -> None:
        first = slot * self.count
        for stack in () if padded else self._stacks:
            stack.data[first : first + self.count].zero_()
        for index, matrices in enumerate(padded, first):
            for stack, matrix in zip(self._stacks, matrices, strict=True):
                self.adapters.ops.pack_into(stack, index, matrix)


@dataclass(frozen=True, slots=True)
class StagedAdapter:
    """This rank's part, on the host."""

    sites: list[list[list[Tensor]]]
    unread: list[str]  # modules that are another rank's, or nobody's


@dataclass(eq=False, slots=True)
class Adapters:
    ops: Ops
    dtype: torch.dtype = torch.float32
    slots: int = 0
    rank: int = 0  # the largest. Smaller ones are padded with zeros, which changes no bit
    modules: Collection[str] = ()  # the last part of their names, if not all can be adapted
    aliases: tuple[tuple[str, str], ...] = ()
    sees: bool = False  # the model's vision tower is served
    known_modules: set[str] = field(default_factory=set)  # that this rank has
    rows: Tensor | None = None  # [rows, 1] during a pass with adapters: each row's slot, or -1
    _logit_rows: Tensor | None = None
    _plans: Plans = field(default_factory=dict)
    _sites: list[Site] = field(default_factory=list)

    def site(
        self,
        modules: Collection[str],
        heights: list[int],
        inputs: int,
        read: Callable[[AdapterWeights], Contents],
        count: int = 1,
    ) -> Site:
        """It has no memory, and costs no time, until an adapter needs it."""
        site = Site(self, heights, inputs, read, count)
        self.known_modules.update(names := {module.rpartition(".")[2] for module in modules})
        if self.slots and names.intersection(self.modules or names):
            self._sites.append(site)
        return site

    def allocate_all(self) -> None:
        """For a GPU, whose memory and graphs are fixed at start."""
        for site in self._sites:
            site.allocate()

    def close(self) -> None:
        """Its sites refer back to it, and the collector passes over what start-up made."""
        self._sites.clear()

    def stage(self, adapter: Adapter) -> StagedAdapter:
        """On any thread. It changes nothing, so any failure is only that adapter's."""
        try:
            weights = AdapterWeights(adapter, self.aliases, self.rank, self.sees)
            sites = [site.padded(site.read(weights)) for site in self._sites]
        except StartupError:
            raise
        except Exception as error:  # such as for a dtype that safetensors or torch lacks
            problem = f"{type(error).__name__}: {error}"
            raise StartupError(f"{adapter.source} cannot be read ({problem}).") from error
        return StagedAdapter(sites, weights.unread)

    def install(self, slot: int, staged: StagedAdapter) -> bool:
        """Between steps. True if a pass now has more to compute, which outdates its programs."""
        pairs = list(zip(self._sites, staged.sites, strict=True))
        allocated = [site.allocate() for site, padded in pairs if padded]
        for site, padded in pairs:
            site.fill(slot, padded)
        return any(allocated)

    @contextmanager
    def applied_to(self, rows: Tensor, logit_rows: Tensor) -> Iterator[None]:
        """For one pass, given the slots of all its rows and of those that need logits."""
        self.rows, self._logit_rows, self._plans = rows[:, None], logit_rows[:, None], {}
        try:
            yield
        finally:
            self.rows = self._logit_rows = None

    def keep_logit_rows(self) -> None:
        self.rows, self._plans = self._logit_rows, {}

    def choices(self, ids: Tensor | None, count: int, by: Plans | None) -> tuple[Tensor, Plans]:
        """Which matrix of a stack each row, or each of its `ids`, takes."""
        rows = self.rows
        assert rows is not None
        if ids is None:
            return rows, self._plans

        def make() -> tuple[Tensor, Plans]:
            out = self.ops.empty(len(rows), ids.shape[1], torch.int32)
            self.ops.call_out(lambda *tensors: _combine(count, *tensors), rows, ids, out)
            return out, {}

        return planned(by, "adapters", make)


def _combine(count: int, slots: Tensor, ids: Tensor, out: Tensor) -> None:
    out.copy_((slots * count + ids).masked_fill((slots < 0) | (ids < 0), -1))
