"""Rewrites that keep products in the order of a loop's steps.

A loop reads and writes step after step, but a batch of sequences lies sample after sample. The
rows of a product may come in either order, so the copy between the two is made on its narrow side.
Between two recurrent layers, the copies then cancel.
"""

from graphkit import ir
from graphkit.ir import Node, Size
from graphkit.ir.sizes import estimate

_SWAP = ir.Transpose((1, 0, 2))


def project_in_step_order(scan: Node) -> Node:
    """A loop whose projected operands are computed in its order, and not transposed afterwards."""
    return scan.op(*map(_in_step_order, scan.inputs))


def multiply_in_step_order(product: Node) -> Node | None:
    """A product that reads what a loop has stacked where it lies."""
    left, right = product.inputs
    if (steps := _stacked(left)) is not None and not _widens(*right.shape):
        return _swap_rows(ir.matmul(ir.reshape(steps, left.shape), right), *steps.shape[:2])
    steps = _stacked(right)
    if steps is None or not isinstance(left.op, ir.Transpose) or not _widens(*product.shape):
        return None
    others = _swap_rows(left.inputs[0], steps.shape[1], steps.shape[0])
    return ir.matmul(ir.transpose_matrix(others), ir.reshape(steps, right.shape))


def _in_step_order(operand: Node) -> Node:
    if operand.op != _SWAP:
        return operand
    (rows,), biases = operand.inputs, []
    if rows.op == ir.Elementwise("add"):
        rows, *biases = sorted(rows.inputs, key=lambda x: x.shape != rows.shape)
    if not (
        isinstance(rows.op, ir.Reshape)
        and isinstance((product := rows.inputs[0]).op, ir.MatMul)
        and rows.shape == operand.inputs[0].shape
        and product.shape == (rows.shape[0] * rows.shape[1], rows.shape[2])
        and _widens(*product.inputs[1].shape)
        and all(length == 1 for bias in biases for length in bias.shape[:-1])
    ):
        return operand
    left, right = product.inputs
    return sum(
        biases, ir.reshape(ir.matmul(_swap_rows(left, *rows.shape[:2]), right), operand.shape)
    )


def _stacked(matrix: Node) -> Node | None:
    """The result of a loop, if `matrix` has its rows sample after sample."""
    if not (isinstance(matrix.op, ir.Reshape) and matrix.inputs[0].op == _SWAP):
        return None
    (steps,) = matrix.inputs[0].inputs
    is_rows = matrix.shape == (steps.shape[0] * steps.shape[1], steps.shape[2])
    return steps if is_rows and isinstance(steps.op, ir.Stacked) else None


def _swap_rows(matrix: Node, outer: Size, inner: Size) -> Node:
    return ir.reshape(_SWAP(ir.reshape(matrix, (outer, inner, matrix.shape[1]))), matrix.shape)


def _widens(before: Size, after: Size) -> bool:
    return estimate(before) <= estimate(after)
