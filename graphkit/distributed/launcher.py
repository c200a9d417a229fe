"""Internal: what the program that started the ranks, such as `mpiexec`, says about the job."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from graphkit import system
from graphkit.backends.resources import ranks_on_this_machine

#: The variables for the job's size and the rank, from Open MPI, MPICH and Slurm's srun.
_VARIABLES = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK",
    "PMI_SIZE": "PMI_RANK",
    "SLURM_STEP_NUM_TASKS": "SLURM_PROCID",
}
_START_SECONDS = 600


def size_and_rank() -> tuple[int, int]:
    """How many ranks were started and which this is, known before MPI is."""
    for size, rank in _VARIABLES.items():
        if size in os.environ and rank in os.environ:
            return int(os.environ[size]), int(os.environ[rank])
    return 1, 0


def choose_library() -> None:
    """Have mpi4py load the launcher's kind of MPI. Left alone, it takes the extra's MPICH."""
    if "OMPI_COMM_WORLD_SIZE" not in os.environ:
        return
    # A cluster may have several. Version 5 names its own, and else the one on the path comes first.
    folders = []
    if named := os.environ.get("OMPI_LIBDIR_LOC"):
        folders = [Path(named)]
    elif program := shutil.which("ompi_info"):
        folders = [Path(program).resolve().parents[1] / x for x in ("lib", "lib64")]
    places = [*[str(x / system.OPEN_MPI_LIBRARY) for x in folders], system.OPEN_MPI_LIBRARY]
    os.environ.setdefault("MPI4PY_LIBMPI", os.pathsep.join(places))


@contextmanager
def watching_the_start() -> Iterator[None]:
    """Within it, this process is ended if it waits for a rank that will not come."""
    size, rank = size_and_rank()
    if size == 1 or not system.NOTICES_PARENTS_END:  # the watchdog could kill a stranger
        yield
        return
    seconds = os.environ.get("GRAPHKIT_START_SECONDS") or str(_START_SECONDS)
    if not (seconds.isdecimal() and int(seconds)):
        raise ValueError(f"GRAPHKIT_START_SECONDS must be a whole number from 1, not {seconds!r}.")
    script = Path(__file__).with_name("watchdog.py")
    arguments = map(str, [os.getpid(), rank, ranks_on_this_machine(), seconds])
    with subprocess.Popen([sys.executable, "-I", "-S", script, *arguments]) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()
