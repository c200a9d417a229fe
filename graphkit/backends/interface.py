"""What a backend offers: program, then sizes, then data, each step cached by the caller."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from graphkit.backends.resources import memory_bytes
from graphkit.compiler.memory import ALIGNMENT
from graphkit.ir import Program, failure, index_error

#: The Python side of a `HostCall`. It may keep the arrays it is given.
Callback: TypeAlias = Callable[..., Sequence[np.ndarray]]

#: From the fed arrays, which have the program's shapes and dtypes, to new arrays of its outputs.
Run: TypeAlias = Callable[[Sequence[np.ndarray], Sequence[Callback]], list[np.ndarray]]

#: From the value of each size symbol to the `Run` for those sizes.
RunFactory: TypeAlias = Callable[[Mapping[str, int]], Run]

#: Takes a program and the residents: the arrays of its last inputs, such as parameters. They are
#: contiguous, are read afresh on every run, and receive the program's updates in place.
Backend: TypeAlias = Callable[[Program, Sequence[np.ndarray]], RunFactory]


def check_error(value: float, bound: int) -> Exception:
    """The error for a value that failed a nest's `Check`."""
    return failure(-bound, value) if bound < 0 else index_error(value, bound)


#: A system may promise more than this, and then kill the process that uses it.
MEMORY_BYTES = memory_bytes()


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
