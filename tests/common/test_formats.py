"""A checkpoint that cannot be loaded is named for what it is, before its weights are fetched."""

import json
import os
import re
import subprocess
import sys

import pytest

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint import hub
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.weight_formats import WeightFormat
from splitserve.common.spec.registry import read_spec
from tests.support.buckets import imitation_gcs, isolate_from_the_cloud
from tests.support.checkpoints import copy_with
from tests.support.hub import imitation_hub

LLAMA = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
WEIGHTS = re.compile(r"\.(safetensors|gguf|bin|onnx)$")
TEXT = {"config.json": LLAMA, "tokenizer.json": {}}
WHOLE = TEXT | {"model.safetensors": {}}
ADAPTER = {
    "adapter_config.json": {"peft_type": "LORA", "base_model_name_or_path": "owner/base"},
    "adapter_model.safetensors": {},
}
NO_GGUF = "damaged or not GGUF|names no GGUF file"  # the second where no header is read


def configured(**changes):
    return WHOLE | {"config.json": LLAMA | changes}


def quantised(**details):
    return configured(quantization_config=details)


def modelopt(weights, cache):
    algorithms = {"quant_algo": weights, "kv_cache_quant_algo": cache}
    return {"hf_quant_config.json": {"quantization": algorithms}}


# A folder's name, its files, and what the refusal says.
FOLDERS = {
    "adapter": (ADAPTER, "holds an adapter for 'owner/base'.*--lora"),
    "embedded-adapter": (WHOLE | ADAPTER, "holds an adapter"),
    "awq": (quantised(quant_method="awq", version="GEMV"), "unsupported version, 'gemv'"),
    "older-awq": (WHOLE | {"quant_config.json": {"w_bit": 3}}, "quant_config.json .* w_bit, 3"),
    "gptq": (quantised(quant_method="gptq", bits=3), "unsupported bits, 3"),
    "older-gptq": (WHOLE | {"quantize_config.json": {"bits": 2}}, "quantize_config.json .* bits"),
    "older-compressed": (
        configured(
            compression_config={"quant_method": "compressed-tensors", "format": "marlin-24"}
        ),
        "compression_config .* format, 'marlin-24'",
    ),
    "bitsandbytes": (quantised(load_in_8bit=True), "quantised with bitsandbytes"),
    "mlx": (configured(quantization={"bits": 4}, quantization_config={"bits": 4}), "with MLX"),
    "modelopt": (WHOLE | modelopt("W4A8_AWQ", "FP8"), "hf_quant_config.json .* 'W4A8_AWQ'"),
    "modelopt-twice": (
        quantised(quant_algo="FP8") | modelopt("NVFP4", None),
        "quant_algo is 'FP8' in config.json and 'NVFP4' in hf_quant_config.json",
    ),
    "Model-GGUF": ({"Model-Q4_K_M.gguf": {}}, NO_GGUF),
    "gguf-with-config": ({"config.json": LLAMA, "Model.gguf": {}}, NO_GGUF),
    "gguf-with-tokenizer": (TEXT | {"Model.gguf": {}}, NO_GGUF),
    "pickled": (TEXT | {"pytorch_model.bin": {}}, "holds pickled PyTorch weights"),
    "mistral": ({"params.json": {}, "consolidated.safetensors": {}}, "Mistral's own format"),
    "onnx": (TEXT | {"model.onnx": {}}, "holds ONNX weights"),
    "vision": (configured(model_type="llava", vision_config={"a": 1}), "is a vision-language"),
    "no-weights": (TEXT, "model.safetensors"),
}
# One process for them all, as the hub's client reads its address when it is imported.
OPEN_EACH = """
import sys
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.base.errors import StartupError
from splitserve.common.spec.registry import read_spec
for model in sys.argv[1:]:
    try:
        checkpoint = Checkpoint.locate(model)
        read_spec(checkpoint.read_json("config.json"))
        print(checkpoint.weight_files())
    except StartupError as error:
        print(error)
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    for name, (files, _) in FOLDERS.items():
        (folder := root / "models" / name).mkdir(parents=True)
        for file, values in files.items():
            (folder / file).write_text(json.dumps(values))
    return root


@pytest.mark.parametrize("source", ["folder", "hub", "bucket"])
def test_each_is_refused_as_what_it_is_and_no_weights_are_fetched(root, source, monkeypatch):
    def refusals(prefix, variables):
        command = [sys.executable, "-P", "-c", OPEN_EACH, *(f"{prefix}/{n}" for n in FOLDERS)]
        return subprocess.check_output(command, env=os.environ | variables, text=True).splitlines()

    if source == "hub":
        with imitation_hub(root) as (variables, downloaded):
            lines = refusals("models", variables)
        assert "config.json" in downloaded
        assert not list(filter(WEIGHTS.search, downloaded))
    elif source == "bucket":  # these weights would be called damaged if they were read
        isolate_from_the_cloud(monkeypatch)
        with imitation_gcs(root, monkeypatch):
            lines = refusals("gs://models", {})
    else:
        lines = refusals(root / "models", {})
    for line, (_, said) in zip(lines, FOLDERS.values(), strict=True):
        assert re.search(said, line)


@pytest.mark.parametrize("parent", ["{}/models/Model-GGUF", "owner/Model-GGUF", "s3://models"])
def test_a_gguf_file_out_of_reach_is_answered_with_the_ways_to_name_one(root, parent):
    with pytest.raises(StartupError, match=r"names no GGUF file .* REPO:Q4_K_M"):
        Checkpoint.locate(f"{parent.format(root)}/Model-Q8_0.gguf")


def test_files_that_change_nothing_are_no_reason_to_refuse(tiny, tmp_path):
    folder = copy_with(tiny, tmp_path / "model.gguf")
    (folder / "tokenizer.json").unlink()
    for file, values in (modelopt(None, None) | {"a.gguf": {}, "pytorch_model.bin": {}}).items():
        (folder / file).write_text(json.dumps(values))
    checkpoint = Checkpoint.locate(str(folder))
    assert read_spec(checkpoint.read_json("config.json")).weight_format == WeightFormat()
    assert checkpoint.weight_files() == [folder / "model.safetensors"]


def test_a_wrong_call_to_the_hubs_client_is_not_blamed_on_the_models_name(monkeypatch):
    monkeypatch.setattr(hub, "snapshot_download", lambda: None)
    with pytest.raises(TypeError):
        Checkpoint.locate("owner/model")


def test_the_download_bar_takes_what_the_oldest_hub_client_passes():
    with hub._LoggedBar(total=10, desc="model.safetensors", name="huggingface_hub.http_get") as bar:
        bar.update(4)
    assert bar.n == 4
