"""Every op in plain torch: the tests' reference, and the fallback where no compiler exists.

Torch picks its summation order by shape, so these ops are not batch-invariant. On a GPU they
wait for the device, and so cannot be captured.
"""

from collections.abc import Callable

from torch import Tensor

from splitserve.kernels.ops import Ops
from splitserve.kernels.reference.attention import AttentionOps
from splitserve.kernels.reference.dense import DenseOps
from splitserve.kernels.reference.experts import ExpertOps
from splitserve.kernels.reference.recurrent import RecurrentOps
from splitserve.kernels.reference.sampling import SamplingOps
from splitserve.kernels.reference.sparse import SparseOps
from splitserve.kernels.reference.streams import StreamOps


class TorchOps(
    DenseOps, AttentionOps, SparseOps, RecurrentOps, ExpertOps, StreamOps, SamplingOps, Ops
):
    is_invariant = False

    def call_out(self, function: Callable[..., object], *tensors: Tensor) -> None:
        function(*tensors)

    def capture(self, compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return compute
