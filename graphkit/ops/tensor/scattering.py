"""Writing at positions that come from data: the counterparts of `gather`."""

from typing import Any, NamedTuple

from graphkit import ir
from graphkit.graph.lower import (
    Indices,
    Tensor,
    broadcast_together,
    common_size,
    share_dynamic_axes,
)
from graphkit.graph.nodes import Takes
from graphkit.graph.operation import operation
from graphkit.ir import Node, ShapeError
from graphkit.ops.tensor.indexing import to_index

__all__ = ["scatter", "scatter_add"]


class _Writes(NamedTuple):
    """The operands of a scatter. `gather(target.node, positions)` has the shape of `updates`."""

    target: Tensor
    gather: ir.Gather
    #: For each sample that has its own, a vector of integers that are in range.
    positions: Node
    updates: Node


def _writes(target: Tensor, indices: Tensor, updates: Tensor, axis: Any) -> _Writes:
    along = target.node_axis(axis) - len(target.axes)
    shape = (*target.shape[:along], *indices.shape, *target.shape[along + 1 :])
    pairs = zip(reversed(updates.shape), reversed(shape), strict=False)
    if updates.rank > len(shape) or any(a != 1 and common_size((a, b)) is None for a, b in pairs):
        raise ShapeError(f"needs updates that broadcast to {shape}, the shape that gather gives.")
    axes, lengths = share_dynamic_axes(target, indices, updates)

    def filling(x: Tensor, shape: ir.Shape) -> Node:
        like = Tensor(ir.full((*lengths, *shape), 0, x.node.dtype), axes)
        return ir.assume_shape(broadcast_together(like, x)[1].node, like.node.shape)

    table, count = filling(target, target.shape), ir.product(indices.shape)
    positions = to_index(indices.reshaped([count]).node, target.shape[along])
    positions = ir.assume_shape(positions, (*lengths[: len(indices.axes)], count))
    gather = ir.Gather(len(axes) + along, len(indices.axes))
    rows = ir.reshape(filling(updates, shape), gather.result_shape(table.shape, positions.shape))
    return _Writes(Tensor(table, axes), gather, positions, rows)


@operation("ScatterAdd/scatter_add", takes=Takes.NUMBERS)
def scatter_add(target: Tensor, indices: Indices, updates: Tensor, axis: Any = 0) -> Tensor:
    """`target` with `updates` added to its slices at `indices` along `axis`.

    The updates broadcast to the shape of `gather(target, indices, axis)`. Repeated indices add up.

    >>> C.scatter_add([0, 0, 0], [2, 0, 2], [1, 10, 100]).eval()
    array([ 10.,   0., 101.], dtype=float32)
    """
    table, gather, positions, rows = _writes(target, indices, updates, axis)
    return table.holding(table.node + ir.ScatterAdd(gather, table.node.shape)(positions, rows))


@operation("Scatter/scatter", takes=Takes.ANYTHING)
def scatter(target: Tensor, indices: Indices, updates: Tensor, axis: Any = 0) -> Tensor:
    """`target` with its slices at `indices` along `axis` replaced by `updates`.

    The updates broadcast to the shape of `gather(target, indices, axis)`. Among repeated indices
    the last wins, and whatever is overwritten gets no gradient.
    """
    table, gather, positions, rows = _writes(target, indices, updates, axis)
    if positions.shape[-1] == 0:
        return table
    return table.holding(ir.Put(gather)(table.node, positions, rows))
