"""Examines this machine, by starting what a worker would."""

import torch

from splitserve.common.base.extras import EXTRAS, has_extra
from splitserve.common.base.resources import GIB, available_cores, free_memory
from splitserve.common.base.spans import Span
from splitserve.common.cache.layout import GroupLayout, PoolLayout
from splitserve.common.cache.storage import Storage
from splitserve.common.config.settings import WorkerSettings
from splitserve.common.device.device import choose_device
from splitserve.common.spec.retention import FULL
from splitserve.common.transfer.factory import open_transports
from splitserve.common.worker.doctor_service import examine
from splitserve.doctor.findings import Finding, of_process
from splitserve.kernels.backends import load_ops
from splitserve.kernels.ops import UnsupportedError


def examine_this_machine() -> Finding:
    settings, one = WorkerSettings(model=""), Span(0, 1)
    device = choose_device(settings, 0, one)
    device.activate()
    group = GroupLayout(FULL, 1, {"probe": PoolLayout(one, one, 1, 1, "float32")})
    storage = Storage([group], [1], device)
    transports = open_transports(settings.transport, "doctor", storage, loopback_only=True)
    try:
        kernels, warnings = load_ops("auto", 1, device.where).name, []
    except UnsupportedError as error:
        kernels, warnings = "none", [str(error)]
    found = examine(device, kernels, transports)
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    finding = of_process(
        "This machine",
        found,
        CPU=f"{available_cores()} cores, {free_memory() / GIB:.1f} GiB free",
        GPUs=", ".join(f"{g.name} ({g.total_memory / GIB:.0f} GiB)" for g in gpus) or "none",
        torch=torch.__version__,
        extras=", ".join(filter(has_extra, EXTRAS)) or "none",
    )
    return Finding(finding.lines, warnings + finding.warnings)
