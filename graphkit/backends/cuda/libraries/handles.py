"""NVIDIA's libraries for arithmetic, on one stream. Any of them may be missing."""

from collections.abc import Callable, Sequence
from typing import Any

from graphkit.backends.cuda.libraries import blas, blas_lt, dnn, dnn_attention, native


class Handles:
    """`allocate` gives memory on the GPU, with its address as `handle`."""

    def __init__(self, stream: int, allocate: Callable[[int], Any]) -> None:
        #: The names of those that are installed.
        self.names = frozenset[str]()
        if library := native.find("cublas"):
            self._workspace = allocate(blas.WORKSPACE_BYTES)
            self._blas = blas.Blas(library, stream, self._workspace.handle)
            self.names |= {"cuBLAS"}
        if library and (library := native.find("cublasLt")):
            self._blas_lt = blas_lt.BlasLt(library, stream, self._workspace.handle)
            self.names |= {"cuBLASLt's bias", "cuBLASLt's ReLU"}
        if library := native.find("cudnn"):
            self._dnn = dnn.Dnn(library, stream)
            self.names |= {"cuDNN"}
        if library and (frontend := dnn_attention.find_frontend()):
            self._frontend = dnn_attention.Frontend(frontend, stream)
            self.names |= {"cuDNN's attention"}

    def method_for(self, problem: Any) -> Any:
        """How its library does it, or None if that refuses."""
        if isinstance(problem, blas_lt.Problem):
            return self._blas_lt.method_for(problem)
        if isinstance(problem, dnn.Problem):
            return self._dnn.method_for(problem)
        return self._frontend.graph_for(problem)

    def issue(self, call: Any, addresses: Sequence[int]) -> None:
        """Put a call on the stream."""
        if isinstance(call, blas.Gemm):
            self._blas.multiply(call, addresses)
        elif isinstance(call, blas_lt.Affine):
            self._blas_lt.multiply(call, addresses)
        elif isinstance(call, dnn.Convolve):
            self._dnn.convolve(call, addresses)
        else:
            self._frontend.attend(call, addresses)
