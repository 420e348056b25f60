"""`splitserve bench images`: how soon a picture is answered, and what it costs other streams."""

import asyncio
import itertools
import statistics
import time
from functools import partial
from typing import Any

import aiohttp
import numpy as np
from PIL import Image

from splitserve.bench.peers import contenders
from splitserve.bench.peers.race import Track, Turn
from splitserve.bench.peers.settings import ImagesSettings
from splitserve.client.images import image_part
from splitserve.common.base.errors import FatalError
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.spec.registry import read_spec
from splitserve.figures import spread, table

_SEEDS = itertools.count()


async def measure_images(settings: ImagesSettings) -> None:
    checkpoint = await asyncio.to_thread(Checkpoint.locate, settings.model, settings.revision)
    track = Track(read_spec(checkpoint.read_json("config.json")).vocab_size)
    rows = [*await _race(settings, track), *await _disturb(settings, track)]
    print(f"\n{table(['Measure', 'splitserve', 'Against', 'Its figure', 'Ratio'], rows)}")


async def _race(settings: ImagesSettings, track: Track) -> list[list[str]]:
    ours, peers = contenders.aggregated(settings), contenders.peers(settings.peer, ())
    peers += [contenders.transformers(settings)] * (not settings.no_transformers)
    seconds: dict[contenders.Contender, list[float]] = {one: [] for one in (ours, *peers)}
    # A llama.cpp that takes images takes no token ids.
    async with track.running(list(seconds), partial(_ask, None, "Hello.")):
        for _ in range(settings.rounds):
            picture = _picture(settings)
            ask = partial(_first_token, picture, "What is in this picture?")
            for contender, taken in (await track.round(list(seconds), ask)).items():
                seconds[contender].append(taken)
        [[computed, encoded]] = (await track.round([ours], partial(_ask_again, picture))).values()
    rows = [
        [
            "First token, s",
            spread(seconds[ours], ".2f"),
            peer.name,
            spread(seconds[peer], ".2f"),
            spread([b / a for a, b in zip(seconds[ours], seconds[peer], strict=True)], ".2f"),
        ]
        for peer in peers
    ]
    again = f"{computed} tokens computed, {encoded} images encoded"
    return [*rows, ["A second question", again, "", "", ""]]


async def _disturb(settings: ImagesSettings, track: Track) -> list[list[str]]:
    fleet = contenders.disaggregated(settings, encode=1)
    gaps: dict[bool, list[float]] = {False: [], True: []}
    async with track.running([fleet]):
        for _, with_images in itertools.product(range(settings.rounds), gaps):
            measured = await track.round([fleet], partial(_p99_gap, settings, with_images))
            gaps[with_images].append(1000 * measured[fleet])
    ratios = [busy / calm for calm, busy in zip(*gaps.values(), strict=True)]
    busy, calm = (spread(gaps[kind], ".1f") for kind in (True, False))
    return [["p99 gap while images arrive, ms", busy, "none arrive", calm, spread(ratios, ".2f")]]


async def _p99_gap(settings: ImagesSettings, with_images: bool, turn: Turn) -> float:
    """The streams last for as long as two images take, if those come."""
    shape = settings.model_dump(include={"streams", "prompt_tokens", "output_tokens"})
    asks = (_first_token(_picture(settings), "What?", turn) for _ in range(2 * with_images))
    images, gaps = asyncio.gather(*asks), list[float]()
    while not (gaps and images.done()):
        observations, _ = await turn.send(requests=settings.streams, **shape)
        gaps += [b - a for seen in observations for a, b in itertools.pairwise(seen.times)]
    await images
    return statistics.quantiles(gaps, n=100, method="inclusive")[-1]


def _picture(settings: ImagesSettings) -> dict[str, Any]:
    """One that no server has seen."""
    noise = np.random.default_rng(next(_SEEDS)).integers(0, 256, (48, 64, 3), np.uint8)
    return image_part(Image.fromarray(noise).resize((settings.width, settings.height)))


async def _ask(picture: dict[str, Any] | None, question: str, turn: Turn) -> Any:
    content = [*filter(None, [picture]), {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    async with aiohttp.request("POST", f"{turn.url}/v1/chat/completions", json=body) as reply:
        if not reply.ok:
            raise FatalError(f"a server refused an image: {await reply.text():.300}")
        return await reply.json()


async def _first_token(picture: dict[str, Any], question: str, turn: Turn) -> float:
    began = time.perf_counter()
    await _ask(picture, question, turn)
    return time.perf_counter() - began


async def _ask_again(picture: dict[str, Any], turn: Turn) -> tuple[int, int]:
    async def encoded() -> int:
        async with aiohttp.request("GET", f"{turn.url}/v1/workers") as reply:
            return sum(worker["encoded_images"] for worker in await reply.json())

    before, reply = await encoded(), await _ask(picture, "Which colour stands out?", turn)
    return reply["splitserve"]["computed_prompt_tokens"], await encoded() - before
