"""NVIDIA's libraries for arithmetic, on one stream. Any of them may be missing."""

from collections.abc import Callable, Sequence
from typing import Any

from graphkit.backends.cuda.libraries import blas


class Handles:
    """`allocate` gives memory on the GPU, with its address as `handle`."""

    def __init__(self, stream: int, allocate: Callable[[int], Any]) -> None:
        #: The names of those that are installed.
        self.names = frozenset[str]()
        if library := blas.find_library():
            self._workspace = allocate(blas.WORKSPACE_BYTES)
            self._blas = blas.Blas(library, stream, self._workspace.handle)
            self.names |= {"cuBLAS"}

    def prepare(self, call: Any) -> None:
        """Do what cannot be done while a graph is captured."""

    def issue(self, call: Any, addresses: Sequence[int]) -> None:
        """Put a call on the stream."""
        self._blas.multiply(call, addresses)
