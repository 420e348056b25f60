import re
import subprocess

import pytest
import torch
import transformers

from tests.support.checkpoints import tiny_tokenizer
from tests.support.processes import COMMAND


@pytest.mark.slow
def test_the_peer_benchmark_reports_both_workloads_and_the_idle_load(tiny):
    flags = ["--rounds=1", "--streams=3", "--prompt-tokens=20", "--output-tokens=8"]
    result = subprocess.run(
        [*COMMAND, "bench", "peers", tiny, *flags], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    rows = re.findall(
        r"^\| (\d+) \| (\d+) .*?\| (\d+) .*\| ([\d.]+) \(", result.stdout, re.MULTILINE
    )
    assert [streams for streams, *_ in rows] == ["1", "3"]
    for _, ours, theirs, ratio in rows:
        assert float(ratio) == pytest.approx(int(ours) / int(theirs), rel=0.1)
    assert re.search(r"idle stack .* uses [\d.]+% of a core", result.stdout)


def table_of(*arguments):
    result = subprocess.run([*COMMAND, "bench", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if " | " in line]
    return {name: cells for name, *cells in rows[1:]}


@pytest.mark.slow
def test_the_transfer_benchmark_reads_from_fragmented_pools():
    rows = table_of("transfer", "--tokens=256", "--rounds=1")
    assert rows["TP 2→1"][-1] == rows["TP 1→2"][-1] == "32 (32-32)"
    assert 1 < int(rows["Equal layouts"][-1].split()[0]) <= 16


def test_the_perplexity_benchmark_agrees_with_transformers(tiny, tmp_path):
    text = "the quick brown fox thanks the lazy assistant, and jumps over the dog " * 3
    (tmp_path / "text").write_text(text, "utf-8-sig")
    rows = table_of("perplexity", tiny, f"--text={tmp_path / 'text'}", "--windows=1", "--tokens=30")
    ids = torch.tensor([tiny_tokenizer().encode(text, add_special_tokens=False)[:30]])
    loss = transformers.AutoModelForCausalLM.from_pretrained(tiny)(ids, labels=ids).loss
    assert float(rows["float32"][0]) == pytest.approx(loss.exp().item(), rel=1e-4)
    assert len({perplexity for perplexity, _ in rows.values()}) == len(rows) == 6


def test_the_kernel_benchmark_ends_with_a_whole_model():
    rows = table_of("kernels", "--quick")
    assert float(rows["8B's shape, made small"][1]) > 0


@pytest.mark.slow
def test_the_family_benchmark_has_two_models_of_about_150m_parameters():
    rows = table_of(
        "families", "--rounds=1", "--streams=2", "--prompt-tokens=8", "--output-tokens=4"
    )
    assert [130 < int(cells[0].rstrip("M")) < 180 for cells in rows.values()] == [True, True]


def test_the_speculation_benchmark_counts_what_each_proposer_gets_right(tiny):
    flags = [f"--speculate=draft:{tiny}", "--rounds=1", "--streams=2", "--output-tokens=24"]
    result = subprocess.run(
        [*COMMAND, "bench", "speculation", tiny, *flags], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    rows = re.findall(r"\| (none|ngram|draft) \|.*\| (\d+) of (\d+) \|", result.stdout)
    assert [name for name, *_ in rows] == ["none", "ngram", "draft"] * 3
    assert all(kept == drafted for name, kept, drafted in rows if name == "draft")
    assert any(int(drafted) for name, _, drafted in rows if name == "draft")


@pytest.mark.slow
def test_the_fault_benchmark_shows_that_only_a_drain_computes_nothing_again(tiny):
    flags = "--rounds=1", "--prompt-tokens=20", "--output-tokens=1000", "--peer-timeout=2"
    again = {
        name: int(cells[-1].split()[0]) for name, cells in table_of("faults", tiny, *flags).items()
    }
    assert (
        again["SIGTERM to decode"]
        == 0
        < min(again["SIGKILL to decode"], again["SIGSTOP to decode"])
    )
