"""One stack with every lock on."""

import os
import re
import socket
import ssl
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from splitserve import AsyncClient, AuthenticationError, Client, UnavailableError
from splitserve.common.rpc.tls import SERVICE_NAME
from splitserve.protos.v1.inference_pb2 import GenerateRequest
from splitserve.protos.v1.inference_pb2_grpc import InferenceStub
from splitserve.protos.v1.worker_pb2 import DescribeRequest
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from tests.support.certificates import issue
from tests.support.processes import (
    TINY_STACK_FLAGS,
    assert_handed_off,
    output_of,
    run_command,
    up,
)
from tests.support.programs import require_program

API_KEY, ADMIN_KEY, TOKEN = "sesame-api", "sesame-admin", "sesame-service"


@pytest.fixture(scope="module")
def locked(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pems")
    public, service = issue(folder / "a", "localhost"), issue(folder / "b", SERVICE_NAME)
    flags = (
        *("--disagg", "always", "--prefill-pp", 2, "--transport", "grpc", "--log-level", "debug"),
        *("--admin-key", ADMIN_KEY, "--tls-cert", public.cert, "--tls-key", public.key),
        *("--service-tls-cert", service.cert, "--service-tls-key", service.key),
        *("--service-tls-ca", service.ca, *TINY_STACK_FLAGS),
    )
    secrets = {"SPLITSERVE_API_KEY": f"{API_KEY}\n", "SPLITSERVE_SERVICE_TOKEN": f"{TOKEN}\n"}
    with up(tiny, *flags, env=secrets) as server:
        url, address = (at.replace("127.0.0.1", "localhost") for at in (server.url, server.grpc))
        with httpx.Client(
            base_url=url,
            verify=ssl.create_default_context(cafile=public.ca),
            headers={"Authorization": f"Bearer {API_KEY}"},
            timeout=180,
        ) as server.http:
            yield SimpleNamespace(
                server=server, url=url, grpc=address, public=public, service=service
            )


def status_of(call):
    try:
        call()
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK


def test_a_handoff_from_two_ranks_works_behind_every_lock(locked, stack):
    prompt = list(range(3, 90))
    reply = locked.server.complete(prompt)
    assert_handed_off(reply, "grpc")
    assert output_of(reply) == output_of(stack.complete(prompt))


def test_http_needs_tls_and_the_right_key(locked):
    http, wrong = locked.server.http, {"Authorization": "Bearer guess"}
    assert http.get("/v1/models", headers=wrong).status_code == 401
    assert http.get("/health", headers=wrong).status_code == 200
    assert http.post("/v1/admin/nothing").status_code == 401
    admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
    assert http.post("/v1/admin/nothing", headers=admin).status_code == 404
    with pytest.raises(httpx.TransportError):
        httpx.get(locked.server.url.replace("https", "http") + "/health")


def test_grpc_needs_tls_and_the_right_key(locked):
    def generate(channel, key):
        request = GenerateRequest(prompt="a", sampling={"max_tokens": 1})
        metadata = [("authorization", f"Bearer {key}")]
        return status_of(lambda: list(InferenceStub(channel).Generate(request, metadata=metadata)))

    trust = grpc.ssl_channel_credentials(locked.public.ca.read_bytes())
    with grpc.secure_channel(locked.grpc, trust) as channel:
        assert generate(channel, API_KEY) == grpc.StatusCode.OK
        assert generate(channel, TOKEN) == grpc.StatusCode.UNAUTHENTICATED
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
    with grpc.insecure_channel(locked.grpc) as channel:
        assert generate(channel, API_KEY) == grpc.StatusCode.UNAVAILABLE


@pytest.mark.anyio
async def test_the_python_clients_need_the_authority_and_the_key(locked, monkeypatch):
    for options, error in [
        ({"tls": locked.public.ca}, AuthenticationError),
        ({"tls": True, "api_key": API_KEY}, UnavailableError),
    ]:
        with Client(locked.grpc, **options) as client, pytest.raises(error):
            client.generate("a", max_tokens=1)
    async with AsyncClient(locked.grpc, tls=locked.public.ca, api_key=API_KEY) as client:
        assert (await client.generate("a", max_tokens=1)).token_ids
    monkeypatch.setenv("SPLITSERVE_API_KEY", f"{API_KEY}\n")
    with Client(locked.grpc, tls=locked.public.ca) as client:
        assert client.tokenize("a")


def test_workers_need_a_certificate_and_the_token(locked):
    def describe(address, token, *pems):
        credentials = grpc.ssl_channel_credentials(*(pem.read_bytes() for pem in pems))
        options = [("grpc.ssl_target_name_override", SERVICE_NAME)]
        metadata = [("authorization", f"Bearer {token}")]
        with grpc.secure_channel(address, credentials, options) as channel:
            stub = WorkerStub(channel)
            return status_of(lambda: stub.Describe(DescribeRequest(), metadata=metadata))

    identity = locked.service.ca, locked.service.key, locked.service.cert
    prefill, decode = (worker["address"] for worker in locked.server.workers())
    for address in (prefill, decode):
        assert describe(address, TOKEN, *identity) == grpc.StatusCode.OK
        assert describe(address, API_KEY, *identity) == grpc.StatusCode.UNAUTHENTICATED
        assert describe(address, TOKEN, locked.service.ca) == grpc.StatusCode.UNAVAILABLE


def test_the_commands_in_the_ready_message_work(locked):
    require_program("grpcurl")
    commands = re.findall(r"^  (\w.*)", locked.server.process.output, re.MULTILINE)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = {"PATH": path, "SPLITSERVE_API_KEY": API_KEY, "SPLITSERVE_MAX_TOKENS": "4"}
    for command, expected in zip(commands, ["\n", "finish_reason", "FINISH_REASON_"], strict=True):
        output = subprocess.check_output(
            command, shell=True, input="Hi\n", text=True, env=environment, timeout=120
        )
        assert expected in output


def test_chat_says_which_flag_it_lacks(locked):
    for flags, lacking in [((), "--tls-ca"), (("--tls-ca", locked.public.ca), "--api-key")]:
        result = run_command("chat", "--url", locked.url, *flags, typed="Hi\n")
        assert result.returncode == 1
        assert lacking in result.stderr


def test_no_secret_is_in_a_childs_command_line_or_in_the_log(locked):
    children = locked.server.process.descendants()
    assert len(children) == 4
    assert not [word for command in children.values() for word in command if "sesame" in word]
    assert "sesame" not in locked.server.process.output


def test_no_field_of_an_http_request_steers_a_worker_to_a_peer(stack):
    with socket.create_server(("127.0.0.1", 0)) as decoy:
        host, port = decoy.getsockname()
        peer = {"address": f"{host}:{port}", "remote_host": host, "remote_port": port}
        for number, field in enumerate(["prefill", "lender", "kv_transfer_params", "splitserve"]):
            body = {"prompt": [number + 7] * 40, field: peer | {"remote_block_ids": [0]}}
            response = stack.http.post("/v1/completions", json=body)
            if response.status_code != 400:  # refusing the field is as good as ignoring it
                assert_handed_off(response.json())
        decoy.setblocking(False)
        with pytest.raises(BlockingIOError):
            decoy.accept()
