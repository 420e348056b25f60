import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from splitserve import LLM
from splitserve.common.base import extras
from splitserve.common.base.errors import StartupError
from splitserve.common.base.spans import Cut, Span
from splitserve.common.checkpoint import stores
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.checkpoint.identity import Identity
from splitserve.common.checkpoint.streamed import StreamedFiles
from splitserve.common.checkpoint.weights import Weights
from splitserve.common.models import matrices
from splitserve.common.sampling.params import SamplingParams
from tests.support.buckets import imitation_gcs, isolate_from_the_cloud, seaweed
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.processes import COMMAND, assert_handed_off, free_port, up
from tests.support.weight_formats import quantise, save_quantisable
from tests.support.workers import outputs_of_sequences

PROMPT = random_prompt(0, 50)
REQUESTS = [(PROMPT, SamplingParams(12, temperature=0, logprobs=0))]


@pytest.fixture(scope="module", autouse=True)
def cloud():
    with pytest.MonkeyPatch.context() as patch:
        isolate_from_the_cloud(patch)
        yield patch


@pytest.fixture(autouse=True)
def new_clients():
    stores._store.cache_clear()


@pytest.fixture(scope="module")
def s3(cloud, tmp_path_factory):
    with seaweed(tmp_path_factory.mktemp("seaweed"), cloud) as server:
        yield server


@pytest.fixture(scope="module")
def tiny_url(s3, tiny):
    return s3.upload(tiny, "tiny")


@pytest.fixture
def gcs(tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny, tmp_path / "models" / "tiny")
    with imitation_gcs(tmp_path, monkeypatch):
        yield


@pytest.fixture
def fetches(monkeypatch):
    """The parts of each request to the streamer."""
    seen, fetch = [], StreamedFiles._fetch

    def recording(self, parts):
        seen.append(list(parts))
        return fetch(self, seen[-1])

    monkeypatch.setattr(StreamedFiles, "_fetch", recording)
    return seen


def output(model, **settings):
    return outputs_of_sequences(generate(make_engine(model, **settings), REQUESTS))


def test_a_sharded_stack_on_s3_gives_the_folders_tokens_and_keeps_no_weights(
    tiny_url, tiny, tmp_path
):
    flags = ["--disagg=always", "--prefill-tp=2", "--decode-pp=2", "--kv-cache-gb=0.01"]
    folders = {"XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    with up(tiny_url, *flags, env=folders) as server:
        reply = server.complete(PROMPT, max_tokens=12, model=tiny_url)
        kept = [path for path in tmp_path.rglob("*") if path.is_file()]
        assert "config.json" in {path.name for path in kept}
        assert sum(p.stat().st_size for p in kept) < (tiny / "model.safetensors").stat().st_size / 4
    assert_handed_off(reply)
    assert reply["choices"][0]["token_ids"] == output(tiny)[0][0]


def test_only_the_workers_load_torch_to_read_a_bucket(tiny_url):
    with up(tiny_url, "--prefill=0", "--kv-cache-gb=0.01", from_scratch=True) as server:
        server.complete(PROMPT, max_tokens=1, model=tiny_url)
        for process in (server.process.popen, server.process.child("router")):
            assert "libtorch" not in Path(f"/proc/{process.pid}/maps").read_text()


@pytest.mark.parametrize("family", ["nemotron_h", "qwen3_moe"])
def test_many_files_stream_a_layer_at_a_time_and_each_byte_once(s3, tmp_path, family, fetches):
    folder = save_tiny_checkpoint(tmp_path, family, max_shard_size="100KB")
    url = s3.upload(folder, family)
    assert output(url + "/") == output(folder)
    parts = [part for fetch in fetches for part in fetch]
    assert len(set(parts)) == len(parts) > len(fetches)
    assert Identity.of(Checkpoint.locate(url)) == Identity.of(Checkpoint.locate(str(folder)))


def test_the_pieces_of_a_transposed_matrix_share_one_fetch(s3, tmp_path, fetches, monkeypatch):
    monkeypatch.setattr(matrices, "_PIECE_VALUES", 4000)
    folder, _ = quantise(save_quantisable(tmp_path / "plain"), tmp_path, "gptq-act-order")
    assert output(s3.upload(folder, "gptq")) == output(folder)
    fetched = sum(len(part.bytes) for fetch in fetches for part in fetch)
    assert fetched <= (folder / "model.safetensors").stat().st_size


def test_a_rank_fetches_only_its_rows(tiny_url, tiny, fetches):
    local = Weights(Checkpoint.locate(str(tiny)).weight_files(), lambda _: None)
    remote = Weights(Checkpoint.locate(tiny_url).weight_files(), lambda _: None)
    config = Checkpoint.locate(tiny_url).read_json("config.json")
    rows, columns = Cut(Span(7, 12), config["vocab_size"]), Cut(Span(3, 9), config["hidden_size"])
    for axes in [(rows, columns.of), (rows, columns), (Cut(Span(5, 5), rows.of), columns)]:
        name = "model.embed_tokens.weight"
        assert torch.equal(remote.read(name, *axes), local.read(name, *axes))
    assert max(len(part.bytes) for [part] in fetches) == 5 * columns.of * 4


def test_llm_takes_its_model_and_its_draft_from_a_bucket(s3, tiny_url, tiny, models):
    draft = s3.upload(Path(models.flag("draft").removeprefix("draft:")), "draft")
    with LLM(tiny_url, speculate=f"draft:{draft}", kv_cache_gb=0.01, device="cpu") as llm:
        [result] = llm.generate([PROMPT], max_tokens=12, temperature=0, ignore_eos=True)
    assert list(result.token_ids) == output(tiny)[0][0]


def test_a_model_on_gcs_is_the_same_model(gcs, tiny):
    assert output("gs://models/tiny") == output(tiny)
    remote, local = Checkpoint.locate("gs://models/tiny"), Checkpoint.locate(str(tiny))
    assert Identity.of(remote) == Identity.of(local)


def test_a_template_in_a_subfolder_is_copied_too(s3, tiny):
    url, name = s3.upload(tiny, "templates"), "additional_chat_templates/tool_use.jinja"
    s3.put(f"templates/{name}", b"{{ tools }}")
    assert (Checkpoint.locate(url).folder / name).read_text() == "{{ tools }}"


def test_new_weights_under_the_old_name_are_never_mixed_with_the_old(s3, tiny):
    before = Checkpoint.locate(url := s3.upload(tiny, "changing"))
    identity = Identity.of(before)
    s3.put("changing/model.safetensors", (tiny / "model.safetensors").read_bytes()[:-4] + bytes(4))
    with pytest.raises(StartupError, match="has changed since it was listed"):
        Checkpoint.locate(str(before.folder)).weight_files()
    assert Identity.of(Checkpoint.locate(url)).differences(identity) == "weights"


@pytest.mark.parametrize(
    ("keep", "problem"),
    [
        (None, "model.safetensors is missing"),
        (-1, "truncated"),
        (20, "truncated"),
        (0, "truncated"),
    ],
)
def test_missing_or_cut_weights_are_named(s3, tiny, keep, problem):
    s3.put(f"cut{keep}/config.json", (tiny / "config.json").read_bytes())
    if keep is not None:
        s3.put(f"cut{keep}/model.safetensors", (tiny / "model.safetensors").read_bytes()[:keep])
    with pytest.raises(StartupError, match=f"s3://models/cut{keep}/.*{problem}"):
        Checkpoint.locate(f"s3://models/cut{keep}").weight_files()


@pytest.mark.parametrize(
    ("url", "variables", "problem"),
    [
        ("s3://absent/tiny", {}, "s3://absent/tiny does not exist"),
        ("s3://models/absent", {}, "s3://models/absent has no config.json"),
        ("s3://models/tiny", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "refused.*AWS_SECRET_ACCESS_KEY"),
        ("s3://models/tiny", {"RUNAI_STREAMER_S3_UNSIGNED": "1"}, "refused"),
        ("s3://models/tiny", {"AWS_PROFILE": "absent"}, "profile .absent. could not be found"),
        ("s3://models/tiny", {"AWS_ENDPOINT_URL": "http://127.0.0.1:{}"}, "Could not connect"),
        ("s3://", {}, "is no bucket"),
        ("az://models/tiny", {}, "is no bucket. Give s3://"),
        ("gs://absent/tiny", {}, "gs://absent/tiny does not exist"),
        ("gs://models/absent", {}, "has no config.json"),
        (
            "gs://models/tiny",
            {"RUNAI_STREAMER_GCS_USE_ANONYMOUS_CREDENTIALS": ""},
            "no usable cred",
        ),
    ],
)
def test_what_cannot_be_reached_is_named(tiny_url, gcs, monkeypatch, url, variables, problem):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(free_port()))
    with pytest.raises(StartupError, match=problem):
        Checkpoint.locate(url)


def test_missing_credentials_are_one_line(tiny_url):
    environment = {k: v for k, v in os.environ.items() if "ACCESS_KEY" not in k}
    command = [*COMMAND, "up", tiny_url, "--http-port=0", "--grpc-port=0"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    [line] = result.stderr.splitlines()
    assert line.startswith(f"error: there are no credentials for {tiny_url}. Set AWS_ACCESS_KEY_ID")
    assert result.returncode == 1


@pytest.mark.parametrize(("scheme", "extra"), [("s3", "s3"), ("gs", "gcs")])
def test_a_missing_extra_names_the_install_command(monkeypatch, scheme, extra):
    monkeypatch.setitem(sys.modules, extras.EXTRAS[extra], None)
    with pytest.raises(StartupError, match=rf"pip install 'splitserve\[{extra}\] @ URL'"):
        Checkpoint.locate(f"{scheme}://models/tiny")
