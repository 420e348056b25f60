"""Which part of a model each rank of a worker holds. No size has to divide another."""

from collections.abc import Callable
from dataclasses import dataclass

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Cut, Span
from splitserve.common.spec.model import ModelSpec

_TILE = 64  # matrices are packed in tiles, so other widths waste arithmetic on padding
_RUNS = "runs of layers that read no other run's KV"


@dataclass(frozen=True, slots=True)
class Topology:
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: bool = False

    @property
    def replica_size(self) -> int:
        return self.tp * self.pp

    @property
    def size(self) -> int:
        return self.replica_size * self.dp

    @property
    def partitions(self) -> list["Partition"]:
        return [Partition(self, rank) for rank in range(self.size)]

    def ranks_on(self, node: int, nodes: int) -> Span:
        return Span(0, self.size).split(nodes)[node]

    def check(self, model: ModelSpec, flag: Callable[[str], str] = "--{}".format) -> None:
        if self.ep and not model.experts:
            raise StartupError("--ep needs a model with experts, and this has none. Drop --ep.")
        if self.ep and self.dp == 1:
            raise StartupError(f"--ep deals experts out to replicas. Use {flag('dp')} 2 or more.")
        limits = {"tp": min(model.splittable(), key=lambda axis: axis[1])}
        unit = "layers" if (stages := len(model.stage_starts)) == len(model.layers) else _RUNS
        limits["pp"] = unit, stages
        if self.ep:
            limits["dp"] = "experts with --ep", model.experts
        for name, (unit, count) in limits.items():
            if (wanted := getattr(self, name)) > count:
                options = " and ".join(
                    f"{flag(n)} {most} or less" for n, (_, most) in limits.items()
                )
                raise StartupError(
                    f"{flag(name)} {wanted} needs {wanted} {unit}, and this model has {count}. "
                    f"Use {options}."
                )


@dataclass(frozen=True, slots=True)
class Partition:
    """One rank's share: a stage is a run of layers, and a column a slice of each of them.

    A replica's first rank leads it, and is in the last stage. It thus has the logits, and when it
    has finished a step, every rank of the replica has written that step's state.
    """

    topology: Topology = Topology()
    rank: int = 0

    @property
    def column(self) -> int:
        return self.rank % self.topology.tp

    @property
    def stage(self) -> int:
        return self.topology.pp - 1 - self.rank_in_replica // self.topology.tp

    @property
    def replica(self) -> int:
        return self.rank // self.topology.replica_size

    @property
    def rank_in_replica(self) -> int:
        return self.rank % self.topology.replica_size

    @property
    def replica_ranks(self) -> range:
        first = self.rank - self.rank_in_replica
        return range(first, first + self.topology.replica_size)

    def experts(self, count: int) -> Span:
        """Those that this rank holds its column's slice of."""
        every = Span(0, count)
        return every.split(self.topology.dp)[self.replica] if self.topology.ep else every

    def layers(self, model: ModelSpec) -> Span:
        """Each stage starts as near to an even split as the model lets it."""
        starts, stages = model.stage_starts, self.topology.pp
        edges = [len(model.layers)]
        for stage, even in reversed(list(enumerate(Span(0, edges[0]).split(stages)))):
            free = (start for start in starts[stage:] if start < edges[0])
            edges.insert(0, min((abs(start - even.start), start) for start in free)[1])
        return Span(edges[self.stage], edges[self.stage + 1])

    def shares(self, width: int) -> list[Span]:
        """Each column's part of an axis whose elements are independent."""
        tp = self.topology.tp
        unit = _TILE if width >= 4 * _TILE * tp else 1
        return [part * unit & Span(0, width) for part in Span(0, -(-width // unit)).split(tp)]

    def share(self, width: int) -> Cut:
        return Cut(self.shares(width)[self.column], width)

    def head_shares(self, heads: int, groups: int, width: int = 1) -> list[Span]:
        """Each column's heads, or their elements if a head has that width."""
        columns = self.topology.partitions[: self.topology.tp]
        return [column.heads(heads, groups)[0].span * width for column in columns]

    def heads(self, heads: int, groups: int) -> tuple[Cut, Cut]:
        """This column's heads, and their groups: query heads and KV heads, for one.

        A column has whole groups. With more columns than groups it has a part of one group's
        heads, and that group is replicated.
        """
        tp, size = self.topology.tp, heads // groups
        if tp <= groups:
            own = Span(0, groups).split(tp)[self.column]
            return Cut(own * size, heads), Cut(own, groups)
        group, columns = next(
            pair for pair in enumerate(Span(0, tp).split(groups)) if self.column in pair[1]
        )
        own = Span(group, group + 1)
        part = (own * size).split(len(columns))[self.column - columns.start]
        return Cut(part, heads), Cut(own, groups)
