"""Internal: ends a rank that waits in vain for the others to start MPI.

A launcher does not end a job when a rank exits before its first MPI call, for the job may not be
using MPI. Nor can a waiting rank look after itself: MPI's start blocks all its Python threads. So
this file runs as a process of its own, and imports nothing of graphkit in order to start at once.
"""

import os
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

#: The programs whose children are a machine's ranks: MPICH's, Open MPI 4's and Open MPI 5's.
_LAUNCHERS = {"hydra_pmi_proxy", "mpiexec", "mpirun", "orterun", "orted", "prterun", "prted"}
_PAUSE_SECONDS = 1


class _Process(NamedTuple):
    program: str
    parent: int


def watch(process: int, rank: int, local_ranks: int, seconds: int) -> None:
    """Kill `process` once a rank beside it has gone, or time is up. The launcher ends the rest."""
    deadline, short_counts = time.monotonic() + seconds, 0
    # One short count may be a launcher that has yet to start its last rank.
    while short_counts < 3 and time.monotonic() < deadline:
        time.sleep(_PAUSE_SECONDS)
        if os.getppid() != process:
            return
        running = _ranks_beside(process)
        short_counts = short_counts + 1 if running and running < local_ranks else 0
    if time.monotonic() < deadline:
        cause = "a rank on its machine has exited before its first use of MPI"
    else:
        cause = f"not all ranks have come within {seconds} s, the limit GRAPHKIT_START_SECONDS"
    print(f"graphkit is ending the job: rank {rank} waits to start, but {cause}.", file=sys.stderr)
    os.kill(process, signal.SIGKILL)


def _ranks_beside(process: int) -> int | None:
    """How many children a rank's launcher has, if it can be seen. A script may stand between."""
    processes = _live_processes()
    while process in processes:
        if processes[process].program in _LAUNCHERS:
            return sum(other.parent == process for other in processes.values())
        process = processes[process].parent
    return None


def _live_processes() -> dict[int, _Process]:
    processes = {}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            status = os.fsdecode((folder / "stat").read_bytes())
        except OSError:  # it has just ended
            continue
        name, _, fields = status.partition("(")[2].rpartition(")")
        state, parent, *_ = fields.split()
        if state != "Z":
            # Debian's programs have names such as mpiexec.openmpi.
            processes[int(folder.name)] = _Process(name.partition(".")[0], int(parent))
    return processes


if __name__ == "__main__":
    watch(*map(int, sys.argv[1:]))
