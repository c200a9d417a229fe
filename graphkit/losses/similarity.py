"""Cosine similarities."""

import operator

from graphkit import ir
from graphkit.graph.lower import Tensor, broadcast_together, settle_by_broadcasting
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
    x: Tensor, y: Tensor, shift: int, num_negative_samples: int
) -> Tensor:
    """The cosine of each `x` with its own `y`, and then with `num_negative_samples` others.

    The others start `shift` samples further on in the batch, and wrap around its end.
    """
    if min(operator.index(shift), operator.index(num_negative_samples)) < 0:
        raise ShapeError("needs a shift and a number of negative samples that are not negative.")
    x, y = _as_vectors(x, y)
    if x.is_sequence:
        raise ShapeError("needs operands without a sequence axis.")
    samples, width = ir.product(x.dynamic_shape), num_negative_samples + 1
    own, column = [ir.positions((samples, width), axis, FLOAT64) for axis in (0, 1)]
    ahead = own + ir.select(column > 0, column + (shift - 1), 0)
    lap = ir.size_value(samples, FLOAT64)
    wrapped = ahead - ir.floor((ahead + 0.5) / lap) * lap
    partners = ir.Gather(0, 0)(ir.reshape(y.node, (samples, *y.shape)), ir.cast(wrapped, ir.INT64))
    cosines = _cosine(ir.reshape(x.node, (samples, 1, *x.shape)), partners)
    return x.holding(ir.reshape(cosines, (*x.dynamic_shape, width)))
