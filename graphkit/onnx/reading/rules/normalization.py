"""Scaling by statistics."""

from graphkit import ir
from graphkit.graph.nodes import working_dtype
from graphkit.ir import Node, ShapeError
from graphkit.onnx.reading.call import Call, aligned, axis_of, dtype_of, rule
from graphkit.onnx.reading.rules.arithmetic import converted
from graphkit.onnx.reading.rules.convolutions import per_channel
from graphkit.ops import composites


def standardized(x: Node, axes: tuple[int, ...], epsilon: float) -> tuple[Node, Node, Node]:
    """`x` with a mean of 0 and a variance of 1 along `axes`, and the two as they were."""
    mean = ir.reduce_mean(x, axes)
    variance = ir.reduce_mean((x - mean) * (x - mean), axes)
    zero, one = ir.literal(0, x.dtype), ir.literal(1, x.dtype)
    count = ir.size_value(ir.product(x.shape[axis] for axis in axes), x.dtype)
    spread = 1 / ir.sqrt(variance + epsilon)
    return composites.Standardize(axes)(x, one, zero, mean, spread, one, count), mean, variance


@rule("InstanceNormalization")
def _instance_normalization(
    call: Call, x: Node, scale: Node, bias: Node, *, epsilon: float = 1e-5
) -> Node:
    standard, _, _ = standardized(x, tuple(range(2, x.rank)), epsilon)
    return standard * per_channel(scale, x) + per_channel(bias, x)


@rule("LayerNormalization", sees_halves=True)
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
    standard, mean, variance = standardized(wide, axes, epsilon)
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
