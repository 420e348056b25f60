import json

import pytest

from splitserve.common.base.errors import StartupError
from splitserve.common.runner.phases import ProfileCapture, check_writable, phase_of
from splitserve.common.runner.recorder import StepRecorder
from splitserve.common.sampling.params import SamplingParams
from splitserve.common.scheduler.step import StepSize
from tests.support.engines import make_engine, sequence_of


def test_the_phases_have_their_bands():
    assert [phase_of(prefill, 100 - prefill) for prefill in (100, 99, 90, 89)] == [
        "prefill_only", "prefill_heavy", "prefill_heavy", None,
    ]  # fmt: skip
    assert [phase_of(prefill, 100 - prefill) for prefill in (61, 60, 40, 39)] == [
        None, "balanced", "balanced", None,
    ]  # fmt: skip
    assert [phase_of(prefill, 100 - prefill) for prefill in (21, 20, 1, 0)] == [
        None, "decode_heavy", "decode_heavy", "decode_only",
    ]  # fmt: skip
    assert phase_of(0, 0) is None


def profile_a_request(engine, folder):
    capture, recorder = ProfileCapture(folder, 2), StepRecorder(engine.runner.device)
    engine.add(sequence := sequence_of([5] * 9, SamplingParams(5, temperature=0)))
    while (step := engine.scheduler.next_step()).chunks:
        with recorder.step(StepSize(), capture.pick(step)):
            engine.scheduler.commit(step, engine.launch(step)())
    return sequence


@pytest.mark.parametrize(("kernels", "prefix"), [("native", "native::"), ("torch", "aten::")])
def test_a_profile_names_the_kernels_and_the_batch(tiny, tmp_path, kernels, prefix):
    profile_a_request(make_engine(tiny, kernels=kernels), tmp_path)
    batches = json.loads((tmp_path / "decode_only/rank0/batches.json").read_text())
    assert [batch["sequences"] for batch in batches] == [
        [{"is_prefill": False, "tokens": 1, "context": context, "drafts": 0}] for context in (9, 10)
    ]
    assert {name[: len(prefix)] for name in batches[0]["kernels_ms"]} == {prefix}


def test_a_folder_that_cannot_be_written_costs_the_profile_and_not_the_request(
    tiny, tmp_path, caplog
):
    (file := tmp_path / "file").touch()
    assert profile_a_request(make_engine(tiny), file).generated == 5
    assert "A prefill_only step is missing" in caplog.text
    with pytest.raises(StartupError, match="Change --profile-dir"):
        check_writable(file / "profiles")
