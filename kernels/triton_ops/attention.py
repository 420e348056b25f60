"""The attention op: our own kernel, and for long chunks a library that has won its trial."""

import logging
from collections.abc import Sequence
from functools import cached_property

from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor

from splitserve.kernels.ops import PLAIN_ATTENTION, AttentionOptions, Batch, Pages
from splitserve.kernels.triton_ops import trial
from splitserve.kernels.triton_ops.libraries import AttentionLibrary
from splitserve.kernels.triton_ops.paged_attention import AttentionCall, AttentionShape, Subset
from splitserve.kernels.triton_ops.unpaged_attention import UnpagedAttention

logger = logging.getLogger(__name__)


class AttentionOps(UnpagedAttention):
    libraries: Sequence[AttentionLibrary] = ()  # to be tried, unless the ops are deterministic

    @cached_property
    def choices(self) -> dict[AttentionShape, trial.Choice]:
        return {}

    def attention(
        self,
        queries: Tensor,
        pages: Pages,
        batch: Batch,
        scale: float,
        window: int | None,
        value_width: int | None = None,
        options: AttentionOptions = PLAIN_ATTENTION,
    ) -> Tensor:
        shape = AttentionShape.of(queries, pages, value_width, window)
        return self._attend(AttentionCall(queries, pages, Subset(batch), shape, scale, options))

    def _attend(self, call: AttentionCall) -> Tensor:
        """Rows outside the subset get any value."""
        # No library is given the options, and so none may take a call that has any.
        batch = call.subset.batch
        is_ours = batch.decode_only or batch.horizons is not None or not call.options.is_plain
        choice = None if is_ours else self._choice(call.queries, call.shape)
        if choice and choice.library and len(call.queries) >= choice.fewest_rows:
            return self.attend_with(choice.library, choice.fewest_rows, call)
        return self.attend_paged(call)

    def _choice(self, queries: Tensor, shape: AttentionShape) -> trial.Choice | None:
        """A shape's first large step runs the trial. A worker runs its largest first, at start."""
        due = shape not in self.choices and len(queries) >= min(trial.PROMPTS)
        if due and self._suits_libraries(shape) and not isinstance(queries, FakeTensor):
            apart = UnpagedAttention(self.device, self.activation_dtype, gpu=self._gpu)
            self.choices[shape] = trial.choose(apart, self.libraries, shape, len(queries))
            logger.info("%s", self.choices[shape].report)
        return self.choices.get(shape)

    def _suits_libraries(self, shape: AttentionShape) -> bool:
        loses_bits = shape.page_dtype.itemsize > self.activation_dtype.itemsize
        suits = shape.planes == 2 and not loses_bits
        return bool(self.libraries) and suits and not self.is_invariant
