"""Tenants' keys, limits and privacy, as one router keeps them."""

import contextlib

import grpc
import pytest

from splitserve.common.base.errors import OverloadedError, StartupError
from splitserve.common.rpc.bearer import bearer_metadata
from splitserve.common.rpc.channels import grpc_server
from splitserve.protos.v1.inference_pb2 import GenerateRequest
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub
from splitserve.router.api.grpc import InferenceService
from splitserve.router.core.callers import Callers
from splitserve.router.core.errors import RateLimitError
from splitserve.router.core.request import Request
from splitserve.router.core.settings import FrontendSettings, ServingSettings
from splitserve.router.core.tenants import Tenant
from splitserve.router.grammar import checker
from splitserve.router.http.access import client_access
from splitserve.router.pipeline.quotas import Quotas
from splitserve.router.pipeline.router import Router
from splitserve.router.service import http_app
from splitserve.router.text.served_model import ServedModel
from tests.support.asgi import client_for
from tests.support.scripted import ScriptedBackend

pytestmark = pytest.mark.anyio

FILE = """\
[[tenants]]
name = "red"
keys = ["red-1", "red-2"]
weight = 2

[[tenants]]
name = "blue"
keys = "blue-1"
models = ["second"]
requests_per_minute = 2
tokens_per_minute = 1000
"""


class Scene:
    def __init__(self, tiny, path):
        self.path = path
        self.write(FILE)
        self.settings = FrontendSettings(model="m", tenants=path, api_key="op", admin_key="admin")
        self.callers = Callers(self.settings)
        self.backends = [
            ScriptedBackend(
                ServedModel.load(ServingSettings(model=str(tiny), served_model_name=name)), "abc"
            )
            for name in ("first", "second")
        ]
        self.router = Router(self.backends, 8)
        self.client = client_for(http_app(self.router, self.settings, self.callers))

    def write(self, text):
        self.path.write_bytes(text.encode() if isinstance(text, str) else text)

    async def call(self, key, path="/v1/completions", **body):
        headers = {"Authorization": f"Bearer {key}"}
        if path.endswith("completions") or body:
            return await self.client.post(path, json={"prompt": "a"} | body, headers=headers)
        return await self.client.get(path, headers=headers)

    async def status(self, *arguments, **body):
        return (await self.call(*arguments, **body)).status_code


@pytest.fixture
def scene(tiny, tmp_path):
    return Scene(tiny, tmp_path / "tenants.toml")


async def test_keys_rotate_and_a_broken_file_changes_nothing(scene, caplog):
    keys = "red-1", "red-3", "op", "admin", ""
    assert [await scene.status(key) for key in keys] == [200, 401, 200, 401, 401]
    scene.write(FILE.replace("red-1", "red-3"))
    scene.callers.reload()
    for change in (lambda: scene.write(FILE + "wieght = 1"), scene.path.unlink):
        change()
        scene.callers.reload()
        scene.callers.reload()
        assert [await scene.status(key) for key in keys] == [401, 200, 200, 401, 401]
    errors = [record.message for record in caplog.records if record.levelname == "ERROR"]
    assert len(errors) == 2
    assert "line 12 of" in errors[0]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (FILE.replace("weight = 2", "weight = 0"), "line 4 of .*: weight"),
        (FILE.replace("weight = 2", "weight = nan"), "line 4 of .*: weight"),
        (FILE.replace("= 1000", '= "many"'), "line 11 of .*: tokens_per_minute"),
        (FILE.replace('name = "blue"\n', ""), "line 6 of .*: name"),
        (FILE.replace('"blue"', '"red"'), "line 7 of .*second tenant"),
        (FILE.replace("blue-1", "red-2"), "line 8 of .*also that of 'red'"),
        (FILE.replace("blue-1", "admin"), "line 8 of .*--admin-key"),
        (FILE.replace("blue-1", "blue-1 x"), "line 8 of .*keys"),
        (FILE.replace('"blue-1"', "blue-1"), "line 8, column"),
        (FILE.replace('keys = "blue-1"', "blue-1 = true"), "line 8 of .*has only name, keys"),
        (FILE + 'cache_namespace = "', "line 12"),
        (FILE.replace("weight = 2", "weight = 2 3"), r"end of document after .*line 4, column"),
        (FILE.replace("[[tenants]]", "[[tenant]]"), r"line 1 of .*\[\[tenants\]\]"),
        ("", "line 1 of"),
        (FILE.encode() + b"# \xe9", "line 12 of .* not UTF-8"),
    ],
)
def test_an_error_names_its_line_and_no_key(scene, text, said):
    scene.write(text)
    with pytest.raises(StartupError, match=said) as refusal:
        Callers(scene.settings)
    assert not any(key in str(refusal.value) for key in ("red-1", "red-2", "blue-1"))


def test_a_file_from_windows_reads_the_same(scene):
    scene.write("\ufeff" + FILE.replace("\n", "\r\n"))
    assert Callers(scene.settings).with_key("blue-1") == scene.callers.with_key("blue-1")


async def test_each_tenant_has_its_own_cache_unless_they_name_one(scene):
    shared = '[[tenants]]\nname = "pink"\nkeys = ["pink"]\ncache_namespace = "red"'
    scene.write(FILE + shared)
    scene.callers.reload()
    for key in "red-1", "red-2", "pink", "op", "blue-1":
        await scene.call(key, model="second")
    await scene.call("red-1", model="second", cache_salt="own")
    dispatches = scene.backends[1].dispatches
    salts = [dispatch.namespace.salt for dispatch in dispatches]
    assert (salts[1:3], len(set(salts))) == ([salts[0]] * 2, 4)
    await scene.call("blue-1", model="second", cache_salt=salts[0])
    assert dispatches[-1].namespace.salt not in salts
    assert (dispatches[0].message().tenant.name, dispatches[0].share.weight) == ("red", 2)


async def test_a_tenant_learns_of_no_model_but_its_own(scene):
    listed = (await scene.call("blue-1", "/v1/models")).json()["data"]
    assert [card["id"] for card in listed] == ["second"]
    assert (await scene.call("blue-1")).json()["model"] == "second"
    for path, body in [("/v1/models/first", {}), ("/tokenize", {"model": "first"})]:
        assert await scene.status("blue-1", path, **body) == 404
    assert "first" not in (await scene.call("blue-1", model="third")).text


async def test_a_tenant_with_no_served_model_is_told_so_when_it_names_none(scene):
    scene.write(FILE.replace('["second"]', '["third"]'))
    scene.callers.reload()
    error = (await scene.call("blue-1")).json()["error"]
    assert error["message"] == "model: this key has no default. Use another key."


async def test_a_tenant_sees_only_its_own_requests_and_responses(scene):
    stored = (await scene.call("red-1", "/v1/responses", input="a", prompt=None)).json()["id"]
    scene.write(FILE.replace("red-1", "red-3"))
    scene.callers.reload()
    for key, count in {"red-3": 1, "blue-1": 0, "op": 1, "admin": 1}.items():
        for query in "", f"?id={stored}":
            assert len((await scene.call(key, f"/v1/activity{query}")).json()["requests"]) == count
    path = f"/v1/responses/{stored}"
    assert [await scene.status(key, path) for key in ("red-3", "blue-1", "op")] == [200, 404, 404]
    for path in "/metrics", "/v1/workers", "/health?model=third":
        assert [await scene.status(key, path) for key in ("red-3", "")] == [403, 401]


async def test_no_tenant_is_an_admin_even_on_loopback(scene):
    settings = FrontendSettings(model="m", tenants=scene.path, service_token="t")
    scene.client = client_for(http_app(scene.router, settings, Callers(settings)))
    assert [await scene.status(key, "/pause", a=1) for key in ("red-1", "")] == [403, 401]


async def test_a_limit_gives_429_with_openais_headers_and_usage_is_counted(scene):
    first, _, third = [await scene.call("blue-1") for _ in range(3)]
    used = first.json()["usage"]
    assert first.headers["x-ratelimit-remaining-requests"] == "1"
    assert 1000 - used["total_tokens"] <= int(first.headers["x-ratelimit-remaining-tokens"]) <= 1000
    assert (third.status_code, third.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert 20 < int(third.headers["retry-after"]) <= 30
    assert third.headers["x-ratelimit-limit-requests"] == "2"
    assert third.headers["x-ratelimit-reset-requests"].endswith("s")
    assert "x-ratelimit-limit-requests" not in (await scene.call("red-1")).headers
    counts = {
        sample.labels.get("kind") or sample.labels["outcome"]: sample.value
        for family in scene.router.monitor.collect()
        for sample in family.samples
        if sample.labels.get("tenant") == "blue"
    }
    tokens = {"prompt": 2 * used["prompt_tokens"], "generated": 2 * used["completion_tokens"]}
    assert counts == {"ok": 2, "rejected": 1, "cached": 0, **tokens}


async def test_grpc_has_the_same_keys_and_limits(scene):
    service = InferenceService(scene.router, scene.callers)
    access = client_access(scene.settings, scene.callers)
    async with (
        grpc_server("127.0.0.1", 0, [service], None, access) as server,
        grpc.aio.insecure_channel(f"127.0.0.1:{server.port}") as channel,
    ):
        codes = []
        for key in "wrong", "blue-1", "blue-1", "blue-1":
            request = GenerateRequest(prompt="a")
            call = InferenceStub(channel).Generate(request, metadata=bearer_metadata(key))
            with contextlib.suppress(grpc.RpcError):
                _ = [response async for response in call]
            codes.append((await call.code()).name)
        assert codes == ["UNAUTHENTICATED", "OK", "OK", "RESOURCE_EXHAUSTED"]
        assert (await call.trailing_metadata())["x-ratelimit-remaining-requests"] == "0"


def test_tokens_refill_evenly_and_a_long_reply_leaves_a_debt():
    now, tenant = 0, Tenant(name="t", keys=(), tokens_per_minute=600, max_open=1)
    quotas = Quotas(lambda: now)
    with contextlib.suppress(OverloadedError), quotas.opening(tenant) as charge:
        charge.add_prompt(600)
        raise OverloadedError("the fleet is full, so this costs nothing")
    with quotas.opening(tenant) as charge:
        charge.add_prompt(5000)
        with pytest.raises(RateLimitError, match="max_open"), quotas.opening(tenant):
            pass
        charge.add_output(100)
    assert quotas.headers(tenant)["x-ratelimit-reset-tokens"] == "8m30s"
    with pytest.raises(RateLimitError, match=r"450\.100s"), quotas.opening(tenant):
        pass
    with quotas.opening(tenant, is_resumed=True) as charge:
        charge.add_prompt(100)
        charge.add_output(100)
    now = 470
    with quotas.opening(tenant) as charge:
        with pytest.raises(RateLimitError, match="tokens_per_minute"):
            charge.add_prompt(101)
        charge.add_prompt(100)


@pytest.mark.parametrize(("unit", "limit"), [("requests", 3), ("tokens", 300)])
def test_resumes_pass_a_spent_limit_but_not_for_ever(unit, limit):
    now, tenant = 0, Tenant(name="t", keys=(), **{f"{unit}_per_minute": limit})
    quotas = Quotas(lambda: now)

    def admitted(is_resumed):
        for count in range(1000):
            try:
                with quotas.opening(tenant, is_resumed) as charge:
                    charge.add_prompt(1)
                    charge.add_output(99, is_replayed=is_resumed)
            except RateLimitError:
                return count
        return None

    assert (admitted(False), admitted(True)) == (3, 30)
    now = 60
    assert (admitted(True), admitted(False)) == (3, 3)


def test_tenants_need_a_secret_that_signs_their_resume_points(tmp_path):
    (path := tmp_path / "tenants.toml").write_text('[[tenants]]\nname = "t"\nkeys = ["k"]')
    with pytest.raises(StartupError, match="--api-key, --admin-key or --service-token"):
        Callers(FrontendSettings(model="m", tenants=path))
    for secret in "api_key", "admin_key", "service_token":
        settings = FrontendSettings(model="m", tenants=path, **{secret: "s3"})
        assert Callers(settings).stream_key == b"s3"


async def test_a_grammar_that_one_tenant_has_sent_is_new_to_another(scene, monkeypatch):
    trials, run_trial = [], checker._run_trial
    monkeypatch.setattr(checker, "_run_trial", lambda *a: trials.append(a) or run_trial(*a))
    for key, count in ("red-1", 1), ("red-2", 1), ("blue-1", 2):
        assert (await scene.status(key, model="second", guided_regex="abc"), len(trials)) == (
            200,
            count,
        )


async def test_a_router_that_one_tenant_has_filled_takes_another(scene):
    router = Router([ScriptedBackend(scene.backends[0].model, None)], 4)

    async def begin(name):
        stream = router.generate(Request(None, [5], tenant=Tenant(name=name, keys=())))
        await anext(await stack.enter_async_context(contextlib.aclosing(stream)))

    async with contextlib.AsyncExitStack() as stack:
        for name in ["heavy"] * 4 + ["light"] * 2:
            await begin(name)
        for name in "heavy", "light":
            with pytest.raises(OverloadedError):
                await begin(name)
