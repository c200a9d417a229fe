"""Keeping numba whole. Stopped halfway, by Ctrl-C or in a forked child, it never works again."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from graphkit import system

#: A fork waits for whoever holds it, since the child could never release that thread's locks.
lock = threading.RLock()
system.at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@contextmanager
def undisturbed() -> Iterator[None]:
    """For importing numba, and for compiling. Forks and Ctrl-C wait until the block has ended."""
    with lock, holding_ctrl_c():
        yield


@contextmanager
def holding_ctrl_c() -> Iterator[None]:
    """Ctrl-C waits until the block has ended."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    arrived: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: arrived.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if arrived:
            handler(*arrived[0])
