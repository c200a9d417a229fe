"""Internal: how operations compute on values that are laid out across the ranks.

There is one rule for each kind of operation. It picks a layout for each operand and names that of
the result, and the operation's own definition then runs on this rank's parts. Without a rule, an
operation runs on the whole values, which is always right. Axes count from the end.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from graphkit.distributed import job
from graphkit.distributed.layouts import (
    Layout,
    Partial,
    Replicated,
    Split,
    laid_out,
    layout_now,
    part_of,
)
from graphkit.graph import upward
from graphkit.graph.lower import Lowering, OperationNode, Tensor
from graphkit.ops.math.reductions import reduced_axes

#: For these, the result for a sum of operands is the sum of the results.
_LINEAR = {"plus", "minus", "negate", "alias", "sum", "mean", "splice", "reduce_sum", "reduce_mean"}
#: Reductions whose results for the parts add up, and those that can be applied to them once more.
_ADDING = {"reduce_sum", "reduce_mean", "reduce_l1", "reduce_sum_square"}
_REPEATABLE = {"reduce_max", "reduce_min", "reduce_prod", "reduce_l2", "reduce_log_sum_exp"}


class _Application(NamedTuple):
    node: OperationNode
    operands: list[Tensor]
    lowering: Lowering

    @property
    def split_axes(self) -> list[int | None]:
        layouts = map(layout_now, self.operands)
        return [layout.axis if isinstance(layout, Split) else None for layout in layouts]

    def on_parts(self, layouts: Sequence[Layout], result: Layout, divisor: int = 1) -> Tensor:
        pairs = zip(self.operands, layouts, strict=True)
        (part,) = self.node.run_definition(
            [part_of(self.lowering, *pair) for pair in pairs], self.lowering
        )
        node = part.node if divisor == 1 else part.node / divisor
        return laid_out(self.lowering, part.holding(node), result)


def _on_parts(node: OperationNode, operands: list[Tensor], lowering: Lowering) -> Tensor | None:
    operation, given = node.operation, _Application(node, operands, lowering)
    is_reduction = operation.definition.__module__ == reduced_axes.__module__
    if (operation.takes_context and not is_reduction) or lowering.step is not None:
        return None
    if node.label in _LINEAR and all(layout_now(x) == Partial() for x in operands):
        return given.on_parts([Partial()] * len(operands), Partial())
    if all(axis is None for axis in given.split_axes):
        return None
    if operation.is_elementwise or node.op_name == "Splice":
        return _side_by_side(given)
    if node.op_name == "Times":
        return _product(given, node.attributes["output_rank"])
    return _reduction(given, **node.attributes) if is_reduction else None


def _side_by_side(given: _Application) -> Tensor | None:
    """The result is split as the first split operand is. Those that broadcast there stay whole."""
    axis = next(axis for axis in given.split_axes if axis is not None)
    lengths = [x.shape[axis] if x.rank >= -axis else 1 for x in given.operands]
    (whole,) = given.node.run_definition(given.operands, given.lowering)
    if whole.shape[axis] not in lengths or not isinstance(whole.shape[axis], int):
        return None  # they are joined along that very axis
    return given.on_parts([Replicated() if n == 1 else Split(axis) for n in lengths], Split(axis))


def _product(given: _Application, outputs: int) -> Tensor | None:
    """A split axis is kept, or else summed over. The right operand, the weights, stays put."""
    left, right = given.split_axes
    summed = given.operands[1].rank - outputs
    if summed < 0:
        return None
    if right is not None and right >= -outputs:
        return given.on_parts([Replicated(), Split(right)], Split(right))
    if right is not None:
        return given.on_parts([Split(right + outputs), Split(right)], Partial())
    assert left is not None
    if left >= -summed:
        return given.on_parts([Split(left), Split(left - outputs)], Partial())
    return given.on_parts([Split(left), Replicated()], Split(left + summed - outputs))


def _reduction(given: _Application, axis: Any, keepdims: bool = True) -> Tensor | None:
    """Along other axes, the result stays split. Along the split one, the parts' results combine."""
    (x,), (split,), label = given.operands, given.split_axes, given.node.label
    assert split is not None
    gone = [k - x.node.rank for k in reduced_axes(x, axis, masks_padding=True)]
    if split not in gone:
        shift = 0 if keepdims else sum(k > split for k in gone)
        return given.on_parts([Split(split)], Split(split + shift))
    if label in _ADDING:
        return given.on_parts(
            [Split(split)], Partial(), job.size() if label == "reduce_mean" else 1
        )
    if label in _REPEATABLE:
        own = given.node.operation.definition(part_of(given.lowering, x, Split(split)), split)
        return given.node.run_definition(
            [laid_out(given.lowering, own, Split(split))], given.lowering
        )[0]
    return None


upward.compute_on_parts = _on_parts
