"""`splitserve bench decisions`: what a choice costs in a large fleet, beside tokenising.

The workers are simulated. The index, the event parser and the policy are the router's own.
"""

import random
import statistics
import time
from pydoc_data.topics import topics

import msgspec
import psutil

from splitserve.bench.settings import DecisionsSettings
from splitserve.common.cache.events import BlockStored, KVEventBatch
from splitserve.common.cache.namespace import CacheNamespace
from splitserve.common.checkpoint.files import Checkpoint
from splitserve.common.spec.retention import FULL
from splitserve.figures import spread, table
from splitserve.router.routing.dispatcher import Dispatcher, ReplicaState
from splitserve.router.routing.hashes import BlockHashes
from splitserve.router.routing.mirror import CacheMirror
from splitserve.router.routing.types import (
    GroupProfile,
    Lengths,
    Load,
    ReplicaProfile,
    RoutingRules,
    Speed,
)
from splitserve.router.text.tokenizer import Tokenizer

_BLOCK_SIZE = 16
_BLOCKS_PER_EVENT = 32
_FINGERPRINT = b"simulated"
_PROMPTS_IN_FLIGHT_PER_WORKER = 2


def measure_decisions(settings: DecisionsSettings) -> None:
    tokenizer = Tokenizer.load(Checkpoint.locate(settings.model, settings.revision))
    text = _text_of(tokenizer, settings.prompt_tokens)
    prompt = tokenizer.encode(text, add_special_tokens=False)
    fleet = _SimulatedFleet(settings.workers, max_length=2 * len(prompt))

    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    fleet.fill(settings.blocks)
    seconds, size = time.perf_counter() - started, psutil.Process().memory_info().rss - before
    indexed = len(fleet.dispatcher.index)
    fleet.keep_busy(prompt)

    rows = []
    hashes = BlockHashes(prompt, CacheNamespace(_FINGERPRINT)).reusable(_BLOCK_SIZE)
    for case in ("none", "each a different part", "each all of it"):
        for number, mirror in enumerate(fleet.mirrors if case != "none" else [], 1):
            share = 1 if case == "each all of it" else number / settings.workers
            _store(mirror, hashes[: int(share * len(hashes))])
        deciding, tokenising = [], []
        for _ in range(settings.rounds):
            started = time.perf_counter()
            tokenizer.encode(text, add_special_tokens=False)
            tokenised = time.perf_counter()
            fleet.decide(prompt)
            deciding.append(1000 * (time.perf_counter() - tokenised))
            tokenising.append(1000 * (tokenised - started))
        ratio = statistics.median(deciding) / statistics.median(tokenising)
        rows.append([case, spread(deciding, ".2f"), spread(tokenising, ".2f"), f"{ratio:.2f}"])

    print(
        f"{settings.workers} workers, {indexed} indexed blocks, a prompt of {len(prompt)} tokens. "
        f"Milliseconds: median (range) of {settings.rounds} rounds.\n"
    )
    print(table(["The workers have", "Deciding", "Tokenising", "Ratio"], rows))
    print(f"\nThe index takes {size / 1e6:.0f} MB, and was built from events in {seconds:.1f} s.")


def _text_of(tokenizer: Tokenizer, tokens: int) -> str:
    """The start of Python's language reference, as prose without its layout."""
    reference = " ".join(" ".join(topics.values()).split())
    ids = tokenizer.encode(reference, add_special_tokens=False)
    ids *= tokens // len(ids) + 1
    return b"".join(map(tokenizer.token_bytes, ids[:tokens])).decode(errors="ignore")


class _SimulatedFleet:
    def __init__(self, workers: int, max_length: int) -> None:
        self.dispatcher = Dispatcher(RoutingRules())
        self._random = random.Random(0)
        self._replicas = [self._join(number, max_length) for number in range(workers)]
        self.mirrors = [CacheMirror(replica.cache) for replica in self._replicas]
        for mirror in self.mirrors:
            mirror.restore(0, ())

    def fill(self, blocks: int) -> None:
        for number, start in enumerate(range(0, blocks, _BLOCKS_PER_EVENT)):
            count = min(_BLOCKS_PER_EVENT, blocks - start)
            hashes = [self._random.getrandbits(64) for _ in range(count)]
            _store(self.mirrors[number % len(self.mirrors)], hashes)

    def keep_busy(self, prompt: list[int]) -> None:
        """With requests that start as the prompt does, and whose reservations stay open."""
        for number in range(_PROMPTS_IN_FLIGHT_PER_WORKER * len(self._replicas)):
            other = prompt[: 2 * _BLOCK_SIZE] + [number] * 20 * _BLOCK_SIZE
            blocks = BlockHashes(other[: len(prompt)], CacheNamespace(_FINGERPRINT))
            self.dispatcher.dispatch(Lengths(blocks.prompt_length), blocks, self._replicas, now=0)

    def decide(self, prompt: list[int]) -> None:
        """All that routing does for a request: hashing, the look-up, the choice and the books."""
        blocks = BlockHashes(prompt, CacheNamespace(_FINGERPRINT))
        reservation = self.dispatcher.dispatch(Lengths(len(prompt)), blocks, self._replicas, now=0)
        assert reservation is not None
        reservation.close(now=0)

    def _join(self, number: int, max_length: int) -> ReplicaState:
        profile = ReplicaProfile(
            role="decode" if number % 2 else "prefill",
            block_size=_BLOCK_SIZE,
            max_length=max_length,
            max_requests=1024,
            groups=(GroupProfile(FULL, 23_040, 100 * max_length // _BLOCK_SIZE),),
        )
        replica = self.dispatcher.join(f"worker-{number}", profile)
        replica.speed = Speed(prompt_tokens=1000, read_bytes=1e9)
        replica.report(Load(*(self._random.randrange(most) for most in (32, 4000, max_length))))
        return replica


def _store(mirror: CacheMirror, hashes: list[int]) -> None:
    batch = KVEventBatch(0, [BlockStored(hashes, None, [], _BLOCK_SIZE)])
    mirror.receive(mirror.next_event, [msgspec.msgpack.encode(batch)])
