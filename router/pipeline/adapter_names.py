"""Adds and removes the names under which clients find adapters."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing

from splitserve.common.base.errors import (
    InvalidRequestError,
    OverloadedError,
    RequestError,
    StartupError,
    UnknownModelError,
)
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.checkpoint.adapter import Adapter, AdapterFiles
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.wire.catalog import MAX_ADAPTERS
from splitserve.common.wire.namespace import adapter_to_proto
from splitserve.protos.v1.worker_pb2 import CatalogEntry
from splitserve.router.core.errors import DeadlineError
from splitserve.router.core.settings import ADAPTER_NAME, ADAPTER_NAME_RULE
from splitserve.router.pipeline.dispatch_request import Backend, DispatchRequest
from splitserve.router.pipeline.orders import check_path

logger = logging.getLogger(__name__)

_TRIAL_SECONDS = 600


def adapter_of(fleet: Backend, name: str | None) -> Adapter | None:
    fixed = fleet.model.adapters.get(name or "")
    return fixed.adapter if fixed else fleet.catalog.adapters.get(name or "")


def adapter_names(fleet: Backend) -> list[str]:
    return list(fleet.model.adapters | fleet.catalog.adapters)


def check_names_differ(fleets: Sequence[Backend]) -> None:
    names = Counter(name for fleet in fleets for name in (fleet.model.name, *fleet.model.adapters))
    if repeated := [name for name, count in names.items() if count > 1]:
        raise StartupError(f"--lora: {repeated[0]!r} names two models or adapters. Rename one.")


async def try_fixed_adapters(fleet: Backend) -> None:
    """Those of `--lora`. One stands for all that have its shapes."""
    for name, fixed in {f.outline: (n, f) for n, f in fleet.model.adapters.items()}.values():
        try:
            await _try(fleet, fixed.adapter)
        except (OverloadedError, DeadlineError) as error:
            # A router must be able to join a busy fleet. Each worker checks what it loads anyway.
            logger.warning("Serving --lora %s untried, as the workers are busy: %s", name, error)
        except RequestError as error:
            raise StartupError(f"--lora {name}: {_reason(error)}") from None


async def load_adapter(
    fleets: Sequence[Backend], fleet: Backend, name: str, path: str, replaces: bool
) -> None:
    """Open requests keep the adapter that they began with."""
    if not ADAPTER_NAME.fullmatch(name):
        raise InvalidRequestError("lora_name", f"must be {ADAPTER_NAME_RULE}")
    check_path("lora_path", path)
    _check_free(fleets, fleet, name, replaces)
    try:
        adapter = await asyncio.to_thread(lambda: AdapterFiles.locate(path).identify())
        await _try(fleet, adapter)
    except (StartupError, InvalidRequestError, OSError) as error:
        raise InvalidRequestError("lora_path", _reason(error)) from None
    _check_free(fleets, fleet, name, replaces)
    fleet.catalog.change(CatalogEntry(name=name, adapter=adapter_to_proto(adapter)))
    await fleet.share_catalog()


async def unload_adapter(fleets: Sequence[Backend], name: str) -> None:
    _check_not_fixed(fleets, name)
    if not (holders := [fleet for fleet in fleets if name in fleet.catalog.adapters]):
        raise UnknownModelError(f"lora_name: no adapter is named {name!r:.200}. See /v1/models.")
    for fleet in holders:
        fleet.catalog.change(CatalogEntry(name=name))
        await fleet.share_catalog()


def _check_not_fixed(fleets: Sequence[Backend], name: str) -> None:
    if any(name == fleet.model.name or name in fleet.model.adapters for fleet in fleets):
        raise InvalidRequestError("lora_name", f"{name!r} was given at start, and cannot change")


def _check_free(fleets: Sequence[Backend], fleet: Backend, name: str, replaces: bool) -> None:
    _check_not_fixed(fleets, name)
    holders = [other for other in fleets if name in other.catalog.adapters]
    if holders and not (replaces and holders == [fleet]):
        raise InvalidRequestError(
            "lora_name", f"{name!r} is loaded. Unload it, or set load_inplace"
        )
    if not holders and len(fleet.catalog.adapters) >= MAX_ADAPTERS:
        raise InvalidRequestError("lora_name", f"{MAX_ADAPTERS} adapters are loaded. Unload one")


async def _try(fleet: Backend, adapter: Adapter) -> None:
    """Only a worker knows the model's matrices, so one computes a token with it."""
    if fleet.catalog.hold is not None:
        raise OverloadedError("the fleet is paused or asleep, so no worker can try the adapter")
    fleet.limits()
    trial = DispatchRequest(
        f"adapter-{adapter.digest[:8].hex()}-{time.monotonic_ns()}",
        [0],
        SamplingParams(max_tokens=1),
        namespace=CacheNamespace(adapter=adapter),
        deadline=time.monotonic() + _TRIAL_SECONDS,
    )
    async with aclosing(fleet.generate(trial).responses()) as responses:
        async for _ in responses:
            pass


def _reason(error: Exception) -> str:
    return str(error).removeprefix("model: ")
