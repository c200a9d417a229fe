"""Keeping other threads' training steps away from values while those are read.

Whatever changes values holds a `StepLock`. A reader announces a pause, and waits for the steps that
are under way. Later ones wait for the reader. With no reader, a step only sees an empty set:

    with lock:
        if pauses:
            lock.give_way()

A program's lock covers the arrays that it writes. That of a trainer or a learner covers variables,
and lasts for its whole step. So a pause for an array alone does not wait for a learner in Python.

A reader cannot simply take those locks. A step may make its program's lock after the reader has
begun. A learner in Python reads values inside its step, so there is no one order to take them in.
And `pickle` has no call at its end, in which they could be released.
"""

from __future__ import annotations

import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from graphkit import system
from graphkit.graph.data.locks import Lock

_POLL_SECONDS = 0.0002
#: How long a new reader lets a waiting step go first, so that a busy reader cannot stop training.
_COURTESY_SECONDS = 0.05

pauses: set[Pause] = set()
#: The locks that cover a variable or an array, by its id.
_locks: dict[int, set[weakref.ref[StepLock]]] = {}
_waiting: list[StepLock] = []
_registering, _copying = Lock(), Lock()


class StepLock(Lock):  # type: ignore[misc]
    """Held while `covered`, which are variables or arrays, are being changed."""

    _is_owned: Callable[[], bool]

    def __new__(cls, covered: Iterable[Any]) -> StepLock:
        return super().__new__(cls)

    def __init__(self, covered: Iterable[Any]) -> None:
        super().__init__()
        self.covered = tuple(covered)
        self.ids = ids = frozenset(map(id, self.covered))
        reference = weakref.ref(self, lambda dead: _forget(dead, ids))
        with _copying, _registering:
            for key in ids:
                _locks[key] = {*_locks.get(key, ()), reference}

    def __reduce__(self) -> tuple[Any, ...]:
        return StepLock, (self.covered,)

    def give_way(self) -> None:
        """Wait for the readers of what it covers. The caller holds it, before and after."""
        passed: set[Pause] = set()
        while ahead := {x for x in pauses.copy() - passed if x.is_on() and x.concerns(self)}:
            _waiting.append(self)
            try:
                self.release()
                for pause in ahead:
                    # A step inside another goes on if the reader is waiting for the outer one.
                    while pause.is_on() and not any(x._is_owned() for x in pause.awaited):
                        time.sleep(_POLL_SECONDS)
            finally:
                self.acquire()
                _waiting.remove(self)
            passed |= ahead

    @contextmanager
    def step(self) -> Iterator[None]:
        """Hold it and give way, where a microsecond does not matter."""
        with self:
            self.give_way()
            yield


def _forget(dead: weakref.ref[StepLock], ids: frozenset[int]) -> None:
    with _registering:
        for key in ids:
            if others := {x for x in _locks.pop(key, ()) if x is not dead}:
                _locks[key] = others


def _locks_for(ids: Iterable[int]) -> set[StepLock]:
    with _registering:
        references = {x for key in ids for x in _locks.get(key, ())}
    return {lock for reference in references if (lock := reference()) is not None}


def is_changed_by_steps(array: Any) -> bool:
    """Whether a compiled program writes to an array, as it does to batch statistics."""
    return id(array) in _locks


class Pause:
    """While it lasts, no other thread's step changes these arrays or variables."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._ids = {id(y) for x in values for y in (x, getattr(x, "buffer", x)) if y is not None}
        self.thread = threading.get_ident()
        self.awaited: set[StepLock] = set()
        #: The steps that this reader is itself inside, if it has had to wait.
        self._inside: set[StepLock] = set()

    def __enter__(self) -> None:
        if _waiting and all(x.thread != self.thread for x in pauses.copy()):
            deadline = time.monotonic() + _COURTESY_SECONDS
            while time.monotonic() < deadline and any(x.ids & self._ids for x in _waiting[:]):
                time.sleep(_POLL_SECONDS)
        try:
            pauses.add(self)
            self.awaited = _locks_for(self._ids)
            for lock in self.awaited:
                self._wait_for(lock)
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: Any) -> None:
        pauses.discard(self)

    def _wait_for(self, lock: StepLock) -> None:
        while not lock.acquire(timeout=_COURTESY_SECONDS):
            self._inside = {x for x in _locks_for(list(_locks)) if x._is_owned()}
            if self._inside and any(lock in x._inside for x in pauses.copy()):
                return  # two steps that read each other's values would wait for ever
        lock.release()

    def concerns(self, lock: StepLock) -> bool:
        """Whether this thread's step under `lock` has to wait."""
        return self.thread != threading.get_ident() and not self._ids.isdisjoint(lock.ids)

    def is_on(self) -> bool:
        """Whether the reader is still at work."""
        return self in pauses


def alone_with(array: Any, action: Callable[[], Any]) -> Any:
    """Read or write one array, with no program and no other such action halfway through it."""
    with _copying:
        if not is_changed_by_steps(array):
            return action()
    with Pause([array]), _copying:
        return action()


def paused_state(values: Iterable[Any]) -> dict[str, Any]:
    """A dict for `__getstate__` to fill, with a pause for `values` until the whole copy is made.

    Nothing says when that is, but `pickle` and `deepcopy` hold on to every state until then.
    """
    pause, held = _CopyingPause(values), _State()
    weakref.finalize(held, pause.__exit__)
    pause.__enter__()
    return held


class _State(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class _CopyingPause(Pause):
    """It also ends when the copying call has, since a `Pickler` or a traceback may keep a state."""

    def __init__(self, values: Iterable[Any]) -> None:
        super().__init__(values)
        frame, passing = sys._getframe(), ("graphkit", "copy", "copyreg", "pickle")
        while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in passing:
            frame = frame.f_back
        self._call = _position(frame)

    def is_on(self) -> bool:
        top = sys._current_frames().get(self.thread)
        if top is None or all(_position(x) != self._call for x, _ in traceback.walk_stack(top)):
            self.__exit__()
        return super().is_on()


def _position(frame: FrameType) -> tuple[Any, ...]:
    return id(frame), frame.f_code, frame.f_lasti


def _forget_other_threads() -> None:
    pauses.difference_update([x for x in pauses if x.thread != threading.get_ident()])
    _waiting.clear()


system.at_fork(after_in_child=_forget_other_threads)
