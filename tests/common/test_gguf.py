"""Models in GGUF files, against the `gguf` package's dequantised weights in `transformers`."""

import pytest
import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from splitserve.common.base.spans import Cut, Span
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.checkpoint.weight_formats.gguf import BLOCK_TYPES
from splitserve.common.checkpoint.weights import Weights
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.spec.registry import read_spec
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.gguf_files import TinyGguf
from tests.support.oracle import Oracle
from tests.support.processes import TINY_STACK_FLAGS, assert_handed_off, output_of, up
from tests.support.ranks import STOPS, TOKENS, logits_at_stops

SHORT = {"rope_theta": 500.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 16.0} | SHORT
# A family, its config, and the metadata that says the same.
FLOAT_CASES = {
    "llama-biases": ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
    "llama3-tied": ("llama", {"rope_parameters": LLAMA3 | SHORT, "tie_word_embeddings": True}, {}),
    "linear-rope": (
        "llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}},
        {"llama.rope.scale_linear": 4.0}),
    "qwen2-yarn": ("qwen2", {"rope_parameters": YARN}, {
        "qwen2.rope.scaling.type": "yarn", "qwen2.rope.scaling.factor": 16.0,
        "qwen2.rope.scaling.original_context_length": 64}),
    "qwen3": ("qwen3", {}, {}),
    "mixtral": ("mixtral", {}, {}),
    "qwen3_moe": ("qwen3_moe", {}, {}),
}  # fmt: skip
# Every type, and as in Q4_K_M, not the same one for all the matrices of a product.
MIXED = {
    "0.attn_q": "Q4_0", "0.attn_k": "Q5_0", "attn_q": "Q4_1", "attn_k": "Q5_1", "attn_v": "Q6_K",
    "0.attn_output": "MXFP4", "attn_output": "Q5_K", "ffn": "Q4_K", "token_embd": "Q6_K",
    "output": "Q8_0",
}  # fmt: skip
WIDE = {"hidden_size": 256, "intermediate_size": 768}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    model = TinyGguf(tmp_path_factory.mktemp("mixed"), types=MIXED, **WIDE)
    return model, model.write(tmp_path_factory.mktemp("file") / "model.gguf")


def logprob_errors(model, path, **settings):
    expected = Oracle(model.folder).logprobs(TOKENS)[[stop - 1 for stop in STOPS]]
    return (logits_at_stops(path, dtype="float32", **settings).log_softmax(-1) - expected).abs()


@pytest.mark.parametrize("case", FLOAT_CASES)
def test_each_architecture_matches_transformers(tmp_path, case):
    family, config, metadata = FLOAT_CASES[case]
    model = TinyGguf(tmp_path / "plain", family, **config)
    model.metadata |= metadata
    if case == "llama3-tied":
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](AutoConfig.from_pretrained(model.folder))
        factors = SHORT["rope_theta"] ** -torch.arange(0, 1, 1 / len(scaled)) / scaled
        model.tensors["rope_freqs.weight"] = factors.numpy(), "F32"
    assert logprob_errors(model, model.write(tmp_path / "model.gguf")).max() < 1e-3


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_any_part_of_a_matrix_is_parsed_exactly(mixed, kind):
    model, path = mixed
    checkpoint = Checkpoint.locate(str(path))
    [file] = checkpoint.weight_files()
    weights = Weights([file], lambda _: None)
    weights.set_format((), read_spec(checkpoint.read_json("config.json")).weight_format)
    plain = Weights([model.folder / "model.safetensors"], lambda _: None)
    for name in [name for name, entry in file.entries.items() if entry.dtype == kind]:
        rows, columns = plain.entry(name).shape
        inner = Cut(Span(3, rows - 7), rows), Cut(Span(columns // 2 + 5, columns - 40), columns)
        for part in [(rows, columns), inner]:
            assert torch.equal(
                weights.read_quantised(name, *part).dequantise(), plain.read(name, *part)
            )
    assert kind in {entry.dtype for entry in file.entries.values()}


@pytest.mark.parametrize("degrees", [{}, {"tp": 2, "pp": 2}])
def test_a_file_of_mixed_types_matches_transformers(mixed, degrees):
    assert logprob_errors(*mixed, kernels="torch", **degrees).max() < 1e-3
    # These kernels round the activations to 8 bits.
    assert logprob_errors(*mixed, **degrees).mean() < 0.05


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_quantised_experts_match_transformers_on_two_ranks(tmp_path, family):
    model = TinyGguf(tmp_path / "plain", family, {"up_exps": "Q8_0", "": "Q4_0"})
    path = model.write(tmp_path / "model.gguf")
    assert logprob_errors(model, path, kernels="torch", tp=2).max() < 1e-3


@pytest.mark.parametrize(("kind", "dtype"), [("F16", "float16"), ("BF16", "bfloat16")])
def test_narrow_floats_are_held_as_they_are_stored(tmp_path, kind, dtype):
    model = TinyGguf(tmp_path / "plain", types={"": kind})
    path = model.write(tmp_path / "model.gguf")
    assert torch.equal(logits_at_stops(path), logits_at_stops(model.folder, dtype=dtype))


def test_the_same_bits_alone_batched_and_cached(mixed):
    def outputs(sequences):
        return [[(s.token, s.logprob) for s in sequence.output.samples] for sequence in sequences]

    params = SamplingParams(max_tokens=6, temperature=0, logprobs=1)
    requests = [(random_prompt(length, length), params) for length in (1, 17, 70)]
    engine = make_engine(mixed[1])
    alone = [outputs(generate(engine, [request]))[0] for request in requests]
    assert outputs(generate(engine, requests)) == alone
    assert outputs(generate(make_engine(mixed[1], max_batch_tokens=32), requests)) == alone
    assert "/gguf-mxfp4-q4_0-q4_1-q4_k-" in engine.info.numerics


def test_a_stack_hands_off_with_the_same_bits_and_drafts_from_a_file(mixed):
    path, prompt = mixed[1], random_prompt(0, 70)
    params = SamplingParams(max_tokens=8, temperature=0, logprobs=1)
    [alone] = generate(make_engine(path), [(prompt, params)])
    with up(
        path, "--disagg", "always", "--speculate", f"draft:{path}", *TINY_STACK_FLAGS
    ) as server:
        reply, cached = (server.complete(prompt, max_tokens=8, logprobs=1) for _ in range(2))
        chat = {"messages": [{"role": "user", "content": "the fox"}], "max_tokens": 2}
        assert server.http.post("/v1/chat/completions", json=chat).json()["model"] == str(path)
    assert_handed_off(reply)
    assert cached["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
    assert output_of(reply) == output_of(cached)
    tokens, logprobs, _ = output_of(reply)
    assert tokens == [sample.token for sample in alone.output.samples]
    assert logprobs["token_logprobs"] == [sample.logprob for sample in alone.output.samples]


def test_a_model_in_parts_is_the_same_model(mixed, tmp_path):
    model, whole = mixed
    first = model.write(tmp_path / "model.gguf", tensors_in_a_part=8)
    assert first.name == "model-00001-of-00003.gguf"
    identity = Identity.of(Checkpoint.locate(str(whole)))
    for name in (first, tmp_path / "model-00003-of-00003.gguf", tmp_path):
        assert Identity.of(Checkpoint.locate(str(name))) == identity
    assert torch.equal(logits_at_stops(first), logits_at_stops(whole))
    data = bytearray(first.read_bytes())
    data[-100] ^= 1
    first.write_bytes(data)
    assert Identity.of(Checkpoint.locate(str(first))).differences(identity) == "weights"
