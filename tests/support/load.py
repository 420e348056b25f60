"""Steady requests whose every reply is compared with the single-process run's."""

import contextlib
import itertools
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

from splitserve.common.sampling.params import SamplingParams
from tests.support.engines import generate, make_engine, random_prompt
from tests.support.processes import patiently

_MOST_ROUNDS = 5000


class Workload:
    def __init__(self, folder, prompt_lengths, new_tokens):
        self.prompts = [random_prompt(seed, length) for seed, length in enumerate(prompt_lengths)]
        params = SamplingParams(new_tokens, temperature=0)
        sequences = generate(make_engine(folder), [(prompt, params) for prompt in self.prompts])
        self._expected = [sequence.tokens[sequence.prompt_length :] for sequence in sequences]

    def check(self, server, number):
        """Returns the reply. A new salt keeps the caches from sparing it the handoff."""
        expected, salt = self._expected[number], secrets.token_hex(8)
        reply = server.complete(self.prompts[number], max_tokens=len(expected), cache_salt=salt)
        assert reply["choices"][0]["token_ids"] == expected
        return reply


class Load:
    def __init__(self):
        self.routes = []
        self.clients = []
        self.pause = 0

    @contextlib.contextmanager
    def eased(self):
        """Leaves the CPU to workers that are starting."""
        self.pause = 2
        yield
        self.pause = 0

    def wait_for_replies_from(self, workers):
        """Replies that end from now on."""
        start, wanted = len(self.routes), set(workers)

        def all_served():
            for client in filter(lambda client: client.done(), self.clients):
                client.result()
            sides = itertools.product(self.routes[start:], ("prefill_worker", "decode_worker"))
            return wanted <= {route[side] for route, side in sides}

        patiently(all_served)


@contextlib.contextmanager
def under_load(server, workload):
    """A client for each prompt. The block fails if any of their requests did."""
    load, ended = Load(), threading.Event()

    def keep_asking(number):
        for _ in range(_MOST_ROUNDS):
            load.routes.append(workload.check(server, number)["splitserve"])
            if ended.wait(load.pause):
                return
        raise AssertionError("the load ended before the test did")

    with ThreadPoolExecutor(len(workload.prompts)) as pool:
        load.clients = [pool.submit(keep_asking, n) for n in range(len(workload.prompts))]
        try:
            yield load
        finally:
            ended.set()
        for client in load.clients:
            client.result()
