"""Limits as the kernel shows them. tests/docker has those of a real container."""

from types import SimpleNamespace

import pytest

from splitserve.common.base import resources

V1 = "5:memory:/pods/a\n4:cpu,cpuacct:/pods/a\n1:name=systemd:/pods/a\n0::/pods/a\n"
V1_STAT = "rss 1\nshmem 1\ntotal_cache 500\ntotal_rss 200\ntotal_shmem 100\n"
V2_STAT = "anon 200\nfile 500\nshmem 100\n"
CASES = {
    "no cgroups": (None, {}, 64, 10_000),
    "v2 in a container": (
        "0::/\n",
        {"cpu.max": "250000 100000", "memory.max": "1000", "memory.stat": V2_STAT},
        2, 700,
    ),
    "v2 without limits": ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 64, 10_000),
    "v2 with the host's tree and a tighter parent": (
        "0::/pods/a\n",
        {
            "pods/a/cpu.max": "50000 100000", "pods/a/memory.max": "5000",
            "pods/cpu.max": "800000 100000", "pods/memory.max": "900", "pods/memory.stat": V2_STAT,
        },
        1, 600,
    ),
    "v1 in a container": (
        V1,
        {
            "cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000", "memory/memory.stat": V1_STAT,
        },
        3, 700,
    ),
    "v1 without limits": (
        V1,
        {
            "cpu/pods/a/cpu.cfs_quota_us": "-1", "cpu/pods/a/cpu.cfs_period_us": "100000",
            "memory/pods/a/memory.limit_in_bytes": "9223372036854771712",
        },
        64, 10_000,
    ),
}  # fmt: skip


@pytest.mark.parametrize(("membership", "files", "cores", "memory"), CASES.values(), ids=CASES)
def test_limits_are_read(monkeypatch, tmp_path, membership, files, cores, memory):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(128), raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=10_000))
    assert (resources.available_cores(), resources.free_memory()) == (cores, memory)
