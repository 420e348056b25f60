"""The ops on the C kernels: batch-invariant, threaded, and free of the GIL."""

from splitserve.kernels.native.attention import AttentionOps
from splitserve.kernels.native.dense import DenseOps
from splitserve.kernels.native.experts import ExpertOps
from splitserve.kernels.native.recurrent import RecurrentOps
from splitserve.kernels.native.sampling import SamplingOps
from splitserve.kernels.native.sparse import SparseOps
from splitserve.kernels.native.streams import StreamOps
from splitserve.kernels.ops import Ops


class NativeOps(
    DenseOps, AttentionOps, SparseOps, RecurrentOps, ExpertOps, StreamOps, SamplingOps, Ops
):
    is_invariant = True
