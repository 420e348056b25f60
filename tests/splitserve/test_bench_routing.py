import json
import random
import re

import pytest

from splitserve.bench.routing import prompts_of, read_trace
from splitserve.common.base.errors import StartupError
from tests.support.processes import run_command

ROWS = '{"timestamp": 0, "hash_ids": [0, 1]}\n{"timestamp": 9, "hash_ids": [0, 2, 3]}\n'


def bench(*arguments):
    return run_command("bench", *arguments)


def read(tmp_path, data, limit=100):
    (tmp_path / "trace").write_bytes(data)
    return read_trace(tmp_path / "trace", limit)


@pytest.mark.parametrize(
    "data",
    [
        ROWS.encode(),
        ROWS.strip().encode("utf-8-sig"),
        ROWS.encode("utf-16"),
        ROWS.replace("\n", "\r\n").encode(),
        ("\n" + ROWS.replace("\n", "\n \n\n")).encode(),
        ROWS.replace("3]", "3.0]").encode(),
    ],
    ids=["plain", "BOM", "UTF-16", "CRLF", "blank lines", "whole float"],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, data):
    assert read(tmp_path, data) == [[0, 1], [0, 2, 3]]
    assert read(tmp_path, data, limit=1) == [[0, 1]]


@pytest.mark.parametrize(
    "row",
    [
        b"{",
        b"\xff",
        b"[1]",
        b"{}",
        b'{"hash_ids": []}',
        b'{"hash_ids": [1.5]}',
        b'{"hash_ids": [true]}',
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row):
    with pytest.raises(StartupError, match="line 4 of"):
        read(tmp_path, ROWS.encode() + b"\r\n" + row)


def test_prompts_share_tokens_exactly_where_the_trace_shares_blocks():
    first, second = prompts_of([[0, 1], [0, -1, 3]], vocab_size=300)
    assert (len(first), len(second), first[:16]) == (32, 48, second[:16])
    assert first[16:] != second[16:32]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n", "has no requests"),
        (ROWS, "Raise --requests"),
        (json.dumps({"hash_ids": [0] * 64}), "context of 1024"),
    ],
    ids=["empty", "few blocks", "long prompt"],
)
def test_a_trace_that_cannot_be_replayed_is_refused_before_any_worker_starts(
    tiny, tmp_path, text, message
):
    (tmp_path / "trace").write_text(text)
    result = bench("routing", tiny, "--trace", tmp_path / "trace")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr


def conversations(requests):
    """Each request is a new conversation after one system prompt, or a recent one's next turn."""
    rng, rows = random.Random(0), []
    for number in range(requests):
        earlier = rng.choice(rows[-12:]) if rows and rng.random() < 0.6 else [0]
        rows.append(
            (earlier if len(earlier) < 16 else [0]) + [10 * number + n for n in range(1, 5)]
        )
    return "".join(json.dumps({"hash_ids": row}) + "\n" for row in rows)


@pytest.mark.parametrize(
    ("workers", "requests", "most"),
    [(2, 40, 70), pytest.param(4, 1000, 40, marks=pytest.mark.slow)],
)
def test_the_kv_policy_nearly_matches_one_cache_and_beats_round_robin(
    tiny, tmp_path, workers, requests, most
):
    (tmp_path / "trace").write_text(conversations(requests))
    flags = [f"--trace={tmp_path / 'trace'}", f"--prefill={workers}", "--streams=1"]
    result = bench("routing", tiny, *flags, f"--cache-share={0.5 if workers == 2 else 0.25}")
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    rows = re.findall(r"^\| ([a-z -]+) \| .+?% \| (.+?)% \| .+?% \| (.+?)%", result.stdout, re.M)
    of_one_cache = {name: float(share) for name, share, _ in rows}
    assert of_one_cache["round-robin"] < 90 <= of_one_cache["kv"]
    assert all(float(busiest) <= most for name, _, busiest in rows if name == "kv")


@pytest.mark.parametrize(
    ("workers", "blocks"), [(8, 1000), pytest.param(256, 1_000_000, marks=pytest.mark.slow)]
)
def test_the_decision_benchmark_fills_an_index_of_under_300_mb(tiny, workers, blocks):
    result = bench("decisions", tiny, f"--workers={workers}", f"--blocks={blocks}", "--rounds=2")
    assert result.returncode == 0, result.stderr
    assert f"{workers} workers, {blocks} indexed blocks" in result.stdout
    assert len(re.findall(r"\| [\d.]+ \|$", result.stdout, re.MULTILINE)) == 3
    assert int(re.search(r"takes (\d+) MB", result.stdout)[1]) < 300
