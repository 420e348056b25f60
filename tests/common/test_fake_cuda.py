"""A worker's start and its steps on fake CUDA tensors, which need no GPU and hold no data.

Mixing devices raises, and so does anything that would have to wait for a tensor's contents.
"""

import contextlib
from collections import Counter
from unittest.mock import MagicMock, patch

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Span
from splitserve.common.config.settings import EngineSettings
from splitserve.common.device import device as devices
from splitserve.common.engine.loading import load_engine
from splitserve.common.engine.model_source import StagedWeights
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler.step import Chunk, StepSize
from splitserve.common.spec.topology import Partition
from splitserve.common.transfer.factory import open_transports
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import random_prompt, sequence_of

GIB = 1 << 30
aten = torch.ops.aten


class HostWatch(TorchDispatchMode):
    """Lists the ops that touch host memory, but for copies that nothing waits for."""

    def __init__(self):
        super().__init__()
        self.ops, self.faults = 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [t for t in tree_leaves([args, kwargs, result]) if isinstance(t, torch.Tensor)]
        in_passing = op is aten._to_copy.default and kwargs.get("non_blocking")
        self.ops += 1
        on_host = op.namespace == "aten" and any(t.device.type == "cpu" for t in tensors)
        if on_host and not (in_passing or op is aten.lift_fresh.default):
            self.faults.append(op)
        return result


@pytest.fixture
def cuda(monkeypatch):
    """Stands in for the calls that need a driver."""
    calls = MagicMock()
    answers = {
        "device_count": 8,
        "mem_get_info": (60 * GIB, 80 * GIB),
        "memory_allocated": GIB,
        "memory_reserved": GIB,
        "max_memory_allocated": 2 * GIB,
    }
    others = "set_device synchronize empty_cache reset_peak_memory_stats current_stream Event"
    for name in [*answers, *others.split()]:
        getattr(calls, name).return_value = answers.get(name, MagicMock())
        monkeypatch.setattr(torch.cuda, name, getattr(calls, name))
    monkeypatch.setattr(devices, "_driver_works", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    return calls


SHAPED = SamplingParams(9, top_p=0.5, logprobs=2, min_p=0.1, logit_bias={3: 1}, prompt_logprobs=1)


class FakeMesh(Mesh):
    """Its groups move nothing."""

    def group(self, ranks, device):
        return MagicMock(size=lambda: len(ranks), rank=lambda: 0) if len(ranks) > 1 else None


@contextlib.contextmanager
def fake_engine(folder, rank=0, **options):
    settings = EngineSettings(
        model=str(folder),
        load_format="random",
        dtype="bfloat16",
        max_running=4,
        max_batch_tokens=32,
        **options,
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        yield load_engine(
            settings, FakeMesh(Partition(settings.topology, rank), Span(rank, rank + 1))
        )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"kv_dtype": "fp8", "quantize": "fp8"}),
        ("llama", {"no_cuda_graphs": True, "tp": 2}),
        ("nemotron_h", {"tp": 3, "deterministic": True}),
        ("qwen3_moe", {"dp": 2, "ep": True, "quantize": "int8"}),
        ("mixtral", {"dp": 2, "ep": True, "deterministic": True, "quantize": "int4"}),
        ("deepseek_v3", {"pp": 2, "enable_return_routed_experts": True}),
        ("qwen3_5_text", {}),
        ("deepseek_v4", {"tp": 2, "kv_dtype": "fp8"}),
        ("glm_moe_dsa", {"pp": 2}),
        pytest.param("kimi_linear", {"tp": 2}, marks=pytest.mark.slow),
        pytest.param("mimo_v2_flash", {"quantize": "fp8"}, marks=pytest.mark.slow),
        pytest.param("gpt_oss", {"tp": 2, "quantize": "int8"}, marks=pytest.mark.slow),
        pytest.param("llama4_text", {"dp": 2, "ep": True}, marks=pytest.mark.slow),
    ],
)
def test_a_step_has_no_stray_cpu_tensor_and_no_host_sync(tmp_path, cuda, caplog, family, options):
    caplog.set_level("INFO")
    with fake_engine(save_tiny_checkpoint(tmp_path, family), **options) as engine:
        assert (engine.storage.memory.device.type, engine.ops.name[:11]) == ("cuda", "triton-sm90")
        assert ("Capturing CUDA graphs" in caplog.text) != ("no_cuda_graphs" in options)
        engine.add(sequence_of(random_prompt(0, 9), SHAPED))
        engine.add(sequence_of(random_prompt(1, 20), None))
        cuda.reset_mock()
        with HostWatch() as watch:
            # Where steps overlap, the second is a decode on a token that the host has not seen:
            # that of the ninth row, after the eight that score the prompt.
            for _ in range(2):
                step = engine.scheduler.next_step()
                if chunks := list(step.chunks.values()):
                    engine.runner.launch(chunks, step.logits_requests, StepSize.of(chunks))
    assert chunks[0].tokens == (-9,) if "pp" not in options else not chunks
    assert (watch.ops > 50, watch.faults) == (True, [])
    assert not any("synchronize" in name for name, *_ in cuda.mock_calls)


@pytest.mark.parametrize("kind", ["draft", "eagle3"])
def test_a_drafter_has_graphs_and_no_stray_cpu_tensor(models, cuda, kind):
    target, flag = models.target("llama"), models.flag(kind)
    with fake_engine(target, speculate=flag) as engine, HostWatch() as watch:
        engine.runner.forward([Chunk([5, 6, 7], 0, ([0],), 3, drafts=2)])
        logits = engine.speculator.proposer.logits([Chunk([6, 7], 1, ([0],), 1)])
    assert [runner.config.captured for runner in engine.runners] == [True, True]
    assert (logits.shape, logits.device.type, watch.faults) == ((1, 331), "cuda", [])


def test_adapters_have_graphs_of_their_own_and_no_stray_cpu_tensor(models, cuda):
    with fake_engine(models.target("deepseek_v3"), max_loras=2) as engine:
        captured = engine.runner._program.cache_info().currsize
        with HostWatch() as plain:
            engine.runner.forward([Chunk([5, 6, 7], 0, ([0],), 1)])
        with HostWatch() as adapted:
            engine.runner.forward([Chunk([5, 6, 7], 0, ([0],), 1, adapter_slot=1)])
    assert engine.runner._program.cache_info().currsize == captured == 2 * (2 + 3)
    assert (adapted.ops > plain.ops, adapted.faults) == (True, [])


@pytest.mark.parametrize("layout", ["tp", "pp"])
def test_a_follower_starts_and_steps_too(tiny, cuda, layout):
    with fake_engine(tiny, rank=1, **{layout: 2}) as engine, HostWatch() as watch:
        engine.runner.follow([Chunk([5, 6], 0, ([0],), 1)])
    assert (watch.ops > 20, watch.faults) == (True, [])


def test_layers_share_their_work_lists_and_sort_their_rows_once(tmp_path, cuda, monkeypatch):
    with fake_engine(save_tiny_checkpoint(tmp_path, "qwen3_moe")) as engine:
        launches = Counter()
        monkeypatch.setattr(engine.ops, "_run", lambda run: launches.update([run.kernel.__name__]))
        for _ in range(2):  # a pass must not take the last one's plans
            engine.runner.forward([Chunk([5], 0, ([0],), 1), Chunk([6], 0, ([1],), 1)])
    assert launches["list_work"] == 2 < launches["attend"]
    assert launches["multiply_experts"] == 2 * launches["sort_pairs"] > 0


def test_new_weights_get_new_graphs(tiny, cuda):
    with fake_engine(tiny) as engine:
        old, programs = engine.runner._model, engine.runner._program
        with patch.object(StagedWeights, "confirm"):  # random weights have no files
            engine.switch_weights(StagedWeights(None, []), engine.info.identity)
    assert engine.runner._model is not old
    assert programs.cache_info()[1::2] == (len(engine.runner.buckets.all),) * 2


def test_all_graphs_leave_their_logits_in_one_buffer(tiny, cuda):
    with fake_engine(tiny) as engine:
        results = [engine.runner.run_at(shape, []) for shape in engine.runner.buckets.all]
    assert len({id(logits._base) for logits in results}) == 1 < len(results)
    assert results[0]._base is not None


def test_nixl_refuses_expandable_segments(tiny, cuda, monkeypatch):
    with fake_engine(tiny) as engine:
        monkeypatch.setenv("PYTORCH_ALLOC_CONF", "expandable_segments:True")
        with pytest.raises(StartupError, match="--transport grpc"):
            open_transports("auto", "name", engine.storage, True)


def test_the_watch_sees_both_faults():
    with FakeTensorMode(), HostWatch() as watch:
        tensor = torch.ones(3, device="cuda")
        assert not watch.faults
        tensor.cpu()
        torch.ones(3)
    assert len(watch.faults) == 2


def test_the_pool_is_what_the_profiling_step_leaves_of_the_gpu(tiny, cuda):
    with fake_engine(tiny, gpu_memory_utilization=(3.5 + 2**-10) / 80) as engine:
        assert engine.scheduler.cache.pools[0].total == 2**20 // engine.info.group_bytes[0]
