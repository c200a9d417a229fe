"""onnxruntime's operators for attention with several heads."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from graphkit import ir
from graphkit.ir import INT64, Node, ShapeError, Size
from graphkit.onnx.reading.call import Call, Unsupported, rule, same_size
from graphkit.onnx.reading.rules.fused import total
from graphkit.onnx.reading.rules.fused_integers import integer_product
from graphkit.onnx.reading.rules.indexing import length_of, with_shape

#: What is added to a masked score by default. It is low enough to leave the key no weight.
_HIDING = -10000.0
_SETTINGS = ("unidirectional", "scale", "mask_filter_value")
#: These are accepted only with their default, 0.
_UNUSED = ("do_rotary", "rotary_embedding_dim", "past_present_share_buffer")


def _in_heads(x: Node, heads: int) -> Node:
    """From (batch, steps, heads * width) to (batch, heads, steps, width)."""
    if x.rank != 3 or heads < 1 or (isinstance(x.shape[2], int) and x.shape[2] % heads):
        raise ShapeError(f"cannot split the shape {x.shape} into {heads} heads.")
    return ir.move_axis(ir.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def _visible(call: Call, mask: Node, batch: Size, queries: Size, keys: Size) -> Node:
    """Which keys are no padding, in a shape that broadcasts to (batch, heads, queries, keys)."""
    if mask.rank == 1:  # each sequence's end, and then perhaps each one's start
        bounds, places = (
            ir.reshape(ir.cast(mask, INT64), (mask.size, 1, 1, 1)),
            ir.Iota(keys, INT64)(),
        )
        if mask.size != 2 * batch and call.compare.equal(mask.size, batch):
            return places < with_shape(bounds, (batch, 1, 1, 1))
        bounds = with_shape(bounds, (2 * batch, 1, 1, 1))
        return (places < ir.narrow(bounds, 0, 0, batch)) & (
            places >= ir.narrow(bounds, 0, batch, batch)
        )
    if mask.rank > 3:
        raise Unsupported("has a mask of four axes")
    if mask.rank == 2 and mask.shape[1] == 1 != keys:  # it adds the same to all scores
        return ir.full((batch, 1, 1, keys), True, ir.BOOL)
    rows = queries if mask.rank == 3 else 1
    mask = with_shape(mask, (batch, *[rows] * (mask.rank - 2), keys))
    return ir.reshape(mask > 0, (batch, 1, rows, keys))


def _attended(
    call: Call,
    operands: Sequence[Node],
    mask: Node | None,
    bias: Node | None,
    *,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _HIDING,
    **unused: int,
) -> Node:
    """Of queries, keys and values in heads. The result has its heads side by side again."""
    if named := [name for name, value in unused.items() if value]:
        raise Unsupported(f"has the attribute {named[0]!r}")
    queries, keys, values = operands
    (batch, heads, steps, width), count = queries.shape, same_size(keys.shape[2], values.shape[2])
    keys = with_shape(keys, (batch, heads, count, width))
    values = with_shape(values, (batch, heads, count, values.shape[3]))
    root, places = math.sqrt(*call.numbers([width])), ir.Iota(count, INT64)()
    queries = (
        queries
        if not scale or math.isclose(scale * root, 1, rel_tol=1e-7)
        else queries * (scale * root)
    )
    limits = ir.positions((1, 1, steps, 1), 2, INT64) + length_of(count - steps + 1)
    seen = None if mask is None else _visible(call, mask, batch, steps, count)
    if bias is None and mask_filter_value <= _HIDING:
        masks = [limits] if unidirectional else []
        if seen is not None:  # if all keys are masked, all scores move alike, and so none is
            reached = seen & (places < limits) if unidirectional else seen
            masks.append(seen | (ir.reduce_sum(ir.cast(reached, ir.INT32), [3]) < 1))
        y = ir.Attention()(queries, keys, values, *masks)
    else:
        scores = ir.matmul(queries, ir.transpose_matrix(keys)) / root
        scores = total(
            scores, bias, None if seen is None else ir.cast(~seen, scores.dtype) * mask_filter_value
        )
        if unidirectional:
            scores = call.apply(
                "Where", places < limits, scores, ir.literal(-math.inf, scores.dtype)
            )
        y = call.apply("MatMul", ir.Softmax((3,))(scores), values)
    return ir.reshape(ir.move_axis(y, 1, 2), (y.shape[0], y.shape[2], heads * y.shape[3]))


def _self_attended(
    call: Call,
    projected: Node,
    mask: Node | None,
    past: Node | None,
    bias: Node | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **settings: Any,
) -> list[Node]:
    """Of queries, keys and values side by side."""
    widths: Sequence[Size] = qkv_hidden_sizes or [projected.shape[-1] // 3] * 3
    projected = with_shape(projected, (*projected.shape[:2], sum(widths)))
    spans = zip(itertools.accumulate(widths, initial=0), widths, strict=False)
    queries, *pair = [_in_heads(ir.narrow(projected, 2, *span), num_heads) for span in spans]
    if past is not None:
        earlier = [call.apply("Gather", past, ir.literal(k, INT64)) for k in (0, 1)]
        pair = [call.apply("Concat", *parts, axis=2) for parts in zip(earlier, pair, strict=True)]
    y = _attended(call, [queries, *pair], mask, bias, **settings)
    if not any(call.node.output[1:]):
        return [y]
    return [y, call.apply("Concat", *[ir.expand_dims(x, 0) for x in pair], axis=0)]


@rule("com.microsoft.Attention", shared=("num_heads", "qkv_hidden_sizes", *_SETTINGS, *_UNUSED))
def _attention(
    call: Call,
    x: Node,
    weights: Node,
    bias: Node | None = None,
    mask: Node | None = None,
    past: Node | None = None,
    score_bias: Node | None = None,
    past_length: Node | None = None,  # only for past_present_share_buffer
    **settings: Any,
) -> list[Node]:
    projected = total(call.apply("MatMul", x, weights), bias)
    return _self_attended(call, projected, mask, past, score_bias, **settings)


@rule("com.microsoft.QAttention", shared=("num_heads", *_SETTINGS, *_UNUSED))
def _quantized_attention(
    call: Call,
    x: Node,
    weights: Node,
    bias: Node,
    x_scale: Node,
    weight_scale: Node,
    mask: Node | None = None,
    x_zero: Node | None = None,
    weight_zero: Node | None = None,
    past: Node | None = None,
    **settings: Any,
) -> list[Node]:
    projected = integer_product(call, x, weights, x_scale, weight_scale, x_zero, weight_zero, bias)
    return _self_attended(call, projected, mask, past, None, **settings)


@rule("com.microsoft.MultiHeadAttention", shared=_SETTINGS)
def _multi_head_attention(
    call: Call,
    queries: Node,
    keys: Node | None = None,
    values: Node | None = None,
    bias: Node | None = None,
    mask: Node | None = None,
    score_bias: Node | None = None,
    past_keys: Node | None = None,
    past_values: Node | None = None,
    *shared_cache: Node | None,
    num_heads: int,
    **settings: Any,
) -> list[Node]:
    if keys is None or values is None or any(x is not None for x in shared_cache):
        raise Unsupported("has packed operands, or a cache that is updated in place")
    operands: list[Node] = []
    start: Size = 0
    for x, past in ((queries, None), (keys, past_keys), (values, past_values)):
        if x.rank != 4:  # keys and values may come in heads, with their bias in them
            x = x if bias is None else total(x, ir.narrow(bias, 0, start, x.shape[-1]))
            start, x = start + x.shape[-1], _in_heads(x, num_heads)
        operands.append(x if past is None else call.apply("Concat", past, x, axis=2))
    return [_attended(call, operands, mask, score_bias, **settings), *operands[1:]]
