"""Operations whose positions come from data."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.lower import Context, Indices, Tensor, align, share_dynamic_axes
from graphkit.graph.nodes import Takes
from graphkit.graph.operation import operation
from graphkit.ir import FLOAT32, FLOAT64, INT64, Node, ShapeError, Size
from graphkit.ir.primitives.external import Watch
from graphkit.ops import composites

__all__ = ["eye_like", "gather", "gather_elements", "gather_nd", "one_hot", "top_k"]

#: float32 holds every integer up to this, and only every second one beyond.
_EXACT_IN_FLOAT32 = 2**24
_ROUNDING = ("add", "subtract", "multiply")
_EXACT = ("negative", "abs", "floor", "maximum", "minimum", "select", "stop_gradient", "fmod")


def to_index(position: Node, bound: Size) -> Node:
    """Internal: numbers as checked positions on an axis of length `bound`."""
    return ir.ToIndex(bound)(exact_position(position, bound))


def exact_position(position: Node, bound: Size) -> Node:
    """Internal: numbers in a dtype that can tell all positions up to `bound` apart."""
    if not ir.is_float((position := _before_casts(position)).dtype):
        return ir.cast(position, FLOAT64 if position.dtype == np.uint64 else INT64)
    is_large = not isinstance(bound, int) or bound > _EXACT_IN_FLOAT32
    return _widened(position) if is_large else position


def _before_casts(x: Node) -> Node:
    """The integers that `x` was converted from, or else `x`."""
    source = x
    while isinstance(source.op, ir.Cast) and ir.is_float(source.dtype):
        (source,) = source.inputs
    return x if ir.is_float(source.dtype) else source


def _widened(position: Node) -> Node:
    """Redo the sums and products that form a float32 index in float64.

    Results below 2**24 are still rounded to float32, so they agree with the same arithmetic done
    elsewhere in the graph, for instance for interpolation weights.
    """

    def is_carried(node: Node) -> bool:
        name = node.op.name if isinstance(node.op, ir.Elementwise) else None
        only_moves = isinstance(node.op, (ir.View, ir.Concatenate, Watch))
        return (name in _ROUNDING + _EXACT or only_moves) and node.dtype == FLOAT32

    wide: dict[Node, Node] = {}
    for node in ir.postorder([position], lambda node: node.inputs if is_carried(node) else ()):
        if not is_carried(node):
            wide[node] = ir.cast(_before_casts(node), FLOAT64) if ir.is_float(node.dtype) else node
            continue
        exact = node.op(*[wide[operand] for operand in node.inputs])
        if getattr(node.op, "name", None) in _ROUNDING:
            rounded = ir.cast(ir.cast(exact, FLOAT32), FLOAT64)
            exact = ir.select(ir.absolute(exact) < _EXACT_IN_FLOAT32, rounded, exact)
        wide[node] = exact
    return wide[position]


@operation("Gather/gather", right_first="parameters", takes=Takes.ANYTHING)
def gather(reference: Tensor, indices: Indices, axis: Any = None) -> Tensor:
    """The slices of `reference` at `indices` along `axis`, by default its first.

    That axis is replaced by the axes of the indices. They are truncated, negative ones count from
    the end, and one out of range is an IndexError. A `reference` with a batch axis is a table for
    each sample.

    >>> q, action = C.input_variable(3), C.input_variable(())
    >>> C.gather(q, action).eval({q: [[1, 2, 3], [4, 5, 6]], action: [2, 0]})
    array([3., 4.], dtype=float32)
    """
    along = reference.node_axis(0 if axis is None else axis)
    positions = to_index(indices.node, reference.node.shape[along])
    return _take(reference, indices.holding(positions), along)


def _take(reference: Tensor, indices: Tensor, along: int) -> Tensor:
    """`gather` at integers that are in range, along an axis of the node."""
    axes, batch = share_dynamic_axes(reference, indices)
    table = ir.assume_shape(reference.node, (*batch[: len(reference.axes)], *reference.shape))
    positions = ir.assume_shape(indices.node, (*batch[: len(indices.axes)], *indices.shape))
    shared = min(len(reference.axes), len(indices.axes))
    taken = ir.Gather(along, shared)(table, positions)
    for extra in range(len(indices.axes) - shared):  # dynamic axes that only the indices have
        taken = ir.move_axis(taken, along + extra, shared + extra)
    return Tensor(taken, axes)


def take_at(reference: Tensor, coordinates: Sequence[Tensor]) -> Tensor:
    """Internal: NumPy's `reference[*coordinates]`, for integers that are in range."""
    (offset, *others), axes = align(*coordinates)
    indexed, rest = reference.shape[: len(coordinates)], reference.shape[len(coordinates) :]
    for coordinate, length in zip(others, indexed[1:], strict=True):
        offset = ir.cast(offset, INT64) * ir.size_value(length, INT64) + ir.cast(coordinate, INT64)
    table = reference.reshaped((ir.product(indexed), *rest))
    return _take(table, Tensor(offset, axes), len(table.axes))


@operation("GatherElements/gather_elements", takes=Takes.ANYTHING)
def gather_elements(reference: Tensor, indices: Indices, axis: Any = 0) -> Tensor:
    """An element for each index, which replaces its own position along `axis`.

    For `axis=1`, the result at `[i, j]` is `reference[i, indices[i, j]]`. The indices have as many
    axes as `reference`, and are no longer than it on the others.
    """
    along = reference.node_axis(axis) - len(reference.axes)
    if indices.rank != reference.rank or any(
        isinstance(spare := length - indices.shape[k], int) and spare < 0 and k != along
        for k, length in enumerate(reference.shape)
    ):
        raise ShapeError(
            "needs indices with as many axes as the reference, and no longer than it but along "
            "`axis`.\nTo take whole slices, use C.gather."
        )
    node, coordinates = reference.node, []
    for k, node_axis in enumerate(reference.static_axes):
        if k == along:
            coordinates.append(indices.holding(to_index(indices.node, reference.shape[k])))
        else:
            node = ir.narrow(node, node_axis, 0, indices.shape[k])
            coordinates.append(Tensor(ir.positions(indices.shape, k, INT64)))
    return take_at(reference.holding(node), coordinates)


@operation("GatherND/gather_nd", takes=Takes.ANYTHING)
def gather_nd(reference: Tensor, indices: Indices) -> Tensor:
    """The elements or slices at tuples of indices, which lie along the last axis of `indices`.

    With indices of shape (n, 2), the result at `[k]` is `reference[indices[k, 0], indices[k, 1]]`.
    """
    depth = indices.shape[-1] if indices.rank else 0
    if not (isinstance(depth, int) and 1 <= depth <= reference.rank):
        raise ShapeError(
            f"needs indices whose last axis has a length from 1 to {reference.rank}: "
            "one index for each axis that is indexed."
        )
    last = indices.node.rank - 1
    columns = [
        to_index(ir.narrow(indices.node, last, k, 1), reference.shape[k]) for k in range(depth)
    ]
    return take_at(reference, [indices.holding(x).reshaped(indices.shape[:-1]) for x in columns])


@operation("OneHotOp/one_hot")
def one_hot(x: Indices, num_classes: int, sparse_output: bool = False, axis: Any = -1) -> Tensor:
    """A new axis of length `num_classes` at `axis`, with 1 at each index and 0 elsewhere.

    An index that is negative or too large gives all zeros. A product with the result looks
    rows up. With `sparse_output`, `eval` gives a result of two axes as a CSR matrix.

    >>> C.one_hot([2, 0], 3).eval()
    array([[0., 0., 1.],
           [1., 0., 0.]], dtype=float32)
    """
    if operator.index(num_classes) < 1:
        raise ShapeError(f"needs at least one class, not {num_classes}.")
    along = x.with_rank(x.rank + 1).node_axis(axis)
    given = ir.expand_dims(x.node, x.node.rank)
    index = ir.expand_dims(exact_position(x.node, num_classes), x.node.rank)
    is_class = (index >= 0) & (index < num_classes)
    positions = ir.cast(
        ir.select(is_class, index, 0), ir.INT32 if num_classes < 2**31 else ir.INT64
    )
    is_float = ir.is_float(given.dtype)
    ones = composites.keeping_nan(is_class, given) if is_float else ir.cast(is_class, FLOAT32)
    rows = ir.Sparse(num_classes)(positions, ones)
    return x.holding(ir.move_axis(rows, x.node.rank, along))


@operation("EyeLikeOp/eye_like", takes=Takes.ANYTHING)
def eye_like(x: Tensor, sparse_output: bool = True) -> Tensor:
    """Ones on the diagonal of a matrix like `x`, counting a batch axis.

    With `sparse_output`, `eval` gives a CSR matrix.
    """
    if x.node.rank != 2:
        raise ShapeError("needs an operand with exactly two axes, counting any batch axis.")
    rows, columns = [ir.positions(x.node.shape, axis, ir.INT64) for axis in (0, 1)]
    return x.holding(ir.equal(rows, columns))


@operation("TopK/top_k", output_count=2, takes=Takes.A_MIX)
def top_k(x: Tensor, k: int, axis: Any = -1, *, context: Context) -> tuple[Tensor, Tensor]:
    """Two outputs: the `k` largest elements along `axis`, largest first, and their positions.

    The positions have the dtype that those of `argmax` have.
    """
    along, last = x.node_axis(axis), x.node.rank - 1
    length = x.node.shape[along]
    if operator.index(k) < 1 or (isinstance(length, int) and k > length):
        raise ShapeError(f"cannot take {k} elements from an axis of length {length}.")
    rows = ir.move_axis(composites.counted(x.node), along, last)
    found = ir.move_axis(ir.TopIndices(k)(rows), last, along)
    largest = ir.take_along_axis(x.node, found, along)
    return x.holding(largest), x.holding(context.positions(found, length))
