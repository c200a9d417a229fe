"""A lock that may be held while its owner is pickled, or while the process forks."""

import _thread
import weakref
from typing import Any

from graphkit import system

_all: weakref.WeakSet[Any] = weakref.WeakSet()


class Lock(_thread.RLock):  # type: ignore[misc]
    """A reentrant lock. A copy is a new one."""

    def __init__(self) -> None:
        _all.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lock, ()


def _free_in_child() -> None:
    """The other threads are gone, and would hold their locks for ever."""
    for lock in _all:
        if not lock._is_owned():
            lock._at_fork_reinit()


system.at_fork(after_in_child=_free_in_child)
