"""Shifting and scaling by statistics that need no state."""

from __future__ import annotations

from typing import Any

from graphkit import ir
from graphkit.graph.operation import operation
from graphkit.graph.tensor import Tensor
from graphkit.ir import Node, ShapeError
from graphkit.ops import composites

__all__ = ["image_scaler", "mean_variance_normalization", "per_dim_mean_variance_normalize"]


@operation("MeanVarianceNormalization")
def mean_variance_normalization(
    operand: Tensor,
    epsilon: float = 1e-05,
    use_stats_across_channels: bool = False,
    do_variance_scaling: bool = True,
) -> Tensor:
    """Each channel (the first axis) less its mean, over its standard deviation plus `epsilon`."""
    if epsilon < 0:
        raise ShapeError(f"needs an epsilon that is not negative, not {epsilon}.")
    axes = operand.static_axes
    axes = axes if use_stats_across_channels or operand.rank < 2 else axes[1:]
    centred = operand.node - ir.reduce_mean(operand.node, axes)
    if not do_variance_scaling:
        return operand.holding(centred)
    count = ir.size_value(ir.product(centred.shape[axis] for axis in axes), centred.dtype)
    deviation = composites.Norm(tuple(axes))(centred) / ir.sqrt(count)
    return operand.holding(composites.GuardedDivide()(centred, deviation + epsilon))


@operation("PerDimMeanVarianceNormalize")
def per_dim_mean_variance_normalize(operand: Node, mean: Node, inv_stddev: Node) -> Node:
    """(operand - mean) * inv_stddev."""
    return (operand - mean) * inv_stddev


@operation("ImageScaler")
def image_scaler(x: Tensor, scalar: float, biases: Any) -> Tensor:
    """`scalar * x`, plus one bias for each channel (the first axis)."""
    if x.rank != 3 or x.shape[0] != len(biases):
        raise ShapeError(
            "needs an image of shape (channels, height, width), and a bias for each channel."
        )
    offsets = ir.concatenate([ir.full((1, 1, 1), bias, x.node.dtype) for bias in biases], 0)
    return x.holding(x.node * scalar + offsets)
