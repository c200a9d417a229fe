"""The pool of worker threads. They start on first use, and again in a forked child."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable

import numpy as np

from graphkit import system
from graphkit.backends.allocation import aligned_empty
from graphkit.backends.cpu.codegen import cache
from graphkit.backends.cpu.codegen.code import SCRATCH_BYTES
from graphkit.backends.cpu.runtime import driver
from graphkit.backends.resources import core_share
from graphkit.ir import INT64

_MAX_THREADS = 1024

_pool = aligned_empty((driver.POOL_WORDS,), INT64)
_pool[:] = 0
#: The numbers of the workers that are alive, and the lock for changing them.
_workers: set[int] = set()
_staffing = threading.RLock()

#: The address of the words that the driver and the workers share.
POOL_ADDRESS: int = _pool.ctypes.data
#: That of a pool that is always taken, so that a driver works alone.
_no_pool = np.ones(driver.POOL_WORDS, INT64)
NO_POOL_ADDRESS: int = _no_pool.ctypes.data
#: The count that the program has asked for, if it has.
requested: int | None = None


def thread_count() -> int:
    """How many threads run kernels, counting the caller's."""
    return requested or _default_count()


def request(count: int) -> None:
    """Change the count. Workers beyond it end before they take another chunk."""
    global requested
    if not 1 <= count <= _MAX_THREADS:
        raise ValueError(f"the number of threads must be from 1 to {_MAX_THREADS}, not {count}.")
    with _staffing:
        requested = _pool[driver.THREADS] = count


@functools.cache
def _default_count() -> int:
    setting = os.environ.get("GRAPHKIT_NUM_THREADS")
    if not setting:
        return min(core_share(), _MAX_THREADS)
    if not (setting.isdecimal() and 1 <= int(setting) <= _MAX_THREADS):
        raise ValueError(f"GRAPHKIT_NUM_THREADS must be from 1 to {_MAX_THREADS}, not {setting!r}.")
    return int(setting)


def ensure_started() -> None:
    """Start the workers that this process lacks."""
    if _workers.issuperset(range(1, thread_count())):
        return
    (address,) = cache.addresses([driver.Worker()])
    serve = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4)(address)
    with _staffing:
        if not _pool[driver.WAKING_END]:
            _pool[driver.SLEEPING_END], _pool[driver.WAKING_END] = system.new_alarm()
        _pool[driver.THREADS] = count = thread_count()
        for number in set(range(1, count)) - _workers:
            name, arguments = f"graphkit-{number}", (serve, _pool, number)
            threading.Thread(target=_work, args=arguments, name=name, daemon=True).start()
            _workers.add(number)


def _work(serve: Callable[..., int], pool: np.ndarray, number: int) -> None:
    # The thread's frame keeps both arrays alive, even while the interpreter shuts down.
    scratch = aligned_empty((SCRATCH_BYTES,), np.dtype(np.uint8))
    serve(pool.ctypes.data, scratch.ctypes.data, number)
    with _staffing:
        _workers.discard(number)


def _forget_workers() -> None:
    global _staffing
    if _pool[driver.WAKING_END]:
        os.close(int(_pool[driver.SLEEPING_END]))
        os.close(int(_pool[driver.WAKING_END]))
    _pool[:] = 0
    _workers.clear()
    _staffing = threading.RLock()


system.at_fork(after_in_child=_forget_workers)
