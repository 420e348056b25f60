"""`splitserve size`: the smallest fleets that serve a load within its limits."""

import itertools
import json
from bisect import bisect_left
from collections.abc import Callable
from functools import cache, partial

from tqdm import tqdm

from splitserve.common.base.errors import FatalError, StartupError
from splitserve.figures import table
from splitserve.load.latency import Observation, Summary
from splitserve.load.report import describe
from splitserve.load.traces import Arrival
from splitserve.load.workload import plan_load
from splitserve.router.routing.types import RoutingRules
from splitserve.sizing.autoscaling import simulate_autoscaling
from splitserve.sizing.profile import StepProfile
from splitserve.sizing.settings import SizeSettings
from splitserve.sizing.simulator import FleetPlan, RolePlan, Simulator

_COLUMNS = ["Prefill", "Decode", "Ranks", "Good", "First token p90, ms", "Gap p99, ms"]


class _TooManyMissesError(Exception):
    pass


def size_fleet(settings: SizeSettings) -> None:
    profiles, arrivals = list(map(StepProfile.read, settings.profiles)), plan_load(settings)
    if len(models := {profile.model for profile in profiles}) > 1:
        raise StartupError(f"--profiles are of {' and '.join(sorted(models))}. Give one model's.")
    if settings.prefill is not None and settings.decode is not None:
        fleet = FleetPlan(
            RolePlan(profiles[0], settings.prefill), RolePlan(profiles[-1], settings.decode)
        )
        print(describe(simulate(settings, arrivals, fleet), settings))
        return _compare_with_autoscaling(settings, arrivals, fleet)
    _check_that_requests_fit(settings, arrivals, profiles)
    # Aggregated fleets come first, so that they win a tie: they have fewer parts.
    found = [_smallest(settings, arrivals, None, decode) for decode in profiles]
    found += [
        _smallest(settings, arrivals, *pair) for pair in itertools.product(profiles, repeat=2)
    ]
    if not (ranked := sorted(filter(None, found), key=lambda pair: pair[0].ranks)):
        raise FatalError(
            f"no fleet of up to {settings.max_workers} workers of each role meets the limits. "
            "Relax them, profile a faster layout, or raise --max-workers."
        )
    print(table(_COLUMNS, itertools.starmap(_row, ranked)))
    best, _ = ranked[0]
    if not best.prefill.count:
        print("\nAggregated serving does best here: separate prefill workers would save no rank.")
    print(f"\nAs Helm values:\n\n{helm_values(best, settings.rules)}")
    return _compare_with_autoscaling(settings, arrivals, best)


def _compare_with_autoscaling(
    settings: SizeSettings, arrivals: list[Arrival], fleet: FleetPlan
) -> None:
    if settings.start_up is None:
        return
    scaled, seconds = simulate_autoscaling(settings, arrivals, fleet), int(arrivals[-1].time)
    ends = (sorted({min(counts), max(counts)}) for counts in zip(*scaled.counts, strict=True))
    prefills, decodes = (" to ".join(map(str, pair)) for pair in ends)
    changes = sum(before != after for before, after in itertools.pairwise(scaled.counts))
    print(
        f"\nAutoscaled from that fleet: {scaled.summary.good / scaled.summary.requests:.1%} good, "
        f"on {scaled.rank_seconds / 3600:.2f} rank-hours in place of "
        f"{fleet.ranks * seconds / 3600:.2f}.\nIt had {prefills} prefill and {decodes} decode "
        f"workers, and changed {'once' if changes == 1 else f'{changes} times'}."
    )


def simulate(
    settings: SizeSettings,
    arrivals: list[Arrival],
    fleet: FleetPlan,
    most_misses: float | None = None,
) -> Summary:
    simulator, misses = Simulator(fleet, settings.rules), 0
    name = f"{fleet.prefill.count} + {fleet.decode.count} workers"
    with tqdm(total=len(arrivals), desc=name, unit=" requests", leave=False, disable=None) as bar:

        def note(seen: Observation) -> None:
            nonlocal misses
            bar.update()
            misses += not seen.is_good(settings)
            if most_misses is not None and misses > most_misses:
                raise _TooManyMissesError

        simulator.on_end = note
        observations = simulator.run(arrivals)
    return Summary.of(observations, simulator.now or 1, settings)


def helm_values(fleet: FleetPlan, rules: RoutingRules) -> str:
    """With the router's flags, as the fleet meets the limits only if it routes as simulated."""
    disagg = rules.disagg if fleet.prefill.count else None
    routing = {"router-policy": rules.policy, "disagg": disagg, "gap-limit": rules.gap_limit}
    lines = [f"model: {json.dumps(fleet.decode.profile.model)}", "router:"]
    lines.append(f"  flags: {json.dumps({k: v for k, v in routing.items() if v})}")
    for role, pool in [("prefill", fleet.prefill), ("decode", fleet.decode)]:
        profile, values = pool.profile, dict[str, object](replicas=pool.count)
        if pool.count:
            values |= {"tp": profile.tp, "pp": profile.pp, "gpus": profile.ranks * profile.on_gpus}
            flags = profile.flags.items()
            values["flags"] = {k.replace("_", "-"): v for k, v in flags if k != "device"}
        lines += [f"{role}:", *(f"  {key}: {json.dumps(value)}" for key, value in values.items())]
    return "\n".join(lines)


def _check_that_requests_fit(
    settings: SizeSettings, arrivals: list[Arrival], profiles: list[StepProfile]
) -> None:
    longest = max(profile.max_length for profile in profiles)
    too_long = sum(a.prompt_tokens + a.output_tokens > longest for a in arrivals)
    if too_long > _most_misses(settings, arrivals):
        raise StartupError(
            f"{too_long} of the {len(arrivals)} requests exceed the {longest} tokens that a worker "
            "takes. Profile it with a longer context, or lower --good-share."
        )


def _most_misses(settings: SizeSettings, arrivals: list[Arrival]) -> float:
    return round(len(arrivals) * (1 - settings.good_share), 6)


def _smallest(
    settings: SizeSettings,
    arrivals: list[Arrival],
    prefill: StepProfile | None,
    decode: StepProfile,
) -> tuple[FleetPlan, Summary] | None:
    """Doubles both roles until that is enough, and then takes back from each what it can."""

    @cache
    def attempt(prefills: int, decodes: int) -> tuple[FleetPlan, Summary] | None:
        fleet = FleetPlan(RolePlan(prefill or decode, prefills), RolePlan(decode, decodes))
        try:
            return fleet, simulate(settings, arrivals, fleet, _most_misses(settings, arrivals))
        except _TooManyMissesError:
            return None

    most = settings.max_workers
    sizes = (min(1 << power, most) for power in range(most.bit_length() + 1))
    if (enough := next((n for n in sizes if attempt(n * bool(prefill), n)), None)) is None:
        return None
    if prefill is None:
        return attempt(0, _fewest(enough, partial(attempt, 0)))
    # Either role can make up for the other to a degree, so each gets to shrink first.
    decodes = _fewest(enough, partial(attempt, enough))
    prefills = _fewest(enough, lambda count: attempt(count, enough))
    results = [
        attempt(_fewest(enough, lambda count: attempt(count, decodes)), decodes),
        attempt(prefills, _fewest(enough, partial(attempt, prefills))),
    ]
    return min(filter(None, results), key=lambda result: result[0].ranks)


def _fewest(enough: int, suffices: Callable[[int], object]) -> int:
    return 1 + bisect_left(range(1, enough), True, key=lambda count: bool(suffices(count)))


def _row(fleet: FleetPlan, summary: Summary) -> list[object]:
    def pool(of: RolePlan) -> str:
        return f"{of.count} x TP {of.profile.tp}, PP {of.profile.pp}" if of.count else "none"

    first, gap = summary.latencies["first_token"], summary.latencies.get("gap", {"p99": 0})
    figures = f"{1000 * first['p90']:.0f}", f"{1000 * gap['p99']:.1f}"
    good = f"{summary.good / summary.requests:.1%}"
    return [pool(fleet.prefill), pool(fleet.decode), fleet.ranks, good, *figures]
