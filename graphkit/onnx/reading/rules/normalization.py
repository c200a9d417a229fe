"""Scaling by statistics, and dropout."""

from __future__ import annotations

from graphkit import ir
from graphkit.graph.dtypes import working_dtype
from graphkit.ir import BOOL, Node, ShapeError
from graphkit.onnx.reading.call import Call, Unsupported, aligned, axis_of, dtype_of, rule
from graphkit.onnx.reading.rules.arithmetic import converted
from graphkit.onnx.reading.rules.convolutions import per_channel
from graphkit.ops import composites


def _standardized(x: Node, axes: tuple[int, ...], epsilon: float) -> tuple[Node, Node, Node]:
    """`x` with a mean of 0 and a variance of 1 along `axes`, and the two as they were."""
    mean = ir.reduce_mean(x, axes)
    variance = ir.reduce_mean((x - mean) * (x - mean), axes)
    zero, one = ir.literal(0, x.dtype), ir.literal(1, x.dtype)
    count = ir.size_value(ir.product(x.shape[axis] for axis in axes), x.dtype)
    spread = 1 / ir.sqrt(variance + epsilon)
    return composites.Standardize(axes)(x, one, zero, mean, spread, one, count), mean, variance


@rule("BatchNormalization")
def _batch_normalization(
    call: Call,
    x: Node,
    *per_feature: Node,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> list[Node]:
    if not spatial or (call.opset < 14 and call.output_count > 1):
        raise Unsupported("has statistics for each pixel, or trains as it did before opset 14")
    images = ir.expand_dims(x, 1) if x.rank == 1 else x
    scale, bias, mean, variance = [per_channel(values, images) for values in per_feature]
    if not training_mode:
        return [(x - mean) * (scale / ir.sqrt(variance + epsilon)) + bias]
    standard, *seen = _standardized(x, (0, *range(2, x.rank)), epsilon)
    running = [
        old * momentum + ir.reshape(ir.cast(new, old.dtype), old.shape) * (1 - momentum)
        for old, new in zip(per_feature[2:], seen, strict=True)
    ]
    return [standard * scale + bias, *running]


@rule("InstanceNormalization")
def _instance_normalization(
    call: Call, x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5
) -> Node:
    standard, _, _ = _standardized(x, tuple(range(2, x.rank)), epsilon)
    return standard * per_channel(scale, x) + per_channel(bias, x)


@rule("LayerNormalization", sees_float16=True)
def _layer_normalization(
    call: Call,
    x: Node,
    scale: Node,
    bias: Node | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Node]:
    axes = tuple(range(axis_of(axis, x.rank), x.rank))
    given = [x, scale] if bias is None else [x, scale, bias]
    wide, factor, *offset = aligned(*[ir.cast(node, working_dtype(x.dtype)) for node in given])
    standard, mean, variance = _standardized(wide, axes, epsilon)
    y = ir.broadcast(sum(offset, standard * factor), wide.shape)
    statistics = [mean, 1 / ir.sqrt(variance + epsilon)][: call.output_count - 1]
    return [ir.cast(y, x.dtype), *[converted(node, dtype_of(stash_type)) for node in statistics]]


def p_norm(x: Node, axes: tuple[int, ...], p: int) -> Node:
    """The p-norm along `axes`, which keep length 1. Its slope at the origin is 0."""
    if p < 1:
        raise ShapeError(f"needs a p of at least 1, not {p}.")
    if p == 1:
        return ir.reduce_sum(ir.absolute(x), axes)
    if p == 2:
        return composites.Norm(axes)(x)
    total = ir.reduce_sum(ir.power(ir.absolute(x), p), axes)
    return composites.GuardedPower()(total, ir.literal(1 / p, x.dtype))


@rule("LpNormalization")
def _lp_normalization(call: Call, x: Node, *, axis: int = -1, p: int = 2) -> Node:
    return composites.GuardedDivide()(x, p_norm(x, (axis_of(axis, x.rank),), p))


@rule("LRN")
def _local_response_normalization(
    call: Call, x: Node, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Node:
    if size < 1:
        raise ShapeError(f"needs a size of at least 1, not {size}.")
    squares = ir.pad(x * x, 1, (size - 1) // 2, size // 2)
    total = ir.reduce_sum(ir.Windows(1, x.shape[1], 1, size, 1)(squares), [2])
    base = bias + alpha / size * ir.reshape(total, x.shape)
    return x * ir.exp(-beta * ir.log(base))  # unlike `power`, this is vector code


@rule("Dropout")
def _dropout(
    call: Call,
    x: Node,
    given_ratio: Node | None = None,
    is_training: Node | None = None,
    *,
    ratio: float = 0.5,
    seed: int | None = None,
) -> list[Node]:
    known = False if is_training is None else call.scope.known.value(is_training)
    if is_training is None or (known is not None and not known):
        return [x, ir.full(x.shape, 1, BOOL if call.opset >= 10 else x.dtype)]
    rate = ir.literal(ratio, x.dtype) if given_ratio is None else ir.cast(given_ratio, x.dtype)
    rate = ir.select(ir.reshape(is_training, ()), ir.reshape(rate, ()), 0)
    is_kept = call.scope.random_uniform(x.shape, x.dtype, seed) >= rate
    return [x * ir.cast(is_kept, x.dtype) / (1 - rate), is_kept]
