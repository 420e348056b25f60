"""What the router tells its operator about requests that do not go well."""

import json
import logging
import socket
import subprocess
import sys

import httpx
import pytest

from splitserve.common.base.errors import OverloadedError, RequestError, UnavailableError
from splitserve.common.telemetry.tracing import exporting_traces
from splitserve.common.wire.worker_metrics import exposition, picker_metrics
from splitserve.protos.v1.inference_pb2 import Timings
from splitserve.protos.v1.worker_pb2 import ROLE_DECODE, ROLE_PREFILL, DescribeResponse
from splitserve.router.core.errors import DeadlineError
from splitserve.router.core.request import Request
from splitserve.router.core.settings import ServingSettings
from splitserve.router.pipeline.router import Router
from splitserve.router.telemetry.timeline import first_token_stages
from splitserve.router.text.served_model import ServedModel
from tests.support.asgi import app_of
from tests.support.scripted import ScriptedBackend
from tests.support.telemetry import Scrape

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def model(tiny):
    return ServedModel.load(ServingSettings(model=str(tiny)))


async def run(router, prompt="the fox"):
    return [response async for response in router.generate(Request(None, prompt))]


@pytest.mark.parametrize(
    ("after", "error", "outcome", "reason", "is_logged"),
    [
        (0, OverloadedError("full"), "rejected", "overloaded", False),
        (0, UnavailableError("none"), "rejected", "unavailable", False),
        (1, UnavailableError("lost it"), "failed", "lost it", True),
        (0, RequestError("NaN"), "failed", "NaN", True),
        (1, DeadlineError(), "timeout", None, True),
        (1, KeyError("the fox"), "failed", "KeyError", True),
    ],
)
async def test_each_ending_is_counted_once(model, caplog, after, error, outcome, reason, is_logged):
    caplog.set_level(logging.INFO, "splitserve")
    router = Router([backend := ScriptedBackend(model, None)], 1)
    backend.failures[after] = error
    with pytest.raises(type(error)):
        await run(router)
    [request] = router.monitor.activity().requests
    assert (request.outcome, request.reason) == (outcome, reason)
    scrape = Scrape(exposition(router.monitor.collect()).decode())
    assert scrape("splitserve_requests_total", outcome=outcome) == 1
    assert scrape("splitserve_requests_total") == 1
    assert scrape("splitserve_rejections_total", reason=reason) == (outcome == "rejected")
    assert scrape("splitserve_time_to_first_token_seconds_count") == after
    assert scrape("splitserve_requests_open") == 0
    ending = "abort" if outcome == "timeout" else "error"
    assert scrape("vllm:request_success_total", finished_reason=ending) == (outcome != "rejected")
    assert scrape("vllm:e2e_request_latency_seconds_count") == 0
    assert [record.fields["request_id"] for record in caplog.records] == [request.id] * is_logged


@pytest.mark.parametrize(("log", "prompts"), [("all", [None]), ("prompts", ["the fox"])])
async def test_a_prompt_is_logged_only_if_that_was_asked_for(model, caplog, log, prompts):
    caplog.set_level(logging.INFO, "splitserve")
    await run(Router([ScriptedBackend(model, "a")], 1, log))
    assert [record.fields.get("prompt") for record in caplog.records] == prompts


async def test_the_router_remembers_its_last_thousand_requests_and_lists_a_hundred(model):
    router = Router([ScriptedBackend(model, "")], 1)
    ids = [(await run(router, [5]))[-1].request_id for _ in range(1001)]
    assert {request.id for request in router.monitor.activity().requests} == set(ids[-100:])
    assert [len(router.monitor.activity(f"cmpl-{one}").requests) for one in ids[:2]] == [0, 1]


async def test_the_page_serves_its_own_files_alone(model):
    transport = httpx.ASGITransport(app_of(Router([ScriptedBackend(model)], 1)))
    async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as client:
        assert "default-src 'self'" in (await client.get("/")).headers["Content-Security-Policy"]
        for path in ("/static/missing.js", "/static/..%2Fwatch.py", "/static/%2E%2E"):
            assert (await client.get(path)).status_code == 404


def test_the_stages_add_up_to_the_first_token():
    timings = Timings(queue_ms=100, prefill_ms=700, prefill_queue_ms=200, compute_ms=450)
    assert first_token_stages(1, 0.125, timings) == pytest.approx({
        "prepare": 0.125, "dispatch": 0.075, "decode_wait": 0.1, "queue": 0.2, "prefill": 0.45,
        "transfer": 0.05,
    })  # fmt: skip


def test_the_endpoint_picker_counts_a_request_in_a_handoff_once():
    reports = [
        DescribeResponse(role=ROLE_PREFILL, running=1, waiting=2, blocks_total=10, blocks_held=10),
        DescribeResponse(role=ROLE_DECODE, running=7, waiting=4, blocks_total=10, blocks_held=4),
        DescribeResponse(role=ROLE_DECODE, blocks_total=10),
    ]
    scrape = Scrape(exposition(picker_metrics({"m": reports})).decode())
    assert [sample.value for sample in scrape.samples] == [6, 5, 0.2]


async def test_a_collector_that_never_answers_holds_up_no_request(model, monkeypatch):
    # If anything waited for an export, the test would run into its time limit.
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "86400")
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "8")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "2")
    router = Router([ScriptedBackend(model, "a")], 1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        silent.settimeout(60)
        with exporting_traces(f"http://127.0.0.1:{silent.getsockname()[1]}", "router", "test"):
            await run(router)
            with silent.accept()[0]:
                for _ in range(50):
                    await run(router)
    assert len({request.trace_id for request in router.monitor.activity().requests}) == 51


SCRIPT = """
import logging, sys
import splitserve.router.service
from splitserve.common.telemetry.logs import configure_logging
from splitserve.common.telemetry.scope import serving, span
from splitserve.common.telemetry.tracing import exporting_traces

configure_logging("test", "info", sys.argv[1])
traced = {"traceparent": "00-" + "1" * 32 + "-" + "2" * 16 + "-01"}
with exporting_traces(None, "test", ""), serving("abc", traced), span("work"):
    logging.getLogger("splitserve").info("Working")
assert not [name for name in sys.modules if name.startswith("opentelemetry")]
"""


def test_a_line_names_its_request_and_without_a_collector_opentelemetry_is_not_imported():
    def log(form):
        command = [sys.executable, "-P", "-c", SCRIPT, form]
        return subprocess.run(command, capture_output=True, text=True, check=True).stderr

    assert log("text").endswith('Working request_id="abc"\n')
    assert json.loads(log("json")).items() >= {"message": "Working", "request_id": "abc"}.items()
