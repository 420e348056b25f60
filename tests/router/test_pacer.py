"""The pacer, by a clock that only its streams and its rests advance."""

import heapq
import itertools
from collections import deque
from types import SimpleNamespace

import pytest

from splitserve.router.fleet import pacer

STEP = 0.025


class Scene:
    """Each step gives every stream a token, and a message takes `cost` seconds."""

    def __init__(self, monkeypatch, streams, cost):
        self.now = self.busy = self.longest_wait = self.longest_turn = 0
        self.messages, self._cost, self._streams = 0, cost, streams
        self._soon, self._timers, self._order = deque(), [], itertools.count()
        self._since = {}
        clock = SimpleNamespace(monotonic=lambda: self.now, thread_time=lambda: self.busy)
        loop = SimpleNamespace(call_soon=self._soon.append, call_later=self._call_later)
        monkeypatch.setattr(pacer, "time", clock)
        monkeypatch.setattr(pacer, "asyncio", SimpleNamespace(get_running_loop=lambda: loop))
        self._pacer = pacer.Pacer()

    def run(self, steps):
        for step in range(steps):
            self._call_later(step * STEP, self._step)
        while self._soon or self._timers:
            self.now = self.now if self._soon else max(self.now, self._timers[0][0])
            while self._timers and self._timers[0][0] <= self.now:
                self._soon.append(heapq.heappop(self._timers)[2])
            began = self.now
            for _ in range(len(self._soon)):
                self._soon.popleft()()
            self.longest_turn = max(self.longest_turn, self.now - began)
        assert not self._since

    def _call_later(self, seconds, callback):
        heapq.heappush(self._timers, (self.now + seconds, next(self._order), callback))

    def _step(self):
        idle = [stream for stream in range(self._streams) if stream not in self._since]
        self._since |= dict.fromkeys(idle, self.now)
        self._pacer.schedule(lambda s=s: self._soon.append(lambda: self._send(s)) for s in idle)

    def _send(self, stream):
        self.longest_wait = max(self.longest_wait, self.now - self._since.pop(stream))
        self.now += self._cost
        self.busy += self._cost
        self.messages += 1


def test_a_load_that_fits_its_share_never_rests(monkeypatch):
    (scene := Scene(monkeypatch, 140, 1e-4)).run(100)
    assert (scene.messages, scene.longest_wait) == (14_000, pytest.approx(139e-4))


def test_a_heavy_load_keeps_to_its_share_in_short_turns(monkeypatch):
    (scene := Scene(monkeypatch, 1000, 1e-4)).run(100)
    assert scene.busy / scene.now == pytest.approx(0.6, abs=0.03)
    assert scene.longest_turn < 0.002


def test_streams_that_have_waited_long_take_all_the_time(monkeypatch):
    (scene := Scene(monkeypatch, 1000, 3e-4)).run(100)
    assert scene.busy / scene.now > 0.97
