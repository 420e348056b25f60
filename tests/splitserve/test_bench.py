import re
import shlex
from collections import Counter

import pytest
import torch
import transformers

from splitserve.bench.model_size import ModelSize, Step
from splitserve.bench.peers import contenders, speed
from splitserve.bench.peers.hardware import Hardware
from splitserve.bench.peers.race import Track, Turn
from splitserve.bench.peers.settings import PeersSettings
from splitserve.common.base.errors import StartupError
from splitserve.common.config.settings import EngineSettings
from splitserve.common.engine.loading import load_engine
from splitserve.kernels.native import NativeOps
from splitserve.load.latency import Observation
from tests.support.checkpoints import save_tiny_checkpoint, tiny_tokenizer
from tests.support.processes import COMMAND, run_command
from tests.support.programs import REPOSITORY


def peer_command(model, *flags):
    """Another splitserve will do as a peer that is given by its command line."""
    flags = "--prefill=0", "--grpc-port=0", "--http-port={port}", "--threads={cores}", *flags
    return shlex.join([*COMMAND, "up", str(model), *flags])


def race(model, *flags, **options):
    small = ["--rounds=1", "--streams=3", "--prompt-tokens=20", "--output-tokens=8"]
    return run_command("bench", "peers", model, *small, *flags, **options)


def rows_of(result):
    assert result.returncode == 0, result.stderr
    return [line[2:-2].split(" | ") for line in result.stdout.splitlines() if " | " in line][1:]


def median(cell):
    return float(cell.split()[0])


@pytest.mark.slow
def test_the_peer_benchmark_races_a_command_line(tiny):
    result = race(tiny, "--workloads=int8", f"--int8-peer=other={peer_command(tiny)}")
    [[_, ours, against, theirs, ratio, _]] = rows_of(result)
    assert against == "other"
    assert median(ratio) == pytest.approx(median(ours) / median(theirs), abs=0.03)
    assert re.search(r"[\d.]+ GB/s and \d+ GOP/s in floats, \d+ GOP/s in int8", result.stdout)


@pytest.mark.slow
def test_the_peer_benchmark_has_every_workload_and_both_plots(tiny, tmp_path):
    peer = f"--peer=other={peer_command(tiny, '--max-batch-tokens={batch}')}"
    flags = "--batches=16,64", "--long-prompt-tokens=64", "--requests=4", f"--plot-dir={tmp_path}"
    rows = rows_of(race(tiny, peer, *flags, from_scratch=True))  # it measures its own children
    assert [row[0].split()[0] for row in rows if row[0]] == [
        "1", "3", "First", "p99", "Goodput", "Second", "A", "A", "An",
    ]  # fmt: skip
    assert {"other, batch 16", "other, batch 64"} < {row[2] for row in rows}
    for plot in ("stalls.svg", "goodput.svg"):
        assert "splitserve 1 + 1" in (tmp_path / plot).read_text()


@pytest.mark.slow
def test_the_peer_benchmark_races_quantised_weights_a_long_context_and_the_start(tiny):
    flags = "--workloads=single,context,start", "--quantize=int4", "--context-tokens=200"
    peer = f"--peer=other={peer_command(tiny)}"
    result = race(tiny, peer, *flags, f"--against={REPOSITORY}")
    rows = rows_of(result)
    assert [(row[0].split()[0], row[2]) for row in rows] == [
        ("1", "other"), ("Decode", "other"), ("From", str(REPOSITORY)),
    ]  # fmt: skip
    assert "weights-int4" in result.stderr
    assert "transformers" not in result.stderr


@pytest.mark.anyio
async def test_a_long_context_is_the_same_in_every_round_and_only_its_decoding_is_timed(
    monkeypatch,
):
    gaps = {"ours": 0.01, "good": 0.02, "beaten": 0.04}
    sent = []

    async def send(turn, requests, prompt_tokens, output_tokens):
        name = turn.contender.name
        sent.append((name, turn.seed, prompt_tokens))
        times = [60 + n * gaps[name] for n in range(output_tokens)]
        return [Observation(0, prompt_tokens, times=times)], times[-1]

    monkeypatch.setattr(Turn, "send", send)
    field = [contenders.Contender(name, None, is_ours=name == "ours") for name in gaps]
    settings = PeersSettings(model="", rounds=3, output_tokens=11)
    row = await speed.long_context(Track(1000), field, settings, least_seconds=0.08)
    assert (median(row.ours), row.against, median(row.ratio)) == (100, "good", 2)
    assert row.of_limit == "80%"
    assert len({tuple(prompt) for _, *prompt in sent}) == 1
    assert Counter(name for name, *_ in sent) == {"ours": 4, "good": 4, "beaten": 2}


@pytest.mark.parametrize(("arithmetic", "prefill"), [("floats", 20), ("int8", 5)])
def test_the_limit_counts_the_cache_and_the_rate_of_the_weights_kind(arithmetic, prefill):
    hardware = Hardware(bytes_per_second=1000, rates={"floats": 10_000, "int8": 40_000})
    model = ModelSize(None, 0, token_bytes=10, step=Step(1000, 100, 500, arithmetic))
    decode = 9 * (500 + 105 * 10) / 1000
    assert hardware.least_decode_seconds(model, 1, 100, 10) == pytest.approx(decode)
    assert hardware.least_seconds(model, 1, 100, 10) == pytest.approx(prefill + decode)


@pytest.mark.parametrize("mode", ["int4", "int8"])
def test_the_size_of_quantised_weights_is_what_a_worker_holds(mode, tmp_path, monkeypatch):
    sizes = {"hidden_size": 384, "intermediate_size": 768, "head_dim": 64, "num_hidden_layers": 1}
    save_tiny_checkpoint(tmp_path, "llama", vocab_size=384, **sizes)  # so that no row is padding
    settings = EngineSettings(model=str(tmp_path), quantize=mode, device="cpu", kv_cache_gb=0.01)
    size, held, allocate = ModelSize.of(settings), [], NativeOps.empty_quantised

    def counted(*arguments):
        stack = allocate(*arguments)
        held.extend([stack.data, *(factor.values for factor in stack.quantised.factors)])
        return stack

    monkeypatch.setattr(NativeOps, "empty_quantised", counted)
    load_engine(settings)
    assert size.weight_bytes == pytest.approx(sum(part.nbytes for part in held), rel=0.01)
    assert size.step.arithmetic == mode


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--workloads=context", "--context-tokens=1000000"], "--context-tokens .* context is"),
        (["--workloads=start", "--against=/"], "not a checkout"),
        (["--against=/"], "only start and tp use"),
    ],
)
def test_a_workload_that_cannot_run_is_refused_before_any_server_starts(tiny, flags, complaint):
    assert re.fullmatch(f"error: .*{complaint}.*\n", race(tiny, *flags).stderr)


@pytest.mark.parametrize(
    ("peer", "complaint"),
    [
        ("llama-server --port {port}", "--peer .*NAME=COMMAND"),
        ("a=llama-server", r"--peer .*\{port\}"),
        ("a=llama-server {port} 'open", "--peer .*quotation"),
    ],
)
def test_a_bad_peer_is_refused_before_anything_runs(peer, complaint):
    assert re.fullmatch(f"error: .*{complaint}.*\n", race("no-model", f"--peer={peer}").stderr)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("command", "complaint"),
    [("no-such-program {port}", "cannot run"), ("sh -c 'echo no room' {port}", "It said: no room")],
)
async def test_a_peer_that_does_not_start_is_explained(command, complaint):
    [peer] = contenders.peers((f"a={command}",), ())
    with pytest.raises(StartupError, match=complaint):
        await peer.start().__aenter__()


@pytest.mark.slow
def test_the_router_benchmark_has_a_worst_case_of_one_token_a_message(tiny):
    flags = "--streams=10", "--output-tokens=8", "--rounds=1"
    rows = rows_of(run_command("bench", "streams", tiny, *flags))
    worst = [(row[0], row[2], median(row[4])) for row in rows if row[1] == "one at a time"]
    apis = "chat", "completions", "responses", "messages", "grpc"
    assert worst == [(api, "10", 1) for api in apis]


def table_of(*arguments):
    result = run_command("bench", *arguments)
    assert result.returncode == 0, result.stderr
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines() if " | " in line]
    return {name: cells for name, *cells in rows[1:]}


@pytest.mark.slow
def test_the_transfer_benchmark_reads_from_fragmented_pools():
    rows = table_of("transfer", "--tokens=256", "--rounds=1")
    assert rows["TP 2→1"][-1] == rows["TP 1→2"][-1] == "32 (32-32)"
    assert 1 < int(rows["Equal layouts"][-1].split()[0]) <= 16


@pytest.fixture
def text(tmp_path):
    """The flag for it, and its ids."""
    words = "the quick brown fox thanks the lazy assistant, and jumps over the dog " * 40
    (tmp_path / "text").write_text(words, "utf-8-sig")
    return f"--text={tmp_path / 'text'}", tiny_tokenizer().encode(words, add_special_tokens=False)


def test_the_perplexity_benchmark_agrees_with_transformers(tiny, text):
    rows = table_of("perplexity", tiny, text[0], "--windows=1", "--tokens=30")
    ids = torch.tensor([text[1][:30]])
    loss = transformers.AutoModelForCausalLM.from_pretrained(tiny)(ids, labels=ids).loss
    assert float(rows["--kv-dtype float32"][0]) == pytest.approx(loss.exp().item(), rel=1e-4)
    assert len({perplexity for perplexity, *_ in rows.values()}) == len(rows) == 6


def test_the_divergence_of_another_checkpoint_agrees_with_transformers(tiny, text, tmp_path):
    ids = torch.tensor([text[1][:200], text[1][150:350]])
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny).requires_grad_(False)
    before = model(ids).logits[:, 140:-1].log_softmax(-1)
    model.model.norm.weight *= 3  # which sharpens it, so that the direction of the KL matters
    after = model(ids).logits[:, 140:-1].log_softmax(-1)
    model.save_pretrained(other := tmp_path / "other")
    flags = "--windows=2", "--tokens=200", "--stride=150", "--skip-tokens=140"
    rows = table_of("perplexity", tiny, text[0], *flags, f"--checkpoint={other}")
    assert list(rows) == ["bfloat16", str(other)]
    divergence = (before.exp() * (before - after)).sum(-1).mean().item()
    assert median(rows[str(other)][2]) == pytest.approx(divergence, rel=0.01)


def test_the_kernel_benchmark_ends_with_a_whole_model():
    rows = table_of("kernels", "--quick")
    assert float(rows["8B's shape, made small"][1]) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "parameters"),
    [
        ("nemotron_h", "157M"),
        ("qwen3_moe", "159M"),
        ("qwen3_5_text", "548M"),
        ("gemma3_text", "540M"),
    ],
)
def test_the_family_benchmark_has_a_row_for_each_peer(tmp_path, family, parameters):
    saving = "bench", "families", f"--families={family}", f"--folder={tmp_path}"
    assert run_command(*saving, "--save-only").returncode == 0
    saved = (tmp_path / family / "model.safetensors").stat().st_mtime_ns
    load = "--rounds=1", "--streams=2", "--prompt-tokens=8", "--output-tokens=4"
    rows = rows_of(run_command(*saving, *load, f"--peer=other={peer_command('{model}')}"))
    assert [(*row[:2], row[4]) for row in rows] == [
        (family, parameters, peer) for peer in ("other", "transformers")
    ]
    assert (tmp_path / family / "model.safetensors").stat().st_mtime_ns == saved


@pytest.mark.parametrize("flag", ["--save-only", "--folder=no-such-folder"])
def test_the_family_benchmark_needs_a_folder_to_save_in(flag):
    assert re.fullmatch("error: .*--folder.*\n", run_command("bench", "families", flag).stderr)


def test_the_adapter_benchmark_compares_speed_and_memory(tiny):
    flags = "--adapters=2", "--registered=5", "--streams=2", "--output-tokens=4", "--rounds=1"
    rows = rows_of(run_command("bench", "adapters", tiny, "--prompt-tokens=8", *flags))
    assert [row[2] for row in rows] == ["no slots", "no slots", "after 2"]
    assert all(median(row[1]) > 0 for row in rows)


@pytest.mark.slow
def test_the_peer_benchmark_races_two_ranks_against_one_and_another_checkout(tiny):
    flags = "--workloads=tp", "--streams=2", "--output-tokens=4", "--rounds=1"
    rows = rows_of(run_command("bench", "peers", tiny, *flags, "--against", REPOSITORY))
    assert [row[2] for row in rows] == ["TP 1", str(REPOSITORY)] * 2


@pytest.mark.slow
def test_the_update_benchmark_times_each_mode(tiny):
    rows = table_of("updates", tiny, "--rounds=1")
    assert list(rows) == ["none", "wait", "keep"]
    assert median(rows["none"][2]) < median(rows["keep"][2])


def test_the_speculation_benchmark_counts_what_each_proposer_gets_right(tiny):
    flags = [f"--speculate=draft:{tiny}", "--rounds=1", "--streams=2", "--output-tokens=24"]
    result = run_command("bench", "speculation", tiny, *flags)
    assert result.returncode == 0, result.stderr
    rows = re.findall(r"\| (none|ngram|draft) \|.*\| (\d+) of (\d+) \|", result.stdout)
    assert [name for name, *_ in rows] == ["none", "ngram", "draft"] * 3
    assert all(kept == drafted for name, kept, drafted in rows if name == "draft")
    assert any(int(drafted) for name, _, drafted in rows if name == "draft")


@pytest.mark.slow
def test_the_fairness_benchmark_sends_short_requests_into_both_loads(tiny):
    flags = "--rounds=1", "--output-tokens=400", "--prompts=300", "--prompt-tokens=900"
    rows = table_of("fairness", tiny, *flags)
    assert list(rows) == ["One request with n = 128", "300 prompts of 900 tokens"]
    assert all(int(steps.split()[0]) >= 1 for _, steps, *_ in rows.values())


@pytest.mark.slow
def test_the_host_benchmark_compares_two_checkouts():
    rows = table_of("host", "--rounds=1", "--steps=16", "--against", REPOSITORY)
    assert list(rows) == ["128 of 1000 tokens", "512 of 700 tokens", "512 of 8000 tokens"]
    assert all(len(cells) == 4 and float(cells[1].split()[0]) > 0 for cells in rows.values())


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


def test_the_sparse_benchmark_has_16_times_the_top_k_of_context():
    rows = table_of("sparse", "--device=cpu", "--quick")
    assert {name: cells[0] for name, cells in rows.items()} == {"1": "256", "4": "256", "16": "256"}
    assert all(cells[-1].endswith("x") for cells in rows.values())


@pytest.mark.slow
def test_the_tenant_benchmark_serves_the_light_one_during_the_flood(tiny):
    rows = table_of("tenants", tiny, "--requests=3", "--prompt-tokens=600", "--output-tokens=300")
    assert list(rows) == ["p50", "p99"]


@pytest.mark.slow
def test_the_disk_benchmark_restarts_on_another_layout(tiny):
    rows = table_of("disk", tiny, "--rounds=1", "--prompt-tokens=600")
    assert rows["From the disk, after a restart at PP 2"][0].endswith("x")


@pytest.mark.slow
def test_the_role_benchmark_counts_both_halves(tmp_path):
    model = save_tiny_checkpoint(tmp_path, "llama", max_position_embeddings=2048)
    rows = table_of("roles", model, "--seconds=2", "--first-token-limit=60", "--gap-limit=60")
    assert [cells[:2] for cells in rows.values()] == [["1", "3"]] * 3


@pytest.mark.slow
def test_the_upkeep_benchmark_has_a_row_for_each_fleet(tiny):
    assert list(table_of("upkeep", tiny, "--workers=4,8", "--seconds=2"))[:2] == ["4", "8"]
