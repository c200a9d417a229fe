"""Attention for a library that takes bfloat16, gives bfloat16, and knows no mask but the causal."""

from collections.abc import Sequence

import numpy as np

from graphkit import ir
from graphkit.compiler.access import Native
from graphkit.compiler.attention import Attend, AttendBack
from graphkit.compiler.tensor_cores import narrowed
from graphkit.ir import FLOAT32, INT64, Node, TensorType
from graphkit.ir.sizes import divides, estimate, symbols_of

_MIN_QUERIES, _MAX_WIDTH = 32, 128


class NarrowAttend(Native):
    """From queries, keys and values: the result, and the log of each query's sum of exponentials.

    If it `is_back`, those two and the result's gradient follow, and it gives the three gradients.
    """

    is_causal: bool
    is_back: bool
    results: tuple[TensorType, ...]
    has_parts = True

    def infer(self, *inputs: Node) -> TensorType:
        return TensorType((), ir.BOOL)

    def plain(self, *inputs: Node) -> list[Node]:
        """The same values from graphkit's own kernels."""
        queries, keys, values, *others = [ir.cast(x, FLOAT32) for x in inputs]
        column = TensorType((*queries.shape[:-1], 1), FLOAT32)
        seen = ir.positions(column.shape, queries.rank - 2, INT64) + 1
        limits = seen if self.is_causal else ir.size_value(keys.shape[-2], INT64)
        operands = queries, keys, values, ir.broadcast(limits, column.shape)
        if self.is_back:
            (result, logarithm, grad), ones = others, ir.full(column.shape, 1, FLOAT32)
            mean = ir.reduce_sum(grad * result, [grad.rank - 1])
            back = AttendBack((queries.type, keys.type, values.type), False)
            found = ir.results_of(back(grad, logarithm, ones, mean, *operands))
        else:
            result, largest, share = ir.results_of(
                Attend((queries.type, column, column), False)(*operands)
            )
            found = [result, largest - ir.log(share)]
        return [ir.cast(x, kind.dtype) for x, kind in zip(found, self.results, strict=True)]


def in_bfloat16(node: Node) -> Node | None:
    """Attention or one of its gradients in this form, if its operands are rounded to bfloat16."""
    if not isinstance(node.op, (ir.Attention, ir.AttentionGradient)):
        return None
    first = isinstance(node.op, ir.AttentionGradient)
    factors = [x for x in map(narrowed, node.inputs[: first + 3]) if x is not None]
    if len(factors) < first + 3 or 0 in (x.size for x in factors):
        return None
    (queries, keys, values), masks = factors[first:], node.inputs[first + 3 :]
    width = queries.shape[-1]
    if values.shape[-1] != width or not divides(8, width) or estimate(width, 2**9) > _MAX_WIDTH:
        return None
    if estimate(queries.shape[-2]) < _MIN_QUERIES or (
        masks and not _is_causal(masks, queries, keys)
    ):
        return None
    types = queries.type, TensorType((*queries.shape[:-1], 1), FLOAT32)
    found = ir.results_of(NarrowAttend(bool(masks), False, types)(queries, keys, values))
    if isinstance(node.op, ir.Attention):
        return ir.cast(found[0], FLOAT32)
    back = NarrowAttend(bool(masks), True, (queries.type, keys.type, values.type))
    gradients = ir.results_of(back(queries, keys, values, *found, factors[0]))
    return ir.cast(gradients[node.op.operand], FLOAT32)


def _is_causal(masks: Sequence[Node], queries: Node, keys: Node) -> bool:
    """Whether there is one constant mask, by which query k sees the first k + 1 of as many keys."""
    count, limits = queries.shape[-2], masks[0]
    if len(masks) > 1 or limits.dtype != INT64 or not limits.size == keys.shape[-2] == count:
        return False
    values: dict[Node, np.ndarray] = {}
    for node in ir.toposort([limits]):
        is_plain = isinstance(node.op, (ir.Elementwise, ir.View, ir.Iota, ir.Literal))
        if not is_plain or symbols_of(*node.shape) or limits.shape[-2:] != (count, 1):
            return False
        values[node] = node.op.reference(*[values[x] for x in node.inputs])
    return np.array_equal(values[limits].ravel(), np.arange(estimate(count)) + 1)
