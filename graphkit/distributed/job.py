"""Internal: the ranks of an MPI job, and the arrays that they exchange. Only this file knows MPI.

Every exchange follows a `meet`, at which the ranks compare what they are about to do. So ranks that
have gone different ways get an error, where MPI would hang or add up unrelated numbers.
"""

import atexit
import functools
import os
import signal
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import system
from graphkit.distributed import launcher
from graphkit.ir import is_bfloat16

#: What each rank brings to a meeting: a digest of its purpose, and up to three numbers.
_MEETING_WORDS = 4
#: A rank that has waited this long stops spinning.
_PATIENCE_SECONDS = 0.02
#: Before MPI 4, as in Open MPI, counts are 32-bit. So a larger array travels in pieces.
_MAX_MESSAGE_BYTES = 2**30


class _World(NamedTuple):
    mpi: Any
    ranks: Any
    rank: int
    hosts: list[str]
    #: The same ranks, for Python values of any size.
    pickling: Any


@functools.cache
def _world() -> _World:
    with launcher.watching_the_start():
        try:
            from mpi4py import MPI
            from mpi4py.util import pkl5
        except ImportError as error:
            raise ImportError(
                "distributed training needs graphkit's mpi extra. In a clone, run "
                "pip install '.[mpi]'."
            ) from error
        ranks = MPI.COMM_WORLD.Dup()  # so that the user's messages cannot get in between
    if ranks.size == 1 and (started := launcher.size_and_rank()[0]) > 1:
        raise RuntimeError(
            f"{started} ranks were started, but {MPI.get_vendor()[0]} cannot work with their "
            "launcher, so each would train alone. Start them with that MPI's mpiexec, or set "
            "MPI4PY_LIBMPI to the path of the launcher's libmpi."
        )
    if ranks.size > 1:
        _end_job_on_exceptions()
        atexit.register(_leave)
    names = ranks.allgather(MPI.Get_processor_name())
    return _World(MPI, ranks, ranks.rank, names, pkl5.Intracomm(ranks))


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
    mpi, ranks = _world().mpi, _world().ranks
    if mpi.Is_finalized():
        raise RuntimeError(f"Communicator.finalize was called before {purpose}.")
    own, table = np.zeros(_MEETING_WORDS), np.empty((size(), _MEETING_WORDS))
    own[: 1 + len(numbers)] = zlib.crc32(purpose.encode()), *numbers
    # MPI's own wait would keep the core from a rank that shares it, and be deaf to Ctrl-C.
    request, deadline = ranks.Iallgather(own, table), time.monotonic() + _PATIENCE_SECONDS
    while not request.Test():
        system.yield_core() if time.monotonic() < deadline else time.sleep(0.001)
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
    for piece in _pieces(array):
        _world().ranks.Allreduce(_world().mpi.IN_PLACE, piece)
    return array


def summed_on(root: int, array: np.ndarray) -> np.ndarray:
    """The sum on `root`, and zeros on the other ranks."""
    total = np.zeros(array.shape, array.dtype)
    for piece, result in zip(_pieces(array), _pieces(total), strict=True):
        _world().ranks.Reduce(piece, result if rank() == root else None, root=root)
    return total


def sent_from(root: int, array: np.ndarray) -> np.ndarray:
    """The array of `root`."""
    for piece in _pieces(array):
        _world().ranks.Bcast([piece, _world().mpi.BYTE], root)
    return array


def stacked(array: np.ndarray) -> np.ndarray:
    """All ranks' arrays, along a new first axis."""
    return _by_columns(_world().ranks.Allgather, array[None], size())


def own_row_summed(rows: np.ndarray) -> np.ndarray:
    """Of arrays with a row for each rank, the sum of the rows for this one."""
    return _by_columns(_world().ranks.Reduce_scatter_block, rows, 1)[0, ...]


def own_rows(rows: np.ndarray) -> np.ndarray:
    """Of arrays with a row for each rank, all the rows for this one."""
    return _by_columns(_world().ranks.Alltoall, rows, size())


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    """Views of an array that each fit in a message."""
    array = array.view(np.uint16) if is_bfloat16(array.dtype) else array  # it is sent, never summed
    flat, length = np.frombuffer(array.data, array.dtype), _MAX_MESSAGE_BYTES // array.itemsize
    return [flat[start : start + length] for start in range(0, flat.size, length)]


def _by_columns(
    exchange: Callable[[np.ndarray, np.ndarray], None], rows: np.ndarray, row_count: int
) -> np.ndarray:
    """The `row_count` rows that an exchange makes of `rows`, as many columns at a time as fit."""
    sent = rows.reshape(len(rows), -1)
    received = np.empty((row_count, sent.shape[1]), rows.dtype)
    width = _MAX_MESSAGE_BYTES // (rows.itemsize * size())
    if sent.shape[1] <= width:
        exchange(sent, received)
    else:
        for start in range(0, sent.shape[1], width):
            columns = np.s_[:, start : start + width]
            piece = np.empty(received[columns].shape, rows.dtype)
            exchange(np.ascontiguousarray(sent[columns]), piece)
            received[columns] = piece
    return received.reshape(row_count, *rows.shape[1:])


def object_from(root: int, value: Any) -> Any:
    """The Python value of `root`."""
    return _world().pickling.bcast(value, root)


def all_objects(value: Any) -> list[Any]:
    """Every rank's Python value."""
    return _world().pickling.allgather(value)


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
        number = rank() if is_started() else launcher.size_and_rank()[1]
        _end_job(f"rank {number} raised {error!r}")

    sys.excepthook = hook


# Now, since a script may import mpi4py itself before it first asks for a rank.
launcher.choose_library()
# A rank that fails before it has used MPI would leave the others waiting for it to start.
if os.environ.get("PMI_SIZE", "1") != "1":
    _end_job_on_exceptions()
