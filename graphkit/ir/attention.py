"""Scaled dot-product attention and its gradients, kept whole so that no score need be stored.

The operands are queries, keys and values, as stacks of matrices with equal leading axes. Then come
masks that broadcast to (..., queries, keys). One of truth values says which keys a query sees. One
of integers, with a single column, says how many of the first keys it sees.
"""

from collections.abc import Sequence

import numpy as np

from graphkit.ir.autodiff import partials
from graphkit.ir.node import BOOL, INT64, Composite, Node, TensorType
from graphkit.ir.primitives.elementwise import select, size_value, sqrt
from graphkit.ir.primitives.reductions import matmul, reduce_sum, transpose_matrix
from graphkit.ir.primitives.sources import Iota
from graphkit.ir.softmax import Softmax


def attention_weights(queries: Node, keys: Node, *masks: Node) -> Node:
    """How much each query takes from each key. One that sees none takes nothing."""
    scores = matmul(queries, transpose_matrix(keys)) / _root_of_width(keys)
    flags = [x if x.dtype == BOOL else Iota(keys.shape[-2], INT64)() < x for x in masks]

    def masked(x: Node, fill: float) -> Node:
        for is_seen in flags:
            x = select(is_seen, x, fill)
        return x

    lowest = float(np.finfo(scores.dtype).min)  # a row of -inf would give NaN
    return masked(Softmax((scores.rank - 1,))(masked(scores, lowest)), 0)


class Attention(Composite):
    """For each query, the weighted sum of the values."""

    def infer(self, *inputs: Node) -> TensorType:
        queries, _, values = inputs[:3]
        return TensorType((*queries.shape[:-1], values.shape[-1]), values.dtype)

    def expand(self, queries: Node, keys: Node, values: Node, *masks: Node) -> Node:
        return matmul(attention_weights(queries, keys, *masks), values)

    def vjp(self, grad: Node, out: Node, *inputs: Node) -> Sequence[Node | None]:
        return [AttentionGradient(k)(grad, *inputs) if k < 3 else None for k in range(len(inputs))]


class AttentionGradient(Composite):
    """The gradient for the queries (0), keys (1) or values (2). That of the result comes first."""

    operand: int

    def infer(self, *inputs: Node) -> TensorType:
        return inputs[1 + self.operand].type

    def expand(self, grad: Node, queries: Node, keys: Node, values: Node, *masks: Node) -> Node:
        weights = attention_weights(queries, keys, *masks)
        if self.operand == 2:
            return matmul(transpose_matrix(weights), grad)
        for_weights = matmul(grad, transpose_matrix(values))
        mean = reduce_sum(weights * for_weights, [grad.rank - 1])
        for_scores = weights * (for_weights - mean) / _root_of_width(keys)
        if self.operand == 1:
            return matmul(transpose_matrix(for_scores), queries)
        return matmul(for_scores, keys)

    def vjp(self, grad: Node, out: Node, *inputs: Node) -> Sequence[Node]:
        return partials(self.expand, inputs, grad)


def _root_of_width(keys: Node) -> Node:
    return sqrt(size_value(keys.shape[-1], keys.dtype))
