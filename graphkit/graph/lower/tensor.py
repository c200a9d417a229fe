"""What an operation works on: an IR node whose first axes are dynamic.

Sequences are padded to one length, and the padding repeats each sequence's last step. So whatever
is computed step by step meets no number on the padding that it does not also meet on a real step:
no NaN, and no bad index. Only operations across steps mask it, which gives it a gradient of 0.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph.lower.sparse_rows import with_rows_moved
from graphkit.ir import Node, Shape, ShapeError, Size

#: The symbol for the number of samples.
BATCH = "batch"
#: As many axes as a NumPy array can have.
MAX_RANK = 64


class Steps(Axis):
    """A sequence axis in a lowering. It equals the user's axis, and knows the sequences' lengths.

    It `is_tight` if the longest sequence has no padding. In a loop's body, tensors have only the
    `current` step on it.
    """

    def __init__(
        self, name: str, lengths: Node, is_tight: bool = True, current: Node | None = None
    ) -> None:
        super().__init__(name)
        self.lengths, self.is_tight, self.current = lengths, is_tight, current

    @property
    def column(self) -> Node:
        """The lengths, in a shape that broadcasts against (batch, steps)."""
        return ir.expand_dims(self.lengths, 1)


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

    @property
    def is_sequence(self) -> bool:
        """Whether it has a sequence axis, which is then the node's axis 1."""
        return len(self.axes) > 1

    @property
    def steps(self) -> Steps:
        """The sequence axis."""
        if not (self.is_sequence and isinstance(self.axes[1], Steps)):
            raise ShapeError("needs a sequence.\nDeclare its input with C.sequence.input_variable.")
        return self.axes[1]

    @property
    def whole_steps(self) -> Steps:
        """The sequence axis, for an operation that needs all steps at once."""
        if self.steps.current is not None:
            raise ShapeError("needs a whole sequence, so it cannot be part of a recurrence.")
        return self.steps

    @property
    def positions(self) -> Node:
        """The int64 number of each step, in a shape that broadcasts against (batch, steps)."""
        current = self.steps.current
        return ir.Iota(self.node.shape[1], ir.INT64)() if current is None else current

    @property
    def sample_count(self) -> Node:
        """How many samples there are, each step counting as one, as an int64 scalar."""
        if self.is_sequence:
            return ir.reshape(ir.reduce_sum(self.whole_steps.lengths, [0]), ())
        return ir.size_value(ir.product(self.dynamic_shape), ir.INT64)

    def masked(self, fill: float) -> Node:
        """The node with `fill` on any padding."""
        if not self.is_sequence:
            return self.node
        is_real = per_step(self.positions < self.whole_steps.column, self.node)
        return ir.select(is_real, self.node, filler(fill, self.node.dtype))

    def repadded(self, length: Size | None = None) -> Tensor:
        """The sequences with their padding made to repeat the last step, up to `length` in all."""
        steps = ir.Iota(self.node.shape[1] if length is None else length, ir.INT64)()
        return self.holding(take_steps(self.node, ir.minimum(steps, self.whole_steps.column - 1)))

    def padded_to(self, length: Size) -> Tensor:
        """The same sequences with another amount of padding."""
        return self if length == self.node.shape[1] else self.repadded(length)

    def holding(self, node: Node) -> Tensor:
        """Another node with the same dynamic axes."""
        return Tensor(node, self.axes)

    def reshaped(self, shape: Sequence[Size]) -> Tensor:
        """The same elements with another static shape."""
        return self.holding(ir.reshape(self.node, (*self.dynamic_shape, *shape)))

    def with_rank(self, rank: int) -> Tensor:
        """The tensor with leading static axes of length 1, up to `rank`."""
        if (total := len(self.axes) + rank) > MAX_RANK:
            raise ShapeError(f"needs {total} axes, and a tensor has at most {MAX_RANK}.")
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


def filler(value: float, dtype: np.dtype) -> float:
    """A number to pad with. Among integers, an infinity stands for the largest or the smallest."""
    if ir.is_float(dtype):
        return value
    low, high = (0, 1) if dtype == ir.BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if math.isinf(value):
        return high if value > 0 else low
    if not (low <= value <= high and value == int(value)):
        raise ShapeError(f"cannot fill in {value}, which {dtype} cannot hold.")
    return value


def per_step(values: Node, like: Node) -> Node:
    """Values for each sample or step, with axes of length 1 for the other axes of `like`."""
    return ir.reshape(values, values.shape + (1,) * (like.rank - values.rank))


def take_steps(sequences: Node, positions: Node) -> Node:
    """Of each sequence, the steps at its row of `positions`, which are in range."""
    positions = ir.assume_shape(positions, (sequences.shape[0], *positions.shape[1:]))
    if sequences.rank == 2:  # steps that are single numbers
        return ir.Gather(1, 1)(sequences, positions)
    return with_rows_moved(sequences, lambda x: ir.Gather(1, 1)(x, positions))


def static_index(axis: Any) -> int:
    """A static axis, given as an integer or an `Axis`, as an integer."""
    if isinstance(axis, Axis) and axis._index is None:
        raise ShapeError(f"cannot work along {axis!r}.\nGive a static axis.")
    return axis.static_axis_index() if isinstance(axis, Axis) else operator.index(axis)


def common_size(sizes: Sequence[Size]) -> Size | None:
    """The size that all of `sizes` must turn out to be, or None if two are known to differ."""
    known = {size for size in sizes if isinstance(size, int)}
    return None if len(known) > 1 else known.pop() if known else sizes[0]


def share_dynamic_axes(*tensors: Tensor) -> tuple[tuple[Axis, ...], Shape]:
    """The dynamic axes of a result of these operands, and their lengths."""
    axes = max([tensor.axes for tensor in tensors], key=len)
    if any(tensor.axes != axes[: len(tensor.axes)] for tensor in tensors):
        raise ShapeError(
            "needs operands on one sequence axis.\nReduce one with C.sequence.last or the like, or "
            "if their lengths are equal, say so with C.reconcile_dynamic_axes."
        )
    lengths = []
    for axis in range(len(axes)):
        sizes = [tensor.node.shape[axis] for tensor in tensors if len(tensor.axes) > axis]
        if (length := common_size(sizes)) is None:
            raise ShapeError(f"needs batches of one size, but they have {sizes} samples.")
        lengths.append(length)
    return axes, tuple(lengths)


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
            common[axis] = ir.broadcast_size(sizes, size)
    nodes = []
    for tensor in tensors:
        tensor = tensor.with_rank(rank) if tensor.axes else tensor
        shape = [
            1 if n == 1 else common.get(k, n) for k, n in enumerate(tensor.shape, -tensor.rank)
        ]
        node = ir.stretch(tensor.node, (*lengths[: len(tensor.axes)], *shape))
        nodes.append(ir.expand_dims(node, 1) if 0 < len(tensor.axes) < len(axes) else node)
    return nodes, axes


def repeated_along(x: Tensor, *others: Tensor) -> Tensor:
    """`x`, repeated along the dynamic axes that only the others have."""
    axes, lengths = share_dynamic_axes(x, *others)
    own = ir.assume_shape(x.node, (*lengths[: len(x.axes)], *x.shape))
    own = ir.expand_dims(own, 1) if 0 < len(x.axes) < len(axes) else own
    return Tensor(ir.broadcast(own, (*lengths, *x.shape)), axes)


def broadcast_together(*tensors: Tensor) -> list[Tensor]:
    """The tensors, each repeated to fill the shape that they broadcast to."""
    nodes, axes = align(*tensors)
    shape = ir.broadcast_shapes(*[node.shape for node in nodes])
    return [Tensor(ir.broadcast(node, shape), axes) for node in nodes]
