"""`Buffer`: numbers that outlive a call, such as a parameter or the state of a learner."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkit.backends.allocation import aligned_empty, make_room


class Buffer:
    """An array that programs use in place. It has a copy on the host, and may have some on GPUs.

    No copy ever moves, so a program can keep its address.
    """

    #: Until a GPU has changed some buffer, a program on the host need not ask for any.
    are_all_on_host = True

    def __init__(self, values: np.ndarray) -> None:
        self._allocate(values.shape, values.dtype)
        self._array[...] = values

    @staticmethod
    def empty(shape: Sequence[int], dtype: np.dtype) -> Buffer:
        """One whose values are still to be written."""
        buffer = Buffer.__new__(Buffer)
        buffer._allocate(shape, dtype)
        return buffer

    def _allocate(self, shape: Sequence[int], dtype: np.dtype) -> None:
        make_room(math.prod(shape) * dtype.itemsize)
        self.shape, self.dtype, self._array = tuple(shape), dtype, aligned_empty(shape, dtype)
        #: Grows with each change, so whatever was made from the values can tell that it is stale.
        self.version = 0
        #: The copy that each GPU keeps.
        self.mirrors: dict[Any, Any] = {}
        self._download: Callable[[np.ndarray], None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.read(),)

    def read(self) -> np.ndarray:
        """The host's copy, brought up to date. It is not to be written to."""
        if (download := self._download) is not None:
            download(self._array)
            self._download = None
        return self._array

    def edit(self) -> np.ndarray:
        """The same, for writing to at once."""
        self.version += 1
        return self.read()

    def changed_on_device(self, download: Callable[[np.ndarray], None]) -> None:
        """Note that the host's copy is stale, and what fills it."""
        self.version, self._download, Buffer.are_all_on_host = self.version + 1, download, False
