"""Recognising attention as exporters spell it out: two products around a softmax."""

import math
from collections import Counter

from graphkit import ir
from graphkit.compiler.attention import attended, suits_tiles
from graphkit.ir import Node
from graphkit.ir.sizes import estimate, symbols_of

#: Adding any score to a number below this leaves it as it is. So a mask of it can be added.
_FAR_BELOW = -1e30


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
    biases, scale = [], ir.literal(1, product.dtype)
    while chain.function in ("add", "select"):
        if (found := _scores_and_bias(chain.node)) is None:
            return None
        chain.move_to(found[0])
        biases.append(found[1])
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
    biases = [_restated(x, scores.shape) for x in biases]
    queries = queries * (scale * math.sqrt(estimate(keys.shape[-1])))
    masks = [sum(biases[1:], biases[0])] if biases else []
    _, (result, _, share) = attended(queries, keys, values, masks)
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


def _scores_and_bias(node: Node) -> tuple[Node, Node] | None:
    if node.op.name == "add":
        first, second = node.inputs
        return (first, second) if first.shape == node.shape else (second, first)
    flags, first, second = node.inputs
    if _number_in(second) <= _FAR_BELOW:
        return first, ir.select(flags, 0, second)
    return (second, ir.select(flags, first, 0)) if _number_in(first) <= _FAR_BELOW else None


def _number_in(node: Node) -> float:
    """What all its elements are, or NaN if that is not known."""
    while isinstance(node.op, (ir.Broadcast, ir.Reshape, ir.Cast)):
        (node,) = node.inputs
    return node.op.value if isinstance(node.op, ir.Literal) else math.nan
