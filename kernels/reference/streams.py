"""Hyper-connections, which join a branch to several residual streams."""

import torch
from torch import Tensor

from splitserve.kernels.ops import HyperWeights


class StreamOps:
    def read_streams(
        self, streams: Tensor, logits: Tensor, weights: HyperWeights
    ) -> tuple[Tensor, Tensor]:
        n, eps = weights.streams, weights.eps
        scale = (streams.square().mean(dim=1, keepdim=True) + weights.norm_eps).rsqrt()
        logits = logits * scale * weights.scales + weights.biases
        shares, gains, matrix = logits.tensor_split([n, 2 * n], dim=1)
        by_stream = torch.unflatten(streams, 1, (n, -1))
        out = torch.einsum("ri,riw->rw", shares.sigmoid() + eps, by_stream)
        if not gains.shape[1]:
            return out, gains
        matrix = torch.unflatten(matrix, 1, (n, n)).softmax(dim=2) + eps
        for turn in range(2 * weights.iterations - 1):
            matrix = matrix / (matrix.sum(dim=1 + turn % 2, keepdim=True) + eps)
        return out, torch.cat([2 * gains.sigmoid(), matrix.flatten(1)], dim=1)

    def write_streams(self, streams: Tensor, output: Tensor, mixing: Tensor) -> None:
        before = torch.unflatten(streams, 1, (-1, output.shape[1]))  # [rows, n, width]
        # The gains are one more row of the matrix, and the output is one more stream.
        matrix = torch.unflatten(mixing, 1, (-1, before.shape[1]))
        before.copy_(matrix.mT @ torch.cat([output[:, None], before], dim=1))
