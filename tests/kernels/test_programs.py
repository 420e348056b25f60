"""Threads, capture, and the choice of back end."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from splitserve.kernels import backends
from splitserve.kernels.library import Library, library_path
from splitserve.kernels.native import NativeOps


def native(threads):
    return NativeOps(Library(library_path(), threads))


def layers(ops, x, weight, depth=6):
    for _ in range(depth):
        x = ops.gated_silu(ops.linear(x, weight))
    return x


@pytest.fixture
def problem():
    weight = native(1).pack(torch.randn(512, 256) / 12)
    x = torch.randn(70, 256)
    return x, weight, layers(native(1), x, weight)


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_the_thread_count_changes_no_bit(problem, threads):
    x, weight, expected = problem
    assert expected.isfinite().all()
    assert torch.equal(layers(native(threads), x, weight), expected)


def test_callers_on_several_threads_do_not_disturb_each_other(problem):
    x, weight, expected = problem
    ops = native(3)
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda _: layers(ops, x, weight), range(200))
        assert all(torch.equal(result, expected) for result in results)


def test_a_captured_program_reads_its_inputs_anew(problem):
    x, weight, expected = problem
    ops, buffer = native(2), torch.zeros_like(x)
    whole = ops.capture(lambda: layers(ops, buffer, weight))
    first_row = ops.capture(lambda: layers(ops, buffer[:1], weight))
    assert not whole().any()
    buffer.copy_(x)
    assert torch.equal(first_row(), expected[:1])
    assert torch.equal(whole(), expected)


def test_a_capture_reuses_the_memory_of_dropped_activations(problem):
    x, weight, _ = problem
    ops, addresses = native(1), set()

    def compute():
        y = x
        for _ in range(50):
            y = layers(ops, y, weight, depth=1)
            addresses.add(y.data_ptr())
        return y

    ops.capture(compute)
    ops.capture(compute)
    assert len(addresses) == 2


def test_a_library_from_other_sources_is_refused():
    with pytest.raises(RuntimeError, match="out of date"):
        Library(library_path(), 1).encode("linear", [1, 2, 3])


def test_without_the_c_kernels_auto_warns_and_native_refuses(monkeypatch, caplog):
    monkeypatch.setattr(backends, "library_path", lambda: None)
    assert backends.load_ops("auto", 1).name == "torch"
    assert "Install gcc or clang" in caplog.text
    with pytest.raises(backends.KernelsMissingError):
        backends.load_ops("native", 1)
