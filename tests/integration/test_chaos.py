"""Workers and routers are killed, and files corrupted, under load, and no client can tell."""

import contextlib
import os
import random
import re
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import psutil
import pytest

from splitserve.common.disk.folder import Folder
from tests.support.engines import random_prompt
from tests.support.owners import NIXL_OVER_TCP
from tests.support.processes import another_router, eventually, up
from tests.support.streams import Stream, all_ready, control, describe

FLAGS = (
    "--prefill 2 --decode 2 --disagg always --kv-cache-gb 0.05 --max-batch-tokens 48 --threads 1"
)
SIGNALS = [signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM]
OPTIONS = [
    {},
    {"temperature": 1.0, "logprobs": 1, "allowed_token_ids": [67, 68, 69], "bad_words": ["ab"]},
    {"temperature": 0.9, "n": 3, "top_p": 0.9},
    {"temperature": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "logprobs": 0},
    {"temperature": 1.0, "n": 2, "stop": ["k", "zq"], "min_tokens": 20},
    {"temperature": 1.0, "guided_regex": "([a-f]{3}-[0-9]{2} ){25}", "ignore_eos": False},
    {"temperature": 2.0, "logit_bias": {5: 100, 7: 100, 9: 100}, "presence_penalty": 0.3},
    {"echo": True, "logprobs": 0},
]
# For a fault in each role: how many requests, and the range of their replies' lengths.
FULL_LOAD = dict.fromkeys(("decode", "prefill", "router", "disk"), (16, 120, 200))
LIGHT_LOAD = dict.fromkeys(("decode", "router"), (len(OPTIONS), 70, 100))
LIGHT_LOAD |= dict.fromkeys(("prefill", "disk"), (16, 20, 24))
BROKEN_TRANSFER = re.compile("as the handoff from .* failed after [1-9]")


def bodies(number, salt, load):
    rng, (count, *lengths) = random.Random(number), load
    return [
        {
            "prompt": random_prompt(f"{number} {n}", rng.randint(1, 400)),
            "max_tokens": rng.randint(*lengths),
            "seed": n,
            "cache_salt": salt,
            **OPTIONS[n % len(OPTIONS)],
        }
        for n in range(count)
    ]


def state_of(server, worker):
    return next(w["state"] for w in server.workers() if w["address"] == worker["address"])


def suffer(server, number, role, signal_number, rng, load):
    """Returns the outputs, and whether the fault interrupted a stream or a transfer."""
    victim = rng.choice(all_ready(server, role))
    eventually(lambda: any(w["state"] == "ready" for w in server.workers("decode")))
    logged, steps = len(server.process.output), describe(victim["address"]).steps
    streams = [Stream(server, **body) for body in bodies(number, "chaos", load)]
    left = bodies(-1 - number, "left", load)[:2]
    leavers = [Stream(server, rng.randint(1, 30), **body) for body in left]
    wanted = rng.randint(2, len(streams) // 2)

    def is_busy():
        info = describe(victim["address"])
        if role == "prefill":
            return info.leases > 1 and info.steps > steps + wanted
        return info.running and sum(s.chunks > 3 for s in streams) >= wanted

    eventually(lambda: is_busy() or not any(stream.is_alive() for stream in streams))
    os.kill(pid := victim["pids"][0], signal_number)
    if signal_number == signal.SIGSTOP:
        eventually(lambda: state_of(server, victim) == "dead")
        os.kill(pid, signal.SIGCONT)
    outputs = [stream.output() for stream in streams]
    for stream in leavers:
        stream.output()
    if role == "prefill":
        has_moved = any(stream.route["migrations"] for stream in streams)
        return outputs, has_moved or bool(BROKEN_TRANSFER.search(server.process.output, logged))
    return outputs, any(s.route["failovers"] or s.route["migrations"] for s in streams)


def lose_router(server, number, model, rng, load):
    with another_router(server, model, "--disagg=always") as doomed:
        streams = [Stream(doomed, spare=server, **body) for body in bodies(number, "chaos", load)]
        wanted = rng.randint(2, len(streams) // 2)
        eventually(lambda: sum(stream.chunks > 3 for stream in streams) >= wanted)
        doomed.process.popen.kill()
        outputs = [stream.output() for stream in streams]
    return outputs, any(stream.has_resumed for stream in streams)


def corrupt_disk(server, number, folder, rng, load):
    """The prompts come a second time, when only the disk has them."""

    def outputs():
        streams = [Stream(server, **body) for body in bodies(number, "chaos", load)]
        return [stream.output() for stream in streams]

    def total(count):
        return sum(worker["disk"][count] for worker in server.workers())

    workers, earlier = all_ready(server), set(folder.iterdir())
    outputs()
    server.wait_until_nothing_is_held()
    eventually(lambda: len(set(folder.iterdir()) - earlier) >= 4)
    for worker in workers:
        control(server, worker, "suspend")
        control(server, worker, "resume")
    for path in rng.sample(files := sorted(set(folder.iterdir()) - earlier), len(files) // 2):
        with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
            file.seek(rng.randrange(path.stat().st_size))
            file.write(rng.randbytes(64))
    failures, read = total("failures"), total("read_tokens")
    return outputs(), total("failures") > failures and total("read_tokens") > read


def on(role, count, signals=SIGNALS):
    return [(role, signals[n % len(signals)]) for n in range(count)]


SHORT = on("decode", 3) + on("prefill", 1) + on("router", 1) + on("disk", 1)
LONG = on("decode", 23) + on("prefill", 7, SIGNALS[:2]) + on("prefill", 2, SIGNALS[2:])
LONG += on("router", 6) + on("disk", 4)
SHORT_HITS = {"decode": 2, "prefill": 1, "router": 1, "disk": 1}
LONG_HITS = {"decode": 20, "prefill": 5, "router": 5, "disk": 3}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("family", "proposer", "env", "faults", "least"),
    [
        ("nemotron_h", "draft", {}, SHORT, SHORT_HITS),
        pytest.param("llama", None, NIXL_OVER_TCP, LONG, LONG_HITS, marks=pytest.mark.slow),
        pytest.param("nemotron_h", None, {}, LONG, LONG_HITS, marks=pytest.mark.slow),
        pytest.param("qwen3_5_text", None, {}, LONG, LONG_HITS, marks=pytest.mark.slow),
        pytest.param("gemma4_text", None, {}, LONG, LONG_HITS, marks=pytest.mark.slow),
    ],
    ids=["short", "dense", "hybrid", "delta-net", "windowed"],
)
def test_no_fault_shows_in_the_output(models, family, proposer, env, faults, least):
    rng, flags = random.Random(family), [*FLAGS.split(), "--peer-timeout=3"]
    loads = LIGHT_LOAD if faults is SHORT else FULL_LOAD
    if proposer:
        flags += [f"--speculate={models.flag(proposer, family)}", "--speculate-always"]
        flags += ["--speculate-tokens=2"]
    with (
        tempfile.TemporaryDirectory() as disk,
        up(model := models.target(family), *flags, f"--disk-cache={disk}", env=env) as server,
    ):
        all_ready(server)
        hits, outputs = dict.fromkeys(loads, 0), []
        # A signal can come just too late, or between two transfers.
        extra = ((r, signal.SIGKILL) for r in [*least] * 8 if hits[r] < least[r])
        for number, (role, signal_number) in enumerate(
            chain(rng.sample(faults, len(faults)), extra)
        ):
            if role == "router":
                output, hit = lose_router(server, number, model, rng, loads[role])
            elif role == "disk":
                output, hit = corrupt_disk(
                    server, number, Folder(Path(disk)).path, rng, loads[role]
                )
            else:
                output, hit = suffer(server, number, role, signal_number, rng, loads[role])
            outputs.append((output, loads[role]))
            hits[role] += hit

        all_ready(server)
        for number, (output, load) in enumerate(outputs):
            calm = [Stream(server, **body) for body in bodies(number, "calm", load)]
            assert output == [stream.output() for stream in calm]
        all_ready(server)
        server.wait_until_nothing_is_held()
        assert "Traceback" not in server.process.output
    print(f"{len(outputs)} faults, {sum(len(o) for o, _ in outputs)} requests, hits: {hits}")
    assert all(hits[role] >= count for role, count in least.items())


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_memory_and_open_files_stay_level_through_requests_and_restarts(tiny):
    flags = "--prefill 2 --decode 2 --disagg always --kv-cache-gb 0.003 --threads 1"
    with up(tiny, *flags.split()) as server, ThreadPoolExecutor(8) as clients:

        def serve(numbers):
            def one(n):
                server.complete(random_prompt(n, 1 + n % 90), max_tokens=6, n=1 + (n % 7 == 0))

            return clients.map(one, numbers)

        def levels():
            """When every pair has met, and nothing is kept about the dead any more."""
            all_ready(server)
            list(serve(range(-100, 0)))
            server.wait_until_nothing_is_held()
            return [(p.memory_info().rss, p.num_fds()) for p in survivors]

        workers = all_ready(server)
        doomed = [0, 2]
        spared = {workers[n]["pids"][0] for n in doomed}
        supervisor = psutil.Process(server.process.popen.pid)
        survivors = [supervisor, *(p for p in server.process.descendants() if p.pid not in spared)]
        list(serve(range(1000)))
        before = levels()
        for round_number in range(10):
            workers, first = all_ready(server), 1000 + 900 * round_number
            replies = serve(range(first, first + 900))
            for n in doomed:
                for _ in range(200):
                    next(replies)
                os.kill(workers[n]["pids"][0], SIGNALS[round_number % 2 * 2])
            list(replies)
        after = levels()
    print("memory and open files:", before, after, sep="\n")
    for early, late in zip(before, after, strict=True):
        assert late[0] <= 1.1 * early[0]
        assert late[1] <= 1.1 * early[1]
