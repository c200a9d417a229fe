"""Putting elements in order."""

from typing import Any

from graphkit import ir
from graphkit.graph.lower import Context, Tensor
from graphkit.graph.nodes import Takes
from graphkit.graph.operation import operation
from graphkit.ir import INT64, Node
from graphkit.ops import composites

__all__ = ["argsort", "sort"]


def sorted_positions(keys: Node, axis: int, is_descending: bool) -> Node:
    """Internal: the int64 positions along `axis`, in the order of their keys."""
    length, last = keys.shape[axis], keys.rank - 1
    if length == 0:
        return ir.full(keys.shape, 0, INT64)
    rows, top = ir.move_axis(composites.counted(keys), axis, last), ir.TopIndices(length)
    # Negating the keys would misplace NaN and the most negative integer.
    rising = ir.size_value(length - 1, INT64) - ir.flip(top(ir.flip(rows, last)), last)
    return ir.move_axis(top(rows) if is_descending else rising, last, axis)


def _along(x: Tensor, axis: Any) -> tuple[Node, int]:
    if axis is None:
        return x.reshaped([ir.product(x.shape)]).node, len(x.axes)
    return x.node, x.node_axis(axis)


@operation("Sort/sort", takes=Takes.ANYTHING)
def sort(x: Tensor, axis: Any = -1, descending: bool = False) -> Tensor:
    """The elements in rising order along `axis`, or for None, a whole sample's as a vector.

    NaN counts as the largest.

    >>> C.sort([3, 1, 2]).eval()
    array([1., 2., 3.], dtype=float32)
    """
    keys, along = _along(x, axis)
    return x.holding(ir.take_along_axis(keys, sorted_positions(keys, along, descending), along))


@operation("Argsort/argsort", takes=Takes.A_MIX)
def argsort(x: Tensor, axis: Any = -1, descending: bool = False, *, context: Context) -> Tensor:
    """The positions that `sort` takes its elements from. Equal elements keep their order.

    The positions have the dtype that those of `argmax` have.

    >>> C.argsort([3, 1, 3, 2], descending=True).eval()
    array([0., 2., 3., 1.], dtype=float32)
    """
    keys, along = _along(x, axis)
    found = sorted_positions(keys, along, descending)
    return x.holding(context.positions(found, keys.shape[along]))
