"""The cores and memory of a container, from mock files of Linux's control groups."""

import os
import sys

import pytest

from graphkit.backends.resources import core_share, memory_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has control groups")

CORES, MEMORY, GIB = 16, 2**36, 2**30
DISK = "30 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"


def version2(group, files):
    return {
        "proc/self/cgroup": f"0::{group}",
        "proc/self/mountinfo": DISK + "31 30 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 none rw",
    } | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}


def version1(top, group, files):
    trees = ["cpu,cpuacct", "cpuset", "memory"]
    mounts = [f"31 30 0:26 {top} /sys/fs/cgroup/{x} ro - cgroup cgroup rw,{x}\n" for x in trees]
    return {
        "proc/self/cgroup": "".join(f"3:{x}:{group}\n" for x in trees) + "1:name=systemd:/\n0::/",
        "proc/self/mountinfo": DISK + "".join(mounts),
    } | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}


def limits1(folder, quota, memory):
    return {
        f"cpu,cpuacct/{folder}cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}cpu.cfs_period_us": 100_000,
        f"memory/{folder}memory.limit_in_bytes": memory,
    }


def limits2(folder, quota, memory):
    return {f"{folder}cpu.max": f"{quota} 100000", f"{folder}memory.max": memory}


NONE1, NONE2 = (-1, 2**63 - 4096), ("max", "max")
SYSTEMS = {
    "no control groups": ({}, CORES, MEMORY),
    "2, no limits": (version2("/a", limits2("a/", *NONE2)), CORES, MEMORY),
    "2, a container": (version2("/", limits2("", 250_000, GIB)), 3, GIB),
    "2, part of a core": (version2("/", limits2("", 10_000, "max")), 1, MEMORY),
    "2, more than the machine": (version2("/", limits2("", 10**7, 2**50)), CORES, MEMORY),
    "2, the least of the groups above": (
        version2(
            "/a/b:c/d",
            limits2("a/", 200_000, 4 * GIB)
            | limits2("a/b:c/", 400_000, GIB)
            | limits2("a/b:c/d/", *NONE2)
            | limits2("other/", 100_000, 1),
        ),
        2,
        GIB,
    ),
    "2, chosen cores": (version2("/", {"cpuset.cpus.effective": "0-3,8,10-11"}), 7, MEMORY),
    "1, no limits": (version1("/", "/", limits1("", *NONE1)), CORES, MEMORY),
    "1, a container": (version1("/docker/7", "/docker/7", limits1("", 200_000, GIB)), 2, GIB),
    "1, a scheduler's job": (
        version1("/", "/job/step", limits1("job/", 400_000, GIB) | limits1("job/step/", *NONE1)),
        4,
        GIB,
    ),
    "1, another's group": (version1("/docker/7", "/", limits1("", 200_000, GIB)), CORES, MEMORY),
    "1, chosen cores": (version1("/", "/", {"cpuset/cpuset.effective_cpus": "4-5"}), 2, MEMORY),
}


@pytest.fixture
def system(tmp_path, monkeypatch):
    def make(files, allowed=CORES):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": MEMORY, "SC_PAGE_SIZE": 1}.get)
        monkeypatch.setattr(os, "cpu_count", lambda: CORES)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed), raising=False)
        return tmp_path

    return make


@pytest.mark.parametrize("name", SYSTEMS)
def test_limits(system, name):
    files, cores, memory = SYSTEMS[name]
    root = system(files)
    assert (core_share(root), memory_bytes(root)) == (cores, memory)


@pytest.mark.parametrize("name", ["MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"])
@pytest.mark.parametrize(
    ("quota", "allowed", "ranks", "threads"),
    [("max", 16, 3, 5), ("max", 16, 17, 1), ("max", 4, 2, 4), (600_000, 16, 2, 3)],
)
def test_ranks_share_the_cores(system, monkeypatch, name, quota, allowed, ranks, threads):
    monkeypatch.setenv(name, str(ranks))
    assert core_share(system(version2("/", limits2("", quota, "max")), allowed)) == threads
