"""Solving and factoring matrices. Each is a loop over columns, so its code has one size for all.

The composites take stacks of matrices, with the same leading axes on each operand.
"""

import math
from collections.abc import Sequence

from graphkit import ir
from graphkit.graph.lower import Tensor, align, common_size
from graphkit.graph.operation import operation
from graphkit.ir import INT64, Composite, Node, ShapeError, Size, TensorType, transpose_matrix
from graphkit.ops import composites

__all__ = ["cholesky", "solve"]


def _line(x: Node, axis: int, position: Node) -> Node:
    """The row (axis -2) or the column (axis -1) at a scalar position, as a matrix."""
    return ir.Gather(x.rank + axis, 0)(x, ir.reshape(position, (1,)))


def _rows_and_columns(x: Node) -> tuple[Node, Node]:
    return ir.positions(x.shape[-2:], 0, INT64), ir.positions(x.shape[-2:], 1, INT64)


def _as_rows(steps: Node) -> Node:
    """A loop's rows, one for each turn, as matrices."""
    rows = ir.reshape(steps, (*steps.shape[:-2], steps.shape[-1]))
    return ir.move_axis(rows, 0, rows.rank - 2)


class _SolveTriangular(Composite):
    """x with `a @ x == b`, where only the upper triangle of `a` counts, or only the lower."""

    is_upper: bool

    def infer(self, *inputs: Node) -> TensorType:
        return inputs[1].type

    def expand(self, a: Node, b: Node) -> Node:
        loop = ir.Loop(a.shape[-1], is_reversed=self.is_upper)
        rest, k = loop.state(b), loop.slice(ir.Iota(a.shape[-1], INT64)())
        column = loop.slice(ir.move_axis(ir.expand_dims(self._triangle(a), a.rank), a.rank - 1, 0))
        found = _line(rest, -2, k) / _line(column, -2, k)
        loop.update(rest, rest - column * found)
        return _as_rows(loop.finish([found])[0][0])

    def vjp(self, grad: Node, out: Node, a: Node, b: Node) -> Sequence[Node]:
        for_b = _SolveTriangular(not self.is_upper)(transpose_matrix(a), grad)
        return [self._triangle(-ir.matmul(for_b, transpose_matrix(out))), for_b]

    def _triangle(self, x: Node) -> Node:
        row, column = _rows_and_columns(x)
        return ir.select(row <= column if self.is_upper else row >= column, x, 0)


class _Solve(Composite):
    """x with `a @ x == b`, by Gaussian elimination with the largest of each column as its pivot."""

    def infer(self, *inputs: Node) -> TensorType:
        return inputs[1].type

    def expand(self, a: Node, b: Node) -> Node:
        size, down, across = a.shape[-1], a.rank - 2, a.rank - 1
        loop = ir.Loop(size)
        rest, k = loop.state(ir.concatenate([a, b], across)), loop.slice(ir.Iota(size, INT64)())
        column = _line(rest, -1, k)
        best = composites.first_extreme("maximum", ir.absolute(column), down)
        row = ir.Gather(down, down)(rest, ir.reshape(best, best.shape[:-1]))
        pivot = _line(row, -1, k)
        is_singular = ir.equal(pivot, 0)
        row, pivot = [ir.select(is_singular, math.nan, x) for x in (row, pivot)]
        # The pivot's own row becomes 0, so it is not chosen again, and no rows need exchanging.
        loop.update(rest, rest - column / pivot * row)
        rows = _as_rows(loop.finish([row])[0][0])
        upper, right = ir.narrow(rows, across, 0, size), ir.narrow(rows, across, size, b.shape[-1])
        return _SolveTriangular(True)(upper, right)

    def vjp(self, grad: Node, out: Node, a: Node, b: Node) -> Sequence[Node]:
        for_b = self(transpose_matrix(a), grad)
        return [-ir.matmul(for_b, transpose_matrix(out)), for_b]


class _Cholesky(Composite):
    """The lower factor of a symmetric matrix, or all NaN if it has none."""

    def infer(self, *inputs: Node) -> TensorType:
        return inputs[0].type

    def expand(self, a: Node) -> Node:
        loop, places = ir.Loop(a.shape[-1]), ir.Iota(a.shape[-1], INT64)()
        rest, k = loop.state(a), loop.slice(places)
        row = _line(rest, -2, k)
        pivot = _line(row, -1, k)
        row = ir.select(places < k, 0, row / ir.sqrt(ir.select(pivot > 0, pivot, math.nan)))
        loop.update(rest, rest - transpose_matrix(row) * row)
        lower = transpose_matrix(_as_rows(loop.finish([row])[0][0]))
        last = a.shape[-1] - 1  # a NaN in any turn has reached this corner
        corner = ir.narrow(ir.narrow(lower, a.rank - 1, last, 1), a.rank - 2, last, 1)
        return ir.select(ir.is_nan(corner), math.nan, lower)

    def vjp(self, grad: Node, out: Node, a: Node) -> Sequence[Node]:
        # With a = L Lᵀ, L⁻¹ dL is the lower triangle of L⁻¹ da L⁻ᵀ, with half of its diagonal.
        (row, column), upper = _rows_and_columns(a), transpose_matrix(out)
        inner = ir.matmul(upper, ir.select(row >= column, grad, 0))
        inner = ir.select(row > column, inner, ir.select(row < column, 0, inner * 0.5))
        for _ in range(2):
            inner = transpose_matrix(_SolveTriangular(True)(upper, inner))
        return [inner]


def _side_of(a: Tensor, *others: Size) -> Size:
    if a.rank < 2 or common_size(a.shape[-2:]) is None:
        raise ShapeError("needs a square matrix, or a stack of them.")
    if (size := common_size([*a.shape[-2:], *others])) is None:
        raise ShapeError(
            "needs as many rows in b as there are in a.\n"
            "Only a b with one axis is a vector: give a stack of vectors as b[..., None]."
        )
    return size


@operation("Solve/solve")
def solve(a: Tensor, b: Tensor) -> Tensor:
    """The x for which `matmul(a, x)` is `b`, a vector or a matrix. Leading axes broadcast.

    If elimination finds `a` singular, x is NaN. If rounding hides that, x is huge.

    >>> C.solve([[0, 2], [1, 1]], [4, 3]).eval()
    array([1., 2.], dtype=float32)
    """
    if b.rank == 0:
        raise ShapeError("needs a vector or a matrix as b, not a scalar.")
    given = b if b.rank > 1 else b.reshaped((*b.shape, 1))
    size, width = _side_of(a, given.shape[-2]), given.shape[-1]
    stacks, axes = align(*[x.holding(ir.full(x.node.shape[:-2], 0, INT64)) for x in (a, given)])
    stack = ir.broadcast_shapes(*[x.shape for x in stacks])

    def lined_up(x: Tensor, like: Node, columns: Size) -> Node:
        node = ir.assume_shape(x.node, (*x.node.shape[:-2], size, columns))
        own = (1,) * (len(stack) - like.rank) + like.shape
        dynamic = x.dynamic_shape + (1,) * (len(axes) - len(x.axes))
        static = (1,) * (len(stack) - len(axes) - (x.rank - 2)) + x.shape[:-2]
        node = ir.reshape(node, (*dynamic, *static, size, columns))
        return ir.stretch(node, (*own, size, columns))

    left, right = lined_up(a, stacks[0], size), lined_up(given, stacks[1], width)
    right = ir.broadcast(right, (*stack, size, width))
    result = Tensor(right if size == 0 else _solved_once_each(left, right), axes)
    return result if b.rank > 1 else result.reshaped(result.shape[:-1])


def _solved_once_each(a: Node, b: Node) -> Node:
    """Along the axes on which `a` is repeated, the matrices of `b` are further columns."""
    stack, down = range(b.rank - 2), b.rank - 2
    own = [axis for axis in stack if a.shape[axis] != 1]
    order = [*own, down, *[axis for axis in stack if axis not in own], down + 1]
    moved = ir.transpose(b, order)
    rows, columns = moved.shape[: len(own) + 1], moved.shape[len(own) + 1 :]
    x = _Solve()(ir.reshape(a, (*rows, rows[-1])), ir.reshape(moved, (*rows, ir.product(columns))))
    return ir.transpose(ir.reshape(x, moved.shape), map(order.index, range(b.rank)))


@operation("Cholesky/cholesky")
def cholesky(a: Tensor, upper: bool = False) -> Tensor:
    """The lower triangular L for which L Lᵀ is `a`, or with `upper`, its transpose.

    Only that triangle of `a` is read, and gets a gradient. A matrix that is not positive definite
    gives NaN. Leading axes are a stack of matrices.

    >>> C.cholesky([[4, 2], [2, 10]]).eval()
    array([[2., 0.],
           [1., 3.]], dtype=float32)
    """
    if (size := _side_of(a)) == 0:
        return a
    x = ir.assume_shape(a.node, (*a.node.shape[:-2], size, size))
    row, column = _rows_and_columns(x)
    is_read = row <= column if upper else row >= column
    lower = _Cholesky()(ir.select(is_read, x, transpose_matrix(x)))
    return a.holding(transpose_matrix(lower) if upper else lower)
