"""`splitserve bench serve`, against the real stack and against a server that misbehaves."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Listener

from splitserve.load.latency import Observation, Summary
from splitserve.load.serve import run_load
from splitserve.load.settings import LoadSettings, ServeSettings
from splitserve.load.traces import Arrival
from tests.support.processes import free_port, run_command
from tests.support.programs import REPOSITORY


def paths_in(value, path=""):
    yield path
    if isinstance(value, dict):
        for key, item in value.items():
            yield from paths_in(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from paths_in(item, f"{path}[]")


def bench(*flags):
    return run_command("bench", "serve", "--vocab-size=300", *flags)


def test_a_trace_over_http_gives_a_table_json_and_a_plot_and_counts_failures(stack, tmp_path):
    lengths = [(40, 9), (5000, 3), (300, 1), (7, 20)]
    rows = [f"2024-01-01 00:00:0{n},{prompt},{out}" for n, (prompt, out) in enumerate(lengths)]
    (tmp_path / "t.csv").write_text("\n".join(["timestamp,contexttokens,generatedtokens", *rows]))
    result = bench(
        f"--url={stack.url}/v1/",
        f"--trace={tmp_path / 't.csv'}",
        "--speedup=20",
        "--first-token-limit=600",
        f"--json-file={tmp_path / 'run.json'}",
        f"--plot-file={tmp_path / 'run.svg'}",
    )
    assert result.returncode == 0, result.stderr
    assert "of which 1 failed" in result.stdout
    assert "400: prompt: 5000 tokens" in result.stdout
    assert "75.0% of those sent" in result.stdout
    run = json.loads((tmp_path / "run.json").read_text())
    assert [request["output_tokens"] for request in run["requests"]] == [9, 0, 1, 20]
    assert run["summary"]["output_tokens_per_second"] == 30 / run["summary"]["seconds"]
    assert "Gap between tokens" in (tmp_path / "run.svg").read_text()
    # Programs that read the first release's results read these too.
    released = json.loads((REPOSITORY / "tests/splitserve/saved/serve-results-v1.json").read_text())
    assert run["version"] == released["version"]
    assert set(paths_in(released)) <= set(paths_in(run))


@pytest.mark.anyio
async def test_fixed_concurrency_over_grpc_keeps_that_many_open(stack):
    settings = ServeSettings(url=f"grpc://{stack.grpc}", streams=3, vocab_size=300)
    seen, _ = await run_load(settings, [Arrival(0, 20, 30)] * 9, progress=False)
    assert [(one.output_tokens, one.error) for one in seen] == [(30, None)] * 9
    assert max(sum(o.due <= one.due < o.times[-1] for o in seen) for one in seen) == 3


@pytest.mark.anyio
async def test_idle_time_can_be_skipped_and_still_counts(stack):
    settings = ServeSettings(url=stack.url, rate=1, vocab_size=300)
    arrivals = [Arrival(day * 86_400, 20, 3) for day in range(3)]
    seen, seconds = await run_load(settings, arrivals, progress=False, skip_idle=True)
    assert [one.due for one in seen] == pytest.approx([arrival.time for arrival in arrivals])
    assert all(one.due < one.times[0] < one.due + 86_400 for one in seen)
    assert seconds >= seen[-1].times[-1]


@pytest.mark.anyio
async def test_a_reply_that_breaks_off_errs_or_is_short_is_a_failure():
    token, end = {"choices": [{"text": "a"}]}, {"choices": [{"text": "", "finish_reason": "stop"}]}
    scripts = [
        [token, token, end],
        [token, token],
        [token, {"error": {"message": "lost"}}],
        [token, end, {"choices": [], "usage": {"completion_tokens": 1}}],
        [["not", "a", "chunk"]],
    ]

    async def complete(request):
        script = scripts[len((await request.json())["prompt"]) - 1]
        return web.Response(text="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in script))

    app = web.Application()
    app.router.add_post("/v1/completions", complete)
    async with Listener(app, host="127.0.0.1") as server:
        settings = ServeSettings(url=str(server.make_url("")), served_model_name="m")
        seen, _ = await run_load(settings, [Arrival(0, n, 2) for n in range(1, 6)], progress=False)
    assert (seen[0].error, len(seen[0].times)) == (None, 2)
    for one, reason in zip(
        seen[1:], ["finish reason", "lost", "max_tokens", "OpenAI"], strict=True
    ):
        assert reason in one.error


def test_the_figures_leave_failures_out_and_goodput_applies_both_limits():
    observations = [
        Observation(0, 9, 3, [1, 2, 3]),
        Observation(1, 9, 3, [4, 5, 6]),  # its first token is late
        Observation(0, 9, 5, [2, 3, 7]),  # a gap is long
        Observation(0, 9, 0, [0.1], error="lost"),
    ]
    summary = Summary.of(observations, 10, LoadSettings(first_token_limit=2, gap_limit=1.5))
    assert (summary.failures, summary.good, summary.goodput) == ({"lost": 1}, 1, 0.1)
    assert (summary.requests_per_second, summary.output_tokens_per_second) == (0.3, 1.1)
    means = {kind: values["mean"] for kind, values in summary.latencies.items()}
    assert means == {"first_token": 2, "gap": 1.5, "per_token": 3.25 / 3, "total": 5}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--streams=2", "--rate=1"], "Drop one"),
        (["--plot-file=run.doc"], "--plot-file must end in"),
        ([], "no answer from"),
    ],
)
def test_a_run_that_cannot_work_says_why_in_one_line(flags, message):
    result = bench(f"--url=http://127.0.0.1:{free_port()}", *flags)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
