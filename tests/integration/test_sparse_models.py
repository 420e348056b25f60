"""Sparse and compressed caches between real workers. `test_every_family.py` has the rest."""

import pytest

from splitserve.common.sampling.params import SamplingParams
from tests.integration import test_chaos as chaos
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.workers import Workers, assert_all_handed_off, outputs, outputs_of_sequences


def test_tp_2_hands_off_to_pp_2_from_anywhere_in_a_compressed_entry(tmp_path):
    """Entries have the published 4 and 128 tokens. Each prompt extends a cached one."""
    rates = {"compress_rate_csa": None, "compress_rate_hca": None}
    folder = save_tiny_checkpoint(tmp_path, "deepseek_v4", **rates)
    text, params = random_prompt(0, 400), SamplingParams(max_tokens=6, temperature=0, logprobs=0)
    requests = [(text[:length], params) for length in (3, 126, 128, 129, 255, 390)]
    with Workers(folder, "--peer-timeout 60") as start:
        prefill, decode = start("prefill", "--tp 2"), start("decode", "--pp 2 --block-size 7")
        replies = decode.generate(requests, prefill)
    assert_all_handed_off(replies)
    alone = [generate(make_engine(folder), [request])[0] for request in requests]
    assert outputs(replies) == outputs_of_sequences(alone)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_no_fault_shows_in_the_output(models, family):
    chaos.test_no_fault_shows_in_the_output(models, family, None, {}, chaos.LONG, chaos.LONG_HITS)
