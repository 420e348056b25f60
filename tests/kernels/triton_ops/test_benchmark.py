import pytest
import torch

from splitserve.bench import kernels
from splitserve.kernels.backends import load_ops
from splitserve.kernels.triton_ops.trial import Choice


def test_the_benchmark_prints_a_ratio_and_a_target_for_attention(device, capsys):
    kernels.main(device.type, quick=True)
    lines = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()]
    assert lines[0][0].endswith("GB/s")
    decode, prefill = (
        next(row for row in lines if row[0] == f"attention, {phase}")
        for phase in ("decode", "prefill")
    )
    assert (decode[6][-1], decode[7]) == ("%", "80% of bandwidth")
    assert (prefill[5][-1], prefill[7]) == ("x", "0.9x of SDPA")
    ops = {row[0] for row in lines}
    assert ops > {"attention, short chunk", "attention, MLA prefill", "sample, top-p"}
    assert ops > {"linear, fp8", "linear, int4", "expert_linear, fp8", "expert_linear, int4"}
    assert ops > {"delta_rule", "causal_conv, gated", "select_entries", "compress"}


def test_the_benchmark_shows_which_prefill_attention_was_chosen(monkeypatch, capsys):
    ops = load_ops("torch", 1)
    ops.choices = {"a shape": Choice(None, 0, "Prefill attention: ours")}
    monkeypatch.setattr(kernels, "load_ops", lambda *_, dtype: ops)
    monkeypatch.setattr(kernels, "all_cases", lambda make: [])
    kernels.main("cpu", quick=True)
    assert capsys.readouterr().out.endswith("\nPrefill attention: ours\n")


def test_the_benchmark_refuses_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="Use --device cpu"):
        kernels.main("cuda")
