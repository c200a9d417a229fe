"""Measures of a model's quality that are not differentiated."""

from __future__ import annotations

from typing import Any

from graphkit import ir
from graphkit.graph.operation import operation
from graphkit.graph.tensor import Tensor, broadcast_together
from graphkit.ops.activations import one_at_maximum

__all__ = ["classification_error"]


@operation("ClassificationError")
def classification_error(output_vector: Tensor, target_vector: Tensor, axis: Any = -1) -> Tensor:
    """1 where the first largest score is not at the target's class."""
    scores, target = broadcast_together(output_vector, target_vector)
    along = scores.node_axis(axis)
    return scores.holding(
        1 - ir.reduce_sum(one_at_maximum(scores.node, along) * target.node, [along])
    )
