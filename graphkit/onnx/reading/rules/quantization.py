"""Small integers that stand for floats: `(integer - zero) * scale`."""

import numpy as np

from graphkit import ir
from graphkit.graph.nodes import working_dtype
from graphkit.ir import FLOAT64, INT32, INT64, Node, ShapeError
from graphkit.onnx.reading.call import Call, Unsupported, aligned, axis_of, dtype_of, rule
from graphkit.onnx.reading.rules.arithmetic import converted, matrix_product, round_to_even
from graphkit.onnx.reading.rules.indexing import with_shape


def _spread(setting: Node, x: Node, axis: int, block_size: int) -> Node:
    """A scale or zero for the whole tensor, each position on an axis, or each block along it."""
    if setting.size == 1 and not block_size:
        return ir.reshape(setting, ())
    axis = axis_of(axis, x.rank)
    size = x.shape[axis]
    if block_size <= 0:
        return ir.reshape(with_shape(setting, (size,)), ir.with_axis((1,) * x.rank, axis, size))
    blocks = with_shape(setting, ir.with_axis(x.shape, axis, (size + block_size - 1) // block_size))
    return ir.Gather(axis, 0)(
        blocks, ir.elementwise("quotient", ir.Iota(size, INT64)(), block_size)
    )


def _in_precision(x: Node, dtype: np.dtype) -> Node:
    """`x` rounded to a float type, and ready for arithmetic."""
    if not ir.is_float(dtype):
        raise Unsupported(f"has a scale of type {dtype}")
    return converted(converted(x, dtype), working_dtype(dtype))


def saturated(scaled: Node, zero: Node) -> Node:
    """`scaled` rounded and moved by the zero point, within the range of that one's dtype."""
    limits = np.iinfo(zero.dtype)
    if limits.bits > 16:
        raise Unsupported(f"quantizes to {zero.dtype}")
    shifted = round_to_even(scaled) + ir.cast(zero, scaled.dtype)
    return ir.cast(ir.minimum(ir.maximum(shifted, limits.min), limits.max), zero.dtype)


@rule("QuantizeLinear", sees_halves=True)
def _quantize(
    call: Call,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # concerns only the 8-bit floats, which are refused
) -> Node:
    if zero is None:
        zero = ir.full(
            scale.shape, 0, dtype_of(output_dtype) if output_dtype else np.dtype("uint8")
        )
    elif output_dtype and dtype_of(output_dtype) != zero.dtype:
        raise ShapeError(f"has an output_dtype other than that of its zero point, {zero.dtype}.")
    dtype = dtype_of(precision) if precision else scale.dtype
    scale, zero = [_spread(setting, x, axis, block_size) for setting in (scale, zero)]
    scaled = _in_precision(x, dtype) / _in_precision(scale, dtype)
    return saturated(_in_precision(scaled, dtype), zero)


@rule("DequantizeLinear", sees_halves=True)
def _dequantize(
    call: Call,
    x: Node,
    scale: Node,
    zero: Node | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    dtype, steps = dtype_of(output_dtype) if output_dtype else scale.dtype, ir.cast(x, INT32)
    if zero is not None:
        steps = steps - ir.cast(_spread(zero, x, axis, block_size), INT32)
    scale = _in_precision(_spread(scale, x, axis, block_size), dtype)
    return converted(ir.cast(steps, scale.dtype) * scale, dtype)


def _per_line(setting: Node, like: Node, is_per_row: bool) -> Node:
    """A scale or zero for all of a matrix, or for each row or column, in the shape of `like`."""
    if setting.size == 1:
        return ir.reshape(setting, ())
    setting = ir.expand_dims(setting, 1) if is_per_row and setting.rank == 1 else setting
    restated, setting = aligned(like, setting)
    return ir.assume_shape(ir.broadcast(setting, restated.shape), like.shape)


@rule("MatMulInteger")
def _matmul_integer(
    call: Call, a: Node, b: Node, a_zero: Node | None = None, b_zero: Node | None = None
) -> Node:
    def centred(x: Node, zero: Node | None, is_left: bool) -> Node:
        x = ir.cast(x, FLOAT64)  # it holds these sums exactly, and has a fast product
        return x if zero is None else x - ir.cast(_per_line(zero, x, is_left), FLOAT64)

    product = matrix_product(centred(a, a_zero, True), centred(b, b_zero, False))
    return ir.cast(ir.cast(product, INT64), INT32)


@rule("QLinearMatMul")
def _quantized_matmul(call: Call, *inputs: Node) -> Node:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    if min(a.rank, b.rank) < 2 and (a_scale.size, b_scale.size) != (1, 1):
        raise Unsupported("has scales for the rows or columns of a product with a vector")
    product = ir.cast(_matmul_integer(call, a, b, a_zero, b_zero), a_scale.dtype)
    factor = _per_line(a_scale, product, True) * _per_line(b_scale, product, False)
    return saturated(product * (factor / ir.reshape(scale, ())), ir.reshape(zero, ()))
