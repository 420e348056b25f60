import re

import httpx
import pytest
from starlette.responses import Response

from splitserve.protos.v1.inference_pb2 import DESCRIPTOR
from splitserve.router.api.access import KeyCheck
from splitserve.router.core.settings import FrontendSettings

pytestmark = pytest.mark.anyio

API, BOTH = {"api_key": "user"}, {"api_key": "user", "admin_key": "root"}
PUBLIC = {"host": "0.0.0.0"}  # only a setting here: nothing listens


async def answer(settings, route, authorization=None):
    app = KeyCheck(Response(), FrontendSettings(model="m", **settings))
    headers = {"Authorization": authorization} if authorization else {}
    async with httpx.AsyncClient(
        transport=httpx.ASGITransport(app), base_url="http://127.0.0.1"
    ) as client:
        return await client.request(*route.split(), headers=headers)


@pytest.mark.parametrize(
    ("authorization", "status"),
    [
        ("Bearer user", 200),
        ("bearer  user ", 200),
        *((wrong, 401) for wrong in (None, "user", "Basic user", "Bearer use", "Bearer root")),
        (b"Bearer \xff", 401),
    ],
)
async def test_only_the_api_key_opens_the_api(authorization, status):
    for route in ("POST /v1/completions", "GET /v1/workers", "GET /health/x", "GET /unknown"):
        assert (await answer(BOTH, route, authorization)).status_code == status


async def test_a_refusal_has_openais_shape_and_probes_need_no_key():
    refusal = await answer(API, "GET /v1/models")
    assert refusal.headers["WWW-Authenticate"] == "Bearer"
    assert "API key" in refusal.json()["error"]["message"]
    for path in ("/health", "/metrics", "/docs", "/openapi.json"):
        assert (await answer(BOTH | PUBLIC, f"GET {path}")).status_code == 200


@pytest.mark.parametrize(
    ("settings", "key", "status"),
    [
        ({}, None, 200),
        (API, None, 401),
        (API, "user", 200),
        (BOTH, "user", 401),
        (BOTH | PUBLIC, "root", 200),
        ({"admin_key": "root"}, None, 401),
        (PUBLIC, None, 403),
        (API | PUBLIC, "user", 403),
    ],
)
async def test_admin_routes_need_the_admin_key_or_loopback(settings, key, status):
    for route in ("POST /v1/workers/a/drain", "POST /v1/%77orkers/a", "GET /v1/admin/x"):
        response = await answer(settings, route, key and f"Bearer {key}")
        assert response.status_code == status
        assert status != 403 or "--admin-key" in response.json()["error"]["message"]


def test_no_field_of_a_grpc_request_names_a_peer_or_a_block():
    internal = re.compile("address|host|port|url|peer|worker|prefill|lender|lease|block|slot|rank")
    pending = [method.input_type for method in DESCRIPTOR.services_by_name["Inference"].methods]
    names = set()
    while pending:
        for field in pending.pop().fields:
            names.add(field.name)
            pending += [field.message_type] if field.message_type else []
    assert {"prompt", "temperature", "role"} <= names
    assert not [name for name in names if internal.search(name)]
