"""Matrix and tensor products."""

from typing import Any

from graphkit import ir
from graphkit.axis import InferredDimension
from graphkit.graph.lower import (
    Tensor,
    align,
    common_size,
    is_mostly_sparse,
    looked_up,
    share_dynamic_axes,
)
from graphkit.graph.nodes import Takes
from graphkit.graph.operation import operation
from graphkit.ir import Shape, ShapeError
from graphkit.ops.math.reductions import reduced

__all__ = [
    "TIMES_NO_INFERRED_INPUT_RANK",
    "TIMES_REDUCE_SEQUENCE_AXIS_WITHOUT_INFERRED_INPUT_RANK",
    "matmul",
    "times",
    "times_transpose",
]

TIMES_NO_INFERRED_INPUT_RANK = -1
TIMES_REDUCE_SEQUENCE_AXIS_WITHOUT_INFERRED_INPUT_RANK = -2


def _settle_times(
    left: Shape, right: Shape, output_rank: int, infer_input_rank_to_map: int
) -> tuple[Shape, Shape]:
    inner, outer = right[: max(len(right) - output_rank, 0)], right[-output_rank:]
    if infer_input_rank_to_map >= 0 and inner[:1] == (InferredDimension,):
        missing = len(left) - infer_input_rank_to_map - len(inner)
        inner = (InferredDimension,) * missing + inner
    split = len(left) - len(inner)
    if split < 0 or output_rank < 1:
        return left, right
    pairs = list(zip(left[split:], inner, strict=True))
    return (
        (*left[:split], *[b if a == InferredDimension else a for a, b in pairs]),
        (*[a if b == InferredDimension else b for a, b in pairs], *outer),
    )


def contract(left: Tensor, right: Tensor, count: int) -> Tensor:
    """Internal: sum over the last `count` axes of `left` and the first `count` of `right`."""
    split = left.rank - count
    rows, columns = left.shape[:split], right.shape[count:]
    inner = [
        common_size(pair) for pair in zip(left.shape[split:], right.shape[:count], strict=False)
    ]
    if split < 0 or None in inner:
        raise ShapeError(
            f"needs the left shape to end with the first {count} of the right shape's axes.\n"
            "All but the right operand's last `output_rank` axes are summed over: reshape an "
            "operand, or leave the length to be inferred with C.InferredDimension."
        )
    summed: Shape = tuple(size for size in inner if size is not None)
    axes, batch = share_dynamic_axes(left, right)
    a = ir.assume_shape(left.node, (*batch[: len(left.axes)], *rows, *summed))
    b = ir.assume_shape(right.node, (*batch[: len(right.axes)], *summed, *columns))
    if count == 1 and not right.axes and is_mostly_sparse(a):
        return Tensor(looked_up(a, b), axes)
    # A dynamic axis that only one side has joins its rows or columns, for one large product.
    shared = min(len(left.axes), len(right.axes))
    stack, own = batch[:shared], batch[shared:]
    m, k, n = ir.product(rows), ir.product(summed), ir.product(columns)
    if len(right.axes) == shared:
        product = ir.matmul(
            ir.reshape(a, (*stack, ir.product(own) * m, k)), ir.reshape(b, (*stack, k, n))
        )
    else:
        flat = ir.transpose_matrix(ir.reshape(b, (*batch, k, n)))
        flat = ir.reshape(flat, (*stack, ir.product(own) * n, k))
        product = ir.matmul(flat, ir.transpose_matrix(ir.reshape(a, (*stack, m, k))))
        product = ir.transpose_matrix(ir.reshape(product, (*batch, n, m)))
    return Tensor(ir.reshape(product, (*batch, *rows, *columns)), axes)


def _guess_times(left: Any, right: Any, output_rank: int, infer_input_rank_to_map: int) -> Any:
    return (
        None if right is None or InferredDimension in right[-output_rank:] else right[-output_rank:]
    )


@operation(
    "Times/times",
    settle=_settle_times,
    guess=_guess_times,
    right_first="parameters",
    takes=Takes.ONLY_FLOATS,
)
def times(
    left: Tensor, right: Tensor, output_rank: int = 1, infer_input_rank_to_map: int = -1
) -> Tensor:
    """The product that sums over all axes of `right` but its last `output_rank`.

    For matrices this is the matrix product; a vector on the right gives an outer product. With
    `infer_input_rank_to_map=k`, an inferred `right` grows until k axes of `left` remain. With
    -2, the product is also summed over the sequence axis.

    >>> C.times([[1, 2]], [[1, 0, 10], [0, 1, 10]]).eval()
    array([[ 1.,  2., 30.]], dtype=float32)
    """
    if not 1 <= output_rank <= max(right.rank, 1):
        raise ShapeError(
            f"needs an output_rank from 1 to the right operand's rank, not {output_rank}."
        )
    right = right.with_rank(1) if right.rank == 0 else right
    product = contract(left, right, right.rank - output_rank)
    if infer_input_rank_to_map < TIMES_NO_INFERRED_INPUT_RANK:
        return reduced(ir.reduce_sum, 0, product, product.whole_steps)
    return product


def _settle_transposed(left: Shape, right: Shape) -> tuple[Shape, Shape]:
    if not left or not right:
        return left, right
    length = right[-1] if left[-1] == InferredDimension else left[-1]
    return (*left[:-1], length), (
        *right[:-1],
        length if right[-1] == InferredDimension else right[-1],
    )


@operation(
    "TransposeTimes/times_transpose",
    settle=_settle_transposed,
    right_first="parameters",
    takes=Takes.ONLY_FLOATS,
)
def times_transpose(left: Tensor, right: Tensor) -> Tensor:
    """The product of `left` and the transpose of `right`. A vector on the right counts as a row."""
    if right.rank > 2 or 0 in (left.rank, right.rank):
        raise ShapeError(
            "needs a vector or a matrix on the right, and at least a vector on the left."
        )
    if common_size([left.shape[-1], right.shape[-1]]) is None:
        raise ShapeError("needs operands whose last axes have the same length.")
    right = right.with_rank(2)
    return contract(left, right.holding(ir.transpose_matrix(right.node)), 1)


def stacked_product(left: Tensor, right: Tensor) -> Tensor:
    """Internal: the matrix product over the last two axes. All others broadcast."""
    if right.rank == 2:
        return contract(left, right, 1)
    # As (..., m, k, 1) and (..., 1, k, n), they line up as for an elementwise product.
    (a, b), axes = align(
        left.reshaped((*left.shape, 1)), right.reshaped((*right.shape[:-2], 1, *right.shape[-2:]))
    )
    *stack, m, _, n = ir.broadcast_shapes(a.shape, b.shape)
    k = a.shape[-2]
    a = ir.broadcast(ir.reshape(a, a.shape[:-1]), (*stack, m, k))
    b = ir.broadcast(ir.reshape(b, (*b.shape[:-3], k, n)), (*stack, k, n))
    return Tensor(ir.matmul(a, b), axes)


@operation("MatMul/matmul", takes=Takes.ONLY_FLOATS)
def matmul(left: Tensor, right: Tensor) -> Tensor:
    """The matrix product over the last two axes, with the others broadcast, as in NumPy.

    A vector is a row on the left and a column on the right, and the result lacks that axis.
    """
    if 0 in (left.rank, right.rank):
        raise ShapeError("needs vectors, matrices or stacks of matrices.\nFor a scalar, use `*`.")
    matrices = right if right.rank > 1 else right.reshaped((*right.shape, 1))
    if common_size([left.shape[-1], matrices.shape[-2]]) is None:
        raise ShapeError("needs as many columns on the left as there are rows on the right.")
    product = stacked_product(left.with_rank(2), matrices)
    columns = right.shape[-1:] if right.rank > 1 else ()
    return product.reshaped((*product.shape[:-2], *left.shape[-2:-1], *columns))
