"""Recognising attention as exporters spell it out: two products around a softmax."""

import math
from collections import Counter

from graphkit import ir
from graphkit.compiler.attention import FAR_BELOW, attended, suits_tiles
from graphkit.ir import Node
from graphkit.ir.sizes import estimate, symbols_of


class _Chain:
    """A walk from the weights back to the scores. It `is_plain` while nothing else uses a value."""

    def __init__(self, node: Node, uses: Counter[Node]) -> None:
        self._uses, self.is_plain, self._shape = uses, True, node.shape
        self.move_to(node)

    def move_to(self, node: Node, readers: int = 1) -> None:
        """Go to an operand, and on through views that leave its rows as they are."""
        while True:
            self.is_plain &= self._uses[node] == readers
            if isinstance(node.op, ir.AssumeShape) and node.shape == self._shape:
                self._shape = node.inputs[0].shape
            elif not (
                isinstance(node.op, (ir.Reshape, ir.Distinct))
                and node.inputs[0].shape[-1:] == node.shape[-1:]
            ):
                break
            node, readers = node.inputs[0], 1
        self.node = node
        # Old files flatten the rows for a softmax.
        self.is_plain &= node.shape == self._shape or isinstance(node.op, ir.Softmax)

    @property
    def function(self) -> str | None:
        """The name of the node's op, if that is elementwise."""
        return self.node.op.name if isinstance(self.node.op, ir.Elementwise) else None


def as_attention(product: Node, uses: Counter[Node]) -> Node | None:
    """`softmax(queries @ keys * scale + bias) @ values`, for a kernel that stores no scores."""
    chain, values = _Chain(product.inputs[0], uses), product.inputs[1]
    drops_nan = chain.function == "select" and _replaces_nan_by_0(chain.node)
    if drops_nan:
        chain.move_to(chain.node.inputs[2], readers=3)
    if chain.node.op != ir.Softmax((chain.node.rank - 1,)):
        return None
    chain.move_to(chain.node.inputs[0])
    maskings, scale = [], ir.literal(1, product.dtype)
    while chain.function in ("add", "select"):
        if (place := _place_of_scores(chain.node)) is None:
            return None
        maskings.append((chain.node, place))
        chain.move_to(chain.node.inputs[place])
    while chain.function in ("multiply", "divide") and chain.node.inputs[1].size == 1:
        scores, factor = chain.node.inputs
        scale = chain.node.op(scale, ir.reshape(factor, ()))
        chain.move_to(scores)
    if not ((scores := chain.node).op == ir.MatMul() and chain.is_plain):
        return None
    queries, keys = scores.inputs[0], ir.transpose_matrix(scores.inputs[1])
    values = ir.assume_shape(values, (*keys.shape[:-1], values.shape[-1]))
    if _has_cache(queries, keys) or not suits_tiles(queries, keys, values):
        return None
    queries = queries * (scale * math.sqrt(estimate(keys.shape[-1])))
    bias = ir.literal(0, product.dtype)  # what the maskings make of scores of 0
    for node, place in reversed(maskings):
        bias = node.op(
            *[bias if k == place else _restated(x, scores.shape) for k, x in enumerate(node.inputs)]
        )
    replaces = any(node.op.name == "select" for node, _ in maskings)
    _, (result, _, share) = attended(queries, keys, values, [bias] if maskings else [], replaces)
    # For a query that sees no key, the kernel gives 0 where a softmax gives NaN.
    result = ir.select(share > 0, result, 0 if drops_nan else math.nan)
    return ir.assume_shape(result, product.shape)


def _has_cache(queries: Node, keys: Node) -> bool:
    """Whether free queries are the last of more keys. There is then mostly just one of them."""
    count, earlier = queries.shape[-2], keys.shape[-2] - queries.shape[-2]
    names = symbols_of(count)
    return bool(names) and earlier != 0 and names.isdisjoint(symbols_of(earlier))


def _restated(bias: Node, shape: ir.Shape) -> Node:
    pairs = zip(bias.shape, shape[len(shape) - bias.rank :], strict=True)
    return ir.assume_shape(bias, tuple(1 if old == 1 else new for old, new in pairs))


def _replaces_nan_by_0(node: Node) -> bool:
    flags, fill, weights = node.inputs
    return flags is ir.is_nan(weights) and _number_in(fill) == 0


def _place_of_scores(node: Node) -> int | None:
    """Which operand they are, if the node adds to them or hides some."""
    if node.op.name == "add":
        return 0 if node.inputs[0].shape == node.shape else 1
    return next((k for k in (1, 2) if _number_in(node.inputs[3 - k]) <= FAR_BELOW), None)


def _number_in(node: Node) -> float:
    """What all its elements are, or NaN if that is not known."""
    while isinstance(node.op, (ir.Broadcast, ir.Reshape, ir.Cast)):
        (node,) = node.inputs
    return node.op.value if isinstance(node.op, ir.Literal) else math.nan
