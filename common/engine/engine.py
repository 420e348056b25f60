"""The engine: a scheduler that decides and a runner that computes."""

from dataclasses import dataclass

from splitserve.common.cache.layout import CacheLayout, slot_bytes
from splitserve.common.cache.storage import Storage
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.engine.runner import Runner
from splitserve.common.engine.scheduler import Scheduler, Step
from splitserve.common.engine.sequence import Sequence
from splitserve.common.models.spec import KV
from splitserve.common.sampling.params import Limits
from splitserve.kernels.ops import Ops


@dataclass(frozen=True, slots=True)
class Engine:
    scheduler: Scheduler
    runner: Runner
    ops: Ops
    storage: Storage
    layouts: list[CacheLayout]  # of every rank of a replica
    limits: Limits
    identity: Identity
    numerics: str  # engines that agree on this give bit-identical results

    @property
    def block_bytes(self) -> int:
        """Over all the ranks of a replica, as is `slot_bytes`."""
        return sum(part[KV].block_bytes for part in self.layouts)

    @property
    def slot_bytes(self) -> int:
        return sum(map(slot_bytes, self.layouts))

    def add(self, sequence: Sequence) -> None:
        self.limits.check_prompt(sequence.tokens)
        if sequence.sampling is not None:
            self.limits.check_sampling(sequence.tokens, sequence.sampling)
        self.scheduler.add(sequence)

    def step(self) -> Step:
        """One whole step, for callers with nothing else to do meanwhile."""
        step = self.scheduler.next_step()
        if step.chunks:
            self.scheduler.commit(step, self.runner.launch(list(step.chunks.values()))())
        return step
