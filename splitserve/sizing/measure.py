"""`splitserve bench steps`: times a real prefill and decode worker, as a client sees them."""

import asyncio
import itertools
import logging
import statistics
from dataclasses import replace

import numpy as np

from splitserve.common.base.errors import FatalError, StartupError
from splitserve.common.config.settings import EngineSettings
from splitserve.common.rpc.channels import connect
from splitserve.common.wire.messages import limits_from_proto
from splitserve.load.latency import Observation
from splitserve.load.serve import run_load
from splitserve.load.settings import ServeSettings
from splitserve.load.traces import Arrival
from splitserve.protos.v1.worker_pb2 import DescribeRequest, DescribeResponse
from splitserve.protos.v1.worker_pb2_grpc import WorkerStub
from splitserve.router.fleet.reports import groups_of
from splitserve.sizing.profile import StepProfile
from splitserve.sizing.settings import StepsSettings
from splitserve.supervisor.settings import StackSettings
from splitserve.supervisor.stack import running_stack

logger = logging.getLogger(__name__)

_SHORT_PROMPT = 2
_REPLY = 32
_LONG_STREAMS = 4


async def measure_steps(settings: StepsSettings) -> None:
    if settings.json_file.is_dir() or not settings.json_file.parent.is_dir():
        raise StartupError("--json-file must name a file in a folder that exists.")
    given = settings.model_dump(include=set(EngineSettings.model_fields), exclude_defaults=True)
    async with running_stack(
        StackSettings(**given, disagg="always", http_port=0, grpc_port=0)
    ) as stack:
        prober = _Prober(settings, str(stack.endpoints.http), stack.worker_addresses[-1])
        times = await prober.measure()
        info = await prober.describe()
    profile = StepProfile.model_validate(
        settings.model_dump(include=set(StepProfile.model_fields))
        | times
        | {
            "version": 1,
            "flags": {k: v for k, v in given.items() if k not in ("model", "revision", "tp", "pp")},
            "on_gpus": info.numerics.startswith("triton-sm"),
            "max_batch_tokens": info.max_batch_tokens,
            "max_running": info.max_running,
            "blocks": info.blocks_total,
            "state_slots": info.state_slots_total,
            "max_length": limits_from_proto(info.model).max_length,
            "token_bytes": info.token_bytes,
            "state_bytes": info.state_bytes,
            "cache_groups": groups_of(info),
            "read_bytes_per_second": info.read_bytes_per_second,
        }
    )
    await asyncio.to_thread(settings.json_file.write_text, profile.model_dump_json(indent=1))
    print(f"Wrote {settings.json_file}. Give it to `splitserve size --profiles`.")


class _Prober:
    def __init__(self, settings: StepsSettings, url: str, decode_address: str) -> None:
        self._settings = settings
        self._client = ServeSettings(url=url, vocab_size=256)
        self._decode_address = decode_address
        self._seeds = itertools.count()

    async def describe(self) -> DescribeResponse:
        async with connect(self._decode_address) as channel:
            info: DescribeResponse = await WorkerStub(channel).Describe(
                DescribeRequest(), timeout=60
            )
        return info

    async def measure(self) -> dict[str, object]:
        """The cases take turns, because a machine's speed drifts."""
        settings, info = self._settings, await self.describe()
        limit = limits_from_proto(info.model).max_length
        longest = min(settings.prompt_tokens, limit - 4 * _REPLY)
        lengths = [_SHORT_PROMPT, longest // 8, longest // 2, longest]
        most = min(settings.streams, info.max_running)
        batches = sorted({min(1 << n, most) for n in range(most.bit_length() + 1)})
        crowd = min(_LONG_STREAMS, batches[-1])
        await self._run(Arrival(0, lengths[1], 2), 1, next(self._seeds))  # connects the workers
        rounds = []
        for number in range(settings.rounds):
            logger.info("Round %d of %d", number + 1, settings.rounds)
            steps = [await self._step(_SHORT_PROMPT, batch) for batch in [*batches, crowd]]
            firsts = [await self._first_token(length) for length in lengths]
            rounds.append([*steps, await self._step(longest, crowd), *firsts])
        *steps, short, long = np.median(rounds, axis=0)[: -len(lengths)].tolist()
        least, *firsts = np.median(rounds, axis=0)[-len(lengths) :].tolist()

        overhead, tokens = max(0, least - steps[0]), np.array(lengths[1:])
        per_token = np.maximum(np.array(firsts) - overhead, steps[0]) / tokens
        per_pair = max(0, np.polyfit(tokens / 2, per_token, 1, w=tokens**0.5)[0])
        rest = np.average(per_token - per_pair * tokens / 2, weights=tokens)
        return {
            "decode_steps": list(zip(batches, steps, strict=True)),
            "per_context_token": max(0, long - short) / (crowd * longest),
            "per_prompt_token": max(rest, per_token.min() / 2),
            "per_prompt_pair": per_pair,
            # Each is about one call between two processes.
            "per_request": overhead / 2,
            "per_handoff": overhead / 2,
        }

    async def _first_token(self, length: int) -> float:
        [seen] = await self._run(Arrival(0, length, 1), 1, next(self._seeds))
        return seen.times[0] - seen.due

    async def _step(self, context: int, batch: int) -> float:
        """The prompts are cached first, so that all the replies run at once."""
        arrival, seed = Arrival(0, context, 1), next(self._seeds)
        if context > _SHORT_PROMPT:
            await self._run(arrival, batch, seed)
        everyone = await self._run(replace(arrival, output_tokens=_REPLY), batch, seed)
        return statistics.median(
            (seen.times[-1] - seen.times[len(seen.times) // 4]) / (_REPLY - 1 - _REPLY // 4)
            for seen in everyone
        )

    async def _run(self, arrival: Arrival, count: int, seed: int) -> list[Observation]:
        client = self._client.model_copy(update={"streams": count, "seed": seed})
        observations, _ = await run_load(client, [arrival] * count, progress=False)
        for seen in observations:
            if seen.error:
                raise FatalError(f"a request failed: {seen.error}")
        return observations
