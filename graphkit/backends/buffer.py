"""`Buffer`: numbers that outlive a call, such as a parameter or the state of a learner."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from graphkit.backends.allocation import aligned_empty, make_room
from graphkit.backends.compiling import lock as _settling


class Buffer:
    """An array that programs use in place. It has a copy on the host, and may have some on GPUs.

    The first program to use it may choose the order of its axes in memory. From then on no copy
    moves, so programs can keep its address.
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
        #: The axes from the outermost in memory to the innermost, once a program has settled that.
        self.order: tuple[int, ...] | None = None
        #: What counts the changes: first its own counter, then those of the programs that write it.
        self.counters = [[0]]
        #: The copy that each GPU keeps.
        self.mirrors: dict[Any, Any] = {}
        self._download: Callable[[np.ndarray], None] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffer, (self.read(),)

    @property
    def version(self) -> int:
        """Grows with each change, so what was made from the values can tell that it is stale."""
        return sum(count for (count,) in self.counters)

    def settle(self, order: tuple[int, ...] | None) -> tuple[int, ...]:
        """Fix the order of its axes, unless that has been done, and give the one that it has."""
        with _settling:
            if self.order is None and order is not None:
                memory = aligned_empty([self.shape[axis] for axis in order], self.dtype)
                memory[...] = self._array.transpose(order)
                self._array = memory.transpose(np.argsort(order))
            self.order = self.order or order or tuple(range(len(self.shape)))
        return self.order

    def memory(self) -> np.ndarray:
        """What `read` gives, with its axes in their order in memory. So it is contiguous."""
        return self.read().transpose(self.order)

    def read(self) -> np.ndarray:
        """The host's copy, brought up to date. It is not to be written to."""
        if (download := self._download) is not None:
            download(self._array.transpose(self.order))
            self._download = None
        return self._array

    def edit(self) -> np.ndarray:
        """The same, for writing to at once."""
        self.counters[0][0] += 1
        return self.read()

    def write(self, values: np.ndarray) -> None:
        """Give it new values. None are lost if another thread settles its order meanwhile."""
        with _settling if self.order is None else nullcontext():
            np.copyto(self.edit(), values)
        self.counters[0][0] += 1  # another thread may have made something of half the values

    def changed_on_device(self, download: Callable[[np.ndarray], None]) -> None:
        """Note that the host's copy is stale, and what fills it."""
        self.counters[0][0] += 1
        self._download, Buffer.are_all_on_host = download, False
