"""NVIDIA's libraries for arithmetic, on one stream. Any of them may be missing."""

from collections.abc import Callable, Sequence
from typing import Any

from graphkit.backends.cuda.libraries import blas, dnn, native


class Handles:
    """`allocate` gives memory on the GPU, with its address as `handle`."""

    def __init__(self, stream: int, allocate: Callable[[int], Any]) -> None:
        #: The names of those that are installed.
        self.names = frozenset[str]()
        if library := native.find("cublas"):
            self._workspace = allocate(blas.WORKSPACE_BYTES)
            self._blas = blas.Blas(library, stream, self._workspace.handle)
            self.names |= {"cuBLAS"}
        if library := native.find("cudnn"):
            self.dnn = dnn.Dnn(library, stream)
            self.names |= {"cuDNN"}

    def prepare(self, call: Any) -> None:
        """Do what cannot be done while a graph is captured."""

    def issue(self, call: blas.Gemm | dnn.Convolve, addresses: Sequence[int]) -> None:
        """Put a call on the stream."""
        if isinstance(call, blas.Gemm):
            self._blas.multiply(call, addresses)
        else:
            self.dnn.convolve(call, addresses)
