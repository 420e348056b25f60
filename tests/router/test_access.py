import re

import httpx
import pytest

from splitserve.protos.v1.inference_pb2 import DESCRIPTOR
from splitserve.router.core.settings import FleetSettings
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.pipeline.router import Router
from splitserve.router.text.served_model import ServedModel
from tests.support.asgi import client_of

pytestmark = pytest.mark.anyio

API, BOTH = {"api_key": "user"}, {"api_key": "user", "admin_key": "root"}
PUBLIC = {"host": "0.0.0.0"}  # only a setting here: nothing listens


@pytest.fixture(scope="module")
def answer(tiny):
    """From a router that has found no worker. Past the keys, any status counts as 200."""
    fleet_settings = FleetSettings(model=str(tiny), decode_workers=["127.0.0.1:1"])
    model = ServedModel.load(fleet_settings)

    async def answer(settings, route, authorization=None):
        headers = {"Authorization": authorization} if authorization else {}
        async with client_of(Router([Fleet(fleet_settings, model, 30)], 1), **settings) as client:
            response = await client.request(*route.split(), headers=headers)
        return response if response.status_code in (401, 403) else httpx.Response(200)

    return answer


@pytest.mark.parametrize(
    ("authorization", "status"),
    [
        ("Bearer user", 200),
        ("bearer  user ", 200),
        *((wrong, 401) for wrong in (None, "user", "Basic user", "Bearer use", "Bearer root")),
        (b"Bearer \xff", 401),
    ],
)
async def test_only_the_api_key_opens_the_api(answer, authorization, status):
    for route in ("POST /v1/completions", "GET /v1/workers", "GET /health/x", "GET /unknown"):
        assert (await answer(BOTH, route, authorization)).status_code == status


async def test_a_refusal_has_openais_shape_and_probes_need_no_key(answer):
    refusal = await answer(API, "GET /v1/models")
    assert refusal.headers["WWW-Authenticate"] == "Bearer"
    assert "API key" in refusal.json()["error"]["message"]
    for path in ("/", "/static/main.js", "/health", "/livez", "/metrics", "/docs", "/openapi.json"):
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
async def test_admin_routes_need_the_admin_key_or_loopback(answer, settings, key, status):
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
