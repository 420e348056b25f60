"""The ops on Triton kernels: compiled for a CUDA device, or interpreted on a CPU.

Grids and workspaces depend on shapes alone and nothing waits for the device, so any op can be
recorded in a CUDA graph.
"""

from splitserve.kernels.triton_ops.append import AppendOps
from splitserve.kernels.triton_ops.compression import CompressionOps
from splitserve.kernels.triton_ops.conv import ConvOps
from splitserve.kernels.triton_ops.delta import DeltaOps
from splitserve.kernels.triton_ops.experts import ExpertOps
from splitserve.kernels.triton_ops.indexer import IndexerOps
from splitserve.kernels.triton_ops.latent_attention import LatentAttentionOps
from splitserve.kernels.triton_ops.norms import NormOps
from splitserve.kernels.triton_ops.pages import PageOps
from splitserve.kernels.triton_ops.routing import RoutingOps
from splitserve.kernels.triton_ops.sampling import SamplingOps
from splitserve.kernels.triton_ops.scan import ScanOps
from splitserve.kernels.triton_ops.sparse_attention import SparseAttentionOps
from splitserve.kernels.triton_ops.streams import StreamOps


class TritonOps(
    AppendOps,
    CompressionOps,
    ConvOps,
    DeltaOps,
    ExpertOps,
    IndexerOps,
    LatentAttentionOps,
    NormOps,
    PageOps,
    RoutingOps,
    SamplingOps,
    ScanOps,
    SparseAttentionOps,
    StreamOps,
):
    pass
