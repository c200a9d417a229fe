"""Loss functions."""

from __future__ import annotations

from typing import Any

from graphkit import ir
from graphkit.graph.operation import operation
from graphkit.graph.tensor import Tensor, broadcast_together
from graphkit.ir import Node
from graphkit.ops import composites

__all__ = ["binary_cross_entropy", "cosine_distance", "cross_entropy_with_softmax", "squared_error"]


@operation("SquaredError")
def squared_error(output: Tensor, target: Tensor) -> Tensor:
    """The sum of the squared differences over a sample."""
    output, target = broadcast_together(output, target)
    error = output.node - target.node
    return output.holding(ir.reduce_sum(error * error, output.static_axes)).reshaped(())


@operation("CrossEntropyWithSoftmax")
def cross_entropy_with_softmax(
    output_vector: Tensor, target_vector: Tensor, axis: Any = -1
) -> Tensor:
    """`log(sum(exp(output))) - sum(target * output)` along `axis`, which keeps length 1."""
    scores, target = broadcast_together(output_vector, target_vector)
    axes = (scores.node_axis(axis),)
    picked = ir.reduce_sum(target.node * scores.node, axes)
    return scores.holding(composites.LogSumExp(axes)(scores.node) - picked)


@operation("BinaryCrossEntropy")
def binary_cross_entropy(output: Node, target: Node) -> Node:
    """The cross entropy of each probability, with 1e-6 added inside both logarithms."""
    log = composites.GuardedLog()
    return -(target * log(output + 1e-6) + (1 - target) * log(1 - output + 1e-6))


@operation("CosDistance")
def cosine_distance(x: Tensor, y: Tensor) -> Tensor:
    """The cosine of the angle between two samples: a similarity, in spite of its name."""
    x, y = broadcast_together(x, y)
    axes = tuple(x.static_axes)
    lengths = composites.Norm(axes)(x.node) * composites.Norm(axes)(y.node)
    return x.holding(
        composites.GuardedDivide()(ir.reduce_sum(x.node * y.node, axes), lengths)
    ).reshaped(())
