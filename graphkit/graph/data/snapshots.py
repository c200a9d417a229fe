"""The array that `parameter.value` gives: a copy, which still makes `w.value[0] = 5` work."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np


class Snapshot(np.ndarray):
    """A copy of a value. If it is gone as soon as it is written to, the value takes the change.

    Nobody could see such a change in the copy. One that has been given a name stays a copy.
    """

    _write_back: Callable[[np.ndarray], None] | None = None
    #: The caller's instruction that last wrote to it.
    _written_at: tuple[int, int] | None = None

    @staticmethod
    def of(copy: np.ndarray, write_back: Callable[[np.ndarray], None]) -> Snapshot:
        """A snapshot that holds `copy`."""
        snapshot = copy.view(Snapshot)
        snapshot._write_back = write_back
        return snapshot

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        self._whole()._written_at = _instruction()

    def fill(self, value: Any) -> None:
        """Set every element."""
        super().fill(value)
        self._whole()._written_at = _instruction()

    def __del__(self) -> None:
        if self._write_back and self._written_at and self._written_at == _instruction():
            self._write_back(np.asarray(self))

    def _whole(self) -> Snapshot:
        """The snapshot that this is a view of, or else itself."""
        return self.base._whole() if isinstance(self.base, Snapshot) else self

    # In all else it is a plain array.

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array if array is self else np.asarray(array)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _instruction() -> tuple[int, int] | None:
    """Where the code is that called the method that calls this."""
    frame = sys._getframe(1).f_back
    return None if frame is None else (id(frame), frame.f_lasti)
