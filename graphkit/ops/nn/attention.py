"""Scaled dot-product attention, along a static axis or along the sequence axis."""

from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.function import Function
from graphkit.graph.lower import Context, Tensor, align, common_size
from graphkit.graph.operation import operation
from graphkit.initializer import SentinelValueForAutoSelectRandomSeed as _AUTOMATIC
from graphkit.ir import INT64, Node, ShapeError
from graphkit.ops import composites
from graphkit.ops.math.products import stacked_product
from graphkit.ops.nn.causality import require_separate_positions
from graphkit.ops.nn.noise import dropped, require_rate

__all__ = ["scaled_dot_product_attention"]


def _as_rows(x: Tensor, takes_steps: bool) -> tuple[Tensor, Tensor]:
    """`x` with a row for each position, and how many real rows are left from each one on."""
    if takes_steps:
        batch = x.axes[:1]
        return Tensor(x.node, batch), Tensor(x.steps.column - x.positions, batch)
    rows = x.with_rank(2)
    count = rows.shape[-2]
    return rows, Tensor(ir.size_value(count, INT64) - ir.Iota(count, INT64)())


def _swapped(x: Tensor, axis: int) -> Tensor:
    """`x` with an axis, counted from the end, exchanged with the next."""
    return x.holding(ir.move_axis(x.node, x.node.rank + axis, x.node.rank + axis + 1))


def _split_heads(x: Tensor, count: int) -> Tensor:
    """From (..., rows, width) to (..., heads, rows, width / heads)."""
    width = x.shape[-1]
    if count < 1 or (isinstance(width, int) and width % count):
        raise ShapeError(f"cannot split a width of {width} among {count} heads.")
    return _swapped(x.reshaped((*x.shape[:-1], count, width // count)), -3)


def _merge_heads(x: Tensor) -> Tensor:
    *stack, heads, rows, width = x.shape
    return _swapped(x, -3).reshaped((*stack, rows, heads * width))


def _is_step_by_step(x: Tensor) -> bool:
    return x.is_sequence and x.rank == 1


def _mask_of_scores(mask: Tensor, key: Tensor, scores: Tensor) -> Tensor:
    if _is_step_by_step(key) and mask.axes == key.axes and ir.product(mask.shape) == 1:
        mask = Tensor(mask.reshaped(()).node, mask.axes[:1])
    pairs = zip(reversed(mask.shape), reversed(scores.shape), strict=False)
    adds_axes = mask.rank > scores.rank or (mask.is_sequence and not scores.is_sequence)
    if adds_axes or any(full == 1 != own and isinstance(own, int) for own, full in pairs):
        raise ShapeError(
            "needs a mask that broadcasts to (heads, queries, keys).\n"
            "If the keys are a sequence, it can also be a sequence of one flag for each."
        )
    return mask.holding(ir.not_equal(mask.node, 0))


def _masked_softmax(scores: Tensor, masks: list[Tensor]) -> Tensor:
    """Along the last axis, over the elements that all masks allow. Without any, a row is 0."""
    (node, *flags), axes = align(scores, *masks)

    def masked(x: Node, fill: float) -> Node:
        for is_allowed in flags:
            x = ir.select(is_allowed, x, fill)
        return x

    lowest = float(np.finfo(node.dtype).min)  # a row of -inf would give NaN
    return Tensor(masked(composites.Softmax((node.rank - 1,))(masked(node, lowest)), 0), axes)


@operation(
    "ScaledDotProductAttention/scaled_dot_product_attention",
    guess=lambda query, key, value, *_, **__: query,
)
def _scaled_dot_product_attention(
    *operands: Tensor, num_heads: int, causal: bool, rate: float, seed: int, context: Context
) -> Tensor:
    query, key, value, *given_masks = operands
    require_rate(rate)
    if 0 in (query.rank, key.rank, value.rank) or not common_size([query.shape[-1], key.shape[-1]]):
        raise ShapeError("needs queries and keys of one width, on their last axis.")
    keys_are_steps = _is_step_by_step(key)
    if keys_are_steps != _is_step_by_step(value) or (keys_are_steps and key.axes != value.axes):
        raise ShapeError("needs keys and values along the same axis.")
    if keys_are_steps and key.steps.current is not None:
        raise ShapeError("cannot attend to the steps of a recurrence from inside it.")
    keys, keys_left = _as_rows(key, keys_are_steps)
    values, _ = _as_rows(value, keys_are_steps)
    queries_are_steps = _is_step_by_step(query) and not (keys.is_sequence or values.is_sequence)
    queries, queries_left = _as_rows(query, queries_are_steps)
    if common_size([keys.shape[-2], values.shape[-2]]) is None:
        raise ShapeError("needs as many values as keys.")

    queries, keys, values = [_split_heads(x, num_heads) for x in (queries, keys, values)]
    scores = stacked_product(queries, _swapped(keys, -2))
    scores = scores.holding(scores.node / ir.sqrt(ir.size_value(keys.shape[-1], query.node.dtype)))
    masks = [_mask_of_scores(mask, key, scores) for mask in given_masks]
    if keys_are_steps:
        masks.append(keys_left.holding(keys_left.node > 0))
    if causal:
        require_separate_positions(context.node)
        (of_query, of_key), axes = align(queries_left.reshaped((*queries_left.shape, 1)), keys_left)
        masks.append(Tensor(of_key >= of_query, axes))
    weights = _masked_softmax(scores, masks)
    if rate and context.is_training:
        weights = dropped(weights, ir.literal(rate, query.node.dtype), seed, context)
    elif rate:
        idle = context.lowering.idle_dropout(weights.node, ir.literal(rate, query.node.dtype))
        weights = weights.holding(idle)

    result = _merge_heads(stacked_product(weights, values))
    if not queries_are_steps:
        return result.reshaped((*result.shape[:-2], *query.shape[-2:-1], result.shape[-1]))
    steps = query.holding(ir.move_axis(result.node, result.node.rank - 2, 1))
    return steps.repadded() if (rate or given_masks) and query.steps.current is None else steps


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    num_heads: int = 1,
    causal: bool = False,
    dropout_rate: float = 0.0,
    seed: int = _AUTOMATIC,
    name: str = "",
) -> Function:
    """`softmax(query @ key.T / sqrt(width)) @ value`, for each of `num_heads` parts of the width.

    An operand is a matrix with a row for each position, a stack of those, or a sequence of vectors.
    A query attends to a key where `mask`, which broadcasts to (heads, queries, keys), is not 0.
    With `causal` it attends to none after its own position, where the last query is at the last
    key. A query that attends to nothing gives 0. `dropout_rate` applies to the weights.
    """
    operands = [query, key, value] if mask is None else [query, key, value, mask]
    return _scaled_dot_product_attention(
        *operands, num_heads=num_heads, causal=causal, rate=dropout_rate, seed=seed, name=name
    )
