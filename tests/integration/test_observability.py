"""Metrics, traces, logs, profiles and the status page of one running fleet."""

import contextlib
import json
import secrets
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import httpx
import pytest

from splitserve.protos.v1.inference_pb2 import GenerateRequest
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub
from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.engines import random_prompt
from tests.support.processes import (
    FREE_PORTS,
    Process,
    Server,
    assert_handed_off,
    free_port,
)
from tests.support.programs import require_program
from tests.support.speculation import FEW_TOKENS
from tests.support.telemetry import Collector, Scrape
from tests.support.workers import WorkerProcess

NAME = '<img src=x onerror="window.ran=1">\\tiny'
KEY = "the-key"
CALLER_SPAN = "00f067aa0ba902b7"
ENV = {"OTEL_BSP_SCHEDULE_DELAY": "100"}
PICKER_GAUGES = ["kv_cache_usage_perc", "num_requests_running", "num_requests_waiting"]


class Fleet(contextlib.ExitStack):
    """The router also lists a second decode worker, which a test may start and kill."""

    def start(self, folder):
        self.model = save_tiny_checkpoint(folder / "m", "nemotron_h", max_position_embeddings=8192)
        self.collector = self.enter_context(Collector())
        self._flags = f"--otlp-endpoint={self.collector.url} --log-format=json --log-level=debug"
        self._spare_port, self.profiles = free_port(), folder / "profiles"
        self.prefill = self.enter_context(self.worker("prefill", "--metrics-port=0"))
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
        env = ENV | {"SPLITSERVE_SERVED_MODEL_NAME": NAME}
        return WorkerProcess(role, self.model, f"{self._flags} {flags}", env=env)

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
    with fleet.router.stream(random_prompt(1, 40), max_tokens=8000) as response:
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
        complaints = sorted(check(input=text).stderr.splitlines())
        assert complaints == [
            f"vllm:{name} metric names should not contain ':'" for name in PICKER_GAUGES
        ]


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
