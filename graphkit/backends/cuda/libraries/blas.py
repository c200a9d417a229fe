"""Matrix products by cuBLAS. It is called through ctypes, so that a CUDA graph can capture it."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int, c_longlong, c_size_t, c_void_p
from typing import Any, NamedTuple

from graphkit.compiler.steps import Matrices, Product
from graphkit.ir import FLOAT32, FLOAT64, Node
from graphkit.ir.sizes import evaluate

#: With a workspace of its own, cuBLAS allocates nothing while a graph is captured.
WORKSPACE_BYTES = 32 * 2**20

_MATRIX = [c_void_p, c_int, c_longlong]
_GEMM = [c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX, c_void_p, *_MATRIX, c_int]
PROTOTYPES: dict[str, list[Any]] = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasSgemmStridedBatched": _GEMM,
    "cublasDgemmStridedBatched": _GEMM,
}
_OUT_OF_MEMORY = 3


class _Operand(NamedTuple):
    is_transposed: bool
    offset: int
    leading: int
    stack_stride: int


class Gemm(NamedTuple):
    """A stack of products. The buffers are the left operand, the right one and the result."""

    buffers: Sequence[Node]
    stack: int
    rows: int
    depth: int
    columns: int
    left: _Operand
    right: _Operand

    @property
    def writes(self) -> Sequence[Node]:
        """The result."""
        return self.buffers[2:]


def as_gemm(work: Product, buffers: Sequence[Node], sizes: Mapping[str, int]) -> Gemm | None:
    """The call for a product, if cuBLAS has one."""
    stack, rows, depth, columns = shape = [evaluate(size, sizes) for size in work[:4]]
    if work.left_rows or buffers[0].dtype not in (FLOAT32, FLOAT64):
        return None
    left, right = (
        _operand(work.left, rows, depth, sizes),
        _operand(work.right, depth, columns, sizes),
    )
    if not (left and right and all(0 < n < 2**31 for n in (*shape, left.leading, right.leading))):
        return None
    return Gemm(buffers, stack, rows, depth, columns, left, right)


def _operand(where: Matrices, rows: int, columns: int, sizes: Mapping[str, int]) -> _Operand | None:
    offset, stack_stride, row_stride, column_stride = [evaluate(size, sizes) for size in where]
    for is_transposed, lines, apart, length, step in (
        (False, rows, row_stride, columns, column_stride),
        (True, columns, column_stride, rows, row_stride),
    ):
        if (step == 1 or length == 1) and (apart >= length or lines == 1) and stack_stride >= 0:
            return _Operand(is_transposed, offset, max(apart, length), stack_stride)
    return None


def find_library() -> Any:
    """cuBLAS, or None if it is not installed."""
    from cuda import pathfinder

    try:
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
    except pathfinder.DynamicLibNotFoundError:
        return None


class Blas:
    """A cuBLAS handle on one stream of the current context."""

    def __init__(self, library: Any, stream: int, workspace: int) -> None:
        self._library, self._handle = library, c_void_p()
        for name, parameters in PROTOTYPES.items():
            getattr(library, name).argtypes = parameters
        self._call("cublasCreate_v2", byref(self._handle))
        self._call("cublasSetStream_v2", self._handle, stream)
        self._call("cublasSetWorkspace_v2", self._handle, workspace, WORKSPACE_BYTES)

    def multiply(self, gemm: Gemm, addresses: Sequence[int]) -> None:
        """cuBLAS reads by columns, so it is asked for the transposed product: right, then left."""
        dtype = gemm.buffers[0].dtype
        name, number = ("S", ctypes.c_float) if dtype == FLOAT32 else ("D", ctypes.c_double)
        left, right = [
            (address + x.offset * dtype.itemsize, x.leading, x.stack_stride)
            for address, x in zip(addresses, (gemm.left, gemm.right), strict=False)
        ]
        self._call(
            f"cublas{name}gemmStridedBatched",
            self._handle,
            *(gemm.right.is_transposed, gemm.left.is_transposed),
            *(gemm.columns, gemm.rows, gemm.depth),
            *(byref(number(1)), *right, *left),
            *(byref(number(0)), addresses[2], gemm.columns, gemm.rows * gemm.columns, gemm.stack),
        )

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            kind = MemoryError if status == _OUT_OF_MEMORY else RuntimeError
            raise kind(f"{name} failed with cuBLAS status {status}.")
