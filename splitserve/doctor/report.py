"""Prints findings as they come, and then the warnings."""

from collections.abc import AsyncIterator

from splitserve.common.base.errors import FatalError, RequestError
from splitserve.doctor.findings import Finding
from splitserve.doctor.fleet import examine_fleet
from splitserve.doctor.settings import DoctorSettings


async def report(settings: DoctorSettings) -> None:
    warnings, failures = [], []
    async for finding in examine_fleet(settings) if settings.url or settings.workers else _local():
        if isinstance(finding, RequestError):
            failures.append(str(finding))
        else:
            print(*finding.lines, sep="\n", flush=True)
            warnings += finding.warnings
    for warning in warnings:
        print(f"warning: {warning}", flush=True)
    if failures:
        more = f" ({len(failures) - 1} more are listed above.)" * (len(failures) > 1)
        for failure in failures[1:]:
            print(f"failed: {failure}", flush=True)
        raise FatalError(failures[0] + more)


async def _local() -> AsyncIterator[Finding]:
    from splitserve.doctor.local import examine_this_machine  # it loads torch

    yield examine_this_machine()
    yield Finding(["To measure transfers between running workers, give --url or --workers."], [])
