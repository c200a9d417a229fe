"""Cosine similarities."""

import operator

from graphkit import ir
from graphkit.graph.lower import Context, Tensor, broadcast_together, settle_by_broadcasting
from graphkit.graph.operation import operation
from graphkit.ir import FLOAT64, Node, ShapeError
from graphkit.ops import composites

__all__ = ["cosine_distance", "cosine_distance_with_negative_samples"]


def _as_vectors(x: Tensor, y: Tensor) -> list[Tensor]:
    """Flat samples of one length. Those of equal size are not broadcast, whatever their shapes."""
    if ir.product(x.shape) == ir.product(y.shape):
        y = y.reshaped(x.shape)
    return [each.reshaped([ir.product(each.shape)]) for each in broadcast_together(x, y)]


def _cosine(x: Node, y: Node) -> Node:
    """Along the last axis, which keeps length 1. It is 0 if either vector is."""
    last = (x.rank - 1,)
    lengths = composites.Norm(last)(x) * composites.Norm(last)(y)
    return composites.GuardedDivide()(ir.reduce_sum(x * y, last), lengths)


@operation("CosDistance/cosine_distance", settle=settle_by_broadcasting)
def cosine_distance(x: Tensor, y: Tensor) -> Tensor:
    """The cosine of the angle between two samples: a similarity, in spite of its name."""
    x, y = _as_vectors(x, y)
    return x.holding(_cosine(x.node, y.node)).reshaped(())


@operation(
    "CosDistanceWithNegativeSamples/cosine_distance_with_negative_samples",
    settle=settle_by_broadcasting,
)
def cosine_distance_with_negative_samples(
    x: Tensor, y: Tensor, shift: int, num_negative_samples: int, *, context: Context
) -> Tensor:
    """The cosine of each `x` with its own `y`, and then with `num_negative_samples` others.

    The others start `shift` samples further on in the batch, and wrap around its end. Of
    sequences, all first steps come first, then all second ones; a step that one lacks gives 0.
    """
    if min(operator.index(shift), operator.index(num_negative_samples)) < 0:
        raise ShapeError("needs a shift and a number of negative samples that are not negative.")
    x, y = _as_vectors(x, y)
    if not x.is_sequence:
        return x.holding(_against_others(x.node, y.node, shift, num_negative_samples + 1))
    steps, padded = x.whole_steps, x.node.shape[1]
    longest = padded if steps.is_tight else context.lowering.longest(steps.lengths)
    by_step = [ir.move_axis(each.padded_to(longest).masked(0), 1, 0) for each in (x, y)]
    cosines = _against_others(by_step[0], by_step[1], shift, num_negative_samples + 1)
    return x.holding(ir.move_axis(cosines, 0, 1)).repadded(padded)


def _against_others(x: Node, y: Node, shift: int, width: int) -> Node:
    """For each vector of `x`, its cosines with `width` of those of `y`."""
    samples, length = ir.product(x.shape[:-1]), x.shape[-1]
    own, column = [ir.positions((samples, width), axis, FLOAT64) for axis in (0, 1)]
    ahead = own + ir.select(column > 0, column + (shift - 1), 0)
    lap = ir.size_value(samples, FLOAT64)
    wrapped = ahead - ir.floor((ahead + 0.5) / lap) * lap
    partners = ir.Gather(0, 0)(ir.reshape(y, (samples, length)), ir.cast(wrapped, ir.INT64))
    cosines = _cosine(ir.reshape(x, (samples, 1, length)), partners)
    return ir.reshape(cosines, (*x.shape[:-1], width))
