"""Defaults for UCX, whether NIXL or UCXX loads it. The user's own variables win."""

import os


def configure_ucx(loopback_only: bool, on_gpu: bool) -> None:
    if loopback_only:
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
    # Or connecting to a peer behind a firewall would hold up the reads from all the others.
    os.environ.setdefault("UCX_TCP_CONN_NB", "y")
    if on_gpu:
        # UCX's cache of memory types misses what was allocated before it was loaded.
        os.environ.setdefault("UCX_MEMTYPE_CACHE", "n")
        # Without NVLink, UCX would write between GPUs and not read, even within one GPU.
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        # It would keep a peer's memory from ever being freed. `Mappings` takes its place.
        os.environ.setdefault("UCX_CUDA_IPC_CACHE", "n")
