"""Setting memory aside on the host."""

import gc
import math
from collections.abc import Sequence

import numpy as np

from graphkit.backends.resources import memory_bytes
from graphkit.compiler.memory import ALIGNMENT

#: A system may promise more than this, and then kill the process that uses it.
MEMORY_BYTES = memory_bytes()
_BYTES_BETWEEN_COLLECTIONS = 2**26
_allocated = 0


class TooLarge(MemoryError):
    """There is no room for an array. Whoever knows the user's name for it says so with `about`."""

    def __init__(self, shape: Sequence[int], dtype: np.dtype) -> None:
        super().__init__(shape, dtype)
        self.shape, self.dtype = tuple(shape), dtype

    def __str__(self) -> str:
        return self.about("an array")

    def about(self, subject: str) -> str:
        """The message, if the array is `subject`."""
        gigabytes = math.prod(self.shape) * self.dtype.itemsize / 1e9
        return (
            f"there is not enough memory for {subject}: {self.dtype} of shape {self.shape} takes "
            f"{gigabytes:,.1f} GB."
        )


def aligned_empty(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array that starts on a cache line, so that no vector straddles two."""
    size = math.prod(shape) * dtype.itemsize
    if size > MEMORY_BYTES:
        raise TooLarge(shape, dtype)
    try:
        memory = np.empty(size + ALIGNMENT, np.uint8)
    except MemoryError:
        raise TooLarge(shape, dtype) from None
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def make_room(size: int) -> None:
    """Call this before a graph takes `size` more bytes.

    A node and its outputs refer to each other, so a dropped graph waits for Python's collector.
    That counts objects, not bytes, and would let gigabytes of dead parameters pile up.
    """
    global _allocated
    _allocated += size
    if _allocated > _BYTES_BETWEEN_COLLECTIONS and gc.isenabled():
        _allocated = 0
        gc.collect()
