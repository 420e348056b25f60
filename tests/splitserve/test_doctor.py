import os
import re
from unittest import mock

import pytest

from splitserve.common.base.errors import FatalError
from splitserve.doctor import local
from splitserve.doctor.findings import of_pair, of_process
from splitserve.doctor.report import report
from splitserve.doctor.settings import DoctorSettings
from splitserve.kernels.backends import load_ops
from splitserve.kernels.ops import UnsupportedError
from splitserve.protos.v1.doctor_pb2 import ExamineResponse, MeasureResponse
from splitserve.protos.v1.worker_pb2 import ControlRequest
from tests.support.owners import NIXL_OVER_TCP
from tests.support.processes import free_port, run_command
from tests.support.programs import require_extra
from tests.support.services import local_worker, soon

PAIR = r"  (\S+) -> (\S+): ([\d.]+) GB/s, (.*)"


def doctor(*flags):
    return run_command("doctor", *flags)


def test_it_measures_a_running_stack_both_ways(stack):
    result = doctor("--url", stack.url)
    assert result.returncode == 0, result.stderr
    first, second = (worker["id"] for worker in stack.workers())
    pairs = re.findall(PAIR, result.stdout)
    assert {pair[:2] for pair in pairs} == {(first, second), (second, first)}
    assert {pair[3] for pair in pairs} == {"nixl over shared memory"}
    assert all(float(pair[2]) > 0 for pair in pairs)
    assert "fell back" not in result.stdout
    stack.wait_until_nothing_is_held()


@pytest.mark.anyio
async def test_without_workers_it_examines_this_machine(capsys):
    await report(DoctorSettings())
    facts = dict(re.findall(r"^  (.{16})(.*)", capsys.readouterr().out, re.MULTILINE))
    facts = {name.strip(): value for name, value in facts.items()}
    assert facts["kernels"] == load_ops("auto", 1).name or facts["device"] != "cpu"
    assert "UCX" in facts["NIXL back ends"]
    size = os.statvfs("/dev/shm")
    assert f"of {size.f_blocks * size.f_frsize >> 20} MiB" in facts["/dev/shm"]


def test_kernels_that_cannot_be_built_are_a_warning(monkeypatch):
    failure = UnsupportedError("Triton finds no C compiler.")
    monkeypatch.setattr(local, "load_ops", mock.Mock(side_effect=failure))
    assert str(failure) in local.examine_this_machine().warnings


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("transports", "variables", "found", "advice"),
    [
        (["nixl", "nixl"], NIXL_OVER_TCP, "nixl over TCP", "Check UCX_TLS"),
        (["ucx", "ucx"], {"UCX_TLS": "tcp"}, "ucx over TCP", "Check UCX_TLS"),
        (["ucx", "ucx"], {}, "ucx over shared memory", None),
        (["nixl", "grpc"], {}, "grpc over TCP", "Give both --transport"),
    ],
)
async def test_it_warns_of_a_local_pair_on_tcp(tiny, capsys, transports, variables, found, advice):
    if "ucx" in transports:
        require_extra("ucx")
    with mock.patch.dict(os.environ, variables):
        async with (
            local_worker("prefill", tiny, transport=transports[0]) as (prefill, first),
            local_worker("decode", tiny, transport=transports[1]) as (decode, second),
        ):
            await report(DoctorSettings(workers=[first, second, first]))
            await soon(lambda: not (prefill.rank.leases or decode.rank.leases))
    output = capsys.readouterr().out
    assert [pair[3] for pair in re.findall(PAIR, output)] == [found, found]
    warnings = re.findall(
        r"warning: .* fell back to TCP, though they share a machine. (.*)", output
    )
    assert [warning[: len(advice)] for warning in warnings] == ([advice] * 2 if advice else [])


@pytest.mark.anyio
async def test_it_goes_on_past_workers_that_cannot_take_part_and_then_fails(tiny, capsys):
    absent = f"127.0.0.1:{free_port()}"
    async with (
        local_worker("prefill", tiny, transport="grpc") as (prefill, first),
        local_worker("decode", tiny, transport="grpc") as (decode, second),
    ):
        await prefill.lifecycle.control(ControlRequest(suspend=True))
        with pytest.raises(FatalError, match=f"the worker at {absent} does not answer"):
            await report(DoctorSettings(workers=[absent, first, second]))
    output = capsys.readouterr().out
    assert f"\n{decode.id}\n" in output
    assert output.count(f"failed: {prefill.id} is suspended") == 2


def test_a_router_that_is_not_there_is_one_line():
    result = doctor("--url", f"127.0.0.1:{free_port()}")
    [line] = result.stderr.splitlines()
    assert (result.returncode, line.endswith("Check --url.")) == (1, True)


@pytest.mark.parametrize(
    ("devices", "tcp_bytes", "wire", "warns"),
    [(["mlx5_0"], 10**9, "TCP", True), (["mlx5_0"], 999, "RDMA", False), ([], 10**9, "TCP", False)],
)
def test_between_machines_tcp_is_a_fault_only_beside_rdma(devices, tcp_bytes, wire, warns):
    owner, reader = (
        ExamineResponse(machine_id=name, device="cpu", transports=["nixl"], rdma_devices=devices)
        for name in "ab"
    )
    measured = MeasureResponse(transport="nixl", moved_bytes=10**9, seconds=2, tcp_bytes=tcp_bytes)
    finding = of_pair("a -> b", owner, reader, measured)
    assert finding.lines == [f"  a -> b: 0.50 GB/s, nixl over {wire}"]
    assert ["both have RDMA" in warning for warning in finding.warnings] == [True] * warns


def test_it_warns_of_torch_kernels_and_a_containers_default_shm():
    found = ExamineResponse(kernels=load_ops("torch", 1).name, shm_free_bytes=64 << 20)
    kernels, shm = of_process("w", found).warnings
    assert "torch kernels" in kernels
    assert "/dev/shm" in shm
