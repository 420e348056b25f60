"""Triton's own errors, as it raises them where a kernel cannot be built."""

import sysconfig
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import build
from triton.runtime.errors import OutOfResources

from splitserve.kernels.backends import load_ops
from splitserve.kernels.ops import UnsupportedError
from splitserve.kernels.triton_ops.language import device_function, kernel
from splitserve.kernels.triton_ops.launcher import Launch, Launcher
from tests.support.programs import require_program


@device_function
def three_numbers():
    return tl.arange(0, 3)


@kernel()
def impossible(count):
    three_numbers()


@pytest.fixture
def driver(tmp_path, monkeypatch):
    driver = mock.Mock()
    driver.get_current_device.return_value = "sm_90"
    driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return driver


def failure():
    with pytest.raises(UnsupportedError) as raised:
        Launch(impossible, (1,), (7,), {}).start(90)
    assert "\n" not in str(raised.value)
    assert "use --kernels torch" in str(raised.value)
    return str(raised.value)


def build_launcher():
    """As Triton's driver does at its first use."""
    build.compile_module_from_src("#include <Python.h>", "launcher")


def test_a_kernel_that_does_not_compile_is_named_with_the_innermost_cause(driver):
    message = failure()
    assert "cannot compile the kernel impossible for sm_90" in message
    assert "power of 2" in message


@pytest.mark.parametrize(
    ("variable", "expected"), [("PATH", "finds no C compiler"), ("CC", "Set CC to a compiler")]
)
def test_a_missing_compiler_is_explained(driver, monkeypatch, tmp_path, variable, expected):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, str(tmp_path / "nothing"))
    if hasattr(build, "_find_compiler"):  # which remembers
        monkeypatch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
    driver.get_current_device.side_effect = build_launcher
    assert expected in failure()


def test_missing_headers_are_explained(driver, monkeypatch, tmp_path):
    require_program("gcc")
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    driver.get_current_device.side_effect = build_launcher
    assert "Install Python's headers" in failure()


def test_a_kernel_that_does_not_fit_names_the_dtypes(driver):
    driver.get_current_device.side_effect = OutOfResources(300000, 232448, "shared memory")
    assert "another --dtype or --kv-dtype" in failure()


@pytest.mark.parametrize(
    "error", [TypeError("ours"), RuntimeError("Triton Error [CUDA]: an illegal memory access")]
)
def test_other_errors_pass_unchanged(driver, error):
    driver.get_current_device.side_effect = error
    with pytest.raises(type(error)) as raised:
        Launch(impossible, (1,), (7,), {}).start(90)
    assert raised.value is error


def test_a_missing_compiler_shows_before_any_weights_load(driver, monkeypatch):
    driver.get_current_device.side_effect = RuntimeError("Failed to find C compiler.")
    card = mock.Mock(major=9, minor=0, multi_processor_count=132)
    monkeypatch.setattr(Launcher, "_run", lambda _, launch: launch.start(90))
    monkeypatch.setattr(Launcher, "_workspace", lambda _, *shape, dtype: torch.empty(shape))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    with pytest.raises(UnsupportedError, match="finds no C compiler"):
        load_ops("auto", 1, torch.device("cuda", 0))
