"""What feeds CUDA graphs, run on the CPU: buckets, padding, one static buffer, and overlap."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from splitserve.common.runner.shapes import Buckets
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler.step import Chunk, StepSize
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt, run_in_loop

REQUESTS = [
    (
        random_prompt(n, 1 + 9 * n),
        SamplingParams(5 + 3 * n, temperature=n % 2, seed=n, logprobs=n % 3),
    )
    for n in range(11)
]
SMALL = {"max_batch_tokens": 70, "max_running": 9}


@given(st.integers(1, 9000), st.integers(1, 600), st.data())
def test_every_step_fits_a_bucket_that_was_captured_and_is_not_much_larger(rows, sequences, data):
    buckets, chunks, left = Buckets(rows, sequences, sequences), [], rows
    while left and len(chunks) < min(sequences, 20) and data.draw(st.integers(0, 9)):
        length = data.draw(st.just(1) | st.integers(1, left))
        chunks.append(Chunk([0] * length, 0, ([],), 1))
        left -= length
    shape, used = buckets.fit(chunks, None), rows - left
    assert shape in buckets.all
    assert used <= shape.rows <= max(used + 16, used * 9 // 8)
    assert min(shape.sequences, shape.logit_rows) >= len(chunks)
    assert shape.decode_only == (used == len(chunks))
    assert buckets.fit([], StepSize.of(chunks)) == shape, "an idle replica runs another graph"


@pytest.fixture(scope="module", params=["llama", "nemotron_h", "mamba2", "deepseek_v3"])
def model(request, tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def expected(model):
    return [sequence.output.samples for sequence in generate(make_engine(model), REQUESTS)]


def test_padding_changes_no_bit_of_the_output_or_of_the_cache(model, expected):
    exact, padded = make_engine(model, **SMALL), make_engine(model, pad_steps=True, **SMALL)
    for shape in padded.runner.buckets.all:
        padded.runner.run_at(shape, [])
    assert not padded.storage.memory.any()
    generate(exact, REQUESTS)
    assert [sequence.output.samples for sequence in generate(padded, REQUESTS)] == expected
    assert torch.equal(padded.storage.memory, exact.storage.memory)
    assert padded.runner._program.cache_info().misses == len(padded.runner.buckets.all)


def test_padding_rows_reach_no_expert(tmp_path, monkeypatch):
    engine = make_engine(save_tiny_checkpoint(tmp_path, "mixtral"), kernels="torch", pad_steps=True)
    expert_linear, routed = engine.ops.expert_linear, []

    def counting(x, stack, ids, *rest):
        routed.append((len(ids), int((ids >= 0).any(dim=1).sum())))
        return expert_linear(x, stack, ids, *rest)

    monkeypatch.setattr(engine.ops, "expert_linear", counting)
    generate(engine, [(random_prompt(0, 5), SamplingParams(max_tokens=1))])
    assert routed == [(16, 5)] * 4 + [(16, 1)] * 2  # the last layer has only the row for logits


@pytest.mark.anyio
async def test_a_step_scheduled_before_its_token_is_known_changes_no_bit(model, expected):
    engine = make_engine(model, pad_steps=True, overlap_steps="on", **SMALL)
    launch, promised = engine.runner.launch, []

    def watching(chunks, *rest):
        promised.extend(chunk.tokens[0] < 0 for chunk in chunks if len(chunk.tokens) == 1)
        return launch(chunks, *rest)

    engine.runner.launch = watching
    assert [s.output.samples for s in await run_in_loop(engine, REQUESTS)] == expected
    assert sum(promised) > 0.8 * len(promised)

    # A stop token shows only after the next step has been launched, whose token must not.
    prompt, params = REQUESTS[9]
    tokens = [sample.token for sample in expected[9]]
    stopping = replace(params, stop_token_ids=frozenset([tokens[12]]))
    [stopped] = await run_in_loop(engine, [(prompt, stopping)])
    assert stopped.output.samples == expected[9][: tokens.index(tokens[12]) + 1]
