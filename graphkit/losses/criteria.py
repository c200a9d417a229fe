"""Losses that compare an output with its target."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph.function import Function
from graphkit.graph.lower import Tensor, broadcast_together, settle_by_broadcasting
from graphkit.graph.operation import operation
from graphkit.ir import Node, ShapeError
from graphkit.ir.primitives.external import Watch
from graphkit.ops import composites
from graphkit.ops.math.reductions import reduced_axes
from graphkit.ops.nn.scoring import scores_and_targets, without_axes

__all__ = [
    "binary_cross_entropy",
    "cross_entropy_with_softmax",
    "fmeasure",
    "huber_loss",
    "squared_error",
    "weighted_binary_cross_entropy",
]


#: Past this logit, float32 keeps few digits of 1 - sigmoid.
_SATURATED = 8


@operation("SquaredError/squared_error", settle=settle_by_broadcasting)
def squared_error(output: Tensor, target: Tensor) -> Tensor:
    """The sum of the squared differences over a sample.

    >>> C.squared_error([1, 2], [0, 5]).eval().item()
    10.0
    """
    output, target = broadcast_together(output, target)
    error = output.node - target.node
    return output.holding(ir.reduce_sum(error * error, output.static_axes)).reshaped(())


@operation("HuberLoss/huber_loss", settle=settle_by_broadcasting)
def huber_loss(output: Tensor, target: Tensor, delta: float = 1.0) -> Tensor:
    """The sum over a sample of `error**2 / 2`, which beyond `delta` goes on as a straight line.

    >>> C.huber_loss([1, 2], [0, 5]).eval().item()  # 0.5 + 2.5
    3.0
    """
    if not delta > 0:
        raise ShapeError(f"needs a positive delta, not {delta}.")
    output, target = broadcast_together(output, target)
    losses = _Huber(delta)(output.node - target.node)
    return output.holding(ir.reduce_sum(losses, output.static_axes)).reshaped(())


class _Huber(ir.Composite):
    """Its slope is the clipped error, which stays finite where the loss does not."""

    delta: float

    def expand(self, error: Node) -> Node:
        slope = composites.clip(error, -self.delta, self.delta)
        return slope * (error - 0.5 * slope)

    def vjp(self, grad: Node, out: Node, error: Node) -> Sequence[Node]:
        return [grad * composites.clip(error, -self.delta, self.delta)]


@operation("CrossEntropyWithSoftmax/cross_entropy_with_softmax", settle=settle_by_broadcasting)
def cross_entropy_with_softmax(
    output_vector: Tensor, target_vector: Tensor, axis: Any = -1
) -> Tensor:
    """`log(sum(exp(output))) - sum(target * output)` along `axis`.

    As in a reduction, a static axis keeps length 1, and `axis=None` covers the whole sample. A
    class whose output is -inf and whose target is 0 does not count.

    >>> C.cross_entropy_with_softmax([0, 0], [1, 0]).eval().round(3)  # log 2
    array([0.693], dtype=float32)
    """
    scores, target = scores_and_targets(output_vector, target_vector, axis)
    axes = reduced_axes(scores, axis)
    is_ruled_out = ir.equal(scores.node, -math.inf) & ir.equal(target.node, 0)
    picked = ir.reduce_sum(target.node * ir.select(is_ruled_out, 0, scores.node), axes)
    loss = scores.holding(ir.LogSumExp(axes)(scores.node) - picked)
    is_dropped = axis is None or (isinstance(axis, Axis) and not axis.is_static_axis)
    return without_axes(loss, axes) if is_dropped else loss


@operation("BinaryCrossEntropy/binary_cross_entropy")
def binary_cross_entropy(output: Node, target: Node) -> Node:
    """The cross entropy of each probability, with 1e-6 added inside both logarithms.

    Of a `sigmoid`, it goes on growing with the logit where that 1e-6 would stop it, so that a
    confident mistake keeps its gradient.
    """

    def guarded(p: Node) -> Node:
        log = composites.GuardedLog()
        return -(target * log(p + 1e-6) + (1 - target) * log(1 - p + 1e-6))

    def exact(logit: Node) -> Node:
        return _times(target, _softplus(-logit)) + _times(1 - target, _softplus(logit))

    return _through_sigmoid(output, guarded, exact)


def _softplus(x: Node) -> Node:
    return composites.LogAddExp()(x, ir.literal(0, x.dtype))


def _times(weight: Node, x: Node) -> Node:
    """The product, in which a weight of 0 cancels infinity."""
    return weight * ir.select(ir.equal(weight, 0) & ir.equal(x, math.inf), 0, x)


def _through_sigmoid(
    p: Node, of_probability: Callable[[Node], Node], of_logit: Callable[[Node], Node]
) -> Node:
    """A loss by CNTK's formula. Where a sigmoid saturates, the exact one continues it."""
    moves = []
    source = p
    while isinstance(source.op, (ir.View, Watch)) and not isinstance(
        source.op, (ir.Pad, ir.Distinct)
    ):
        moves.append(source.op)
        source = source.inputs[0]
    if not isinstance(source.op, composites.Sigmoid):
        return of_probability(p)
    (logit,) = source.inputs
    for move in reversed(moves):
        logit = move(logit) if isinstance(move, ir.View) else logit
    is_saturated = ir.absolute(logit) > _SATURATED
    edge = ir.select(logit > 0, ir.literal(_SATURATED, p.dtype), -_SATURATED)
    beyond = of_logit(ir.select(is_saturated, logit, edge)) - of_logit(edge)
    return of_probability(ir.select(is_saturated, composites.Sigmoid()(edge), p)) + beyond


class _LogLikelihood(composites.GuardedLog):
    """A logarithm whose slope stops at 1e30, which a weight can multiply without overflow."""

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [grad / ir.maximum(x, 1e-30)]


@operation("Logistic/weighted_binary_cross_entropy", settle=settle_by_broadcasting)
def weighted_binary_cross_entropy(output: Tensor, target: Tensor, weight: Tensor) -> Tensor:
    """One sum for the whole batch, of `-weight * log(probability given to the target)`.

    The gradient is CNTK's. CNTK divides the value alone by the mean weight, and this does not.
    """
    operands = broadcast_together(output, target, weight)
    p, t, w = [x.node for x in operands]

    def guarded(p: Node) -> Node:
        return -_LogLikelihood()(t * p + (1 - t) * (1 - p))

    def exact(logit: Node) -> Node:
        mixed = t * composites.Sigmoid()(logit) + (1 - t) * composites.Sigmoid()(-logit)
        is_hard = ir.equal(t, 0) | ir.equal(t, 1)
        return ir.select(is_hard, _softplus((1 - 2 * t) * logit), -_LogLikelihood()(mixed))

    losses = operands[0].holding(w * _through_sigmoid(p, guarded, exact)).masked(0)
    return Tensor(ir.reshape(ir.reduce_sum(losses, range(losses.rank)), ()))


@operation("FMeasure/fmeasure", settle=settle_by_broadcasting)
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
