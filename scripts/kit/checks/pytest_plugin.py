"""Picks a device's shard of the tests, and keeps a journal of those that have begun and ended."""

import json
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from kit import results

pytest.register_assert_rewrite("tests.support")  # so that a failure shows its values


def pytest_addoption(parser: pytest.Parser) -> None:
    for name in ("device", "shard", "journal"):
        parser.addoption(f"--kit-{name}")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    if config.option.kit_device == "cuda":
        chosen = [item for item in items if item.get_closest_marker("gpu")]
    else:  # a rehearsal takes each test's first case, on what stands in for the GPU
        firsts: dict[object, pytest.Function] = {}
        for item in items:
            if "device" in item.fixturenames and not item.get_closest_marker("gpu"):
                firsts.setdefault(item.function, item)
        chosen = list(firsts.values())
    shard, shards = map(int, config.option.kit_shard.split("/"))
    begun = dict(results.read_lines(Path(config.option.kit_journal)))
    items[:] = [item for item in chosen[shard::shards] if item.nodeid not in begun]


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if report.failed:
        print(report.longreprtext, file=sys.__stdout__)


def pytest_runtest_protocol(item: pytest.Item) -> None:
    _note(item, "began")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    result = yield
    if result.when == "call" or not result.passed:
        _note(item, result.outcome)
    if result.failed:
        results.report(item.nodeid, call.excinfo.exconly()[:300] if call.excinfo else "failed")
        # Now, as the check's deadline may come before pytest's summary.
        print(f"\n{result.longreprtext}\n{result.capstdout}{result.capstderr}", file=sys.__stdout__)
        if _gpu_has_faulted():
            item.session.shouldstop = "the GPU has faulted"
    return result


def _note(item: pytest.Item, outcome: str) -> None:
    with Path(item.config.option.kit_journal).open("a") as journal:
        journal.write(json.dumps([item.nodeid, outcome]) + "\n")


def _gpu_has_faulted() -> bool:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            return True
    return False
