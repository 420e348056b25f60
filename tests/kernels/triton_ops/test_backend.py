"""The choice of back end, and CUDA graphs."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

from splitserve.kernels.backends import load_ops
from splitserve.kernels.ops import (
    Draws,
    Pages,
    RecurrentState,
    Routing,
    ScanWeights,
    UnsupportedError,
)
from splitserve.kernels.reference import TorchOps
from splitserve.kernels.triton_ops import TritonOps
from tests.kernels.operands import Cache, padded, rotations, stack_of
from tests.kernels.triton_ops.conftest import map_tensors

CUDA = torch.device("cuda", 0)


def test_a_name_tells_numerics_apart_and_only_a_gpu_narrows_activations(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    loaded = [
        load_ops("triton", 1, dtype=torch.bfloat16),
        load_ops("auto", 1, CUDA, dtype=torch.bfloat16),
        load_ops("triton", 1, CUDA, deterministic=True, dtype=torch.float16),
        load_ops("torch", 1, CUDA, dtype=torch.bfloat16),
    ]
    assert [(ops.name, ops.activation_dtype) for ops in loaded] == [
        ("triton-interpreter", torch.float32),
        ("triton-sm90", torch.bfloat16),
        ("triton-sm90-deterministic", torch.float16),
        ("torch-cuda", torch.float32),
    ]


def test_kernels_that_cannot_run_are_refused_with_the_fix(monkeypatch):
    with pytest.raises(UnsupportedError, match="Use --kernels triton"):
        load_ops("native", 1, CUDA)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match="pip install triton"):
        load_ops("auto", 1, CUDA)


def test_callers_on_several_threads_do_not_disturb_each_other(device):
    ops, x = TritonOps(device), torch.randn(5, 3000, device=device)
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(out, x + x) for out in pool.map(lambda _: ops.add(x, x), range(9)))


def hybrid_step(ops, x, batch, how):
    """A function that takes 32 columns through every kind of layer, and samples."""
    torch.manual_seed(1)

    def random(*shape):
        return torch.randn(shape).to(ops.device)

    state = RecurrentState(random(4, 2, 48), random(4, 2, 48), random(4, 1, 2, 9), 16)
    pages, table = Pages(random(12, 1, 2, 4, 8)), rotations(20, 8).to(ops.device)
    wide, head = ops.pack(torch.randn(72, 32) / 6), ops.pack(torch.randn(50, 16))
    scan = ScanWeights(random(2), -random(2).abs(), random(2), (0, torch.inf))
    taps, norm, experts = random(4, 38), random(2, 16), stack_of(ops, torch.randn(6, 16, 16) / 4)

    def compute():
        gate, xbc, dt = ops.linear(x, wide).split([32, 38, 2], dim=1)
        xbc = ops.causal_conv(xbc, state, batch, taps, None)
        y = ops.span_norm(*ops.scan(xbc, dt, gate, state, batch, scan), norm, 1e-5, span=2)
        y = ops.attention(ops.rope_append(y, pages, batch, table, None), pages, batch, 0.3, None)
        ids, weights = ops.route(y[:, :6], Routing(2, "softmax", True), batch.slots)
        logits = ops.linear(ops.combine(ops.expert_linear(y, experts, ids), weights), head, True)
        ops.call_out(lambda tensor: tensor.mul_(2), logits)
        return torch.cat([logits, ops.sample(logits, how)[:, None]], dim=1)

    return compute


def test_a_step_captured_on_padding_replays_on_other_contents(device):
    cache, rows = Cache([20, 1, 9], 1, 8, block_size=4, dtype=torch.float32), 24
    x = torch.zeros(rows, 32, device=device)

    def on_device(value):
        return map_tensors(lambda tensor: tensor.to(device), value)

    def bucket(spans):
        batch = cache.batch(spans)
        batch.state_sources.copy_(torch.arange(len(spans)))
        batch.state_targets[batch.row_starts[1:] - 1] = batch.state_sources
        return on_device(padded(batch, rows - len(batch.slots), 4 - len(spans)))

    how = Draws(torch.ones(rows), torch.full([rows], 5).int(), torch.ones(rows), torch.arange(rows))
    ops, batch, how = TritonOps(device), bucket([]), on_device(how)
    replay = ops.capture(hybrid_step(ops, x, batch, how))
    plain = hybrid_step(TorchOps(device), x, batch, how)
    for spans in [[(0, 0, 15), (1, 0, 1), (2, 0, 3)], [(0, 15, 16), (2, 3, 9)]]:
        contents = bucket(spans)
        for name in batch.__slots__[: batch.__slots__.index("decode_only")]:
            getattr(batch, name).copy_(getattr(contents, name)[: len(getattr(batch, name))])
        x.normal_()
        real = int(batch.row_starts[-1])
        assert_close(replay()[:real], plain()[:real], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("device", [torch.device("cpu")])
def test_these_tests_notice_a_kernel_that_leaves_its_buffers(ops):
    with pytest.raises(Exception, match="left the memory that it was given"):
        ops.add(torch.zeros(500, 8), torch.zeros(1, 8))
