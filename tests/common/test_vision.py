"""Models that see, in an engine of the test's own process."""

import functools
import json

import pytest
import safetensors.torch
import torch

from splitserve.common.base.errors import InvalidRequestError, StartupError
from splitserve.common.checkpoint.adapter import ADAPTER_WEIGHTS, AdapterFiles
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler import batching
from splitserve.common.scheduler.request import EngineRequest
from splitserve.common.scheduler.sequence import Sequence, State
from tests.support.adapters import install
from tests.support.checkpoints import copy_with
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.vision import (
    FAMILIES,
    SeeingOracle,
    asking,
    encoded,
    generate_seeing,
    picture,
    save_seeing_checkpoint,
    served,
)
from tests.support.workers import outputs_of_sequences

PARAMS = SamplingParams(8, temperature=0, logprobs=0)
PICTURES = [picture(0), picture(1, (31, 90)), picture(2, (12, 12))]
ONE = asking(PICTURES[0], "the lazy dog")
THREE = asking("the fox", PICTURES[0], PICTURES[1], "jumps over", PICTURES[2])
UNLIKE = ["idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4"]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return functools.cache(lambda name: save_seeing_checkpoint(tmp_path_factory.mktemp(name), name))


def outputs(engine, *requests):
    return outputs_of_sequences(generate_seeing(engine, requests, PARAMS))


def assert_matches_transformers(folder, cases, **settings):
    model, engine, oracle = served(folder), make_engine(folder, **settings), SeeingOracle(folder)
    for message, images in cases:
        request = encoded(model, message)
        [(tokens, logprobs)] = outputs(engine, request)
        expected, scores = oracle.greedy_with(images, request.tokens, PARAMS.max_tokens)
        assert tokens == expected
        assert logprobs == pytest.approx(scores.max(dim=1).values.tolist(), abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_it_matches_transformers_on_one_image_and_on_three(seeing, family):
    assert_matches_transformers(seeing(family), [(ONE, PICTURES[:1]), (THREE, PICTURES)])


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_the_torch_kernels_match_too(seeing, family):
    assert_matches_transformers(seeing(family), [(THREE, PICTURES)], kernels="torch")


@pytest.mark.parametrize("family", UNLIKE)
def test_the_bits_are_the_same_alone_batched_chunked_padded_and_cached(seeing, family):
    folder = seeing(family)
    requests = [encoded(served(folder), one) for one in (ONE, THREE, asking("the dog"))]
    alone = [outputs(make_engine(folder), request)[0] for request in requests]
    step = {"gemma3": 25, "gemma4": 70}.get(family, 7)
    for settings in ({}, {"max_batch_tokens": step, "block_size": 4}, {"pad_steps": True}):
        engine = make_engine(folder, **settings)
        assert outputs(engine, *requests) == alone
        assert outputs(engine, *requests) == alone
        assert engine.images.encoded == len(PICTURES)


@pytest.mark.parametrize("family", UNLIKE)
def test_a_second_question_encodes_nothing_and_computes_little(seeing, family):
    model, engine = served(seeing(family)), make_engine(seeing(family), block_size=4)
    first = encoded(model, asking(PICTURES[0], "jumps over the lazy dog, and over the quick fox"))
    second = encoded(model, asking(PICTURES[0], "the user thanks"))
    outputs(engine, first)
    [sequence] = generate_seeing(engine, [second], PARAMS)
    assert engine.images.encoded == 1
    assert sequence.counters.cached_tokens > second.images[0].stop - 4
    assert outputs_of_sequences([sequence]) == outputs(make_engine(seeing(family)), second)


def test_two_images_of_one_size_share_no_block(seeing):
    model, engine = served(folder := seeing("qwen3_vl")), make_engine(folder, block_size=2)
    first, second = (encoded(model, asking(picture(seed), "the dog")) for seed in (0, 5))
    assert first.tokens == second.tokens
    [before], [sequence] = outputs(engine, first), generate_seeing(engine, [second], PARAMS)
    assert 0 < sequence.counters.cached_tokens <= second.images[0].runs[0].start
    assert outputs_of_sequences([sequence]) == outputs(make_engine(folder), second) != [before]


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_preemption_and_speculation_change_no_bit(seeing, family):
    folder, params = seeing(family), SamplingParams(60, temperature=0, logprobs=0)
    request = encoded(served(folder), ONE)
    calm = generate_seeing(make_engine(folder, quantize="int8"), [request], params)
    settings = {"speculate": "ngram", "speculate_always": True, "quantize": "int8"}
    engine = make_engine(folder, max_running=1, image_cache_gb=0, **settings)
    engine.add(sequence := Sequence(EngineRequest(request.tokens, params, images=request.images)))
    while sequence.generated < 10:
        engine.step()
    engine.add(Sequence(EngineRequest(random_prompt(0, 5), PARAMS, priority=-1)))
    engine.step()
    for pool in engine.scheduler.cache.pools:
        for key in pool.findable():
            pool.discard(key)
    for _ in range(100):
        engine.step()
    assert outputs_of_sequences([sequence]) == outputs_of_sequences(calm)
    assert (sequence.counters.preemptions, engine.images.encoded) == (1, 2)
    assert sum(sequence.counters.drafts.drafted)


def test_a_step_carries_only_so_many_bytes_of_features(seeing, monkeypatch):
    request = encoded(served(folder := seeing("qwen3_vl")), THREE)
    expected, engine, sizes = outputs(make_engine(folder), request), make_engine(folder), []
    monkeypatch.setattr(batching, "MAX_FEATURE_BYTES", 4000)

    def launch(step, launch=engine.launch):
        sizes.append(sum(len(part) for c in step.chunks.values() for _, part in c.images))
        return launch(step)

    monkeypatch.setattr(type(engine), "launch", staticmethod(launch))
    assert outputs(engine, request, request) == expected * 2
    assert max(sizes) <= 4000 < sum(sizes)


def test_a_request_that_waits_for_the_tower_gives_way_to_a_higher_priority(seeing):
    request = encoded(served(folder := seeing("qwen3_vl")), ONE)
    engine = make_engine(folder, max_running=1)
    engine.add(waiting := Sequence(EngineRequest(request.tokens, PARAMS, images=request.images)))
    engine.scheduler.next_step()
    assert waiting.state is State.ENCODING
    engine.add(urgent := Sequence(EngineRequest(random_prompt(0, 5), PARAMS, priority=-1)))
    assert list(engine.step().chunks) == [urgent]
    for _ in range(2 * PARAMS.max_tokens):
        engine.step()
    assert outputs_of_sequences([waiting]) == outputs(make_engine(folder), request)


def test_only_the_events_of_blocks_from_the_first_image_on_count_as_salted(seeing):
    request = encoded(served(folder := seeing("qwen3_vl")), THREE)
    journal = (engine := make_engine(folder, block_size=2)).scheduler.cache.journal
    journal.on_news = lambda: None
    outputs(engine, request)
    public = [t for event in journal.take() if event.extra_keys is None for t in event.token_ids]
    assert public == request.tokens[: request.images[0].runs[0].start // 2 * 2] != []


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_text_gets_the_same_bits_without_the_tower(seeing, family):
    requests = [(random_prompt(0, 30), PARAMS)]
    engines = [
        make_engine(seeing(family), pad_steps=True),
        make_engine(seeing(family), language_model_only=True),
    ]
    with_tower, without = (outputs_of_sequences(generate(engine, requests)) for engine in engines)
    assert with_tower == without
    with pytest.raises(InvalidRequestError, match="takes no images"):
        outputs(engines[1], encoded(served(seeing(family)), ONE))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma4"])
def test_random_weights_see_too(seeing, family):
    engine = make_engine(seeing(family), load_format="random")
    [(tokens, _)] = outputs(engine, encoded(served(seeing(family)), ONE))
    assert len(tokens) == PARAMS.max_tokens


def test_what_cannot_work_is_refused_with_the_reason(seeing, tmp_path):
    folder = seeing("gemma3")
    with pytest.raises(StartupError, match="25 tokens of an image in one step"):
        make_engine(folder, max_batch_tokens=24)
    scored = SamplingParams(1, prompt_logprobs=0)
    with pytest.raises(InvalidRequestError, match="prompt_logprobs: cannot go with images"):
        generate_seeing(make_engine(folder), [encoded(served(folder), ONE)], scored)
    panning = copy_with(folder, tmp_path / "a", "preprocessor_config.json", do_pan_and_scan=True)
    with pytest.raises(StartupError, match=r"do_pan_and_scan.*--language-model-only"):
        make_engine(panning)
    for key in "image_mean", "image_std":
        endless = {key: [1, 1, float("inf")]}
        with pytest.raises(StartupError, match=key):
            make_engine(copy_with(folder, tmp_path / key, "preprocessor_config.json", **endless))


@pytest.mark.parametrize(
    "module", ["vision_model.encoder.layers.0.self_attn.q_proj", "connector.modality_projection"]
)
def test_an_adapter_that_changes_the_tower_is_refused_only_where_the_tower_is_served(
    seeing, tmp_path, module
):
    folder = seeing("idefics3")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    width, inputs = text["hidden_size"], text["intermediate_size"]

    def adapter(gain):
        (own := tmp_path / str(gain)).mkdir()
        (own / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
        factors = {}
        for name, b in ((module, gain), ("text_model.layers.0.mlp.down_proj", 1.0)):
            factors[f"base_model.model.model.{name}.lora_A.weight"] = torch.ones(2, inputs)
            factors[f"base_model.model.model.{name}.lora_B.weight"] = torch.full((width, 2), b)
        safetensors.torch.save_file(factors, own / ADAPTER_WEIGHTS)
        return AdapterFiles.locate(str(own)).identify()

    changing, engine = adapter(1.0), make_engine(folder)
    assert install(engine, 0, adapter(0.0)) == []
    assert install(make_engine(folder, language_model_only=True), 0, changing) == []
    with pytest.raises(StartupError, match=r"changes the vision tower.*--language-model-only"):
        install(engine, 0, changing)
