"""What an operation works on: an IR node whose first axes are dynamic."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from graphkit import ir
from graphkit.axis import Axis
from graphkit.ir import Node, Shape, ShapeError, Size

BATCH_AXIS = Axis.default_batch_axis()
#: The symbol for the number of samples.
BATCH = "batch"


class Tensor(NamedTuple):
    """A node, and which dynamic axes its first axes are. The rest is the shape of a sample."""

    node: Node
    axes: tuple[Axis, ...] = ()

    @property
    def shape(self) -> Shape:
        """The static shape."""
        return self.node.shape[len(self.axes) :]

    @property
    def dynamic_shape(self) -> Shape:
        """The lengths of the dynamic axes."""
        return self.node.shape[: len(self.axes)]

    @property
    def rank(self) -> int:
        """The number of static axes."""
        return self.node.rank - len(self.axes)

    @property
    def static_axes(self) -> range:
        """The node's axes that are static."""
        return range(len(self.axes), self.node.rank)

    def holding(self, node: Node) -> Tensor:
        """Another node with the same dynamic axes."""
        return Tensor(node, self.axes)

    def reshaped(self, shape: Sequence[Size]) -> Tensor:
        """The same elements with another static shape."""
        return self.holding(ir.reshape(self.node, (*self.dynamic_shape, *shape)))

    def with_rank(self, rank: int) -> Tensor:
        """The tensor with leading static axes of length 1, up to `rank`."""
        return self.reshaped((1,) * (rank - self.rank) + self.shape)

    def node_axis(self, axis: Any) -> int:
        """The node's axis for a user's static axis, which may count from the end."""
        index = static_index(axis)
        if not -self.rank <= index < self.rank:
            valid = f"an axis from {-self.rank} to {self.rank - 1}" if self.rank else "no axis"
            raise ShapeError(
                f"has no axis {index} to work along.\nGive {valid}; the batch axis is not counted."
            )
        return len(self.axes) + index % self.rank


def static_index(axis: Any) -> int:
    """A static axis, given as an integer or an `Axis`, as an integer."""
    return axis.static_axis_index() if isinstance(axis, Axis) else operator.index(axis)


def common_size(sizes: Sequence[Size]) -> Size | None:
    """The size that all of `sizes` must turn out to be, or None if two are known to differ."""
    known = {size for size in sizes if isinstance(size, int)}
    return None if len(known) > 1 else known.pop() if known else sizes[0]


def share_dynamic_axes(*tensors: Tensor) -> tuple[tuple[Axis, ...], Shape]:
    """The dynamic axes of a result of these operands, and their lengths."""
    dynamic = [tensor for tensor in tensors if tensor.axes]
    if not dynamic:
        return (), ()
    if any(tensor.axes != dynamic[0].axes for tensor in dynamic):
        raise ShapeError("needs operands with the same dynamic axes.")
    lengths = []
    for sizes in zip(*[tensor.dynamic_shape for tensor in dynamic], strict=True):
        if (length := common_size(sizes)) is None:
            raise ShapeError(f"needs batches of one size, but they have {list(sizes)} samples.")
        lengths.append(length)
    return dynamic[0].axes, tuple(lengths)


def align(*tensors: Tensor, keep: int | None = None) -> tuple[list[Node], tuple[Axis, ...]]:
    """Nodes that broadcast as the tensors do, and the dynamic axes of the result.

    Static axes line up from the right, and dynamic ones only with each other. The static axis
    `keep`, counted from the end, may differ between the operands.
    """
    axes, lengths = share_dynamic_axes(*tensors)
    rank = max(tensor.rank for tensor in tensors)
    common: dict[int, Size] = {}
    for axis in range(-rank, 0):
        sizes = [x.shape[axis] for x in tensors if x.rank >= -axis and x.shape[axis] != 1]
        if sizes and axis != keep:
            if (size := common_size(sizes)) is None:
                raise ShapeError(
                    f"cannot broadcast the lengths {sizes} on axis {axis}.\n"
                    "Shapes line up from the right, and lengths must be equal or 1: reshape an "
                    "operand, or add an axis to it with expand_dims."
                )
            common[axis] = size
    nodes = []
    for tensor in tensors:
        tensor = tensor.with_rank(rank) if tensor.axes else tensor
        shape = [
            1 if n == 1 else common.get(k, n) for k, n in enumerate(tensor.shape, -tensor.rank)
        ]
        nodes.append(ir.assume_shape(tensor.node, (*lengths[: len(tensor.axes)], *shape)))
    return nodes, axes


def broadcast_together(*tensors: Tensor) -> list[Tensor]:
    """The tensors, each repeated to fill the shape that they broadcast to."""
    nodes, axes = align(*tensors)
    shape = ir.broadcast_shapes(*[node.shape for node in nodes])
    return [Tensor(ir.broadcast(node, shape), axes) for node in nodes]
