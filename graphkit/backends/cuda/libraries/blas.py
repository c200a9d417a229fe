"""Matrix products by cuBLAS."""

import ctypes
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int, c_longlong, c_size_t, c_void_p
from typing import Any, NamedTuple

from graphkit.backends.cuda.libraries.native import Functions
from graphkit.compiler.steps import Matrices, Product
from graphkit.ir import FLOAT64, Node
from graphkit.ir.sizes import evaluate

#: With a workspace of its own, cuBLAS allocates nothing while a graph is captured.
WORKSPACE_BYTES = 32 * 2**20

_MATRIX = [c_void_p, c_int, c_int, c_longlong]
PROTOTYPES: dict[str, list[Any]] = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmStridedBatchedEx": [
        *(c_void_p, *[c_int] * 5, c_void_p, *_MATRIX, *_MATRIX),
        *(c_void_p, *_MATRIX, c_int, c_int, c_int),
    ],
}
DATA_TYPES = {"float32": 0, "float64": 1, "bfloat16": 14}
_IN_FLOAT32, _IN_FLOAT64, _IN_TF32, _ANY_ALGORITHM, _OUT_OF_MEMORY = 68, 70, 77, -1, 3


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
    is_rounded: bool

    @property
    def arithmetic(self) -> int:
        """cuBLAS's number for the precision that it multiplies in."""
        if (dtype := self.buffers[0].dtype) == FLOAT64:
            return _IN_FLOAT64
        return _IN_TF32 if self.is_rounded and dtype == self.buffers[2].dtype else _IN_FLOAT32

    @property
    def writes(self) -> Sequence[Node]:
        """The result."""
        return self.buffers[2:]


def as_gemm(work: Product, buffers: Sequence[Node], sizes: Mapping[str, int]) -> Gemm | None:
    """The call for a product, if cuBLAS has one."""
    stack, rows, depth, columns = shape = [evaluate(size, sizes) for size in work[:4]]
    if work.left_rows or buffers[0].dtype.name not in DATA_TYPES:
        return None
    left, right = (
        _operand(work.left, rows, depth, sizes),
        _operand(work.right, depth, columns, sizes),
    )
    if not (left and right and all(0 < n < 2**31 for n in (*shape, left.leading, right.leading))):
        return None
    return Gemm(buffers, stack, rows, depth, columns, left, right, work.is_rounded)


def _operand(where: Matrices, rows: int, columns: int, sizes: Mapping[str, int]) -> _Operand | None:
    offset, stack_stride, row_stride, column_stride = [evaluate(size, sizes) for size in where]
    for is_transposed, lines, apart, length, step in (
        (False, rows, row_stride, columns, column_stride),
        (True, columns, column_stride, rows, row_stride),
    ):
        if (step == 1 or length == 1) and (apart >= length or lines == 1) and stack_stride >= 0:
            return _Operand(is_transposed, offset, max(apart, length), stack_stride)
    return None


class Blas:
    """A cuBLAS handle on one stream of the current context."""

    def __init__(self, library: Any, stream: int, workspace: int) -> None:
        functions = Functions(library, PROTOTYPES, [_OUT_OF_MEMORY])
        self._call, self._handle = functions.call, functions.created("cublasCreate_v2")
        self._call("cublasSetStream_v2", self._handle, stream)
        self._call("cublasSetWorkspace_v2", self._handle, workspace, WORKSPACE_BYTES)

    def multiply(self, gemm: Gemm, addresses: Sequence[int]) -> None:
        """cuBLAS reads by columns, so it is asked for the transposed product: right, then left."""
        dtype, of_result = gemm.buffers[0].dtype, gemm.buffers[2].dtype
        number = ctypes.c_double if dtype == FLOAT64 else ctypes.c_float
        left, right = [
            (address + x.offset * dtype.itemsize, DATA_TYPES[dtype.name], x.leading, x.stack_stride)
            for address, x in zip(addresses, (gemm.left, gemm.right), strict=False)
        ]
        result = addresses[2], DATA_TYPES[of_result.name], gemm.columns, gemm.rows * gemm.columns
        self._call(
            "cublasGemmStridedBatchedEx",
            *(self._handle, gemm.right.is_transposed, gemm.left.is_transposed),
            *(gemm.columns, gemm.rows, gemm.depth, byref(number(1)), *right, *left),
            *(byref(number(0)), *result, gemm.stack),
            gemm.arithmetic,
            _ANY_ALGORITHM,
        )
