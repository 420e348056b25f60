"""Hyper-connections, which join a branch to several residual streams."""

from torch import Tensor

from splitserve.kernels.native.program import Caller, row_fields
from splitserve.kernels.ops import HyperWeights


class StreamOps(Caller):
    def read_streams(
        self, streams: Tensor, logits: Tensor, weights: HyperWeights
    ) -> tuple[Tensor, Tensor]:
        (rows, mixes), count = logits.shape, weights.streams
        out, mixing = self.empty(rows, streams.shape[1] // count), self.empty(rows, mixes - count)
        self._call(
            "read_streams",
            **row_fields(streams=streams, logits=logits),
            rows=rows,
            count=count,
            width=out.shape[1],
            mixes=mixes,
            iterations=weights.iterations,
            scales=weights.scales,
            biases=weights.biases,
            eps=float(weights.eps),
            norm_eps=float(weights.norm_eps),
            out=out,
            mixing=mixing,
        )
        return out, mixing

    def write_streams(self, streams: Tensor, output: Tensor, mixing: Tensor) -> None:
        (rows, width), fields = output.shape, row_fields(x=streams, output=output, mixing=mixing)
        count = streams.shape[1] // width
        self._call("write_streams", **fields, rows=rows, count=count, width=width)
