"""Losses that compare an output with its target."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph.function import Function
from graphkit.graph.operation import operation, settle_by_broadcasting
from graphkit.graph.tensor import Tensor, broadcast_together
from graphkit.ir import Node, ShapeError
from graphkit.ops import composites
from graphkit.ops.reductions import reduced_axes
from graphkit.ops.scoring import scores_and_targets, without_axes

__all__ = [
    "binary_cross_entropy",
    "cross_entropy_with_softmax",
    "fmeasure",
    "squared_error",
    "weighted_binary_cross_entropy",
]


@operation("SquaredError", settle=settle_by_broadcasting)
def squared_error(output: Tensor, target: Tensor) -> Tensor:
    """The sum of the squared differences over a sample.

    >>> C.squared_error([1, 2], [0, 5]).eval().item()
    10.0
    """
    output, target = broadcast_together(output, target)
    error = output.node - target.node
    return output.holding(ir.reduce_sum(error * error, output.static_axes)).reshaped(())


@operation("CrossEntropyWithSoftmax", settle=settle_by_broadcasting)
def cross_entropy_with_softmax(
    output_vector: Tensor, target_vector: Tensor, axis: Any = -1
) -> Tensor:
    """`log(sum(exp(output))) - sum(target * output)` along `axis`.

    As in a reduction, a static axis keeps length 1, and `axis=None` covers the whole sample.

    >>> C.cross_entropy_with_softmax([0, 0], [1, 0]).eval().round(3)  # log 2
    array([0.693], dtype=float32)
    """
    scores, target = scores_and_targets(output_vector, target_vector, axis)
    axes = reduced_axes(scores, axis)
    picked = ir.reduce_sum(target.node * scores.node, axes)
    loss = scores.holding(composites.LogSumExp(axes)(scores.node) - picked)
    is_dropped = axis is None or (isinstance(axis, Axis) and not axis.is_static_axis)
    return without_axes(loss, axes) if is_dropped else loss


@operation("BinaryCrossEntropy")
def binary_cross_entropy(output: Node, target: Node) -> Node:
    """The cross entropy of each probability, with 1e-6 added inside both logarithms."""
    log = composites.GuardedLog()
    return -(target * log(output + 1e-6) + (1 - target) * log(1 - output + 1e-6))


class _LogLikelihood(composites.GuardedLog):
    """A logarithm whose slope stops at 1e30, which a weight can multiply without overflow."""

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [grad / ir.maximum(x, 1e-30)]


@operation("Logistic", settle=settle_by_broadcasting)
def weighted_binary_cross_entropy(output: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """One sum for the whole batch, of `-weight * log(probability given to the target)`.

    The gradient is CNTK's. CNTK divides the value alone by the mean weight, and this does not.
    """
    operands = broadcast_together(output, target, weight)
    p, t, w = [x.node for x in operands]
    losses = operands[0].holding(-w * _LogLikelihood()(t * p + (1 - t) * (1 - p))).masked(0)
    return Tensor(ir.reshape(ir.reduce_sum(losses, range(losses.rank)), ()))


@operation("FMeasure", settle=settle_by_broadcasting)
def _fmeasure(output: Tensor, target: Tensor, beta: float) -> Tensor:
    if output.rank != target.rank:
        raise ShapeError("needs an output and a target with the same number of axes.")
    output, target = broadcast_together(output, target)
    has_channels = output.rank == 3
    axes = output.static_axes[1:] if has_channels else output.static_axes
    hits = ir.reduce_sum(output.node * target.node, axes)
    claimed, wanted = ir.reduce_sum(output.node, axes), ir.reduce_sum(target.node, axes)
    measure = composites.GuardedDivide()((1 + beta**2) * hits, beta**2 * wanted + claimed)
    loss = output.holding(1 - measure)
    return loss if has_channels else loss.reshaped(())


def fmeasure(output: Any, target: Any, beta: float = 1) -> Function:
    """One minus the F-measure of a sample, where recall counts `beta` times as much as precision.

    A sample with three axes is an image, and gets a loss for each channel: shape (channels, 1, 1).
    """
    return _fmeasure(output, target, beta)
