"""The simulator, on workers whose times can be worked out by hand."""

import json
import re
from itertools import pairwise

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.common.base.errors import FatalError, StartupError
from splitserve.common.spec.retention import FULL, sliding_window
from splitserve.load.traces import Arrival
from splitserve.load.workload import plan_load
from splitserve.router.routing.types import GroupProfile, RoutingRules
from splitserve.sizing.profile import StepProfile
from splitserve.sizing.search import simulate, size_fleet
from splitserve.sizing.settings import SizeSettings
from splitserve.sizing.simulator import FleetPlan, RolePlan, Simulator
from tests.support.kubernetes import CHART, helm
from tests.support.processes import run_command
from tests.support.programs import REPOSITORY

# A prompt's token takes 1 ms, and a step 10 ms and 1 ms more for each further request.
PROFILE = StepProfile(
    version=1, model="m", flags={"max_batch_tokens": 500}, tp=1, pp=1, on_gpus=False,
    block_size=16, blocks=1000, state_slots=0, max_length=4000, max_batch_tokens=500,
    max_running=64, max_queue=1000, token_bytes=1000, state_bytes=0,
    decode_steps=[(1, 0.010), (11, 0.020)], per_context_token=0, per_prompt_token=0.001,
    per_prompt_pair=0, per_request=0.002, per_handoff=0.003, read_bytes_per_second=1e8,
)  # fmt: skip


def fleet(prefill, decode, profile=PROFILE):
    return FleetPlan(RolePlan(profile, prefill), RolePlan(profile, decode))


def times(of, *arrivals):
    return [seen.times for seen in Simulator(of, RoutingRules(disagg="always")).run(list(arrivals))]


def test_one_request_takes_its_chunks_its_handoff_and_its_steps():
    request = Arrival(1, 800, 3)
    assert times(fleet(0, 1), request)[0] == pytest.approx([1.802, 1.812, 1.822])
    # The last chunk's 300 tokens are read in 3 ms, after the first token.
    assert times(fleet(1, 1), request)[0] == pytest.approx([1.805, 1.818, 1.828])


def test_a_saved_windowed_profile_hands_off_only_its_window(tmp_path):
    groups = GroupProfile(FULL, 0, 1000), GroupProfile(sliding_window(11), 1000, 1000)
    saved = PROFILE.model_copy(update={"cache_groups": groups}).model_dump_json()
    (path := tmp_path / "windowed.json").write_text(saved)
    [seen] = times(fleet(1, 1, StepProfile.read(path)), Arrival(1, 800, 3))
    assert seen == pytest.approx([1.805, 1.8151, 1.8251])  # 10 tokens are read in 0.1 ms
    path.write_text(saved.replace("sliding_window", "unheard"))
    with pytest.raises(StartupError, match="cache_groups"):
        StepProfile.read(path)


def test_a_prompt_interrupts_a_stream_only_on_the_same_worker():
    def longest_gap(of):
        stream, _ = times(of, Arrival(0, 10, 100), Arrival(0.2, 1000, 1))
        return max(after - before for before, after in pairwise(stream))

    assert longest_gap(fleet(0, 1)) == pytest.approx(0.499)
    assert longest_gap(fleet(1, 1)) < 0.011


WINDOWED = GroupProfile(FULL, 0, 1000), GroupProfile(sliding_window(600), 1000, 1000)


@pytest.mark.parametrize("groups", [(), WINDOWED], ids=["dense", "windowed"])
def test_a_shared_prefix_goes_to_the_worker_that_has_it(groups):
    profile = PROFILE.model_copy(update={"cache_groups": groups})
    arrivals = [Arrival(10 * n, 1100, 1, (n % 3, 7)) for n in range(6)]
    firsts = [seen[0] % 10 for seen in times(fleet(0, 4, profile), *arrivals)]
    assert firsts == pytest.approx([1.102] * 3 + [0.078] * 3)


@settings(max_examples=60)
@given(
    st.lists(
        st.builds(
            Arrival,
            st.floats(0, 2),
            st.integers(1, 900),
            st.integers(1, 60),
            st.sampled_from([(), (1,), (1, 2)]),
        ),
        max_size=12,
    ),
    st.integers(0, 2),
    st.sampled_from([0, 4]),
    st.sampled_from(["auto", "always"]),
)
def test_every_request_ends_whole_or_as_a_failure(arrivals, prefill, slots, disagg):
    small = {"blocks": 50, "max_length": 800, "max_running": 3, "max_queue": 2}
    profile = PROFILE.model_copy(update=small | {"state_slots": slots, "state_bytes": slots})
    observations = Simulator(fleet(prefill, 2, profile), RoutingRules(disagg=disagg)).run(arrivals)
    for arrival, seen in zip(arrivals, observations, strict=True):
        assert seen.output_tokens == (0 if seen.error else arrival.output_tokens)
        assert seen.error or arrival.prompt_tokens + arrival.output_tokens <= 800


@pytest.fixture
def load(tmp_path):
    (tmp_path / "p.json").write_text(PROFILE.model_dump_json(), "utf-8-sig")
    usual = {"rate": 4, "requests": 80, "prompt_tokens": 600, "output_tokens": 30}
    return lambda **limits: SizeSettings(profiles=str(tmp_path / "p.json"), **usual | limits)


def recommended(capsys):
    printed = capsys.readouterr().out
    return yaml.safe_load(printed.partition("As Helm values:")[2]), "Aggregated serving" in printed


def test_the_recommended_fleet_meets_the_limits_and_no_smaller_one_does(load, capsys):
    size_fleet(wanted := load(first_token_limit=2, gap_limit=0.05))
    values, says_aggregated = recommended(capsys)
    prefill, decode = values["prefill"]["replicas"], values["decode"]["replicas"]
    assert (prefill > 1, says_aggregated) == (True, False)
    sizes = [
        (prefill, decode),
        *((n, prefill + decode - 1 - n) for n in range(prefill + decode - 1)),
    ]
    good = [simulate(wanted, plan_load(wanted), fleet(*size)).good >= 72 for size in sizes]
    assert good == [True] + [False] * (len(sizes) - 1)
    assert values["router"]["flags"] == {"router-policy": "kv", "disagg": "auto", "gap-limit": 0.05}


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({"gap_limit": 0.05}, {"--disagg=always", "--gap-limit=0.05"}),
        ({"rate": 0.2}, set()),  # which needs no prefill worker
    ],
)
def test_the_chart_gives_the_router_the_rules_that_were_simulated(load, capsys, options, flags):
    size_fleet(load(first_token_limit=2, router_policy="round-robin", disagg="always", **options))
    values, _ = recommended(capsys)
    manifests = helm("template", "llm", CHART, values=values)
    given = re.findall(r"--(?:router-policy|disagg|gap-limit)=[\w.-]+", manifests)
    assert set(given) == {"--router-policy=round-robin", *flags}


def test_it_says_when_aggregated_serving_does_better_or_nothing_will_do(load, capsys):
    size_fleet(load(first_token_limit=2, rate=0.2))
    values, says_aggregated = recommended(capsys)
    assert (values["prefill"], values["decode"]["replicas"]) == ({"replicas": 0}, 1)
    assert says_aggregated
    with pytest.raises(FatalError, match="no fleet of up to 4"):
        size_fleet(load(first_token_limit=0.5, max_workers=4))
    with pytest.raises(FatalError, match="80 of the 80 requests exceed the 4000 tokens"):
        size_fleet(load(first_token_limit=9, prompt_tokens=4000))


def test_a_measured_profile_can_be_simulated(tiny, tmp_path):
    def run(*arguments):
        result = run_command(*arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    path = tmp_path / "tiny.json"
    run(
        "bench", "steps", tiny, f"--json-file={path}", "--rounds=1", "--streams=3", "--block-size=8"
    )
    profile = StepProfile.read(path)
    assert [batch for batch, _ in profile.decode_steps] == [1, 2, 3]
    assert (profile.max_length, profile.token_bytes, profile.flags["block_size"]) == (1024, 576, 8)
    assert profile.cache_groups == ((FULL, 576, profile.blocks),)
    printed = run(
        "size", f"--profiles={path}", "--rate=5", "--requests=9", "--prefill=1", "--decode=1"
    )
    assert "9 requests in" in printed
    assert "of which 0 failed" in printed


def test_a_profile_saved_by_the_first_release_opens_whole(capsys):
    path = REPOSITORY / "tests/splitserve/saved/step-profile-v1.json"
    assert StepProfile.read(path).model_dump(mode="json", exclude_unset=True) == json.loads(
        path.read_text()
    )
    size_fleet(SizeSettings(profiles=str(path), rate=5, requests=9, prefill=1, decode=1))
    assert "of which 0 failed" in capsys.readouterr().out
