"""Conversions between element types, the narrow ones included."""

from typing import Any

from graphkit import ir
from graphkit.ir import FLOAT32, FLOAT64, Node, ShapeError
from graphkit.onnx.reading.call import Call, dtype_of, narrow_rule, rule
from graphkit.onnx.reading.narrow_types import (
    NARROW_TYPES,
    POWERS_OF_TWO,
    SmallFloat,
    SmallInteger,
    power_of_two,
)
from graphkit.onnx.reading.rules.arithmetic import converted, round_to_even
from graphkit.onnx.reading.standard import protos
from graphkit.onnx.reading.tensors import element_type_of
from graphkit.onnx.reading.values import Narrow, Value


def _wide(x: Value) -> Node:
    if not isinstance(found := x.wide if isinstance(x, Narrow) else x, Node):
        raise ShapeError("needs a tensor, not a sequence or an optional.")
    return found


def _rounded(x: Node, form: SmallFloat, saturates: bool) -> Node:
    x = converted(x, FLOAT64 if x.dtype == FLOAT64 else FLOAT32)
    size = ir.absolute(x)
    spacing = form.power_below(size) * 2.0**-form.fraction_bits
    size = form.limited(round_to_even(size / spacing) * spacing, saturates)
    if form.overflow == form.highest:  # it has no NaN
        size = ir.select(ir.is_nan(size), 0, size)
    return ir.cast(ir.select(x < 0, -size, size), FLOAT32)


@rule("Cast", sees_halves=True, sees_all=True)
def _cast(call: Call, x: Value, *, to: int, saturate: int = 1, round_mode: str = "up") -> Value:
    x, form = _wide(x), NARROW_TYPES.get(to)
    if form is None:
        return converted(x, dtype_of(to))
    x = converted(x, FLOAT32) if ir.is_half(x.dtype) else x
    if isinstance(form, SmallInteger):
        return Narrow(form.narrowed(x), to)
    if form is POWERS_OF_TWO:
        return Narrow(power_of_two(x, round_mode, bool(saturate)), to)
    return Narrow(_rounded(x, form, bool(saturate)), to)


@rule("CastLike", sees_halves=True, sees_all=True, shared=("saturate", "round_mode"))
def _cast_like(call: Call, x: Value, like: Value, **rounding: Any) -> Value:
    to = like.element_type if isinstance(like, Narrow) else element_type_of(_wide(like).dtype)
    return _cast(call, x, to=to, **rounding)


@rule("graphkit.Widened")
def _widened(call: Call, x: Node, *, to: int) -> Value:
    """A tensor of the file, which was widened when that was read."""
    return Narrow(x, to)


@narrow_rule("Shape", "Size")
def _measure(call: Call, x: Value, **attributes: Any) -> Node:
    return call.apply(call.operator, _wide(x), **attributes)


@narrow_rule("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze")
def _rearrange(call: Call, x: Narrow, *others: Node, **attributes: Any) -> Value:
    return Narrow(call.apply(call.operator, x.wide, *others, **attributes), x.element_type)


def _spread(call: Call, setting: Value, like: Node, axis: int, block_size: int) -> Node:
    """A scale or a zero point for each element."""
    ones = ir.full(like.shape, 1, dtype_of(protos.TensorProto.INT8))
    factor = converted(_wide(setting), FLOAT32)
    return call.apply("DequantizeLinear", ones, factor, axis=axis, block_size=block_size)


@narrow_rule("DequantizeLinear")
def _dequantize(
    call: Call,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Node:
    steps, dtype = _wide(x), dtype_of(output_dtype) if output_dtype else _wide(scale).dtype
    if not ir.is_float(steps.dtype):
        operands = steps, converted(_wide(scale), dtype), None if zero is None else _wide(zero)
        return call.apply("DequantizeLinear", *operands, axis=axis, block_size=block_size)
    if zero is not None:
        steps = steps - _spread(call, zero, steps, axis, block_size)
    return converted(steps * _spread(call, scale, steps, axis, block_size), dtype)


@narrow_rule("QuantizeLinear")
def _quantize(
    call: Call,
    x: Node,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    to = output_dtype or protos.TensorProto.UINT8
    if zero is not None:
        to = zero.element_type if isinstance(zero, Narrow) else element_type_of(_wide(zero).dtype)
    if output_dtype not in (0, to):
        raise ShapeError("has an output_dtype other than that of its zero point.")
    form, scale = NARROW_TYPES.get(to), _wide(scale)
    dtype = dtype_of(precision) if precision else scale.dtype
    x, scale = converted(x, dtype), converted(scale, dtype)
    if isinstance(form, SmallFloat):
        scaled = converted(x, FLOAT32) / _spread(call, scale, x, axis, block_size)
        scaled = converted(converted(scaled, dtype), FLOAT32)
        scaled = scaled if zero is None else scaled + _spread(call, zero, x, axis, block_size)
        return _cast(call, scaled, to=to, saturate=saturate)
    wide = dtype_of(to) if form is None else form.wide
    zero = ir.full(scale.shape, 0, wide) if zero is None else _wide(zero)
    steps = call.apply("QuantizeLinear", x, scale, zero, axis=axis, block_size=block_size)
    if form is None:
        return steps
    return Narrow(ir.minimum(ir.maximum(steps, form.lowest), form.highest), to)
