import shutil

import pytest
import torch

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.config.settings import EngineSettings, WorkerSettings
from splitserve.common.device.device import choose_device
from splitserve.common.device.gpu_memory import budget_from, explaining_exhaustion
from splitserve.common.sampling.params import SamplingParams
from splitserve.supervisor.gpus import deal_gpus
from tests.support.checkpoints import TINY, save_tiny_checkpoint
from tests.support.engines import generate, make_engine

GIB = 1 << 30


@pytest.fixture
def choose(monkeypatch):
    def with_gpus(count, ranks=Span(0, 1), driver_works=True, **settings):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: driver_works)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        options = EngineSettings(model="m", **settings)
        return [str(choose_device(options, rank, ranks).where) for rank in ranks]

    return with_gpus


def test_auto_is_cuda_where_there_is_a_gpu_and_each_rank_of_a_node_has_its_own(choose):
    assert choose(0) == choose(2, device="cpu") == choose(2, kernels="native") == ["cpu"]
    assert choose(4, Span(6, 9), first_gpu=2) == ["cuda:2", "cuda:3", "cuda:0"]


def test_too_few_gpus_are_refused_with_the_numbers(choose):
    with pytest.raises(StartupError, match=r"--device cuda needs a GPU.*--device cpu"):
        choose(0, device="cuda")
    with pytest.raises(StartupError, match="4 ranks on this node need a GPU each, and there are 2"):
        choose(2, Span(0, 4))
    with pytest.raises(StartupError, match="lists 2 GPUs, and cannot run CUDA"):
        choose(2, driver_works=False)
    with pytest.raises(StartupError, match="--first-gpu 2"):
        choose(2, first_gpu=2)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [(4, [(0, 0.9), (2, 0.9), (3, 0.9)]), (3, [(0, 0.45), (2, 0.9), (0, 0.45)])],
)
def test_workers_get_their_own_gpus_or_divide_the_memory_of_shared_ones(gpus, expected):
    plans = [("decode", WorkerSettings(model="m", tp=tp)) for tp in (2, 1, 1)]
    dealt = [(w.first_gpu, w.gpu_memory_utilization) for _, w in deal_gpus(plans, gpus)]
    assert dealt == expected


def test_the_cache_gets_what_weights_and_steps_leave_of_its_share_or_of_what_is_free():
    sizes = {"total": 80 * GIB, "weights": 16 * GIB, "activations": GIB, "utilization": 0.5}
    assert budget_from(free=63 * GIB, **sizes) == 21.5 * GIB
    assert budget_from(free=10 * GIB, **sizes) == 7.5 * GIB
    with pytest.raises(StartupError, match=r"weights take 16\.0 GiB .* GPU of 80\.0 GiB with 2\.0"):
        budget_from(free=2 * GIB, **sizes)


def test_weights_that_do_not_fit_are_one_line_with_the_numbers(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (GIB, 24 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 22 * GIB)
    with (
        pytest.raises(StartupError, match=r"no room for 140 GiB: 23\.0 of its 24\.0 GiB .* --tp"),
        explaining_exhaustion(torch.device("cuda", 0), "140 GiB", "Raise --tp."),
    ):
        raise torch.OutOfMemoryError


def test_deterministic_refuses_the_kernels_that_are_not(tiny):
    with pytest.raises(StartupError, match="not batch-invariant"):
        make_engine(tiny, kernels="torch", deterministic=True)


@pytest.mark.parametrize("family", TINY)
def test_random_weights_need_only_a_config(tmp_path, family):
    shutil.copy(save_tiny_checkpoint(tmp_path / "whole", family) / "config.json", tmp_path)
    [sequence] = generate(
        make_engine(tmp_path, load_format="random"), [([5, 6], SamplingParams(8))]
    )
    assert (sequence.output.error, len(sequence.output.samples)) == (None, 8)
