"""Opens the transports that a rank offers and uses."""

import logging
import os

from splitserve.common.base.bugs import BUGS
from splitserve.common.base.errors import StartupError
from splitserve.common.base.extras import require_extra
from splitserve.common.cache.storage import Storage
from splitserve.common.transfer.grpc_transport import GrpcTransport
from splitserve.common.transfer.nixl_transport import NixlTransport
from splitserve.common.transfer.transport import Transport
from splitserve.common.transfer.ucx_transport import UcxTransport

logger = logging.getLogger(__name__)

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def open_transports(
    transport: str, name: str, storage: Storage, loopback_only: bool
) -> list[Transport]:
    """Best first. gRPC is always last, so any two workers have one in common."""
    fallback = GrpcTransport(storage)
    if transport == "grpc":
        return [fallback]
    allocator = "".join(os.environ.get(name, "") for name in _ALLOCATOR_VARIABLES)
    if storage.device.is_gpu and "expandable_segments:True" in allocator.replace(" ", ""):
        raise StartupError(
            "NIXL and UCX cannot read expandable segments from device to device. Drop "
            "expandable_segments "
            f"from {' and '.join(_ALLOCATOR_VARIABLES)}, or use --transport grpc."
        )
    if transport == "ucx":
        require_extra("ucx", "--transport ucx")
        try:
            return [UcxTransport(storage, loopback_only), fallback]
        except BUGS:
            raise
        except Exception as error:  # UCXX's exceptions share no other base
            raise StartupError(
                f"UCX did not start ({error}). Check the UCX_* variables, or drop --transport."
            ) from None
    try:
        nixl = NixlTransport(name, storage, loopback_only)
    except BUGS:
        raise
    except Exception as error:  # not installed, or any of NIXL's unrelated exception types
        if transport == "nixl":
            raise StartupError(
                f"NIXL did not start ({error}). Install the nixl package, or use --transport grpc."
            ) from None
        logger.warning("NIXL did not start (%s), so KV blocks will move over gRPC", error)
        return [fallback]
    if not (loopback_only or nixl.reaches_remote_peers):
        logger.info("There is no RDMA device, so KV blocks from other hosts or containers use gRPC")
    return [nixl, fallback]
