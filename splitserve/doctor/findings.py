"""Turns what was found into lines for people, and warnings."""

from dataclasses import dataclass

from splitserve.protos.v1.doctor_pb2 import ExamineResponse, MeasureResponse

_MIB = 2**20
_LEAST_SHM_BYTES = 64 * _MIB  # a container's default, of which a little is always in use


@dataclass(frozen=True, slots=True)
class Finding:
    lines: list[str]
    warnings: list[str]


def of_process(name: str, found: ExamineResponse, **more: str) -> Finding:
    facts = more | {
        "kernels": found.kernels,
        "device": found.device,
        "transports": ", ".join(found.transports),
        "NIXL back ends": ", ".join(found.nixl_backends) or "NIXL is not in use",
        "RDMA devices": ", ".join(found.rdma_devices) or "none",
        "/dev/shm": f"{found.shm_free_bytes // _MIB} of {found.shm_bytes // _MIB} MiB free",
    }
    warnings = []
    if found.kernels.startswith("torch"):
        warnings.append(
            f"{name} has the slow torch kernels. Install with a C compiler, and drop --kernels."
        )
    if found.shm_free_bytes <= _LEAST_SHM_BYTES:
        warnings.append(f"{name} has little room in /dev/shm. Give its container 1 GiB or more.")
    return Finding([name, *(f"  {key:<16}{value}" for key, value in facts.items())], warnings)


def of_pair(
    name: str, owner: ExamineResponse, reader: ExamineResponse, measured: MeasureResponse
) -> Finding:
    is_local = owner.machine_id == reader.machine_id
    # Other traffic adds to the count, but never takes from it.
    over_tcp = measured.transport == "grpc" or 2 * measured.tcp_bytes > measured.moved_bytes
    wire = "TCP" if over_tcp else "shared memory" if is_local else "RDMA"
    if not over_tcp and owner.device != "cpu" != reader.device:
        wire = "a direct GPU path"  # CUDA IPC, NVLink and RDMA look alike from here
    speed = measured.moved_bytes / measured.seconds / 1e9
    line = f"  {name}: {speed:.2f} GB/s, {measured.transport} over {wire}"
    if not over_tcp or not (is_local or (owner.rdma_devices and reader.rdma_devices)):
        return Finding([line], [])
    only_grpc = set(owner.transports) & set(reader.transports) == {"grpc"}
    if only_grpc:
        fix = "Give both --transport nixl, or both --transport ucx."
    elif is_local:
        fix = "Check UCX_TLS, and let their containers share the IPC and PID namespaces."
    else:
        fix = "Check UCX_TLS, UCX_NET_DEVICES, the limit on locked memory and /dev/infiniband."
    if measured.transport == "grpc" and not only_grpc:
        fix += " If a faster transport has failed, the reader's log says why."
    though = "they share a machine" if is_local else "both have RDMA devices"
    return Finding([line], [f"{name} fell back to TCP, though {though}. {fix}"])
