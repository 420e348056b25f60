"""Errors as other people's clients read them, over a socket."""

import contextlib
import socket

import grpc
import httpx
import pytest
from openai.types import ErrorObject

from splitserve import ContextLengthError
from splitserve.client.errors import statuses_as_errors
from splitserve.common.base.errors import OverloadedError, UnavailableError
from splitserve.common.rpc.http_server import http_server
from splitserve.common.rpc.status import error_from_status
from splitserve.common.sampling.params import Limits
from splitserve.router.core.callers import Callers
from splitserve.router.core.errors import DeadlineError
from splitserve.router.core.request import Request
from splitserve.router.core.settings import FleetSettings, FrontendSettings
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.pipeline.router import Router
from splitserve.router.service import http_app
from splitserve.router.text.served_model import ServedModel
from tests.support.fake_workers import fake_worker
from tests.support.scripted import ScriptedBackend

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.filterwarnings("ignore:.*`ReadOnly` qualifier"),  # of litellm's own types
]

KEY, CONTEXT = "key", 100
OF_A_WORKER = grpc.aio.AioRpcError(
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.aio.Metadata(),
    grpc.aio.Metadata(),
    str(Limits(300, CONTEXT, 50).too_long("prompt", "60 tokens leave no room for a reply")),
)


@pytest.fixture(scope="module")
def settings(tiny):
    return FrontendSettings(model=str(tiny), served_model_name="tiny", api_key=KEY)


@pytest.fixture(scope="module")
def model(settings):
    return ServedModel.load(settings)


@pytest.fixture
async def served(settings, model):
    backend = ScriptedBackend(model, "one two three")
    backend.limits = lambda: Limits(model.tokenizer.size, CONTEXT, 2**20)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with http_server(
            http_app(Router([backend], 8), settings, Callers(settings)), listener
        ):
            yield backend, url


@pytest.fixture
def litellm(monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or it downloads a list of prices
    import litellm  # late, as it takes seconds

    return litellm


async def ask_litellm(litellm, url, text, stream, model="openai/tiny", key=KEY, **options):
    messages = [{"role": "user", "content": text}]
    reply = await litellm.acompletion(
        model, messages, api_base=f"{url}/v1", api_key=key, stream=stream, max_retries=0, **options
    )
    try:
        return [chunk async for chunk in reply] if stream else reply
    except litellm.exceptions.MidStreamFallbackError as error:  # how it hands on one after a token
        raise error.original_exception from None


async def ask_langchain(url, text, stream, model="tiny", **options):
    from langchain_openai import ChatOpenAI

    async with httpx.AsyncClient() as http:
        options |= {"api_key": KEY, "max_retries": 0, "http_async_client": http}
        chat = ChatOpenAI(model=model, base_url=url, **options)
        return [chunk async for chunk in chat.astream(text)] if stream else await chat.ainvoke(text)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("cause", ["prompt", "huge prompt", "max_tokens", "worker", "next worker"])
async def test_litellm_and_langchain_recognise_a_context_overflow(served, litellm, cause, stream):
    from langchain_core.exceptions import ContextOverflowError

    backend, url = served
    text = "a " * {"prompt": CONTEXT, "huge prompt": 50_000}.get(cause, 1)
    options = {"max_tokens": CONTEXT} if cause == "max_tokens" else {}

    def arm():
        if cause.endswith("worker"):
            tokens_first = 2 * (cause == "next worker")
            backend.failures = {backend.sent + tokens_first: error_from_status(OF_A_WORKER, "d")}

    for provider in ("openai", "hosted_vllm"):
        arm()
        with pytest.raises(litellm.ContextWindowExceededError):
            await ask_litellm(litellm, url, text, stream, f"{provider}/tiny", **options)
    arm()
    with pytest.raises(ContextOverflowError):
        await ask_langchain(f"{url}/v1", text, stream, **options)


def test_our_own_client_recognises_it_too():
    with pytest.raises(ContextLengthError, match="KV pool") as raised, statuses_as_errors("there"):
        raise OF_A_WORKER
    assert raised.value.field == "prompt"


@pytest.mark.parametrize(
    ("failure", "options", "read_as"),
    [
        (None, {"key": "wrong"}, "AuthenticationError"),
        (None, {"model": "openai/other"}, "NotFoundError"),
        (None, {"temperature": -1}, "BadRequestError"),
        (OverloadedError("full"), {}, "RateLimitError"),
        (UnavailableError("none is ready"), {}, "ServiceUnavailableError"),
        (DeadlineError(), {}, "Timeout"),
    ],
)
async def test_litellm_tells_the_other_errors_apart(served, litellm, failure, options, read_as):
    backend, url = served
    backend.failures[0] = failure
    with pytest.raises(getattr(litellm, read_as)):
        await ask_litellm(litellm, url, "a", False, **options)


async def test_only_a_missing_model_reads_as_one(served, litellm):
    from langchain_core.exceptions import ModelNotFoundError

    _, url = served
    with pytest.raises(ModelNotFoundError):
        await ask_langchain(f"{url}/v1", "a", False, model="other")
    for asking in (
        ask_langchain(url, "a", False),
        ask_litellm(litellm, f"{url}/wrong", "a", False),
    ):
        with pytest.raises(Exception, match="has no route POST") as raised:
            await asking
        assert not isinstance(raised.value, ModelNotFoundError | litellm.NotFoundError)


@pytest.mark.parametrize(
    ("call", "body", "status", "code"),
    [
        ("POST /v1/completions", {"prompt": "a", "n": 0}, 400, "invalid_value"),
        ("POST /v1/completions", {"prompt": "a", "lora_path": "x"}, 400, "unsupported_parameter"),
        ("POST /v1/completions", {"prompt": [5] * CONTEXT}, 400, "context_length_exceeded"),
        ("POST /v1/completions", {"prompt": "a", "model": "x"}, 404, "model_not_found"),
        ("GET /v1/models/x", None, 404, "model_not_found"),
        ("GET /v1/nothing", None, 404, "unknown_url"),
        ("POST /v1/embeddings", {}, 405, "unknown_url"),
        ("GET /v1/completions", None, 405, "method_not_allowed"),
        ("GET /v1/models", None, 401, "invalid_api_key"),
    ],
)
async def test_each_cause_has_its_code(served, call, body, status, code):
    headers = {} if status == 401 else {"Authorization": f"Bearer {KEY}"}
    async with httpx.AsyncClient(base_url=served[1], headers=headers) as client:
        response = await client.request(*call.split(), json=body)
    error = ErrorObject.model_validate(response.json()["error"], strict=True)
    assert (response.status_code, error.type, error.code) == (status, "invalid_request_error", code)


@pytest.mark.parametrize("max_failovers", [0, 3])
async def test_a_router_that_stops_says_so_once_and_blames_no_worker(tiny, model, max_failovers):
    async with fake_worker("decode", "d") as worker:
        worker.opening *= 100_000
        options = {"decode_workers": [worker.address], "max_failovers": max_failovers}
        fleet = Fleet(FleetSettings(model=str(tiny), **options), model, timeout=30)
        with contextlib.closing(fleet):
            await fleet.discover()
            await fleet.workers[0].refresh()
            router = Router([fleet], 8)
            await anext(begun := router.generate(Request(None, [5])))
    for stream in (begun, router.generate(Request(None, [5]))):
        with pytest.raises(UnavailableError, match=r"^the server is stopping$"):
            [_ async for _ in stream]
