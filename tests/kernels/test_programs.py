"""Threads, capture, and the choice of back end."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from splitserve.kernels import backends
from splitserve.kernels.glu import SWIGLU
from splitserve.kernels.library import Library, library_path
from splitserve.kernels.native import NativeOps
from splitserve.kernels.ops import Draws, RecurrentState, Routing, ScanWeights, UnsupportedError
from splitserve.kernels.reference import TorchOps
from tests.kernels.operands import Cache, int32, rotations, stack_of


def native(threads):
    return NativeOps(Library(library_path(), threads))


def layers(ops, x, weight, depth=6):
    for _ in range(depth):
        x = ops.glu(ops.linear(x, weight), SWIGLU)
    return x


def hybrid_step(ops, x, cache, batch):
    """A function that takes 16 columns through a Mamba mixer, latent attention and experts."""
    torch.manual_seed(1)
    state = RecurrentState(torch.zeros(1, 2, 24), torch.zeros(1, 2, 24), torch.zeros(1, 1, 2, 9), 8)
    wide, taps = ops.pack(torch.randn(40, 16) / 4), torch.randn(4, 22)
    scan = ScanWeights(torch.randn(2), -torch.rand(2), torch.randn(2), (0, torch.inf))
    norm, table, routing = torch.randn(2, 8), rotations(70, 8), Routing(2, "softmax", True)
    heads, experts = stack_of(ops, torch.randn(2, 8, 4)), stack_of(ops, torch.randn(6, 16, 16))

    def compute():
        gate, xbc, dt = ops.linear(x, wide).split([16, 22, 2], dim=1)
        xbc = ops.causal_conv(xbc, state, batch, taps, None)
        y = ops.span_norm(*ops.scan(xbc, dt, gate, state, batch, scan), norm, 1e-5, span=2)
        absorbed = ops.head_linear(y, heads)
        queries = ops.latent_append(y, absorbed, gate, cache.pages, batch, table, norm[0], 1e-5)
        y = ops.attention(queries, cache.pages, batch, 0.1, None, value_width=8)
        ids, weights = ops.route(y[:, :6], routing)
        outputs = ops.relu_squared(ops.expert_linear(y, experts, ids))
        return ops.add(ops.combine(ops.expert_linear(outputs, experts, ids), weights, y), x)

    return compute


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


@pytest.mark.parametrize("spans", [[], [(0, 0, 70), (1, 0, 1)]], ids=["empty", "ragged"])
def test_a_captured_hybrid_on_several_threads_equals_a_plain_one_on_one(spans):
    cache = Cache([70, 1], 1, 16, block_size=4, dtype=torch.float32, planes=1)
    batch, ops = cache.batch(spans), native(3)
    x = torch.zeros(len(batch.slots), 16)
    replay = ops.capture(hybrid_step(ops, x, cache, batch))
    plain, in_torch = (hybrid_step(other, x, cache, batch) for other in (native(1), TorchOps()))
    for _ in range(2):
        x.normal_()
        assert torch.equal(replay(), plain())
        assert_close(replay(), in_torch(), atol=1e-2, rtol=1e-4)


def test_a_capture_reuses_the_memory_of_dropped_activations(problem):
    x, weight, _ = problem
    ops, addresses = native(1), set()

    def compute():
        y = x
        for _ in range(50):
            y = layers(ops, y, weight, depth=1)
            ops.call_out(lambda _: None, y)
            addresses.add(y.data_ptr())
        return y

    ops.capture(compute)
    ops.capture(compute)
    assert len(addresses) == 2


def test_a_call_out_runs_in_its_place_at_every_replay_and_not_while_recording(problem):
    x, weight, _ = problem
    ops, seen = native(2), []

    def negate(source, target):
        seen.append((source.shape, source.stride(), source.dtype))
        torch.neg(source, out=target)

    def compute():
        negated = ops.empty(70, 256)
        ops.call_out(negate, ops.linear(x, weight)[:, 3:259], negated)
        return ops.linear(negated, weight)

    replay = ops.capture(compute)
    assert not seen
    for _ in range(2):
        x.normal_()
        assert torch.equal(replay(), ops.linear(-ops.linear(x, weight)[:, 3:259], weight))
    assert torch.equal(compute(), replay())
    assert seen == [((70, 256), (512, 1), torch.float32)] * 4


@pytest.mark.parametrize("backend", [TorchOps, lambda: native(2)], ids=["torch", "native"])
@pytest.mark.parametrize("captured", [False, True])
def test_a_step_may_have_no_rows(backend, captured):
    ops, none, shapes = backend(), int32([]), []
    cache, table = Cache([4], 1, 8, block_size=4, dtype=torch.int8), rotations(4, 8)
    batch, untouched = cache.batch([]), cache.memory.clone()
    weight, norm = ops.pack(torch.randn(32, 8)), torch.ones(8)
    draws = Draws(torch.empty(0), none, torch.empty(0), none.long())

    def compute():
        x = ops.add_norm(ops.empty(0, 8), ops.embed(none, weight), norm, 1e-5)
        x = ops.rope_append(ops.linear(x, weight), cache.pages, batch, table, None)
        x = ops.take_rows(ops.glu(ops.attention(x, cache.pages, batch, 1, None), SWIGLU), none)
        ops.copy_tokens(cache.pages, none, cache.pages, none)
        results = x, ops.log_sum_exp(x), ops.sample(x, draws)
        ops.call_out(lambda *tensors: shapes.extend(t.shape for t in tensors), *results)
        return x

    (ops.capture(compute) if captured else compute)()
    assert shapes == [(0, 8), (0,), (0,)]
    assert torch.equal(cache.memory, untouched)


def test_a_library_from_other_sources_is_refused():
    with pytest.raises(RuntimeError, match="out of date"):
        Library(library_path(), 1).encode("linear", [1, 2, 3])


def test_without_the_c_kernels_auto_warns_and_native_refuses(monkeypatch, caplog):
    monkeypatch.setattr(backends, "library_path", lambda: None)
    assert backends.load_ops("auto", 1).name == "torch"
    assert "Install gcc or clang" in caplog.text
    with pytest.raises(UnsupportedError):
        backends.load_ops("native", 1)
