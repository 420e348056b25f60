"""Which part of a model each rank of a worker holds. No size has to divide another."""

from dataclasses import dataclass

from splitserve.common.errors import StartupError
from splitserve.common.models.spec import ModelSpec
from splitserve.common.spans import Cut, Span

_TILE = 64  # matrices are packed in tiles, so other widths waste arithmetic on padding


@dataclass(frozen=True, slots=True)
class Topology:
    tp: int = 1
    pp: int = 1

    @property
    def size(self) -> int:
        return self.tp * self.pp

    @property
    def partitions(self) -> list["Partition"]:
        return [Partition(self, rank) for rank in range(self.size)]

    def ranks_on(self, node: int, nodes: int) -> Span:
        return Span(0, self.size).split(nodes)[node]

    def check(self, model: ModelSpec, tp_flag: str = "--tp", pp_flag: str = "--pp") -> None:
        layers = len(model.layers)
        what, most = min(model.splittable(), key=lambda axis: axis[1])
        options = f"Use {tp_flag} {most} or less and {pp_flag} {layers} or less."
        for flag, wanted, unit, count in [
            (pp_flag, self.pp, "layers", layers),
            (tp_flag, self.tp, what, most),
        ]:
            if wanted > count:
                raise StartupError(
                    f"{flag} {wanted} needs {wanted} {unit}, and this model has {count}. {options}"
                )


@dataclass(frozen=True, slots=True)
class Partition:
    """One rank's share: a stage is a run of layers, and a column a slice of each of them.

    Rank 0 is in the last stage. It thus has the logits, and when it has finished a step, every
    rank has written that step's pages.
    """

    topology: Topology = Topology()
    rank: int = 0

    @property
    def column(self) -> int:
        return self.rank % self.topology.tp

    @property
    def stage(self) -> int:
        return self.topology.pp - 1 - self.rank // self.topology.tp

    def layers(self, count: int) -> Span:
        return Span(0, count).split(self.topology.pp)[self.stage]

    def shares(self, width: int) -> list[Span]:
        """Each column's part of an axis whose elements are independent."""
        tp = self.topology.tp
        unit = _TILE if width >= 4 * _TILE * tp else 1
        return [part * unit & Span(0, width) for part in Span(0, -(-width // unit)).split(tp)]

    def share(self, width: int) -> Cut:
        return Cut(self.shares(width)[self.column], width)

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
