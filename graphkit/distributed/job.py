"""Internal: the ranks of an MPI job, and the arrays that they exchange. Only this file knows MPI.

Every exchange follows a `meet`, at which the ranks compare what they are about to do. So ranks that
have gone different ways get an error, where MPI would hang or add up unrelated numbers.
"""

from __future__ import annotations

import atexit
import functools
import os
import signal
import sys
import time
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

#: What each rank brings to a meeting: a digest of its purpose, and up to two numbers.
_MEETING_WORDS = 3
#: A rank that has waited this long stops spinning.
_PATIENCE_SECONDS = 0.02


class _World(NamedTuple):
    mpi: Any
    ranks: Any
    rank: int
    hosts: list[str]


@functools.cache
def _world() -> _World:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError(
            "distributed training needs graphkit's mpi extra. In a clone, run pip install '.[mpi]'."
        ) from error
    ranks = MPI.COMM_WORLD.Dup()  # of our own, so that the user's messages cannot get in between
    if ranks.size > 1:
        _end_job_on_exceptions()
        atexit.register(_leave)
    return _World(MPI, ranks, ranks.rank, ranks.allgather(MPI.Get_processor_name()))


def is_started() -> bool:
    """Whether anything has used MPI yet."""
    return _world.cache_info().currsize > 0


def rank() -> int:
    """The number of this process, from 0."""
    return _world().rank


def size() -> int:
    """The number of processes."""
    return len(_world().hosts)


def hosts() -> list[str]:
    """The name of each rank's machine."""
    return _world().hosts


def meet(purpose: str, *numbers: float) -> np.ndarray:
    """Wait until all ranks come for the same purpose. Returns a row of `numbers` for each."""
    mpi, ranks, _, names = _world()
    if mpi.Is_finalized():
        raise RuntimeError(f"Communicator.finalize was called before {purpose}.")
    own, table = np.zeros(_MEETING_WORDS), np.empty((len(names), _MEETING_WORDS))
    own[: 1 + len(numbers)] = zlib.crc32(purpose.encode()), *numbers
    # MPI's own wait would keep the core from a rank that shares it, and be deaf to Ctrl-C.
    request, deadline = ranks.Iallgather(own, table), time.monotonic() + _PATIENCE_SECONDS
    while not request.Test():
        os.sched_yield() if time.monotonic() < deadline else time.sleep(0.001)
    if len(set(table[:, 0].tolist())) > 1:
        first = {text: number for number, text in reversed([*enumerate(ranks.allgather(purpose))])}
        places = [
            f"rank {first[text]} is at {text}" for text in sorted(first, key=first.__getitem__)
        ]
        raise RuntimeError(f"all ranks must take the same steps together, but {'; '.join(places)}.")
    return table[:, 1 : 1 + len(numbers)]


def described(arrays: Sequence[np.ndarray]) -> str:
    """The types of some arrays, for the purpose of a meeting."""
    return ", ".join([f"{array.dtype.kind}{8 * array.itemsize}{array.shape}" for array in arrays])


# ---- Exchanges. Arrays are contiguous, and those that can hold the result are overwritten by it.


def summed(array: np.ndarray) -> np.ndarray:
    """The sum of all ranks' arrays."""
    _world().ranks.Allreduce(_world().mpi.IN_PLACE, array)
    return array


def summed_on(root: int, array: np.ndarray) -> np.ndarray:
    """The sum on `root`, and zeros on the other ranks."""
    total = np.zeros_like(array)
    _world().ranks.Reduce(array, total if rank() == root else None, root=root)
    return total


def sent_from(root: int, array: np.ndarray) -> np.ndarray:
    """The array of `root`."""
    _world().ranks.Bcast([array, _world().mpi.BYTE], root)
    return array


def stacked(array: np.ndarray) -> np.ndarray:
    """All ranks' arrays, along a new first axis."""
    stack = np.empty((size(), *array.shape), array.dtype)
    _world().ranks.Allgather(array, stack)
    return stack


def own_row_summed(rows: np.ndarray) -> np.ndarray:
    """Of arrays with a row for each rank, the sum of the rows for this one."""
    total = np.empty(rows.shape[1:], rows.dtype)
    _world().ranks.Reduce_scatter_block(rows, total)
    return total


def own_rows(rows: np.ndarray) -> np.ndarray:
    """Of arrays with a row for each rank, all the rows for this one."""
    received = np.empty_like(rows)
    _world().ranks.Alltoall(rows, received)
    return received


def object_from(root: int, value: Any) -> Any:
    """The Python value of `root`."""
    return _world().ranks.bcast(value, root)


def all_objects(value: Any) -> list[Any]:
    """Every rank's Python value."""
    return _world().ranks.allgather(value)


# ---- Ending


def finalize() -> None:
    """End MPI, once all ranks are ready to."""
    if not _world().mpi.Is_finalized():
        meet("the end of its work")
        _world().mpi.Finalize()


def _leave() -> None:
    try:
        finalize()
    except RuntimeError as error:
        _end_job(str(error))


def _end_job(cause: str) -> None:
    """The others would wait for this rank for ever. mpiexec ends them if it dies of a signal."""
    print(f"graphkit is ending the job: {cause}", file=sys.stderr, flush=True)
    sys.stdout.flush()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


@functools.cache
def _end_job_on_exceptions() -> None:
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        report(kind, error, traceback)
        number = rank() if is_started() else os.environ.get("PMI_RANK")
        _end_job(f"rank {number} raised {error!r}")

    sys.excepthook = hook


# A rank that fails before it has used MPI would leave the others waiting for it to start.
if os.environ.get("PMI_SIZE", "1") != "1":
    _end_job_on_exceptions()
