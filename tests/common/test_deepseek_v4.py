"""DeepSeek-V4 as it is published: its names, its formats and its multi-token prediction."""

import re

import pytest
import safetensors.torch
import torch
from torch.nn import functional
from torch.testing import assert_close

from splitserve.common.base.errors import StartupError
from splitserve.common.sampling.params import SamplingParams
from tests.support import speculation
from tests.support.checkpoints import copy_with, edited_weights, randomise, save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.mtp import load_model
from tests.support.ranks import assert_matches_transformers, logits_at_stops
from tests.support.weight_formats import E4M3, mxfp4, nvfp4, peaks, save_quantisable, spread
from tests.support.workers import outputs_of_sequences

FP8 = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
NVFP4_LAYERS = {"layers.1.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}}
NVFP4 = FP8 | {"quant_algo": "MIXED_PRECISION", "quantized_layers": NVFP4_LAYERS}
STEPS = 3


def published(name):
    """`transformers` saves most of the published names, and these few otherwise."""
    name = name.removeprefix("model.").replace("embed_tokens", "embed")
    return name.replace("hc_head.hc_", "hc_head_").replace("attn.norm", "attn.kv_norm")


def in_blocks(matrix):
    scales = 2 ** (peaks(matrix, (128, 128)) / 448).log2().ceil()
    steps = spread(scales, (128, 128), matrix)
    codes = (matrix / steps).to(E4M3)
    return {"weight": codes, "scale": scales.to(torch.float8_e8m0fnu)}, codes.float() * steps


def stored(name, matrix, details):
    """The module's tensors, and the floats that they stand for."""
    if name.startswith(tuple(details.get("quantized_layers", ()))):
        return nvfp4(matrix, by_modelopt=True)
    if ".experts." in name:
        parts, floats = mxfp4(matrix, scales="scale")
        kinds = {"weight": torch.int8, "scale": torch.float8_e8m0fnu}
        return {key: part.view(kinds[key]) for key, part in parts.items()}, floats
    return in_blocks(matrix)


@pytest.mark.parametrize("details", [FP8, NVFP4], ids=["fp8", "nvfp4"])
def test_the_published_names_and_formats_match_transformers(tmp_path, details):
    twin, tensors = save_quantisable(tmp_path / "twin", "deepseek_v4"), {}
    folder = copy_with(twin, tmp_path / "model", quantization_config=details, expert_dtype="fp4")
    with edited_weights(twin) as floats:
        for saved, tensor in floats.items():
            if re.search(r"(attn\.w\w+|wq_b|\.w\d)\.weight", name := published(saved)):
                parts, floats[saved] = stored(name, tensor, details)
                tensors |= {name.removesuffix("weight") + key: p for key, p in parts.items()}
            else:
                tensors[name] = tensor
    assert {"embed.weight", "hc_head_fn", "layers.1.attn.wo_a.scale"} < tensors.keys()
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    assert_matches_transformers(logits_at_stops(folder, "torch", tp=3), twin)
    assert torch.equal(logits_at_stops(folder, tp=3, pp=2), logits_at_stops(folder))


@pytest.mark.parametrize("experts", [[0, 1, 6], [-1, 1, 2], [3, 1, 3]])
def test_a_table_of_experts_that_cannot_be_right_is_refused(models, tmp_path, experts):
    folder = copy_with(models.target("deepseek_v4"), tmp_path / "model")
    with edited_weights(folder) as tensors:
        tensors["model.layers.0.ffn.gate.tid2eid"][9] = torch.tensor(experts)
    with pytest.raises(StartupError, match="tid2eid does not give each token 3 different experts"):
        make_engine(folder)


class WithMtp:
    """`transformers` has no such module. Its layer and its head are those of a one-layer model."""

    def __init__(self, parent):
        self.folder = save_tiny_checkpoint(parent / "target", "deepseek_v4")
        one_layer = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
        block = save_tiny_checkpoint(parent / "block", "deepseek_v4", seed=1, **one_layer)
        self._target, self._block = load_model(self.folder), load_model(block)
        shapes = {"enorm": [72], "hnorm": [72], "e_proj": [72, 72], "h_proj": [72, 72]}
        self._fusion = {name: torch.empty(shape) for name, shape in shapes.items()}
        with edited_weights(self.folder) as weights, edited_weights(block) as own:
            for name, tensor in self._fusion.items():
                randomise(name, tensor)
                weights[f"mtp.0.{name}.weight"] = tensor
            for name in own.keys() - {"head.weight", "model.embed_tokens.weight"}:
                weights["mtp.0." + published(name).removeprefix("layers.0.")] = own[name]

    @torch.no_grad()
    def draft_logits(self, tokens, steps):
        """The target has seen all but the last `steps` tokens. A row after each of those."""
        ids, fusion, rows = torch.tensor([tokens]), self._fusion, []
        streams, _ = self._run(self._target.model, ids[:, :-steps])
        for _ in range(steps):
            following = ids[:, 1 : streams.shape[1] + 1]
            embedded = self._target.model.embed_tokens(following)[:, :, None]
            fused = sum(
                functional.rms_norm(x, [72], fusion[f"{n}norm"], 1e-6) @ fusion[f"{n}_proj"].T
                for n, x in {"e": embedded, "h": streams}.items()
            )
            first = self._block.model.layers[0]
            with first.register_forward_pre_hook(lambda *_, fused=fused: (fused,)):
                own, normed = self._run(self._block.model, following)
            streams = torch.cat([streams, own[:, -1:]], dim=1)
            rows.append(self._target.lm_head(normed[0, -1]))
        return torch.stack(rows)

    @staticmethod
    def _run(model, ids):
        """The last streams, and the norm of their sum."""
        seen = []
        with model.hc_head.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            normed = model(ids, use_cache=False).last_hidden_state
        return seen[0], normed


@pytest.fixture(scope="module")
def drafting(tmp_path_factory):
    return WithMtp(tmp_path_factory.mktemp("mtp"))


@pytest.mark.parametrize(
    "settings", [{"block_size": 5, "max_batch_tokens": 20}, {"kernels": "torch", "pad_steps": True}]
)
def test_its_module_drafts_from_every_stream(drafting, settings):
    engine = make_engine(drafting.folder, speculate="mtp", max_running=2, **settings)
    logits, _ = speculation.head_logits(engine, text := random_prompt("mtp", 45), STEPS)
    assert_close(logits, drafting.draft_logits(text, STEPS), atol=1e-4, rtol=0)


def test_its_drafts_change_no_bit(drafting):
    requests = speculation.REQUESTS
    engine = make_engine(drafting.folder, speculate="mtp", speculate_always=True, block_size=4)
    drafted, plain = generate(engine, requests), generate(make_engine(drafting.folder), requests)
    assert outputs_of_sequences(drafted) == outputs_of_sequences(plain)
    counts = [(s.counters.drafts.drafted, s.counters.drafts.accepted) for s in drafted]
    speculation.assert_some_right_and_some_wrong(counts)


def test_a_head_that_reads_one_stream_is_refused(models):
    with pytest.raises(StartupError, match="residual width is 72, and the target's is 216"):
        make_engine(models.target("deepseek_v4"), speculate=models.flag("eagle3"))


def test_a_page_has_a_row_for_each_entry_that_can_end_in_its_block(models):
    folder, params = models.target("deepseek_v4"), SamplingParams(9, temperature=0, logprobs=0)
    outputs = []
    for block_size, rows in {1: [1, 1, 1], 11: [2, 4, 4], 30: [3, 10, 10]}.items():
        engine = make_engine(folder, block_size=block_size)
        pools = [pool for pool in engine.storage.pools.values() if pool.group == 0]
        assert [pool.pages_by_layer()[0].data.shape[3] for pool in pools] == rows
        outputs.append(outputs_of_sequences(generate(engine, [(random_prompt(0, 77), params)])))
    assert outputs == [outputs[0]] * 3


def test_it_can_be_the_draft_model_of_another(models):
    """All of a drafter's pools lie in the first cache group, its windows among them."""
    folder, requests = models.target("deepseek_v4"), speculation.REQUESTS[:2]
    engine = make_engine(folder, speculate=f"draft:{folder}", speculate_always=True, block_size=7)
    counts = [sequence.counters.drafts for sequence in generate(engine, requests)]
    assert all(0 < sum(count.accepted) == sum(count.drafted) for count in counts)
