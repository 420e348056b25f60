"""The engine and the handoff on real GPUs."""

import pytest
import torch

from splitserve.common.sampling.params import SamplingParams
from tests.support.checkpoints import TINY, save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.workers import (
    Workers,
    assert_all_handed_off,
    assert_close_outputs,
    outputs,
    outputs_of_sequences,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]
GREEDY = SamplingParams(max_tokens=12, temperature=0, logprobs=0)
REQUESTS = [(random_prompt(length, length), GREEDY) for length in (1, 2, 17, 64, 150)]
SMALL = {"max_batch_tokens": 64, "max_running": 8}


def run(folder, requests=REQUESTS, **settings):
    return outputs_of_sequences(generate(make_engine(folder, **SMALL | settings), requests))


@pytest.mark.parametrize("family", TINY)
@pytest.mark.parametrize("no_cuda_graphs", [False, True])
def test_each_family_gives_the_tokens_of_the_cpu(tmp_path, family, no_cuda_graphs):
    folder = save_tiny_checkpoint(tmp_path, family)
    on_gpu = run(folder, device="cuda", no_cuda_graphs=no_cuda_graphs)
    assert_close_outputs(on_gpu, run(folder, device="cpu", kernels="torch"))


@pytest.mark.parametrize("family", ["llama", "nemotron_h", "deepseek_v3"])
def test_deterministic_output_does_not_depend_on_the_batch_or_the_chunks(tmp_path, family):
    folder = save_tiny_checkpoint(tmp_path, family)
    options = {"device": "cuda", "deterministic": True, "dtype": "bfloat16"}
    together = run(folder, **options)
    assert run(folder, **options, max_running=1) == together
    assert run(folder, **options, max_batch_tokens=7, block_size=24) == together


@pytest.mark.parametrize(
    ("gpus", "source", "target", "transport"),
    [
        (1, "--device cuda", "--device cuda --verify-transfers", "nixl"),
        (1, "--device cuda --block-size 24", "--device cuda --transport grpc", "grpc"),
        (1, "--device cuda", "--device cpu", "nixl"),
        (2, "--device cuda --tp 2", "--device cuda --pp 2", "nixl"),
        (2, "--device cuda", "--device cuda --dp 2 --ep", "nixl"),
    ],
)
def test_a_hybrid_is_handed_off_between_devices(tmp_path, gpus, source, target, transport):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"it needs {gpus} GPUs")
    folder = save_tiny_checkpoint(tmp_path, "nemotron_h")
    with Workers(folder, "--max-running 8 --peer-timeout 60") as start:
        prefill, decode = start("prefill", source), start("decode", target)
        replies = decode.generate(REQUESTS, prefill, at_once=5)
    assert_all_handed_off(replies, transport)
    assert_close_outputs(outputs(replies), run(folder, device="cpu", kernels="torch"))
