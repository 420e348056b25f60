"""The Triton kernels in their interpreter, through the whole stack."""

import pytest

from splitserve.common.sampling.params import SamplingParams
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.processes import assert_handed_off, up
from tests.support.workers import assert_close_outputs, outputs_of_sequences


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("nemotron_h", "--pad-steps --overlap-steps on"),
        ("deepseek_v3", "--decode-block-size 7"),
        pytest.param("qwen3_5_text", "--pad-steps", marks=pytest.mark.slow),
        pytest.param("gemma4_text", "--pad-steps", marks=pytest.mark.slow),
        pytest.param("gpt_oss", "--decode-block-size 7", marks=pytest.mark.slow),
        pytest.param("llama", "--decode-block-size 7", marks=pytest.mark.slow),
        pytest.param("glm_moe_dsa", "--pad-steps", marks=pytest.mark.slow),
        pytest.param("deepseek_v4", "--pad-steps --decode-block-size 7", marks=pytest.mark.slow),
        pytest.param("kimi_linear", "--pad-steps", marks=pytest.mark.slow),
        pytest.param("mimo_v2_flash", "--decode-block-size 7", marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "--deterministic", marks=pytest.mark.slow),
    ],
)
def test_greedy_tokens_equal_those_of_the_c_kernels(tmp_path, family, flags):
    folder, prompt = save_tiny_checkpoint(tmp_path, family), random_prompt(family, 21)
    common = "--kernels triton --device cpu --disagg always --kv-cache-gb 0.001 --peer-timeout 60"
    with up(folder, *f"{common} --max-batch-tokens 16 --max-running 2 {flags}".split()) as server:
        reply = server.complete(prompt, max_tokens=4, logprobs=0)
        assert all("triton-interpreter" in worker["numerics"] for worker in server.workers())
    assert_handed_off(reply)
    [choice] = reply["choices"]
    params = SamplingParams(max_tokens=4, temperature=0, logprobs=0)
    expected = outputs_of_sequences(generate(make_engine(folder), [(prompt, params)]))
    assert_close_outputs([(choice["token_ids"], choice["logprobs"]["token_logprobs"])], expected)
