"""`splitserve bench roles`: three workers, as the load turns from long prompts to long replies."""

import logging
from dataclasses import replace
from typing import Any

from splitserve.bench.settings import RolesSettings
from splitserve.figures import table
from splitserve.load.serve import run_load
from splitserve.load.settings import ServeSettings
from splitserve.load.traces import Arrival
from splitserve.supervisor.settings import StackSettings
from splitserve.supervisor.stack import running_stack

logger = logging.getLogger(__name__)

_PROMPT, _REPLY = Arrival(0, 1024, 8), Arrival(0, 16, 256)
# The one that switches starts as the first half would not have it.
_FLEETS: dict[str, dict[str, Any]] = {
    "2 prefill, 1 decode": {"prefill": 2, "decode": 1, "switch_roles": "never"},
    "1 prefill, 2 decode": {"prefill": 1, "decode": 2, "switch_roles": "never"},
    "Switching": {"prefill": 1, "decode": 2},
}


async def compare_splits(settings: RolesSettings) -> None:
    arrivals = [
        replace(arrival, time=half * settings.seconds + number / rate)
        for half, (arrival, rate) in enumerate(
            [(_PROMPT, settings.prompt_rate), (_REPLY, settings.reply_rate)]
        )
        for number in range(int(settings.seconds * rate))
    ]
    limits, rows = settings.model_dump(include={"first_token_limit", "gap_limit"}), []
    for name, split in _FLEETS.items():
        logger.info("Fleet: %s", name)
        given = settings.model_dump(include={"model", "revision"}) | limits | split
        stack_settings = StackSettings(
            **given, disagg="always", threads=1, http_port=0, grpc_port=0
        )
        async with running_stack(stack_settings) as stack:
            load = ServeSettings(url=str(stack.endpoints.http), vocab_size=256, rate=1, **limits)
            observations, _ = await run_load(load, arrivals, progress=False)
        good = [seen.prompt_tokens for seen in observations if seen.is_good(load)]
        halves = (good.count(arrival.prompt_tokens) for arrival in (_PROMPT, _REPLY))
        rows.append([name, *halves, f"{len(good) / (2 * settings.seconds):.2f}"])
    print(f"\n{settings.model}: {len(arrivals)} requests.\n")
    print(table(["Fleet", "Good long prompts", "Good long replies", "Goodput"], rows))
