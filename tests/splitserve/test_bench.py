import re
import subprocess

import pytest

from tests.support.processes import COMMAND


def test_the_peer_benchmark_reports_both_workloads_and_the_idle_load(tiny):
    flags = ["--rounds=1", "--streams=3", "--prompt-tokens=20", "--output-tokens=8"]
    result = subprocess.run(
        [*COMMAND, "bench", "peers", tiny, *flags], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    rows = re.findall(
        r"^\| (\d+) \| (\d+) .*?\| (\d+) .*\| ([\d.]+) \(", result.stdout, re.MULTILINE
    )
    assert [streams for streams, *_ in rows] == ["1", "3"]
    for _, ours, theirs, ratio in rows:
        assert float(ratio) == pytest.approx(int(ours) / int(theirs), rel=0.1)
    assert re.search(r"idle stack .* uses [\d.]+% of a core", result.stdout)
