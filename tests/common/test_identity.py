import json
import os
import shutil

import pytest

from splitserve.common.base.errors import HandoffError
from splitserve.common.checkpoint import identity
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.wire.handshake import VERSIONS, Handshake, Versions
from tests.support.checkpoints import copy_with, flip_one_bit, save_tiny_checkpoint


def identity_of(folder):
    return Identity.of(Checkpoint(folder))


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


def test_it_does_not_depend_on_the_files_or_on_who_saved_them(tiny, tmp_path):
    sharded = save_tiny_checkpoint(tmp_path / "sharded", "llama", max_shard_size="100KB")
    resaved = copy_with(sharded, tmp_path / "resaved", transformers_version="4.0.0")
    tokenizer = json.loads((resaved / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = list(map(" ".join, tokenizer["model"]["merges"]))
    (resaved / "tokenizer.json").write_text(json.dumps(tokenizer, indent=8))
    assert identity_of(resaved) == identity_of(tiny)


def test_each_part_that_differs_is_named(tiny, tmp_path):
    config = copy_with(tiny, tmp_path / "config", rms_norm_eps=1e-3)
    both = copy_with(config, tmp_path / "both", "tokenizer.json", normalizer={"type": "Lowercase"})
    assert identity_of(config).differences(identity_of(tiny)) == "config"
    assert identity_of(both).differences(identity_of(tiny)) == "config and tokenizer"


def test_one_bit_changed_in_place_shows_even_with_the_old_modification_time(copy):
    before, status = identity_of(copy), (copy / "model.safetensors").stat()
    flip_one_bit(copy)
    os.utime(copy / "model.safetensors", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert identity_of(copy).differences(before) == "weights"
    assert identity_of(copy).fingerprint != before.fingerprint


def test_a_restart_does_not_read_the_weights_or_the_tokenizer_again(copy, monkeypatch):
    first = identity_of(copy)
    monkeypatch.delattr(identity, "_parsed_tokenizer_digest")
    monkeypatch.delattr(identity, "_tensor_digests")
    assert identity_of(copy) == first


@pytest.mark.parametrize("damage", ["", "[]", '{"stamp": [2]}', "unwritable"])
def test_a_broken_cache_only_costs_time(copy, tmp_path, monkeypatch, damage):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    first = identity_of(copy)
    _, note = notes = list((tmp_path / "cache").rglob("*.json"))
    for each in notes:
        each.write_text(damage)
    if damage == "unwritable":
        monkeypatch.setenv("XDG_CACHE_HOME", str(note))
    assert identity_of(copy) == first


def test_neighbouring_releases_agree_on_the_newest_version_that_both_speak():
    ours, newest = Handshake(VERSIONS, b"model", Identity(b"", b"", b"")), VERSIONS.newest
    following = Handshake(Versions(newest, newest + 1), b"model", Identity(b"", b"", b""))
    assert ours.agree(following) == following.agree(ours) == newest
    with pytest.raises(HandoffError, match="Upgrade the older"):
        ours.agree(Handshake(Versions(newest + 1, newest + 2), b"model", Identity(b"", b"", b"")))
