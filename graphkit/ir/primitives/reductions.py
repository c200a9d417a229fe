"""Ops that combine many elements into one: reductions and the matrix product."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from graphkit.ir.floats import is_float
from graphkit.ir.node import FLOAT64, Node, Op, ShapeError, TensorType, common_dtype
from graphkit.ir.primitives.elementwise import FUNCTIONS, cast, equal, select, size_value
from graphkit.ir.primitives.views import broadcast, move_axis, reshape
from graphkit.ir.sizes import Shape, product


def identity_of(combine: str, dtype: np.dtype) -> float:
    """The value that the elementwise function `combine` leaves every other value unchanged by."""
    if combine in ("add", "multiply"):
        return int(combine == "multiply")
    if is_float(dtype):
        return math.inf if combine == "minimum" else -math.inf
    return np.iinfo(dtype).max if combine == "minimum" else np.iinfo(dtype).min


class Reduce(Op):
    """Elements folded along `axes`, which keep length 1.

    `combine` is the elementwise function add, multiply, maximum or minimum.
    """

    combine: str
    axes: tuple[int, ...]

    def infer(self, x: Node) -> TensorType:
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))
        return TensorType(shape, x.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        fold = FUNCTIONS[self.combine].numpy.reduce  # type: ignore[attr-defined]
        # NumPy sums pairwise along the last axis only; the wider type serves every axis.
        dtype = FLOAT64 if self.combine == "add" and is_float(x.dtype) else x.dtype
        start = identity_of(self.combine, x.dtype)
        return fold(x, self.axes, dtype, keepdims=True, initial=start).astype(x.dtype)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node | None]:
        if self.combine == "add":
            return [broadcast(grad, x.shape)]
        if self.combine == "multiply":
            return [grad * self._product_of_others(x)]
        return [select(equal(x, out), grad, 0)]  # every tied element gets all of it

    def _product_of_others(self, x: Node) -> Node:
        """`out / x`, but right at zeros, and there still right when differentiated once more."""
        zero = equal(x, 0)
        nonzero, zeros = select(zero, 1, x), select(zero, x, 0)
        other_zeros = reduce_sum(cast(zero, x.dtype), self.axes) - cast(zero, x.dtype)
        the_other_zero = select(equal(other_zeros, 1), reduce_sum(zeros, self.axes) - zeros, 0)
        return self(nonzero) / nonzero * select(equal(other_zeros, 0), 1, the_other_zero)


class MatMul(Op):
    """The product of (..., m, k) and (..., k, n), whose leading axes are equal."""

    def infer(self, left: Node, right: Node) -> TensorType:
        if (*left.shape[:-2], left.shape[-1]) != right.shape[:-1]:
            raise ShapeError(f"cannot multiply matrices {left.shape} and {right.shape}.")
        return TensorType((*left.shape[:-1], right.shape[-1]), common_dtype(left, right))

    def reference(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return left @ right

    def vjp(self, grad: Node, out: Node, left: Node, right: Node) -> Sequence[Node | None]:
        return [matmul(grad, transpose_matrix(right)), matmul(transpose_matrix(left), grad)]


class TensorProduct(Op):
    """A stack of matrix products whose left rows and depth each run over several axes.

    From (stack, *rows, *depth), of which `summed` axes are the depth, and (stack, k, n) it gives
    (stack, m, n). Unlike a reshape and a `MatMul`, it needs no copy of a view of windows.
    """

    summed: int

    def infer(self, left: Node, right: Node) -> TensorType:
        rows = product(left.shape[1 : -self.summed])
        return TensorType((left.shape[0], rows, right.shape[-1]), common_dtype(left, right))

    def reference(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        rows = math.prod(left.shape[1 : -self.summed])
        return left.reshape(len(left), rows, right.shape[1]) @ right


def matmul(left: Node, right: Node) -> Node:
    """The matrix product over the last two axes."""
    return MatMul()(left, right)


def transpose_matrix(x: Node) -> Node:
    """`x` with its last two axes swapped."""
    return move_axis(x, x.rank - 1, x.rank - 2)


def reduce(combine: str, x: Node, axes: Iterable[int]) -> Node:
    """Fold `x` along `axes`, keeping them with length 1."""
    axes = tuple(sorted({axis for axis in axes if x.shape[axis] != 1}))
    return Reduce(combine, axes)(x) if axes else x


def reduce_sum(x: Node, axes: Iterable[int]) -> Node:
    """The sum along `axes`, which keep length 1."""
    return reduce("add", x, axes)


def reduce_mean(x: Node, axes: Sequence[int]) -> Node:
    """The mean along `axes`, which keep length 1."""
    count = product(x.shape[axis] for axis in axes)
    return x if count == 1 else reduce_sum(x, axes) / size_value(count, x.dtype)


def sum_to(x: Node, shape: Shape) -> Node:
    """Undo broadcasting: sum `x` along the axes that an array of `shape` would be repeated on."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.rank - len(shape)) + shape
    return reshape(reduce_sum(x, [axis for axis, size in enumerate(padded) if size == 1]), shape)
