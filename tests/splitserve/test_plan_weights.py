"""`plan`'s count of each rank's weights, against the tensors that a loaded model holds."""

import gc
import json
import types

import pytest
import torch

from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.weight_formats.gguf import BLOCK_TYPES
from splitserve.common.checkpoint.weights import Weights
from splitserve.common.config.settings import EngineSettings
from splitserve.common.engine.model_source import ModelSource
from splitserve.common.parallel.collectives import Collectives
from splitserve.common.parallel.mesh import Mesh
from splitserve.common.spec.registry import FAMILIES
from splitserve.common.spec.towers import TOWERS, read_vision
from splitserve.kernels.backends import load_ops
from splitserve.kernels.ops import PackedStack, PackedWeight
from splitserve.plan.memory import PlannedModel, WorkerMemory
from tests.support.checkpoints import copy_with, save_tiny_checkpoint
from tests.support.gguf_files import TinyGguf
from tests.support.vision import save_seeing_checkpoint
from tests.support.weight_formats import CASES, quantise, save_quantisable

pytest.importorskip("triton")

# Families whose tiny checkpoint is saved under another name.
SAVED_AS = {
    "kimi_k2": "deepseek_v3",
    "qwen3_vl_text": "qwen3_vl",
    "qwen3_vl_moe_text": "qwen3_vl_moe",
}
EXPERT_PARALLEL = {"dp": 2, "ep": True}
LAYOUTS = [
    {},
    {"tp": 3, "dtype": "bfloat16"},
    {"tp": 2, "pp": 2, "deterministic": True, "quantize": "int4", "max_model_len": 100},
]
MORE_LAYOUTS = [{"tp": 5, "quantize": "int8"}, {"pp": 2, "quantize": "fp8", "dtype": "float16"}]


def bytes_held(model):
    """Of all that it refers to, but for tables of a few indices and padding to 4 outputs."""
    sizes, seen, waiting = {}, {}, [model]
    while waiting:
        one = waiting.pop()
        if id(one) in seen or isinstance(one, type | types.ModuleType | Weights):
            continue
        seen[id(one)] = one
        if isinstance(one, torch.Tensor):
            if one.is_floating_point():
                sizes[one.untyped_storage().data_ptr()] = one.untyped_storage().nbytes()
        elif isinstance(one, PackedWeight | PackedStack) and (codes := one.quantised):
            factors = sum(factor.values[..., : one.outputs].nbytes for factor in codes.factors)
            sources = 0 if codes.sources is None else codes.sources.nbytes
            sizes[one.data.data_ptr()] = one.data.nbytes + factors + sources
            waiting.append(one.bias)
        elif isinstance(one, types.FunctionType):
            waiting += one.__closure__ or ()
        else:
            waiting += gc.get_referents(one)
    return sum(sizes.values())


def planned(model, **flags):
    settings = EngineSettings(model=str(model), **flags)
    read = PlannedModel.read(Checkpoint.locate(str(model)), settings.language_model_only)
    return [rank.weights for rank in WorkerMemory(settings, read).ranks]


def loaded(model, **flags):
    """By the kernels that a GPU runs."""
    settings = EngineSettings(model=str(model), max_loras=0, **flags)
    checkpoint = Checkpoint.locate(str(model))
    spec, vision = PlannedModel.read(checkpoint).spec, read_vision(checkpoint)
    ops = load_ops("triton", 1, deterministic=settings.deterministic)
    sources = (
        ModelSource(settings, Mesh(partition), spec, ops, Collectives(ops, Mesh()), (), vision)
        for partition in settings.topology.partitions
    )
    return [bytes_held(source.load(checkpoint.weight_files())[0]) for source in sources]


def assert_counted(model, layouts):
    has_experts = PlannedModel.read(Checkpoint.locate(str(model))).spec.experts
    for index, flags in enumerate(layouts):
        flags = flags | (EXPERT_PARALLEL if has_experts and index == 1 else {})
        assert planned(model, **flags) == loaded(model, **flags), flags


@pytest.mark.parametrize(
    "layouts", [LAYOUTS, pytest.param(MORE_LAYOUTS, marks=pytest.mark.slow)], ids=["usual", "more"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_counted_to_the_byte(tmp_path, family, layouts):
    name = SAVED_AS.get(family, family)
    assert_counted(save_tiny_checkpoint(tmp_path, name, published_names=name == family), layouts)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
        ("deepseek_v3", {"q_lora_rank": None, "attention_bias": True}),
        ("nemotron_h", {"moe_latent_size": 20}),
        ("lfm2", {"conv_bias": True}),
    ],
)
def test_optional_weights_are_counted(tmp_path, family, keys):
    assert_counted(save_tiny_checkpoint(tmp_path, family, **keys), LAYOUTS)


@pytest.mark.parametrize("family", sorted(TOWERS.keys() - {"qwen3_5_moe"}))  # as qwen3_5's
def test_the_leader_holds_the_tower(tmp_path, family):
    folder = save_seeing_checkpoint(tmp_path, family)
    flags = {"tp": 2, "quantize": "int8", "dtype": "bfloat16"}
    leader, follower = planned(folder, **flags)
    assert [leader, follower] == loaded(folder, **flags)
    without = planned(folder, language_model_only=True, **flags)
    assert without[0] < leader
    assert without[1] == follower


def test_a_config_by_itself_has_its_tower(tmp_path):
    folder = save_seeing_checkpoint(tmp_path / "whole", "qwen3_vl")
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    assert planned(tmp_path) == planned(folder)


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    return save_quantisable(tmp_path_factory.mktemp("floats"))


# The other cases' configs do not say which modules have which scheme, or their scales' dtype.
@pytest.mark.parametrize(
    "case",
    sorted(
        CASES.keys()
        - {
            "fp8-block",
            "fp8-channel",
            "gptq-dynamic",
            "compressed-mixed",
            "modelopt-mixed",
            "mxfp4",
        }
    ),
)
def test_a_checkpoints_own_format_is_counted_to_the_byte(tmp_path, floats, case):
    assert_counted(quantise(floats, tmp_path, case)[0], [{}, {"tp": 3, "quantize": "int8"}])


def test_mxfp4_holds_only_the_experts(tmp_path):
    source = save_quantisable(tmp_path / "floats", published_names=False, mlp_only_layers=[])
    assert_counted(quantise(source, tmp_path, "mxfp4")[0], LAYOUTS)


def _each(projections, algorithm):
    layers = (f"model.layers.{n}.{name}" for n in range(2) for name in projections)
    return dict.fromkeys(layers, algorithm)


def test_mixed_schemes_follow_the_configs_list_of_layers(tmp_path, floats):
    folder, _ = quantise(floats, tmp_path, "modelopt-mixed")
    fp8, fp4 = {"quant_algo": "FP8"}, {"quant_algo": "W4A16_NVFP4", "group_size": 16}
    layers = _each(["self_attn.q_proj", "self_attn.o_proj"], fp8) | {"lm_head": fp4}
    layers |= _each(["mlp.experts", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"], fp4)
    details = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": details}))
    assert_counted(folder, [{}, {"tp": 2}])


@pytest.mark.parametrize(
    "excluded",
    [
        ["self_attn"],
        ["model.layers.*.self_attn"],
        ["re:.*self_attn.*"],
        [f"language_model.model.layers.{n}.self_attn*" for n in range(2)],
        [f"model.language_model.layers.{n}.self_attn.{x}_proj" for n in range(2) for x in "qkvo"],
    ],
)
def test_modules_that_the_config_excludes_stay_in_floats(tmp_path, floats, monkeypatch, excluded):
    case = CASES["awq"]
    details = case.details | {"modules_to_not_convert": ["gate", "re:(", *excluded]}
    [writer] = case.writers.values()
    monkeypatch.setitem(CASES, "awq", case._replace(details=details, writers={"mlp.*proj": writer}))
    assert_counted(quantise(floats, tmp_path, "awq")[0], [{}])


def test_gptqs_patterns_choose_a_modules_bits(tmp_path, floats):
    folder, _ = quantise(floats, tmp_path, "gptq-dynamic")
    details = CASES["gptq-dynamic"].details
    details = details | {"dynamic": details["dynamic"] | {"-:mlp": {}}}
    assert_counted(copy_with(folder, tmp_path / "listed", quantization_config=details), [{}])


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_a_gguf_file_gives_each_matrix_its_own_type(tmp_path, kind):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_local_experts": 2}
    model = TinyGguf(tmp_path / "plain", "mixtral", {"attn_k": "F16", "": kind}, **sizes)
    assert_counted(model.write(tmp_path / "model.gguf"), [{}, {"tp": 3}])
