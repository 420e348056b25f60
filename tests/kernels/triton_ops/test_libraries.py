"""Other packages' prefill attention: the adapters, and the trial that picks one.

On a CPU, a model of FlashAttention's kernel stands behind torch's own `varlen_attn` and behind
stand-ins for the `flash_attn` packages. On a GPU they are real.
"""

import itertools
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from splitserve.kernels.backends import load_ops
from splitserve.kernels.ops import CPU, UnsupportedError
from splitserve.kernels.triton_ops import trial
from splitserve.kernels.triton_ops.launcher import Launcher
from splitserve.kernels.triton_ops.libraries import (
    AttentionLibrary,
    flash_varlen,
    installed_libraries,
    torch_varlen,
)
from splitserve.kernels.triton_ops.paged_attention import AttentionShape
from splitserve.kernels.triton_ops.unpaged_attention import UnpagedAttention
from tests.kernels.operands import ATTENTION_OPTIONS, attention_options
from tests.kernels.triton_ops import models, test_latent_attention
from tests.kernels.triton_ops.compiler import RecordingOps
from tests.kernels.triton_ops.conftest import CUDA, ON_A_GPU
from tests.kernels.triton_ops.test_attention import (
    check_attention,
    filled_cache,
    splits_by_sequence,
)

BF16 = torch.bfloat16
TORCH = AttentionLibrary("torch", torch_varlen)
SHAPE = AttentionShape(2, 1, 16, 16, 2, 16, BF16, None)
TILE = 128


def flash_kernel(queries, keys, values, query_starts, key_starts, scale, left):
    """With its hazard: values are read in whole tiles, and hidden ones are multiplied by 0."""
    assert (query_starts.dtype, key_starts.dtype) == (torch.int32, torch.int32)
    out = queries.new_full([*queries.shape[:2], values.shape[2]], torch.nan)
    group = queries.shape[1] // keys.shape[1]
    segments = map(itertools.pairwise, (query_starts.tolist(), key_starts.tolist()))
    for (top, bottom), (start, stop) in zip(*segments, strict=True):
        assert top <= bottom <= len(queries)
        assert start <= stop <= len(keys)
        if start == stop:
            out[top:bottom] = 0
            continue
        read = slice(start, stop + (start - stop) % TILE)
        k, v = (x[read].float().repeat_interleave(group, dim=1) for x in (keys, values))
        age = torch.arange(top - bottom, 0)[:, None] + stop - start - torch.arange(len(k))
        scores = torch.einsum("rhd,khd->hrk", queries[top:bottom].float(), k) * scale
        scores.masked_fill_((age < 0) | ((age > left) & (left >= 0)), -torch.inf)
        out[top:bottom] = torch.einsum("hrk,khd->rhd", scores.softmax(dim=2), v)
    return out


@pytest.fixture(scope="module", autouse=True)
def flash_on_a_cpu():
    def forward(*arguments, scale, window_size_left, window_size_right, **_):
        assert window_size_right == 0
        out = flash_kernel(*arguments[:5], scale, window_size_left)
        return out, *(torch.empty(0) for _ in range(4))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        yield


def always(library, fewest_rows, monkeypatch):
    """Skips the trial."""
    monkeypatch.setattr(trial, "PROMPTS", (fewest_rows,))
    monkeypatch.setattr(trial, "choose", lambda *_: trial.Choice(library, fewest_rows, ""))
    return [library]


def sequences_left_to_us(ops):
    return set(splits_by_sequence(ops))


@pytest.mark.parametrize(
    ("page_dtype", "window"), [(BF16, None), (torch.float8_e4m3fn, 45), (torch.int8, None)], ids=str
)
def test_a_library_takes_the_first_long_chunks_and_we_the_rest(
    make_ops, monkeypatch, page_dtype, window
):
    spans = [(0, 89, 90), (1, 0, 20), (2, 70, 95), (3, 3, 9), (4, 0, 21), (5, 50, 70), (6, 0, 22)]
    cache = filled_cache([stop for *_, stop in spans], 2, 32, 7, page_dtype)
    ops = make_ops(BF16, libraries=always(TORCH, 20, monkeypatch))
    check_attention(ops, cache, spans, 4, window)
    assert sequences_left_to_us(ops) == {0, 3, 6}


def test_a_fault_reaches_no_earlier_row_and_no_other_sequence(make_ops, monkeypatch):
    cache = filled_cache([30, 40], 1, 16, 64, BF16)
    cache.pages.data[cache.tables[1][0], 0, 1, 25, 3] = torch.inf
    ops = make_ops(BF16, libraries=always(TORCH, 20, monkeypatch))
    batch = cache.batch([(0, 0, 30), (1, 0, 40)])
    out = ops.attention(torch.randn(70, 32).bfloat16(), cache.pages, batch, 0.3, None)
    assert sequences_left_to_us(ops) == set()
    assert out[:55].isfinite().all()
    assert out[55:].isnan().all()


@pytest.mark.parametrize("device", [CPU])
@pytest.mark.parametrize(("window", "with_lse"), [(None, True), (9, False)])
def test_the_flash_packages_get_their_own_keywords(make_ops, monkeypatch, window, with_lse):
    def varlen(*tensors, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, **rest):
        left, right = rest.pop("window_size", (-1, 0))
        assert (causal, right) == (True, 0)
        assert rest == {"max_seqlen_q": len(tensors[0]), "max_seqlen_k": len(tensors[1])}
        out = flash_kernel(*tensors, cu_seqlens_q, cu_seqlens_k, softmax_scale, left)
        return (out, None) if with_lse else out

    monkeypatch.setitem(sys.modules, "flash", SimpleNamespace(flash_attn_varlen_func=varlen))
    library = AttentionLibrary("flash", partial(flash_varlen, "flash"))
    ops = make_ops(BF16, libraries=always(library, 20, monkeypatch))
    check_attention(ops, filled_cache([50], 1, 16, 16, BF16), [(0, 20, 50)], 2, window)
    assert sequences_left_to_us(ops) == set()


@pytest.mark.parametrize("device", [CPU])
def test_a_library_takes_expanded_latents_too(make_ops, monkeypatch):
    ops = make_ops(libraries=always(TORCH, 60, monkeypatch))
    assert test_latent_attention.attend(ops, test_latent_attention.SPANS)[1] == 70 + 140
    assert [int(launch["used"]) for launch in ops.launched("unpage_rows")] == [70]


def test_installed_packages_are_found_without_importing_them(tmp_path, monkeypatch):
    (info := tmp_path / "flash_attn_4-4.1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: flash-attn-4\nVersion: 4.1\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = {library.name: library.attend for library in installed_libraries()}
    assert found["torch.nn.attention.varlen"] is torch_varlen
    assert found["flash-attn-4 4.1"].args == ("flash_attn.cute",)


def test_only_auto_tries_libraries(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert load_ops("auto", 1, CUDA).libraries
    assert not load_ops("triton", 1, CUDA).libraries


def test_deterministic_kernels_keep_to_ours(make_ops, monkeypatch):
    ops = make_ops(BF16, deterministic=True, libraries=always(TORCH, 20, monkeypatch))
    check_attention(ops, filled_cache([30], 1, 16, 16, BF16), [(0, 0, 30)], 1)
    assert (sequences_left_to_us(ops), ops.choices) == ({0}, {})


@pytest.mark.parametrize("option", ATTENTION_OPTIONS)
def test_no_library_takes_a_call_with_an_option(make_ops, monkeypatch, option):
    ops = make_ops(BF16, libraries=always(TORCH, 20, monkeypatch))
    window, options = attention_options(option, 2)
    cache, spans = filled_cache([90], 1, 16, 16, BF16), [(0, 60, 90)]
    check_attention(ops, cache, spans, 2, window)  # the library has now won this shape
    assert sequences_left_to_us(ops) == set()
    check_attention(ops, cache, spans, 2, window, options=options)
    assert sequences_left_to_us(ops) == {0}


@pytest.fixture
def timed(monkeypatch):
    """Gives libraries whose prompts take the times in a table, where ours take 100 µs."""
    clock = []

    def seconds(replay, device):
        clock[:] = [100]
        if replay.func.__name__ == "attend_with":
            replay()
        return clock[-1] / 1e6

    def library(name, microseconds):
        def attend(call):
            clock.append(microseconds.get(len(call.queries)))
            return torch_varlen(call)

        return AttentionLibrary(name, attend)

    monkeypatch.setattr(trial, "PROMPTS", (128, 64, 32))
    monkeypatch.setattr(trial, "seconds", seconds)
    return library


@pytest.mark.parametrize("device", [CPU])
def test_the_fastest_library_is_used_from_the_size_at_which_it_wins(make_ops, timed, caplog):
    caplog.set_level("INFO")
    ops = make_ops(BF16, libraries=[timed("a", {64: 90}), timed("b", {64: 70, 32: 99})])
    cache = filled_cache([50, 40], 1, 16, 16, BF16)
    for _ in range(2):
        check_attention(ops, cache, [(0, 0, 50), (1, 0, 40)], 2)
    assert sequences_left_to_us(ops) == {1}
    assert caplog.messages == [
        "Prefill attention with 2/1 heads of 16: b, for chunks of 48 tokens or more "
        "(ours takes 100 µs for 64 tokens; a takes 90 µs; b takes 70 µs)"
    ]


def test_a_library_that_is_slow_wrong_or_broken_is_not_used(timed):
    def top_left(call):
        lengths = torch.minimum(call.query_starts.diff(), call.key_starts.diff())
        starts = torch.cat([lengths.new_zeros(1), lengths.cumsum(0).int()])
        return torch_varlen(replace(call, key_starts=starts))

    libraries = [
        timed("slow", {32: 98}),
        AttentionLibrary("wrong", top_left),
        AttentionLibrary("broken", partial(flash_varlen, "not_installed")),
    ]
    choice = trial.choose(UnpagedAttention(CPU, BF16), libraries, SHAPE, 40)
    assert choice.library is None
    assert choice.report.endswith(
        "ours (ours takes 100 µs for 32 tokens; slow takes 98 µs; wrong disagrees with ours; "
        "broken fails with ModuleNotFoundError: No module named 'not_installed')"
    )


def test_a_library_that_breaks_a_capture_stops_the_start_and_names_the_flag(timed, monkeypatch):
    def capture(ops, compute):
        raise RuntimeError("operation not permitted when stream is capturing\nSearch for it")

    monkeypatch.setattr(Launcher, "capture", capture)
    with pytest.raises(UnsupportedError, match=r"is capturing\)\. Use --kernels triton"):
        trial.choose(UnpagedAttention(CPU, BF16), [TORCH], SHAPE, 40)


def test_a_step_with_torchs_attention_never_waits_for_the_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 92400)
    ops = RecordingOps(90, BF16, deterministic=False)
    monkeypatch.setattr(ops, "_choice", lambda *_: trial.Choice(TORCH, 768, ""))
    with FakeTensorMode():
        models.attention(models.Step(ops, 2048, 64), 32, 8, 128)
    assert "unpage_rows" in [launch.kernel.__name__ for launch in ops.launches]


@pytest.mark.parametrize("device", [pytest.param(CUDA, marks=ON_A_GPU)], ids=str)
@pytest.mark.parametrize("library", installed_libraries(), ids=lambda library: library.name)
@pytest.mark.parametrize(("page_dtype", "window"), [(BF16, None), (torch.float8_e4m3fn, 4096)])
def test_each_installed_library_passes_its_trial(device, library, page_dtype, window):
    shape = AttentionShape(32, 8, 128, 128, 2, 16, page_dtype, window)
    assert trial.fault_of(UnpagedAttention(device, BF16), library, shape) == ""


@pytest.mark.parametrize("device", [CPU, pytest.param(CUDA, marks=ON_A_GPU)], ids=str)
def test_a_trial_with_the_real_clock_reports_both_times(device, monkeypatch):
    if device == CPU:
        monkeypatch.setattr(trial, "PROMPTS", (16,))
        monkeypatch.setattr(trial, "_REPLAYS", 1)
    report = trial.choose(UnpagedAttention(device, BF16), [TORCH], SHAPE, 2048).report
    assert "ours takes" in report
    assert "torch takes" in report
