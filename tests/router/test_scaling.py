"""The counts that a load needs, on workers whose times can be worked out by hand."""

import random
from itertools import pairwise

import pytest

from splitserve.load.traces import Arrival
from splitserve.router.routing.scaling import Goals, Need, Report, Scaler
from splitserve.router.routing.types import Speed
from splitserve.sizing.autoscaling import simulate_autoscaling
from splitserve.sizing.settings import SizeSettings
from tests.splitserve.test_sizing import fleet

IDLE = Report(0, "decode", Speed(1000), 100, 10**6, *[0] * 8)


def after(goals, report_at, seconds=120):
    scaler = Scaler(goals)
    for second in range(seconds + 1):
        scaler.observe(second, [report_at(second)])
    return scaler


def test_bursts_need_more_prefill_workers_the_tighter_the_limit():
    def steady(second):
        return IDLE._replace(prompt_seconds=2.7 * second)

    def bursty(second):
        return IDLE._replace(prompt_seconds=27 * (second // 10))

    # A fifth more for a minute must be done in that minute and the 2 s that a prompt may wait.
    assert after(Goals(5), steady).need(120).prompts == pytest.approx(2.7 * 72 / 62, rel=0.02)
    # A burst of 27 s must be down to what 40% of the limit clears, a second after it began.
    needs = [after(Goals(limit), bursty).need(120).prompts for limit in (5, 100)]
    assert needs == pytest.approx([9, 2.7 / 0.95], rel=0.02)


@pytest.mark.parametrize(
    ("gap", "changes", "batch"),
    [(0.02 / 0.85, {}, 10), (None, {}, 90), (None, {"pool_tokens": 50}, 45), (1e-3, {}, 2.5)],
)
def test_decode_workers_are_as_many_as_give_the_same_tokens_in_batches_that_fit(
    gap, changes, batch
):
    def busy(second):
        """Steps of 40 requests take 50 ms: 10 ms, and 1 ms for each."""
        load = {"running": 40, "generating": 40, "active_tokens": 40}
        return IDLE._replace(steps=20 * second, step_seconds=second, **load | changes)

    each = batch / (0.010 + 0.001 * batch)
    assert after(Goals(gap=gap), busy).need(120).replies == pytest.approx(800 / each, rel=0.02)


@pytest.mark.parametrize("workers", [4, 8, 16])
def test_the_decode_count_follows_measured_steps_and_not_the_size_of_the_fleet(workers):
    """A request adds 0.1 ms to a step of 10 ms, which is a tenth of what the cost model says."""
    scaler = Scaler(Goals(gap=0.015 / 0.85))
    for second in range(200):
        reports = []
        for number in range(workers):
            tokens = 8000 / workers * (0.5 + number % 2)  # a second
            batch = 0.010 * tokens / (1 - 0.0001 * tokens)
            load = {"running": batch, "generating": batch, "step_seconds": second}
            reports.append(IDLE._replace(id=number, steps=second * tokens / batch, **load))
        scaler.observe(second, reports)
    assert scaler.need(120).replies == pytest.approx(8000 / (50 / 0.015), rel=0.02)


def test_a_queue_adds_workers_only_if_it_would_break_the_limit():
    def queued(second):
        return IDLE._replace(prompt_seconds=10 * second, queued_tokens=120_000)

    needs = [after(Goals(limit), queued).need(120).prompts for limit in (5, 100)]
    assert needs == pytest.approx([(1.2 * 600 + 120) / 62, 10 / 0.95], rel=0.02)


def test_a_rise_counts_in_full_after_half_a_minute():
    def rising(second):
        return IDLE._replace(prompt_seconds=5 * second + 5 * max(0, second - 90))

    assert after(Goals(5), rising).need(120).prompts == pytest.approx(1.2 * 600 / 62, rel=0.02)


def test_a_new_router_shrinks_no_fleet_and_a_restarted_worker_is_no_load():
    scaler = after(
        Goals(1), lambda second: IDLE._replace(id=second > 3, prompt_seconds=99 * (second < 4)), 9
    )
    assert scaler.need(120) == (0, 0)
    advice = [scaler.advise(second, 5, 4, is_split=True) for second in (10, 100, 1000)]
    assert advice == [(5, 4), (5, 4), (1, 1)]


@pytest.mark.parametrize(
    ("need", "counts", "moved", "gains"),
    [
        (Need(30, 1), (8, 8), 1, True),
        (Need(30, 1), (8, 8), -1, False),
        (Need(30, 1), (2, 1), 1, False),
        (Need(0.9, 0.1), (1, 2), 1, False),
        (Need(2.7, 3), (2, 4), 2, False),
        (Need(2.7, 3), (4, 2), -2, False),
        (Need(0.1, 2), (2, 1), -1, True),
    ],
)
def test_a_role_is_switched_only_for_a_clear_gain(monkeypatch, need, counts, moved, gains):
    monkeypatch.setattr(scaler := Scaler(Goals(1)), "need", lambda _: need)
    assert scaler.would_gain(100, *counts, moved) == gains
    scaler.note_switch(95)
    assert not scaler.would_gain(100, *counts, moved)


def test_a_simulated_fleet_follows_a_rise_and_a_fall_without_flapping():
    rng, arrivals, time = random.Random(0), [], 0
    while (time := time + rng.expovariate(4 if 300 < time < 600 else 0.5)) < 1500:
        arrivals.append(Arrival(time, 1000, 4))
    settings = SizeSettings(
        profiles=["x"], rate=1, first_token_limit=6, start_up=10, disagg="always"
    )
    scaled = simulate_autoscaling(settings, arrivals, fleet(1, 1))
    counts = [prefills for prefills, _ in scaled.counts]
    changes = [after - before for before, after in pairwise(counts) if after != before]
    assert (5 <= max(counts) <= 8, counts[-1] <= 2) == (True, True)
    assert sum(one * other < 0 for one, other in pairwise(changes)) <= 3
    assert scaled.summary.good > 0.9 * len(arrivals)
