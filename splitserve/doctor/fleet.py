"""Examines running workers, and has each read from every other in turn."""

import asyncio
import itertools
import json
import urllib.error
import urllib.request
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException

import grpc

from splitserve.common.base.addresses import as_seen_from
from splitserve.common.base.errors import RequestError, UnavailableError
from splitserve.common.rpc.channels import Access, connect, describe_failure
from splitserve.common.rpc.tls import trusting
from splitserve.doctor.findings import Finding, of_pair, of_process
from splitserve.doctor.settings import DoctorSettings
from splitserve.protos.v1.doctor_pb2 import ExamineRequest, ExamineResponse, MeasureRequest
from splitserve.protos.v1.doctor_pb2_grpc import DoctorStub
from splitserve.protos.v1.worker_pb2 import DescribeRequest
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from splitserve.supervisor.tokens import saved_token

_ANSWER_SECONDS = 15
_MEASURE_SECONDS = 60


@dataclass(frozen=True, slots=True)
class _Replica:
    name: str
    address: str
    channel: grpc.aio.Channel
    found: ExamineResponse


async def examine_fleet(settings: DoctorSettings) -> AsyncIterator[Finding | RequestError]:
    addresses = list(settings.workers)
    if settings.url:
        addresses += await asyncio.to_thread(_workers_of_router, settings.url, settings)
    given = settings.service_token or settings.service_tls_cert
    targets = [(address, None if given else saved_token(address)) for address in addresses]
    replicas: dict[str, _Replica] = {}
    async with AsyncExitStack() as channels:
        for address, token in targets:  # it grows by the other replicas of each
            channel = connect(address, Access(token) if token else None)
            channels.push_async_callback(channel.close)
            try:
                info = await WorkerStub(channel).Describe(
                    DescribeRequest(), timeout=_ANSWER_SECONDS
                )
                found = await DoctorStub(channel).Examine(ExamineRequest(), timeout=_ANSWER_SECONDS)
            except grpc.aio.AioRpcError as error:
                yield UnavailableError(f"the worker at {address} {describe_failure(error)}.")
                continue
            name = info.id + f"/{info.dp_rank}" * (info.layout.dp > 1)
            if name not in replicas:
                replicas[name] = _Replica(name, address, channel, found)
                targets += [(as_seen_from(at, address), token) for at in info.replica_addresses]
                yield of_process(name, found, address=address, numerics=info.numerics)
        if len(replicas) > 1:
            yield Finding(["Transfers"], [])
        # One at a time, or they would compete for the links and be counted in each other's bytes.
        for owner, reader in itertools.permutations(replicas.values(), 2):
            yield await _measure(owner, reader)


async def _measure(owner: _Replica, reader: _Replica) -> Finding | RequestError:
    name, request = f"{owner.name} -> {reader.name}", MeasureRequest(address=owner.address)
    try:
        measured = await DoctorStub(reader.channel).Measure(request, timeout=_MEASURE_SECONDS)
    except grpc.aio.AioRpcError as error:
        return UnavailableError(f"{name} failed: {error.details() or error.code().name}.")
    return of_pair(name, owner.found, reader.found, measured)


def _workers_of_router(url: str, settings: DoctorSettings) -> list[str]:
    url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    request = urllib.request.Request(f"{url}/v1/workers")
    if settings.api_key:
        request.add_unredirected_header("Authorization", f"Bearer {settings.api_key}")
    tls = trusting(settings.tls_ca, "--tls-ca") if settings.tls_ca else None
    try:
        with urllib.request.urlopen(request, timeout=_ANSWER_SECONDS, context=tls) as response:
            workers = (worker for worker in json.load(response) if worker["role"] != "encode")
            return list(dict.fromkeys(worker["address"] for worker in workers))
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        if getattr(error, "code", None) == HTTPStatus.UNAUTHORIZED:
            raise UnavailableError(f"{url} needs its API key. Give it with --api-key.") from None
        cause = getattr(error, "reason", error)
        raise UnavailableError(f"{url} lists no workers ({cause}). Check --url.") from None
