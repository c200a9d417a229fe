"""Scaled dot-product attention, along a static axis or along the sequence axis."""

from typing import Any

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph.function import Function
from graphkit.graph.lower import Context, Tensor, align, common_size
from graphkit.graph.operation import operation
from graphkit.initializer import SentinelValueForAutoSelectRandomSeed as _AUTOMATIC
from graphkit.ir import INT64, Node, ShapeError
from graphkit.ops.math.products import stacked_product
from graphkit.ops.nn.causality import require_separate_positions
from graphkit.ops.nn.noise import dropped, require_rate

__all__ = ["scaled_dot_product_attention"]


def _as_rows(x: Tensor, takes_steps: bool) -> tuple[Tensor, Tensor]:
    """`x` with a row for each position, and how many of those rows are real."""
    if takes_steps:
        return Tensor(x.node, x.axes[:1]), Tensor(x.steps.column, x.axes[:1])
    rows = x.with_rank(2)
    return rows, Tensor(ir.size_value(rows.shape[-2], INT64))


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


def _causal_limits(queries: Tensor, query_count: Tensor, key_count: Tensor) -> Tensor:
    """How many keys each query sees. The last sees all, and so does padding."""
    (real_queries, real_keys), axes = align(query_count.with_rank(2), key_count.with_rank(2))
    positions = ir.positions((queries.shape[-2], 1), 0, INT64)
    return Tensor(real_keys - ir.maximum(real_queries - 1 - positions, 0), axes)


def _stacked(
    queries: Tensor, keys: Tensor, values: Tensor, *masks: Tensor
) -> tuple[list[Node], tuple[Axis, ...]]:
    """The operands of `ir.Attention`, and the dynamic axes of its result."""
    # As (..., queries, keys, width), they line up as for an elementwise op.
    matrices, axes = align(
        queries.reshaped((*queries.shape[:-1], 1, queries.shape[-1])),
        *[x.reshaped((*x.shape[:-2], 1, *x.shape[-2:])) for x in (keys, values)],
        *[x.reshaped((*x.with_rank(2).shape, 1)) for x in masks],
        keep=-1,
    )
    *stack, rows, columns = ir.broadcast_shapes(*[x.shape[:-1] for x in matrices])
    width = common_size([queries.shape[-1], keys.shape[-1]]) or 0
    nodes = []
    for x, count, last in zip(
        matrices, (rows, columns, columns), (width, width, values.shape[-1]), strict=False
    ):
        x = ir.reshape(x, (*x.shape[:-3], x.shape[-3] * x.shape[-2], x.shape[-1]))
        nodes.append(ir.broadcast(ir.assume_shape(x, (*x.shape[:-1], last)), (*stack, count, last)))
    return [*nodes, *[ir.reshape(x, x.shape[:-1]) for x in matrices[3:]]], axes


def _attended(operands: list[Node], axes: Any, rate: float, seed: int, context: Context) -> Tensor:
    queries, keys, values, *masks = operands
    if rate:
        weights = plain = ir.attention_weights(queries, keys, *masks)
        share = ir.literal(rate, plain.dtype)
        if context.is_training:
            weights = dropped(Tensor(plain, axes), share, seed, context).node
        else:
            weights = context.lowering.idle_dropout(plain, share)
        if weights is not plain:
            return Tensor(ir.matmul(weights, values), axes)
    return Tensor(ir.Attention()(*operands), axes)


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
    keys, key_count = _as_rows(key, keys_are_steps)
    values, _ = _as_rows(value, keys_are_steps)
    queries_are_steps = _is_step_by_step(query) and not (keys.is_sequence or values.is_sequence)
    queries, query_count = _as_rows(query, queries_are_steps)
    if common_size([keys.shape[-2], values.shape[-2]]) is None:
        raise ShapeError("needs as many values as keys.")

    queries, keys, values = [_split_heads(x, num_heads) for x in (queries, keys, values)]
    scores = stacked_product(queries, _swapped(keys, -2))
    masks = [_mask_of_scores(mask, key, scores) for mask in given_masks]
    if causal:
        require_separate_positions(context.node)
        masks.append(_causal_limits(queries, query_count, key_count))
    elif keys_are_steps:
        masks.append(key_count)
    result = _merge_heads(_attended(*_stacked(queries, keys, values, *masks), rate, seed, context))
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
