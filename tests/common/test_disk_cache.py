"""Prefixes on disk: they outlive workers, serve any layout, and fail only into recomputing."""

import asyncio
import contextlib
import errno
import shutil
import stat
import threading
from types import SimpleNamespace

import pytest

from splitserve.common.base.errors import StartupError
from splitserve.common.disk import pages
from splitserve.common.disk.folder import Folder
from splitserve.common.sampling.params import SamplingParams
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.processes import eventually, run_command
from tests.support.services import blocks_held, local_worker, soon
from tests.support.workers import WorkerProcess, decode_all, outputs, outputs_of_sequences

pytestmark = pytest.mark.anyio

PARAMS = SamplingParams(6, temperature=0, logprobs=0)
PROMPT = random_prompt("disk", 600)
ASKED = [(PROMPT, PARAMS)]
SLOW = pytest.mark.slow


def files_in(folder):
    return sorted(path for path in Folder(folder).path.iterdir() if path.name != "id")


@contextlib.asynccontextmanager
async def worker_on(model, folder, **settings):
    async with local_worker("decode", model, disk_cache=folder, threads=1, **settings) as both:
        worker, address = both

        async def ask(requests=ASKED, **fields):
            replies = await decode_all(address, requests, **fields)
            await soon(lambda: not (blocks_held(worker) or worker.disk.is_writing))
            return outputs(replies), replies[0].route.borrowed_prompt_tokens

        yield SimpleNamespace(ask=ask, worker=worker, report=worker.disk.report)


@pytest.fixture
async def filled(tiny, tmp_path):
    """What the prompt gives. Its two segments are then on disk."""
    async with worker_on(tiny, tmp_path) as first:
        output, read = await first.ask()
    assert (read, len(files_in(tmp_path))) == (0, 2)
    return output


@pytest.mark.parametrize(
    ("family", "read", "flags"),
    [
        ("nemotron_h", 608, ""),
        ("deepseek_v4", 608, ""),
        pytest.param("deepseek_v4", 608, "--kv-dtype=int8", marks=SLOW),
        pytest.param("deepseek_v32", 512, "", marks=SLOW),
        pytest.param("glm_moe_dsa", 512, "", marks=SLOW),
        pytest.param("kimi_linear", 608, "", marks=SLOW),
        pytest.param("mimo_v2_flash", 608, "", marks=SLOW),
        pytest.param("llama", 512, "--kv-dtype=int8", marks=SLOW),
        pytest.param("deepseek_v3", 512, "", marks=SLOW),
        pytest.param("gemma4_text", 608, "", marks=SLOW),
        pytest.param("qwen3_5_text", 608, "", marks=SLOW),
        pytest.param("llama4_text", 608, "", marks=SLOW),
    ],
)
def test_a_prefix_outlives_a_killed_worker_and_serves_another_layout(
    models, tmp_path, family, read, flags
):
    model, flags = models.target(family), f"--disk-cache={tmp_path} {flags}"
    prompt = random_prompt(family, 610)
    asked = [(prompt, PARAMS)]
    with WorkerProcess("decode", model, f"{flags} --tp=2") as first:
        expected = outputs(first.generate(asked))
        eventually(lambda: sum(f.suffix != ".tmp" for f in files_in(tmp_path)) == 2 + (read > 512))
        first.popen.kill()
    with WorkerProcess("decode", model, f"{flags} --pp=2 --block-size=7") as second:
        [reply] = second.generate(asked)
        assert (outputs([reply]), reply.route.borrowed_prompt_tokens) == (expected, read)
        second.wait_until_nothing_is_held()


@pytest.mark.parametrize("family", ["mistral", "gpt_oss", "mamba2", "deepseek_v4"])
async def test_a_later_turn_goes_on_from_the_reply_and_from_what_memory_has(
    models, tmp_path, family
):
    model = models.target(family)
    async with worker_on(model, tmp_path) as first:
        [(reply, _)], _ = await first.ask([(PROMPT, SamplingParams(30))])
    turn = [([*PROMPT, *reply, 5, 6], PARAMS)]
    expected = outputs_of_sequences(generate(make_engine(model), turn))
    async with worker_on(model, tmp_path, block_size=48) as second:
        await second.ask([(PROMPT[:100], PARAMS)])
        output, read = await second.ask(turn)
    assert output == expected
    assert read in (624, 624 - 96)


async def test_a_window_takes_no_more_of_an_end_than_its_tokens_need(models, tmp_path):
    async with worker_on(models.target("deepseek_v4"), tmp_path) as first:
        await first.ask([(PROMPT[:300], SamplingParams(1))])
    segment, end = (path.stat().st_size for path in files_in(tmp_path))
    assert end < 2 * segment


async def test_the_files_are_private_and_of_one_namespace(tiny, tmp_path, filled):
    assert stat.S_IMODE(Folder(tmp_path).path.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in files_in(tmp_path)} == {0o600}
    async with worker_on(tiny, tmp_path, kv_dtype="int8") as other:
        assert (await other.ask())[1] == 0
    async with worker_on(tiny, tmp_path) as other:
        assert await other.ask(cache_salt="another") == (filled, 0)
        assert await other.ask() == (filled, 512)


def flip(at):
    def damage(first, second):
        data = bytearray(second.read_bytes())
        data[at] ^= 1
        second.write_bytes(data)

    return damage


DAMAGE = {
    "header": flip(14),
    "page": flip(5000),
    "checksum": flip(-1),
    "cut short": lambda first, second: first.write_bytes(first.read_bytes()[:-9]),
    "another's": lambda first, second: shutil.copy(first, second),
    "one gone": lambda first, second: second.unlink(),
    "all gone": lambda first, second: shutil.rmtree(first.parent),
}


@pytest.mark.parametrize("damage", DAMAGE)
async def test_damage_costs_only_recomputing_and_is_repaired(tiny, tmp_path, filled, damage):
    async with worker_on(tiny, tmp_path) as second:
        DAMAGE[damage](*files_in(tmp_path))
        output, read = await second.ask()
        assert (output, read < 512) == (filled, True)
    async with worker_on(tiny, tmp_path) as third:
        assert await third.ask() == (filled, 512)


async def test_a_disk_that_hangs_is_given_up_and_then_avoided(tiny, tmp_path, filled, monkeypatch):
    mended = threading.Event()
    monkeypatch.setattr(pages.DiskPages, "_read", lambda *_: mended.wait())
    try:
        async with worker_on(tiny, tmp_path) as second:
            for _ in range(2):
                assert await second.ask() == (filled, 0)
                assert second.report().failures == 1
                second.worker.loop.clear_cache()
    finally:
        mended.set()


@pytest.mark.parametrize("hangs", [False, True])
async def test_a_failing_write_holds_no_block_and_leaves_no_file(
    tiny, tmp_path, monkeypatch, hangs
):
    began, mended = threading.Event(), threading.Event()

    def write(*_):
        began.set()
        mended.wait(60 * hangs)
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(pages.DiskPages, "_write", write)
    async with local_worker("decode", tiny, disk_cache=tmp_path) as (worker, address):
        await decode_all(address, ASKED)
        await soon(lambda: began.is_set() and not blocks_held(worker))
        assert not (hangs and worker.disk.report().failures)
        await soon(lambda: worker.disk.report().failures)
        mended.set()
        await soon(lambda: not (worker.disk.is_writing or files_in(tmp_path)))


async def test_it_keeps_to_its_size_and_evicts_the_ends_of_the_least_recently_used(
    tiny, tmp_path, filled
):
    size = files_in(tmp_path)[0].stat().st_size
    async with worker_on(tiny, tmp_path, disk_cache_gb=3.5 * size / 2**30) as second:
        await second.ask([(random_prompt("other", 600), PARAMS)])
        assert second.report().used_bytes == 3 * size == size * len(files_in(tmp_path))
        assert await second.ask() == (filled, 256)


async def test_running_workers_find_each_others_files_and_a_reset_removes_them(tiny, tmp_path):
    async with worker_on(tiny, tmp_path) as first, worker_on(tiny, tmp_path) as second:
        output, _ = await first.ask()
        await soon(lambda: len(second.worker.disk.listing.own()) == 2)
        assert first.report().id == second.report().id
        assert (await second.ask(), second.report().written_bytes) == ((output, 512), 0)
        second.worker.disk.clear()
        await soon(lambda: not files_in(tmp_path))


def test_a_folder_that_cannot_be_made_is_refused_before_the_weights_load(tiny, tmp_path):
    (file := tmp_path / "file").touch()
    result = run_command("decode", tiny, "--grpc-port=0", f"--disk-cache={file}/below")
    assert result.returncode == 1
    assert result.stderr == f"error: --disk-cache: cannot use {file}/below (Not a directory).\n"


async def test_a_folder_that_cannot_be_private_is_refused(tiny, tmp_path):
    await asyncio.to_thread(Folder(tmp_path).path.symlink_to, tmp_path)
    with pytest.raises(StartupError, match=r"--disk-cache: .* is a link"):
        async with worker_on(tiny, tmp_path):
            pass
