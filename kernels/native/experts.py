"""The parts of a mixture of experts, and the ops that share their kernels."""

import torch
from torch import Tensor

from splitserve.kernels.native.program import Caller, row_fields
from splitserve.kernels.native.weights import weight_fields
from splitserve.kernels.ops import PackedStack, Plans, Routing

_SCORINGS = "softmax", "sigmoid", "sqrtsoftplus"  # as calls.h numbers them


class ExpertOps(Caller):
    def route(
        self,
        logits: Tensor,
        routing: Routing,
        slots: Tensor | None = None,
        tokens: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        rows, experts = logits.shape
        routing.check(experts)
        ids = self.empty(rows, routing.top_k, torch.int32)
        weights = self.empty(rows, routing.top_k)
        self._call(
            "route",
            **row_fields(logits=logits),
            rows=rows,
            experts=experts,
            top_k=routing.top_k,
            scoring=_SCORINGS.index(routing.scoring),
            normalize=routing.normalize,
            groups=routing.groups,
            top_groups=routing.top_groups,
            scale=float(routing.scale),
            bias=routing.bias,
            expert_scales=routing.expert_scales,
            slots=slots,
            table=routing.table,
            tokens=tokens,
            ids=ids,
            weights=weights,
        )
        return ids, weights

    def expert_linear(
        self, x: Tensor, stack: PackedStack, ids: Tensor, first: int = 0, plans: Plans | None = None
    ) -> Tensor:
        rows, top_k = ids.shape
        strides = (x.stride(0), 0) if len(x) == rows else (top_k * x.stride(0), x.stride(0))
        pairs = x.as_strided((rows, top_k, stack.inputs), (*strides, 1))
        return self._stack_linear(pairs, stack, ids, first).flatten(0, 1)

    def head_linear(self, x: Tensor, stack: PackedStack) -> Tensor:
        heads = torch.unflatten(x, 1, (stack.count, -1))
        return self._stack_linear(heads, stack, None, 0).flatten(1)

    def combine(self, outputs: Tensor, weights: Tensor, shared: Tensor | None = None) -> Tensor:
        return self._combine(outputs, weights, shared, *weights.shape)

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        return self._combine(x, None, y, len(x), 1)

    def _stack_linear(
        self, x: Tensor, stack: PackedStack, ids: Tensor | None, first: int
    ) -> Tensor:
        """From [rows, choices, inputs] to [rows, choices, outputs]."""
        rows, choices, _ = x.shape
        out = self.empty(rows * choices, stack.outputs)
        self._call(
            "stack_linear",
            **weight_fields(stack),
            bias=stack.bias,
            first=first,
            count=stack.count,
            outputs=stack.outputs,
            **row_fields(x=x),
            choice_stride=x.stride(1),
            **row_fields(ids=ids),
            rows=rows,
            choices=choices,
            out=out,
        )
        return out.view(rows, choices, stack.outputs)

    def _combine(
        self, outputs: Tensor, weights: Tensor | None, shared: Tensor | None, rows: int, top_k: int
    ) -> Tensor:
        out = self.empty(rows, outputs.shape[1])
        self._call(
            "combine",
            **row_fields(outputs=outputs, weights=weights, shared=shared),
            rows=rows,
            top_k=top_k,
            width=outputs.shape[1],
            out=out,
        )
        return out
