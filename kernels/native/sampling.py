"""From logits to tokens."""

import torch
from torch import Tensor

from splitserve.kernels.library import PANEL, Field
from splitserve.kernels.native.program import Caller
from splitserve.kernels.ops import Draws


class SamplingOps(Caller):
    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        rows, vocab = logits.shape
        weights = self.empty(rows, vocab + -vocab % PANEL)
        out = self.empty(rows, 1, torch.int32)[:, 0]
        self._call(
            "sample",
            **_logit_fields(logits),
            temperature=draws.temperature,
            top_p=draws.top_p,
            top_k=draws.top_k,
            keys=draws.keys,
            weights=weights,
            out=out,
        )
        return out

    def log_sum_exp(self, logits: Tensor) -> Tensor:
        out = self.empty(1, len(logits))[0]
        self._call("log_sum_exp", **_logit_fields(logits), out=out)
        return out


def _logit_fields(logits: Tensor) -> dict[str, Field]:
    rows, vocab = logits.shape
    return {"logits": logits, "stride": logits.stride(0), "rows": rows, "vocab": vocab}
