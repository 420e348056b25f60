import pytest
import torch

from splitserve.bench import kernels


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
    assert lines[-1][0] == "sample, top-p"


def test_the_benchmark_refuses_a_gpu_that_is_not_there(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="Use --device cpu"):
        kernels.main("cuda")
