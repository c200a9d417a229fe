"""The pool of worker threads. They start on first use, and again in a forked child."""

from __future__ import annotations

import ctypes
import functools
import os
import threading

import numpy as np

from graphkit.backends.cpu import cache, driver
from graphkit.backends.cpu.code import SCRATCH_BYTES
from graphkit.backends.interface import aligned_empty
from graphkit.ir import INT64

_MAX_THREADS = 1024

_pool = aligned_empty((driver.POOL_WORDS,), INT64)
_pool[:] = 0
_starting = threading.Lock()

#: The address of the words that the driver and the workers share.
POOL_ADDRESS: int = _pool.ctypes.data


@functools.cache
def thread_count() -> int:
    """How many threads run kernels, counting the caller's."""
    setting = os.environ.get("GRAPHKIT_NUM_THREADS")
    if not setting:
        affinity = getattr(os, "sched_getaffinity", None)
        cores = os.cpu_count() or 1
        # The ranks that mpiexec starts on one machine share its cores.
        ranks = os.environ.get("MPI_LOCALNRANKS") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
        return max(1, min(len(affinity(0)) if affinity else cores, cores // int(ranks or 1)))
    if not (setting.isdecimal() and 1 <= int(setting) <= _MAX_THREADS):
        raise ValueError(f"GRAPHKIT_NUM_THREADS must be from 1 to {_MAX_THREADS}, not {setting!r}.")
    return int(setting)


def ensure_started() -> None:
    """Start the workers, unless this process has them."""
    if not _starting.acquire(blocking=False):  # it is never released, so this runs once
        return
    (address,) = cache.addresses([driver.Worker()])
    serve = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)(address)
    _pool[driver.READ_END], _pool[driver.WRITE_END] = os.pipe()

    def work(pool: np.ndarray) -> None:
        # The thread's frame keeps both arrays alive, even while the interpreter shuts down.
        scratch = aligned_empty((SCRATCH_BYTES,), np.dtype(np.uint8))
        serve(pool.ctypes.data, scratch.ctypes.data)

    for number in range(1, thread_count()):
        threading.Thread(target=work, args=[_pool], name=f"graphkit-{number}", daemon=True).start()


def _forget_workers() -> None:
    global _starting
    if _pool[driver.WRITE_END]:
        os.close(int(_pool[driver.READ_END]))
        os.close(int(_pool[driver.WRITE_END]))
    _pool[:] = 0
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_forget_workers)
