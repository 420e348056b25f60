"""The token and mutual TLS between services, and the checks on TLS files."""

import contextlib
from datetime import UTC, datetime

import grpc
import pytest
from cryptography.hazmat.primitives import serialization
from grpc_health.v1 import health_pb2, health_pb2_grpc

from splitserve.common.base.errors import StartupError
from splitserve.common.config.settings import ServiceSettings
from splitserve.common.rpc.channels import connect, describe_failure, grpc_server, secure_services
from splitserve.common.rpc.tls import SERVICE_NAME, Tls
from splitserve.protos.v1.decode_pb2 import DecodeRequest, DecodeResponse
from splitserve.protos.v1.decode_pb2_grpc import (
    DecodeServicer,
    DecodeStub,
)
from splitserve.protos.v1.worker_pb2 import DescribeRequest, DescribeResponse
from splitserve.protos.v1.worker_pb2_grpc import (
    WorkerServicer,
    WorkerStub,
)
from splitserve.router.core.settings import FleetSettings
from splitserve.router.fleet.fleet import Fleet
from splitserve.router.fleet.status import describe_worker
from splitserve.router.text.served_model import ServedModel
from tests.support.certificates import issue
from tests.support.fake_workers import fake_worker

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def credentials_are_forgotten():
    yield
    secure_services(ServiceSettings())


def mutual(pems, ca=None):
    files = {"cert": pems.cert, "key": pems.key, "ca": ca or pems.ca}
    return {f"service_tls_{name}": path for name, path in files.items()}


class Guarded(WorkerServicer, DecodeServicer):
    def __init__(self):
        self.requests = []

    async def Describe(self, request, context):
        return DescribeResponse(id="guarded")

    async def Decode(self, request, context):
        self.requests.append(request)
        yield DecodeResponse()


@contextlib.asynccontextmanager
async def worker_and_channel(theirs, ours):
    secure_services(ServiceSettings(**theirs))
    worker = Guarded()
    async with grpc_server("127.0.0.1", 0, [worker]) as server:
        secure_services(ServiceSettings(**ours))
        async with connect(f"127.0.0.1:{server.port}") as channel:
            yield worker, channel


async def problem_with(channel):
    with pytest.raises(grpc.aio.AioRpcError) as refusal:
        await WorkerStub(channel).Describe(DescribeRequest(), timeout=60)
    return describe_failure(refusal.value)


async def test_services_with_the_same_credentials_talk(tmp_path):
    both = {"service_token": "sesame", **mutual(issue(tmp_path / "a", SERVICE_NAME))}
    async with worker_and_channel(both, both) as (_, channel):
        assert (await WorkerStub(channel).Describe(DescribeRequest())).id == "guarded"
        assert len([r async for r in DecodeStub(channel).Decode(DecodeRequest())]) == 1


@pytest.mark.parametrize("token", [None, "sesam", "sesame2"])
async def test_without_the_token_only_health_answers(token, caplog):
    ends = worker_and_channel({"service_token": "sesame"}, {"service_token": token})
    async with ends as (worker, channel):
        assert "--service-token" in await problem_with(channel)
        assert await DecodeStub(channel).Decode(DecodeRequest()).code() == (
            grpc.StatusCode.UNAUTHENTICATED
        )
        assert not worker.requests
        await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert caplog.text.count("--service-token") == 1
    assert "sesam" not in caplog.text


async def test_a_router_with_the_wrong_token_shows_and_logs_the_problem(tiny, caplog):
    secure_services(ServiceSettings(service_token="sesame"))
    async with fake_worker("decode", "guarded") as guarded:
        secure_services(ServiceSettings(service_token="guess"))
        settings = FleetSettings(model=str(tiny), decode_workers=[guarded.address])
        with contextlib.closing(Fleet(settings, ServedModel.load(settings), 60)) as fleet:
            await fleet.discover()
            [worker] = fleet.workers
            await worker.refresh()
            problem = describe_worker(worker, fleet)["problem"]
    assert "--service-token" in problem
    assert f"{guarded.address} {problem}" in caplog.text


async def test_mutual_tls_refuses_strangers_in_both_directions(tmp_path):
    ours, theirs = (issue(tmp_path / name, SERVICE_NAME) for name in "ab")
    trusts_both = tmp_path / "both.pem"
    trusts_both.write_bytes(ours.ca.read_bytes() + theirs.ca.read_bytes())
    lenient, strict = mutual(theirs, trusts_both), mutual(ours)
    for server, client in [(lenient, strict), ({}, strict)]:
        async with worker_and_channel(server, client) as (_, channel):
            assert "TLS handshake" in await problem_with(channel)
    for client in (lenient, {}):
        async with worker_and_channel(strict, client) as (_, channel):
            assert await problem_with(channel)


def test_files_that_cannot_work_are_refused_with_the_cause(tmp_path):
    good, misnamed = issue(tmp_path / "a", SERVICE_NAME), issue(tmp_path / "b", "localhost")
    expired = issue(tmp_path / "c", SERVICE_NAME, not_after=datetime(2020, 1, 1, tzinfo=UTC))
    encrypted = tmp_path / "encrypted.pem"
    encrypted.write_bytes(
        serialization.load_pem_private_key(good.key.read_bytes(), None).private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.BestAvailableEncryption(b"passphrase"),
        )
    )
    for files, message in [
        ((tmp_path / "gone", good.key, good.ca), "-cert: cannot read .*gone"),
        ((good.cert, tmp_path, good.ca), "-key: cannot read"),
        ((good.cert, tmp_path / good.key.read_text(), good.ca), "-key: cannot read the file"),
        ((good.key, good.cert, good.ca), "-cert: .* holds no certificate"),
        ((good.cert, misnamed.key, good.ca), "-key: .* is not the private key"),
        ((good.cert, encrypted, good.ca), "-key: .* is encrypted"),
        ((good.cert, good.key, good.key), "-ca: .* holds no certificate"),
        ((good.cert, good.key, misnamed.ca), "-cert: .*issuer"),
        ((misnamed.cert, misnamed.key, misnamed.ca), "-cert: .*Hostname mismatch"),
        ((expired.cert, expired.key, expired.ca), "-cert: .*expired"),
    ]:
        with pytest.raises(StartupError, match=f"^--service-tls{message}"):
            Tls.between_services(*files)
