"""A control reaches every data-parallel replica of a worker."""

import grpc
import pytest

from splitserve.protos.v1.worker_pb2 import (
    PHASE_SUSPENDED,
    PHASE_UNSPECIFIED,
    ROLE_DECODE,
    ROLE_PREFILL,
    ControlRequest,
)
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from tests.support.workers import WorkerProcess


@pytest.mark.slow
def test_all_replicas_suspend_resume_switch_roles_and_drain(tiny):
    with (
        WorkerProcess("decode", tiny, "--dp 2") as worker,
        grpc.insecure_channel(worker.worker_address()) as channel,
    ):
        info, control = worker.describe(), WorkerStub(channel).Control
        for action, expected in [
            ({"suspend": True}, (PHASE_SUSPENDED, ROLE_DECODE)),
            ({"resume": True}, (PHASE_UNSPECIFIED, ROLE_DECODE)),
            ({"role": ROLE_PREFILL}, (PHASE_UNSPECIFIED, ROLE_PREFILL)),
        ]:
            control(ControlRequest(worker_id=info.id, **action), timeout=60)
            reports = map(worker.describe, [None, *info.replica_addresses])
            assert [(report.phase, report.role) for report in reports] == [expected] * 2
        control(ControlRequest(worker_id=info.id, drain=True), timeout=60)
        assert worker.popen.wait(60) == 0
