"""From a kernel's source to PTX, which needs no GPU. With a warm cache numba is never imported."""

import functools
import hashlib
import re

import numpy as np

from graphkit.backends.cuda.kernels.source import Kernel
from graphkit.backends.store import Store

_RESIDENT_BLOCKS = 2


def compiled(kernel: Kernel, capability: tuple[int, int], threads: int) -> bytes:
    """The PTX of a kernel whose blocks have at most `threads`."""
    name = hashlib.sha256(repr((kernel, capability, threads)).encode()).hexdigest()
    if (code := _store().read(name)) is None:
        from numba import cuda
        from numba.cuda.typing.typeof import typeof

        arrays = [typeof(np.empty(0, dtype)) for dtype in kernel.dtypes]
        signature = (*arrays, *[typeof(0)] * kernel.number_count)
        # Left to itself, the assembler spills registers to fit more blocks on a processor.
        bounds = threads, _RESIDENT_BLOCKS
        text, _ = cuda.compile_ptx(
            kernel.function(cuda), signature, cc=capability, launch_bounds=bounds
        )
        code = text.encode()
        _store().write(name, code)
    return code


def entry_name(code: bytes) -> bytes:
    """What numba called the kernel."""
    return re.findall(rb"\.entry (\w+)", code)[0]


def array_words(address: int, length: int, itemsize: int) -> tuple[int, ...]:
    """A flat array as numba passes it: owner, parent, count, item size, data, shape, stride."""
    return 0, 0, length, itemsize, address, length, itemsize


@functools.cache
def _store() -> Store:
    return Store("cuda", ["numba", "llvmlite", "numba-cuda"])
