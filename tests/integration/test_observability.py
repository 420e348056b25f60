"""Metrics, traces, logs, profiles and the status page of one running fleet."""

import contextlib
import json
import math
import queue
import re
import secrets
import signal
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, product
from pathlib import Path

import grpc
import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from splitserve.common.sampling.params import SamplingParams
from splitserve.protos.v1.decode_pb2 import DecodeRequest, FeedRequest
from splitserve.protos.v1.decode_pb2_grpc import DecodeStub
from splitserve.protos.v1.inference_pb2 import GenerateRequest
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import random_prompt
from tests.support.kubernetes import CHART
from tests.support.processes import (
    FREE_PORTS,
    Process,
    Server,
    assert_handed_off,
    eventually,
    free_port,
    patiently,
)
from tests.support.programs import require_program
from tests.support.speculation import FEW_TOKENS
from tests.support.telemetry import Collector, Scrape, prometheus
from tests.support.workers import WorkerProcess

NAME = '<img src=x onerror="window.ran=1">\\tiny'
KEY = "the-key"
ENDLESS = 60_000  # tokens, of which a test reads a few
CALLER_SPAN = "00f067aa0ba902b7"
ENV = {"OTEL_BSP_SCHEDULE_DELAY": "100"}
PICKER_GAUGES = ["kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"]


class Fleet(contextlib.ExitStack):
    """The router also lists a second decode worker, which a test may start and kill."""

    def start(self, folder):
        self.model = save_tiny_checkpoint(folder / "m", "nemotron_h", max_position_embeddings=2**16)
        self.collector = self.enter_context(Collector())
        self._flags = f"--otlp-endpoint={self.collector.url} --log-format=json --log-level=debug"
        self._spare_port, self.profiles = free_port(), folder / "profiles"
        profiled = f"--profile-dir={self.profiles} --profile-steps=2"
        self.prefill = self.enter_context(self.worker("prefill", f"--metrics-port=0 {profiled}"))
        speculating = "--speculate=ngram --speculate-always --speculate-tokens=3"
        self.decode = self.enter_context(self.worker("decode", f"--metrics-port=0 {speculating}"))
        router = Process(
            "router", self.model, *FREE_PORTS, *self._flags.split(),
            f"--served-model-name={NAME}", f"--api-key={KEY}", "--log-requests=all",
            "--disagg=always", "--router-policy=round-robin",
            f"--prefill-workers={self.prefill.worker_address()}",
            f"--decode-workers={self.decode.worker_address()},127.0.0.1:{self._spare_port}",
            env=ENV,
        )  # fmt: skip
        self.router = Server(self.enter_context(router))
        self.enter_context(self.router.http).headers["Authorization"] = f"Bearer {KEY}"

    def worker(self, role, flags):
        env = ENV | {"SPLITSERVE_SERVED_MODEL_NAME": NAME, "TMPDIR": str(self.profiles.parent)}
        return WorkerProcess(role, self.model, f"{self._flags} --kv-cache-gb=0.1 {flags}", env=env)

    def spare(self, flags=""):
        return self.worker("decode", f"--grpc-port={self._spare_port} {flags}")

    def metrics_url(self, worker):
        return worker.wait_for(r"Metrics are at (\S+/metrics)")[1]

    def scrape(self, worker=None):
        """With no key, as Prometheus has none."""
        url = self.metrics_url(worker) if worker else f"{self.router.url}/metrics"
        return Scrape(httpx.get(url, timeout=60).raise_for_status().text)

    def logs(self):
        processes = self.router.process, self.prefill, self.decode
        return [json.loads(line) for p in processes for line in p.output.split("\n")[:-1]]

    def remembered(self, wanted):
        return self.router.http.get("/v1/activity", params={"id": wanted}).json()["requests"]


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet() as fleet:
        fleet.start(tmp_path_factory.mktemp("fleet"))
        yield fleet


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLER_SPAN}-{flags}"}


def post(fleet, headers=None, **body):
    return fleet.router.http.post("/v1/completions", json={"max_tokens": 2} | body, headers=headers)


def some_load(fleet, seed):
    """Each prompt comes again, and the replies repeat themselves enough to be guessed."""
    complete = partial(fleet.router.complete, max_tokens=20, logit_bias=FEW_TOKENS)
    prompts = [random_prompt(seed + n, 70 + 30 * n) for n in range(3)]
    with ThreadPoolExecutor(3) as clients:
        return [reply for _ in range(2) for reply in clients.map(complete, prompts)]


def test_the_metrics_agree_with_the_responses(fleet):
    before, decode_before = fleet.scrape(), fleet.scrape(fleet.decode)
    replies = some_load(fleet, seed=100)
    assert post(fleet, prompt=[-1]).status_code == 400
    assert post(fleet, prompt="a", temperature="hot").status_code == 400
    assert post(fleet, prompt="a", model="made-up").status_code == 404
    fleet.router.wait_until_nothing_is_held()
    after, decode_after = fleet.scrape(), fleet.scrape(fleet.decode)

    def grown(name, **labels):
        return after(f"splitserve_{name}", **labels) - before(f"splitserve_{name}", **labels)

    routes, usages = ([reply[part] for reply in replies] for part in ("splitserve", "usage"))
    assert grown("requests_total", model=NAME, outcome="ok") == 6
    assert grown("rejections_total", reason="invalid") == 2
    assert grown("rejections_total", reason="unknown_model") == 1
    assert "made-up" not in after.text
    assert after("splitserve_requests_open") == 0
    assert grown("generated_tokens_total") == 120
    assert 0 < grown("inter_token_latency_seconds_count") <= 120 - 6
    assert grown("prompt_tokens_total") == sum(usage["prompt_tokens"] for usage in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert grown("cached_tokens_total") == cached > 0
    assert grown("worker_cache_hit_tokens_total", role="prefill") == cached

    def seconds(timing):
        return pytest.approx(sum(route["timings"][timing] for route in routes) / 1000, abs=1e-3)

    stage = partial(grown, "first_token_stage_seconds_sum")
    assert grown("time_to_first_token_seconds_sum") == seconds("first_token_ms") == stage()
    assert stage(stage="decode_wait") == seconds("queue_ms")
    assert 0 < stage(stage="queue") == seconds("prefill_queue_ms")
    assert 0 < stage(stage="prefill") == seconds("compute_ms")
    assert stage(stage="transfer") > 0

    def vllms(name, **labels):
        labels |= {"model_name": NAME, "engine": "0"}
        return after(f"vllm:{name}", **labels) - before(f"vllm:{name}", **labels)

    assert vllms("request_success_total", finished_reason="length") == 6
    assert vllms("request_success_total") == vllms("e2e_request_latency_seconds_count") == 6
    assert vllms("generation_tokens_total") == vllms("request_max_num_generation_tokens_sum") == 120
    assert vllms("prompt_tokens_total") == vllms("request_prompt_tokens_sum")
    assert vllms("prefix_cache_queries_total") == grown("prompt_tokens_total")
    assert vllms("prefix_cache_hits_total") == cached
    assert vllms("time_to_first_token_seconds_sum") == seconds("first_token_ms")
    decode = vllms("request_decode_time_seconds_sum")
    assert vllms("e2e_request_latency_seconds_sum") - decode == seconds("first_token_ms")
    assert vllms("request_time_per_output_token_seconds_sum") == pytest.approx(decode / 19)
    gaps = "inter_token_latency_seconds_bucket"
    assert vllms(gaps, le="80.0") == grown(gaps, le="+Inf")
    assert vllms(gaps, le="0.5") == grown(gaps, le="0.5") > 0 == vllms(gaps, le="0.03")
    assert vllms("spec_decode_num_drafts_total") == sum(r["drafted_tokens"][0] for r in routes)
    accepted = sum(sum(route["accepted_tokens"]) for route in routes)
    assert vllms("spec_decode_num_accepted_tokens_per_pos_total") == accepted > 0

    # The router relays the very series that the worker serves.
    for one, other in ((before, after), (decode_before, decode_after)):

        def on_worker(name, one=one, other=other, **labels):
            name = f"splitserve_worker_{name}_total"
            return other(name, model=NAME, **labels) - one(name, model=NAME, **labels)

        moved = sum(route["transferred_bytes"] for route in routes)
        assert on_worker("transfer_bytes", transport="nixl") == moved > 0
        assert on_worker("transfer_seconds") == seconds("transfer_ms")
        for position in range(3):
            for metric, field in (("draft", "drafted"), ("draft_accepted", "accepted")):
                counts = (route[f"{field}_tokens"][position : position + 1] for route in routes)
                expected = sum(map(sum, counts))
                assert on_worker(f"{metric}_tokens", position=str(position)) == expected > 0
    assert "splitserve_worker_" not in fleet.router.http.get("/metrics?workers=false").text


def test_the_gauges_follow_a_request_that_its_client_leaves(fleet):
    cancelled = fleet.scrape()("splitserve_requests_total", outcome="cancelled")
    with fleet.router.stream(random_prompt(1, 40), max_tokens=ENDLESS) as response:
        next(lines := response.iter_lines())
        fleet.router.workers()  # for fresh reports
        for scrape in (fleet.scrape(), fleet.scrape(fleet.decode)):
            assert scrape("vllm:num_requests_running", model_name=NAME) == 1
            assert 0 < scrape("vllm:kv_cache_usage_perc") < 1
            assert scrape("splitserve_worker_kv_blocks_held", role="decode") >= 3
            assert scrape("splitserve_worker_state_slots_held", role="decode") >= 1
        assert fleet.remembered("")[0]["outcome"] == "running"
        lines.close()
    fleet.router.wait_until_nothing_is_held()
    scrape = fleet.scrape()
    assert scrape("splitserve_requests_total", outcome="cancelled") == cancelled + 1
    assert [scrape(f"vllm:{name}") for name in PICKER_GAUGES] == [0, 0, 0]


def test_promtool_faults_nothing_but_the_colon_in_vllms_names(fleet):
    some_load(fleet, seed=200)
    command = [require_program("promtool"), "check", "metrics"]
    check = partial(subprocess.run, command, capture_output=True, text=True)
    for worker in (None, fleet.prefill, fleet.decode):
        text = fleet.scrape(worker).text
        ours = "".join(line for line in text.splitlines(True) if "vllm:" not in line)
        assert (check(input=ours).returncode, "splitserve_worker_steps" in ours) == (0, True)
        assert set(check(input=text).stderr.splitlines()) == {
            f"{name} metric names should not contain ':'"
            for name in re.findall(r"# TYPE (vllm:\S+)", text)
        }


@pytest.mark.parametrize(
    "scraped", ["every service", pytest.param("the router alone", marks=pytest.mark.slow)]
)
def test_every_dashboard_query_has_data_in_a_real_prometheus(fleet, tmp_path, scraped):
    targets = [f"{fleet.router.url}/metrics"]
    if scraped == "every service":  # as the chart has it
        workers = map(fleet.metrics_url, (fleet.prefill, fleet.decode))
        targets = [f"{targets[0]}?workers=false", *workers]
    dashboard = (CHART / "files/dashboard.json").read_text()
    for variable, value in (("$namespace", ".*"), ("$model", ".*"), ("$__rate_interval", "5m")):
        dashboard = dashboard.replace(variable, value)
    panels = json.loads(dashboard)["panels"]
    lacking = {target["expr"] for panel in panels for target in panel.get("targets", [])}
    assert len(lacking) > 20
    rules = CHART / "files/alerts.yaml"
    with prometheus(tmp_path, targets, rules) as api:

        def values(query):
            return [float(series["value"][1]) for series in api("query", query=query)["result"]]

        def all_have_data():
            some_load(fleet, seed=secrets.randbits(32))
            lacking.difference_update([q for q in lacking if any(map(math.isfinite, values(q)))])
            print("Without data:", *lacking, sep="\n")
            return not lacking

        patiently(lambda: sum(values("up")) == len(targets))
        eventually(all_have_data, timeout=120, pause=1)
        assert values("count(splitserve_worker_kv_blocks)") == [2], "each worker counts once"
        [group] = api("rules")["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}
        for name in set(re.findall(r"splitserve_\w+", rules.read_text())):
            assert values(name), f"an alert reads {name}, which nothing exports"


def assert_connected(spans, caller=CALLER_SPAN):
    ids = {span.id for span in spans}
    assert [(s.name, s.parent) for s in spans if s.parent not in ids] == [("request", caller)]


def test_one_trace_spans_the_services_and_accounts_for_the_first_token(fleet):
    # Each does one thing. Those that only contain others would make the sum trivial.
    parts = "router.prepare", "decode.wait", "prefill.queue", "prefill.compute", "decode.draw"
    shares = []
    for seed in range(300, 305):
        trace_id, headers = new_trace()
        body = {"prompt": random_prompt(seed, 4000), "max_tokens": 2, "stream": True}
        with fleet.router.http.stream("POST", "/v1/completions", json=body, headers=headers) as it:
            next(lines := it.iter_lines())
            waited = time.time()
            list(lines)
        spans = fleet.collector.trace(trace_id, *parts, "decode.generate", "prefill.hold")
        assert_connected(spans)
        assert {span.service for span in spans} == {"router", "prefill", "decode"}
        assert not any(span.failed for span in spans)
        named = {span.name: span for span in spans}
        assert named["decode.handoff"].attributes["splitserve.transport"] == "nixl"
        reads = [span for span in spans if span.name == "transfer.read"]
        assert sum(span.attributes["splitserve.tokens"] for span in reads) == 4000
        waited -= named["request"].start
        shares.append(sum(named[name].end - named[name].start for name in parts) / waited)
    print("The spans' share of the time to the first token:", shares)
    assert 0.9 <= statistics.median(shares) <= 1


def test_a_grpc_callers_trace_is_joined_too(fleet):
    trace_id, headers = new_trace()
    metadata = [*headers.items(), ("authorization", f"Bearer {KEY}")]
    request = GenerateRequest(prompt="the fox", sampling={"max_tokens": 2})
    with grpc.insecure_channel(fleet.router.grpc) as channel:
        *_, last = InferenceStub(channel).Generate(request, metadata=metadata, timeout=60)
    assert_connected(fleet.collector.trace(trace_id, "prefill.compute", "decode.generate"))
    [request] = fleet.remembered(trace_id)
    assert (request["id"], request["api"]) == (last.request_id, "grpc")


def test_a_caller_may_opt_out_and_a_broken_traceparent_starts_a_new_trace(fleet):
    unwanted, headers = new_trace(flags="00")
    assert post(fleet, headers, prompt="the dog").status_code == 200
    reply = post(fleet, {"traceparent": "00-nonsense"}, prompt="the dog").json()
    [request] = fleet.remembered(reply["id"])
    spans = fleet.collector.trace(request["trace_id"], "prefill.hold", "decode.generate")
    assert_connected(spans, caller="")
    assert unwanted not in {span.trace for span in fleet.collector.spans}


def test_logs_name_the_request_and_nothing_quotes_it(fleet):
    trace_id, headers = new_trace()
    assert_handed_off(reply := post(fleet, headers, prompt="swordfish").json())
    messages = [{"role": "swordfish", "content": "swordfish"}]
    refused, headers = new_trace()
    refusal = fleet.router.http.post(
        "/v1/chat/completions", json={"messages": messages}, headers=headers
    )
    assert refusal.status_code == 400
    lines = [line for line in fleet.logs() if line.get("trace_id") == trace_id]
    assert {line["process"] for line in lines} >= {"router", "prefill"}
    assert {line["request_id"] for line in lines} == {reply["id"].removeprefix("cmpl-")}
    spans = fleet.collector.trace(trace_id) + fleet.collector.trace(refused)
    assert [span.trace for span in spans if span.failed] == [refused]
    told = fleet.logs(), spans, fleet.remembered(""), fleet.scrape().text
    assert "swordfish" not in str(told)


def read_profile(folder):
    events = json.loads((folder / "trace.json").read_text())["traceEvents"]
    return [event["name"] for event in events], json.loads((folder / "batches.json").read_text())


def test_profile_dir_captures_a_workers_first_steps(fleet):
    fleet.router.complete(random_prompt(2, 200), max_tokens=1)
    folder = fleet.profiles / f"{fleet.prefill.describe().id}-1"
    assert [phase.name for phase in folder.iterdir()] == ["prefill_only"]
    names, batches = read_profile(folder / "prefill_only/rank0")
    assert names.count("step: prefill_only") == len(batches) == 2
    assert any("Profiled 2 steps" in line["message"] for line in fleet.logs())


def assert_a_mixed_load_fills_every_phase(router, worker, ranks, drafts):
    """The worker computes the prompts itself, beside one reply in each of its steps."""
    request = random_prompt(3, 20), SamplingParams(30, temperature=0, logprobs=1)
    [unprofiled] = worker.generate([request])
    route = f"/v1/workers/{worker.describe().id}/profile"
    folder = Path(router.http.post(route, json={"steps": 1}).raise_for_status().json()["folder"])
    [profiled] = worker.generate([request])
    assert profiled.logprobs == unprofiled.logprobs

    # A reply takes a row, and more with drafts. A prompt of one token is a fifth of five rows.
    replies = 2 if drafts else 9  # a pipeline's step has only half of them
    sampling = {"max_tokens": ENDLESS, "logit_bias": {5: 100}}
    endless = DecodeRequest(prompt_token_ids=[5] * 9, sampling=sampling)
    shares = {
        "prefill_only": (1, 1),
        "prefill_heavy": (0.9, 0.999),
        "balanced": (0.4, 0.6),
        "decode_heavy": (0.001, 0.2),
        "decode_only": (0, 0),
    }
    with grpc.insecure_channel(worker.worker_address()) as channel:
        calls, stub, receipts = [], DecodeStub(channel), queue.SimpleQueue()
        for lengths in [(1, 4, 49)] + [(1,)] * (replies - 1):
            endless.feed_id = str(len(calls))
            opening = [FeedRequest(feed_id=endless.feed_id)]
            calls.append(feed := stub.Feed(chain(opening, iter(receipts.get, None))))
            calls.append(stub.Decode(endless, timeout=240))
            next(feed)
            worker.generate([(random_prompt(n, n), SamplingParams(1)) for n in lengths])
        # In a pipeline it is luck how many replies share a prompt's step.
        rarest = folder / "decode_heavy/rank0/batches.json"
        eventually(lambda: rarest.exists() or not worker.generate([([6], SamplingParams(1))]))
        for call in calls:
            call.cancel()
            receipts.put(None)
    worker.wait_until_nothing_is_held()
    for (phase, (low, high)), rank in product(shares.items(), range(ranks)):
        eventually((folder / phase / f"rank{rank}/batches.json").exists)
        names, [batch] = read_profile(folder / phase / f"rank{rank}")
        prompts = sum(row["tokens"] for row in batch["sequences"] if row["is_prefill"])
        assert low <= prompts / sum(row["tokens"] for row in batch["sequences"]) <= high
        assert names.count(f"step: {phase}") == 1
        assert names.count("native::linear") > 3
        assert batch["kernels_ms"]["native::linear"] > 0


def test_a_mixed_load_fills_all_five_profiler_folders(fleet):
    assert_a_mixed_load_fills_every_phase(fleet.router, fleet.decode, ranks=1, drafts=True)
    route = f"/v1/workers/{fleet.decode.describe().id}/profile"
    assert fleet.router.http.post(route, json={"steps": 0}).json()["error"]["param"] == "steps"
    assert fleet.router.http.post("/v1/workers/nobody/profile").status_code == 404
    assert httpx.post(fleet.router.url + route).status_code == 401


@contextlib.contextmanager
def ready_spare(fleet, flags=""):
    with fleet.spare(flags) as spare:
        spare_id = spare.describe().id
        patiently(
            lambda: (spare_id, "ready") in [(w["id"], w["state"]) for w in fleet.router.workers()]
        )
        yield spare
    fleet.router.workers()  # so that the router knows that it has gone


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--tp=2", "--pp=2"])
def test_every_rank_has_its_own_profile(fleet, layout):
    with ready_spare(fleet, layout) as spare:
        assert_a_mixed_load_fills_every_phase(fleet.router, spare, ranks=2, drafts=False)


@pytest.mark.slow
def test_one_port_and_one_route_cover_all_the_replicas(fleet):
    with ready_spare(fleet, "--dp=2 --metrics-port=0") as spare:
        route = f"/v1/workers/{spare.describe().id}/profile"
        folder = Path(fleet.router.http.post(route).json()["folder"])
        some_load(fleet, seed=400)
        steps = partial(fleet.scrape(spare), "splitserve_worker_steps_total")
        assert [steps(dp_rank="0"), steps(dp_rank="1")] == spare.steps_of_each_replica()
        assert {rank.name for rank in folder.glob("decode_only/*")} == {"rank0", "rank1"}


@pytest.fixture
def page(fleet):
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require_program("chromium"))
        page, problems = browser.new_page(), []
        page.on("pageerror", problems.append)
        page.on("request", lambda r: r.url.startswith(fleet.router.url) or problems.append(r.url))
        page.set_default_timeout(120_000)
        page.goto(fleet.router.url)
        yield page
        assert not problems
        browser.close()


def test_the_page_shows_a_chat_and_a_killed_worker_and_the_trace_survives_it(fleet, page):
    for key, message in (("wrong", "That key is wrong."), (KEY, "")):
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Connect").click()
        if message:
            expect(page.get_by_role("alert")).to_have_text(message)
    expect(page.locator("#models")).to_have_text(NAME)

    prompt = '<b>hi</b><img src=x onerror="window.ran=1">'
    # The model is made to answer in markup too.
    forced = {"structured_outputs": {"choice": [prompt]}}
    page.route(
        "**/v1/chat/completions",
        lambda route: route.continue_(post_data=route.request.post_data_json | forced),
    )
    page.get_by_label("Message").fill(prompt)
    page.keyboard.press("Enter")
    expect(page.locator(".message.note")).to_contain_text("handoff by nixl")
    expect(page.locator(".message.user")).to_have_text(prompt)
    expect(page.locator(".message.assistant")).to_have_text(prompt)
    row = page.locator(f'#requests [data-id="{fleet.remembered("")[0]["id"]}"]')
    expect(row.locator(".outcome")).to_have_text("ok")
    expect(row.locator(".own")).to_have_text(prompt)
    expect(row.locator(".bar .prefill")).to_have_attribute(
        "title", re.compile(r"prefill: [\d.]+ m?s")
    )
    row.click()
    expect(row.locator(".details")).to_contain_text(NAME)
    expect(page.locator(".link").first).to_contain_text("nixl")
    assert (page.locator("main img, #models img").count(), page.evaluate("window.ran")) == (0, None)

    with ready_spare(fleet) as spare:
        victim = spare.describe().id
        card = page.locator(".worker", has_text=victim)
        expect(card.locator(".badge")).to_have_text("ready")
        failovers = fleet.scrape()("splitserve_failovers_total")
        for _ in range(2):  # the two decode workers take turns
            trace_id, headers = new_trace()
            body = {"prompt": "the fox", "max_tokens": ENDLESS, "ignore_eos": True, "stream": True}
            with fleet.router.http.stream(
                "POST", "/v1/completions", json=body, headers=headers
            ) as it:
                next(lines := it.iter_lines())
                if fleet.remembered(trace_id)[0]["decode_worker"] == victim:
                    spare.popen.send_signal(signal.SIGKILL)
                    eventually(lambda: fleet.remembered(trace_id)[0]["decode_worker"] != victim)  # noqa: B023
                    break
                lines.close()
        expect(card.locator(".badge")).to_have_text("dead")
    page.get_by_label("Request or trace id").fill(trace_id)
    expect(page.locator("#requests .outcome")).to_have_text(["cancelled, failover"])
    assert fleet.scrape()("splitserve_failovers_total") == failovers + 1

    survivor = fleet.decode.describe().id
    eventually(lambda: survivor in {span.instance for span in fleet.collector.trace(trace_id)})
    assert_connected(spans := fleet.collector.trace(trace_id))
    attempts = [span for span in spans if span.name == "router.attempt"]
    workers = [(span.attributes["splitserve.decode_worker"], span.failed) for span in attempts]
    assert workers == [(victim, True), (survivor, False)]


@pytest.mark.parametrize(("verbosity", "shown"), [(None, False), ("INFO", True)])
def test_grpcs_own_remarks_show_only_if_they_are_asked_for(tiny, monkeypatch, verbosity, shown):
    monkeypatch.delenv("GRPC_VERBOSITY")
    env = {"GRPC_TRACE": "api"} | ({"GRPC_VERBOSITY": verbosity} if verbosity else {})
    flags = *FREE_PORTS, f"--decode-workers=127.0.0.1:{free_port()}"
    with Process("router", tiny, *flags, env=env, from_scratch=True) as router:
        router.wait_for("Serving HTTP on")
        assert ("grpc_server_start" in router.output) == shown
