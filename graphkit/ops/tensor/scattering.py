"""Writing at positions that come from data: the counterparts of `gather`."""

from collections.abc import Sequence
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
from graphkit.ir import INT64, Composite, Node, ShapeError, TensorType
from graphkit.ops.tensor.folding import folded_into_rows
from graphkit.ops.tensor.indexing import to_index

__all__ = ["scatter", "scatter_add", "scatter_max"]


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


class ScatterMax(Composite):
    """Internal: like `ir.Put`, but each element becomes the largest of itself and its updates."""

    gather: ir.Gather

    def infer(self, *inputs: Node) -> TensorType:
        return inputs[0].type

    def expand(self, table: Node, positions: Node, updates: Node) -> Node:
        if 0 in (table.size, updates.size):
            return table
        axis, shared, samples = self.gather.axis, self.gather.shared, positions.shape[:-1]
        # The tables of all samples become one, in which each sample has rows of its own.
        moved, updates = [ir.move_axis(x, axis, shared) for x in (table, updates)]
        count, length = ir.product(samples), table.shape[axis]
        starts = ir.Iota(count, INT64)() * ir.size_value(length, INT64)
        targets = ir.cast(positions, INT64) + ir.reshape(starts, (*samples, 1))
        width = ir.product(moved.shape[shared + 1 :])
        rows = folded_into_rows(
            ir.reshape(moved, (count * length, width)),
            ir.reshape(targets, (targets.size,)),
            ir.reshape(updates, (targets.size, width)),
            "maximum",
        )
        return ir.move_axis(ir.reshape(rows, moved.shape), shared, axis)

    def vjp(self, grad: Node, out: Node, *inputs: Node) -> Sequence[Node | None]:
        table, positions, updates = inputs
        is_kept, has_won = ir.equal(table, out), ir.equal(updates, self.gather(out, positions))
        winners = ir.ScatterAdd(self.gather, table.shape)(positions, ir.cast(has_won, grad.dtype))
        share = grad / ir.maximum(winners + ir.cast(is_kept, grad.dtype), 1)
        for_updates = ir.select(has_won, self.gather(share, positions), 0)
        return [ir.select(is_kept, share, 0), None, for_updates]


@operation("ScatterMax/scatter_max", takes=Takes.NUMBERS)
def scatter_max(target: Tensor, indices: Indices, updates: Tensor, axis: Any = 0) -> Tensor:
    """`target`, raised to `updates` in its slices at `indices` along `axis` where they are larger.

    The updates broadcast to the shape of `gather(target, indices, axis)`. A slice that no index
    names stays as it is. NaN is passed on, and equal maxima share the gradient evenly.

    >>> C.scatter_max([0, 0, 0], [2, 0, 2], [7, -1, 5]).eval()
    array([0., 0., 7.], dtype=float32)
    """
    table, gather, positions, rows = _writes(target, indices, updates, axis)
    if positions.shape[-1] == 0:
        return table
    return table.holding(ScatterMax(gather)(table.node, positions, rows))
