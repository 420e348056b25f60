"""Finding GGUF files, on a disk and on the hub, and refusing those that cannot be served."""

import copy
import os
import random
import re
import subprocess
import sys

import numpy as np
import pytest

from splitserve.common.base.errors import StartupError
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.gguf import translation
from splitserve.common.spec.registry import read_spec
from tests.support.gguf_files import TinyGguf
from tests.support.hub import imitation_hub

UP = "blk.1.ffn_up.weight"
FLOATS = np.ones((96, 64), np.float32), "F32"
IQ4 = {UP: (np.zeros((96, 36), np.uint8), "IQ4_NL")}
# Changes to the metadata, changes to the tensors, and what the refusal says. None removes one.
WRONG = {
    "type": ({}, IQ4, f"stores {UP} as IQ4_NL, which is not supported"),
    "architecture": ({"general.architecture": "gemma3"}, {}, "the architecture 'gemma3'"),
    "adapter": ({"general.type": "adapter"}, {}, "of the type 'adapter'"),
    "embedder": ({"llama.pooling_type": 3}, {}, "unsupported pooling_type"),
    "longrope": ({"llama.rope.scaling.type": "longrope"}, {}, "rope.scaling.type, 'longrope'"),
    "partial-rope": ({"llama.rope.dimension_count": 8}, {}, "rotates 8 of a head's 16"),
    "no-key": ({"llama.attention.head_count": None}, {}, "lacks attention.head_count"),
    "layers": ({"llama.block_count": 2**31 - 1}, {}, "lacks blk.2.attn_norm.weight"),
    "no-tensor": ({}, {UP: None}, f"lacks {UP}"),
    "extra-tensor": ({}, {"blk.0.ffn_up.scale": FLOATS}, "holds blk.0.ffn_up.scale"),
    "shape": ({}, {UP: (FLOATS[0].T, "F32")}, rf"{UP} of shape \[64, 96\].* \[96, 64\]"),
    "part": ({"split.count": 2}, {}, "one of 2 parts"),
    "tokenizer": ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer.ggml.model, 't5'"),
    "pre-tokenizer": ({"tokenizer.ggml.pre": "poro-chat"}, {}, r"ggml.pre\) is 'poro-chat'"),
    "merge": ({"tokenizer.ggml.merges": ["no such"]}, {}, "broken tokenizer"),
    "token-id": ({"tokenizer.ggml.eos_token_id": 331}, {}, "eos_token_id is beyond its 331"),
    "token-types": ({"tokenizer.ggml.token_type": [1]}, {}, "token_type does not have a value"),
}
OPEN_EACH = """
import sys
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.base.errors import StartupError
for model in sys.argv[2:]:
    try:
        checkpoint = Checkpoint.locate(model)
        # As a worker finds it, which `up` has given the folder.
        files = Checkpoint.locate(str(checkpoint.folder)).weight_files() if sys.argv[1] else []
        print(checkpoint.read_json("config.json")["rope_parameters"], *(f.name for f in files))
    except StartupError as error:
        print(error)
assert not {"torch", "transformers"} & sys.modules.keys()
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return TinyGguf(tmp_path_factory.mktemp("plain"), types={"": "Q4_0"})


def changed(model, metadata, tensors):
    other = copy.copy(model)
    other.metadata = {k: v for k, v in (model.metadata | metadata).items() if v is not None}
    other.tensors = {k: v for k, v in (model.tensors | tensors).items() if v is not None}
    return other


def locate(path):
    return Checkpoint.locate(str(path))


@pytest.mark.parametrize("case", WRONG)
def test_what_cannot_be_served_is_named_from_the_header(model, tmp_path, case):
    *changes, said = WRONG[case]
    with pytest.raises(StartupError, match=f"model.gguf.*{said}"):
        locate(changed(model, *changes).write(tmp_path / "model.gguf"))


def test_a_cut_file_names_the_first_tensor_that_it_lacks(model, tmp_path):
    path = model.write(tmp_path / "model.gguf")
    data, [file] = path.read_bytes(), locate(path).weight_files()
    path.write_bytes(data[: file.entries["model.layers.1.mlp.up_proj.weight"].bytes.stop - 1])
    with pytest.raises(StartupError, match=f"is truncated.* {UP} ends at"):
        locate(path)
    for start, said in [
        (b"", "empty"),
        (data[:3000], "header has no end"),
        (b"<!DOCTYPE html>", "not GGUF"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
    ]:
        path.write_bytes(start)
        with pytest.raises(StartupError, match=said):
            locate(path)


@pytest.mark.parametrize("tries", [60, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_damaged_header_gives_no_traceback(model, tmp_path, tries):
    path, choose, refused = model.write(tmp_path / "model.gguf"), random.Random(0), 0
    data, [file] = path.read_bytes(), locate(path).weight_files()
    length = min(entry.bytes.start for entry in file.entries.values())
    for _ in range(tries):
        at = choose.choice(
            [choose.randrange(length), choose.randrange(600), length - choose.randrange(1600)]
        )
        path.write_bytes(data[:at] + bytes([choose.choice([0, 1, 9, 128, 255])]) + data[at + 1 :])
        try:
            read_spec(locate(path).read_json("config.json"))
        except StartupError:
            refused += 1
    assert refused > tries / 3


def test_a_file_is_translated_once_and_again_when_it_changes(model, tmp_path, monkeypatch):
    path = model.write(tmp_path / "sha256-0123")  # as Ollama names it
    first = locate(path)
    with monkeypatch.context() as patch:
        patch.setattr(translation, "translate", None)
        assert locate(path) == locate(first.folder) == first
    (first.folder / "tokenizer.json").unlink()
    assert locate(path).read_json("tokenizer.json")
    changed(model, {"llama.context_length": 77}, {}).write(path)
    os.utime(path, (0, 0))
    assert locate(path).read_json("config.json")["max_position_embeddings"] == 77
    with pytest.raises(StartupError, match="has changed since"):
        first.weight_files()


def test_a_folder_must_hold_one_whole_model(model, tmp_path):
    model.write(tmp_path / "a.gguf", tensors_in_a_part=12)
    (tmp_path / "mmproj-a.gguf").touch()
    assert len(locate(tmp_path).weight_files()) == 2
    (tmp_path / "a-00002-of-00002.gguf").unlink()
    with pytest.raises(StartupError, match=r"cannot read .*a-00002-of-00002\.gguf"):
        locate(tmp_path)
    model.write(tmp_path / "b.gguf")
    with pytest.raises(StartupError, match=r"any of a-00001-of-00002\.gguf, b\.gguf"):
        locate(tmp_path)


def test_the_hub_gives_up_only_headers_until_the_weights_are_needed(model, tmp_path):
    factors = {"rope_freqs.weight": (np.full(8, 3, np.float32), "F32")}
    long_header = changed(model, {"general.description": "a" * 1_500_000}, factors)
    repository = tmp_path / "owner/repo"
    long_header.write(repository / "Q4_0/m-q4_0.gguf", tensors_in_a_part=12)
    model.write(repository / "m.BF16.gguf")
    changed(model, {}, IQ4).write(repository / "m-IQ4_NL.gguf")
    changed(model, {"general.architecture": "gemma3"}, {}).write(tmp_path / "owner/one/m.gguf")
    parts = [f"m-q4_0-0000{n}-of-00002.gguf" for n in (1, 2)]
    served = r"'factors': \[3.0, .*} " + " ".join(f"Q4_0/{part}" for part in parts)

    def check(expected, download, **more):
        command = [sys.executable, "-P", "-c", OPEN_EACH, "yes" * download, *expected]
        run = subprocess.run(
            command, env=os.environ | variables | more, capture_output=True, text=True
        )
        assert (run.returncode, run.stderr) == (0, "")
        for line, pattern in zip(run.stdout.splitlines(), expected.values(), strict=True):
            assert re.search(pattern, line)

    with imitation_hub(tmp_path) as (variables, downloaded):
        without_weights = {
            "owner/repo:Q4_0": r"'factors': \[3.0, ",
            "owner/repo:m.BF16.gguf": "'default'",
            "owner/repo:F16": "is none of .*m.BF16.gguf",
            "owner/repo": "could be any of",
            "owner/repo:IQ4_NL": f"stores {UP} as IQ4_NL",
            "owner/one": "the architecture 'gemma3'",
        }
        check(without_weights, download=False)
        assert downloaded == []
        check({"owner/repo:Q4_0": served}, download=True)
        assert downloaded == parts
        offline = {"HF_HUB_OFFLINE": "1", "XDG_CACHE_HOME": str(tmp_path / "empty")}
        check({"owner/repo:Q4_0": served}, download=True, **offline)
