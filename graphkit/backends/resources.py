"""The cores and the memory that this process may use, which a container may limit.

On Linux, a container or a batch scheduler puts the process in control groups. Those form trees of
folders, and the limits of a group hold for all groups below it. Version 1 has a tree for each
controller, such as `cpu` or `memory`, and version 2 has one for all.
"""

import math
import os
from pathlib import Path

from graphkit import system


def memory_bytes(root: Path = Path("/")) -> int:
    """The most memory that the process can get. `root` holds `proc` and `sys`."""
    limits = [system.physical_memory()]
    for group in _groups(root, "memory"):
        limit = _text(group / "memory.max") or _text(group / "memory.limit_in_bytes")
        if limit.isdecimal():
            limits.append(int(limit))
    return min(limits)


def core_share(root: Path = Path("/")) -> int:
    """How many threads the process can keep busy. A job's ranks share their machine's cores."""
    cores = _cores_for_all_ranks(root)
    return max(1, min(system.allowed_cores(), cores // ranks_on_this_machine()))


def ranks_on_this_machine() -> int:
    """How many processes MPICH's or Open MPI's launcher started here, or else 1."""
    ranks = os.environ.get("MPI_LOCALNRANKS") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    return int(ranks or 1)


def rank_on_this_machine() -> int:
    """This one's number among those, or among the tasks that Slurm's srun started here."""
    names = "MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "SLURM_LOCALID"
    return int(next(filter(None, map(os.environ.get, names)), 0))


def _cores_for_all_ranks(root: Path) -> int:
    limits = [os.cpu_count() or 1]
    for group in _groups(root, "cpu"):
        quota, _, period = _text(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _text(group / "cpu.cfs_quota_us"), _text(group / "cpu.cfs_period_us")
        if quota.isdecimal():  # no limit is "max" or -1
            limits.append(math.ceil(int(quota) / int(period)))
    for group in _groups(root, "cpuset"):
        listed = _text(group / "cpuset.cpus.effective") or _text(group / "cpuset.effective_cpus")
        if listed:  # such as 0-3,8
            spans = [span.split("-") for span in listed.split(",")]
            limits.append(sum(int(span[-1]) - int(span[0]) + 1 for span in spans))
    return min(limits)


def _groups(root: Path, controller: str) -> list[Path]:
    """The folders of the process's groups for a controller, and of the groups above them."""
    if not system.HAS_CONTROL_GROUPS:
        return []
    folders = []
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:
            group = Path(name)
            for top, mount_point in _mounts(root, controller if controllers else None):
                # A container sees only its own part of the tree, from `top` down.
                visible = [x for x in (group, *group.parents) if x.is_relative_to(top)]
                folders += [mount_point / x.relative_to(top) for x in visible]
    return folders


def _mounts(root: Path, controller: str | None) -> list[tuple[str, Path]]:
    """Which groups of a version 1 controller, or else of version 2, are mounted where."""
    mounts = []
    for line in _text(root / "proc/self/mountinfo").splitlines():
        place, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if (
            kind == "cgroup" and controller in options.split(",")
            if controller
            else kind == "cgroup2"
        ):
            top, mount_point = place.split(" ")[3:5]
            mounts.append((top, root / mount_point.lstrip("/")))
    return mounts


def _text(file: Path) -> str:
    """What a file of the kernel says, or nothing if this system does not show it."""
    try:
        return os.fsdecode(file.read_bytes()).strip()
    except OSError:
        return ""
