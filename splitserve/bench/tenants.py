"""`splitserve bench tenants`: a light tenant's first tokens, alone and beside a flood."""

import asyncio
import itertools
import logging
import secrets
import tempfile
from pathlib import Path

from splitserve.bench.settings import TenantsSettings
from splitserve.common.base.errors import FatalError
from splitserve.common.base.tasks import alongside
from splitserve.figures import table
from splitserve.load.latency import Summary
from splitserve.load.serve import run_load
from splitserve.load.settings import ServeSettings
from splitserve.load.workload import plan_load
from splitserve.supervisor.settings import StackSettings
from splitserve.supervisor.stack import running_stack

logger = logging.getLogger(__name__)

_TENANTS = 'tenants = [{name = "light", keys = ["light"]}, {name = "heavy", keys = ["heavy"]}]'
_FLOOD = 10  # times the capacity
_PROBES = 16
_MAX_QUEUE = 64  # so that the flood fills it soon


async def measure_isolation(settings: TenantsSettings) -> None:
    with tempfile.TemporaryDirectory() as folder:
        await asyncio.to_thread((tenants := Path(folder, "tenants.toml")).write_text, _TENANTS)
        given = settings.model_dump(include={"model", "revision", "prefill"})
        stack_settings = StackSettings(
            **given,
            tenants=tenants,
            api_key=secrets.token_hex(),
            max_queue=_MAX_QUEUE,
            http_port=0,
            grpc_port=0,
        )
        async with running_stack(stack_settings) as stack:
            await _measure(settings, str(stack.endpoints.http))


async def _measure(settings: TenantsSettings, url: str) -> None:
    seeds, lengths = (
        itertools.count(),
        settings.model_dump(include={"prompt_tokens", "output_tokens"}),
    )

    async def send(tenant: str, **pace: float) -> Summary:
        given = lengths | pace | {"url": url, "api_key": tenant, "seed": next(seeds)}
        load = ServeSettings.model_validate(given | {"vocab_size": 256})
        return Summary.of(*await run_load(load, plan_load(load), progress=False), load)

    async def flood() -> None:
        await send("heavy", rate=_FLOOD * capacity, requests=10**5)

    async def light(requests: int = settings.requests) -> dict[str, float]:
        summary = await send("light", streams=1, requests=requests)
        if summary.failures:
            raise FatalError(f"the light tenant's requests failed: {summary.failures}")
        return summary.latencies["first_token"]

    await light(1)
    capacity = (await send("heavy", streams=_PROBES, requests=_PROBES)).requests_per_second
    logger.info("The stack serves %.2f requests a second", capacity)
    alone = await light()
    async with alongside(flood()):
        await asyncio.sleep(4 * _MAX_QUEUE / (_FLOOD * capacity))
        beside = await light()
    rows = [
        [name, f"{alone[name]:.2f}", f"{beside[name]:.2f}", f"{beside[name] / alone[name]:.2f}"]
        for name in ("p50", "p99")
    ]
    print(
        f"\n{settings.model}: the other tenant sends {_FLOOD * capacity:.1f} requests a second.\n"
    )
    print(table(["First token", "Alone, s", "Beside the flood, s", "Ratio"], rows))
