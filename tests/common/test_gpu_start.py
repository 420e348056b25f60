"""What a worker and `up` choose for the GPUs that they find, and what they say of too little."""

import weakref
from collections import Counter

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.config.settings import EngineSettings
from splitserve.common.engine import loading
from splitserve.common.engine.loading import load_engine
from splitserve.common.runner.shapes import Buckets
from splitserve.common.scheduler.batch_limits import BatchLimits, gpu_limits
from splitserve.common.spec.topology import Partition
from splitserve.kernels.triton_ops import TritonOps
from splitserve.supervisor.gpus import deal_gpus, fit_to_gpus
from splitserve.supervisor.plan import plan_workers
from splitserve.supervisor.settings import StackSettings
from tests.common.test_fake_cuda import GIB, FakeMesh, cuda, fake_engine  # noqa: F401
from tests.support.engines import make_engine

on_fake_cuda = pytest.mark.usefixtures("cuda")


@pytest.fixture
def limits_of(tiny, monkeypatch):
    """Starts an engine with the default limits, and runs none of its shapes."""
    monkeypatch.setattr(loading, "warm_up", lambda *_, **__: None)

    def start(mesh=None, **options):
        settings = EngineSettings(model=str(tiny), load_format="random", **options)
        with FakeTensorMode(allow_non_fake_inputs=True):
            engine = load_engine(settings, mesh)
        config, largest = engine.scheduler.config, engine.runner.buckets.all[0]
        assert (largest.rows, largest.sequences) == (config.max_batch_tokens, config.max_running)
        return config.max_batch_tokens, config.max_running

    return start


@pytest.mark.parametrize(
    ("card", "spare", "expected"),
    [
        (79, 56, (8192, 512)),  # an H100 with 8B
        (79, 20, (8192, 512)),  # half of it
        (79, 14, (4096, 256)),  # with 30B
        (79, 3, (512, 128)),  # with a model that only just fits
        (44, 25, (4096, 256)),  # an L40S with 8B
        (22, 18, (2048, 128)),  # an L4 with 1B
        (8, -1, (512, 128)),
    ],
)
def test_a_gpu_takes_steps_that_suit_it_and_what_its_weights_leave(card, spare, expected):
    assert gpu_limits(card * GIB, spare * GIB) == expected


def test_a_cpu_takes_small_steps(tiny):
    config = make_engine(tiny, max_batch_tokens=None, max_running=None).scheduler.config
    assert (config.max_batch_tokens, config.max_running) == (512, 128)


@on_fake_cuda
def test_each_flag_wins_over_the_default_for_the_gpu_and_for_the_share_of_it(limits_of):
    assert limits_of(max_running=100) == (8192, 100)
    assert limits_of(max_batch_tokens=1000) == (1000, 512)
    assert limits_of(gpu_memory_utilization=0.15) == (4096, 256)


@on_fake_cuda
def test_ranks_take_the_defaults_of_the_one_with_least_memory(limits_of):
    class BesideSmallGpu(FakeMesh):
        def exchange(self, topic, value, kind):
            return [value, gpu_limits(22 * GIB, 5 * GIB) if kind is BatchLimits else value]

    mesh = BesideSmallGpu(Partition(EngineSettings(model="m", tp=2).topology, 0), Span(0, 1))
    assert limits_of(mesh, tp=2) == (2048, 128)


def test_the_largest_defaults_need_few_graphs():
    tokens, requests = gpu_limits(2**50, 2**50)
    assert len(Buckets(tokens, requests, requests).all) <= 84


@pytest.mark.parametrize(
    ("gpus", "flags", "expected"),
    [
        (1, {}, [("decode", 0, 0.9)]),
        (2, {}, [("prefill", 0, 0.9), ("decode", 1, 0.9)]),
        (0, {}, [("prefill", 0, 0.9), ("decode", 0, 0.9)]),
        (3, {"tp": 2}, [("decode", 0, 0.9)]),
        (4, {"tp": 2}, [("prefill", 0, 0.9), ("decode", 2, 0.9)]),
        (2, {"decode_tp": 2}, [("decode", 0, 0.9)]),
        (2, {"decode": 2}, [("decode", 0, 0.9), ("decode", 1, 0.9)]),
        (1, {"prefill": 1}, [("prefill", 0, 0.45), ("decode", 0, 0.45)]),
        (1, {"disagg": "always"}, [("prefill", 0, 0.45), ("decode", 0, 0.45)]),
        (1, {"prefill_kv_dtype": "fp8"}, [("prefill", 0, 0.45), ("decode", 0, 0.45)]),
    ],
)
def test_up_loads_a_model_twice_on_a_gpu_only_if_asked_to(gpus, flags, expected, caplog):
    caplog.set_level("INFO")
    stack = fit_to_gpus(StackSettings(model="m", **flags), gpus)
    plans = deal_gpus(plan_workers(stack, "folder", cores=4), gpus)
    assert [(role, w.first_gpu, w.gpu_memory_utilization) for role, w in plans] == expected
    assert ("Serving aggregated" in caplog.text) == (expected[0][0] == "decode")
    assert ("share GPUs [0]" in caplog.text) == (expected[0][2] < 0.9)


@on_fake_cuda
def test_resuming_destroys_every_old_graph_before_it_captures_a_new_one(models, monkeypatch):
    events = []

    def capture(ops, compute):
        events.append("captured")
        weakref.finalize(compute, events.append, "destroyed")
        return compute

    monkeypatch.setattr(TritonOps, "capture", capture)
    with fake_engine(models.target("llama"), speculate=models.flag("draft")) as engine:
        graphs = sum(len(runner.buckets.all) for runner in engine.runners)
        assert Counter(events) == {"captured": graphs}
        events.clear()
        engine.give_back_cache()
        engine.take_back_cache()
        assert events == ["destroyed"] * graphs + ["captured"] * graphs


@on_fake_cuda
def test_a_gpu_too_full_for_a_context_is_one_line_and_other_faults_are_not_hidden(tiny):
    def start(message):
        torch.cuda.set_device.side_effect = RuntimeError(message)
        torch.cuda.mem_get_info.side_effect = RuntimeError(message)
        load_engine(EngineSettings(model=str(tiny)))

    with pytest.raises(StartupError, match=r"^cuda:0 has no room for another .* --first-gpu\.$"):
        start("CUDA error: out of memory\nCUDA kernel errors might be reported elsewhere")
    with pytest.raises(RuntimeError, match="illegal memory access"):
        start("CUDA error: an illegal memory access was encountered")


@on_fake_cuda
@pytest.mark.parametrize(
    ("options", "flag"), [({}, "--gpu-memory-utilization"), ({"kv_cache_gb": 1}, "--kv-cache-gb")]
)
def test_graphs_that_do_not_fit_name_the_flag_that_sized_the_cache(
    tiny, monkeypatch, options, flag
):
    def capture(ops, compute):
        raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")

    monkeypatch.setattr(TritonOps, "capture", capture)
    with (
        pytest.raises(StartupError, match=f"no room for the graphs: .* Lower {flag}"),
        fake_engine(tiny, **options),
    ):
        pass
