"""onnxruntime's operators on quantized tensors, in terms of the standard ones."""

from typing import Any

from graphkit import ir
from graphkit.ir import FLOAT32, Node
from graphkit.onnx.reading.call import Call, rule
from graphkit.onnx.reading.rules.fused import total


@rule("com.microsoft.MatMulIntegerToFloat")
def integer_product(
    call: Call,
    a: Node,
    b: Node,
    a_scale: Node,
    b_scale: Node,
    a_zero: Node | None = None,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    """The product of the floats that two matrices stand for."""
    product = ir.cast(call.apply("MatMulInteger", a, b, a_zero, b_zero), a_scale.dtype)
    return total(call.apply("Mul", product, call.apply("Mul", a_scale, b_scale)), bias)


@rule("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_product(
    call: Call,
    x: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node | None = None,
    bias: Node | None = None,
) -> Node:
    a, a_scale, a_zero = call.results("DynamicQuantizeLinear", [x], 3)
    return integer_product(call, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _quantized(call: Call, x: Node, like: Node, scale: Node, zero: Node | None = None) -> Node:
    zero = ir.full(scale.shape, 0, like.dtype) if zero is None else zero
    return call.apply("QuantizeLinear", x, scale, zero)


@rule("com.microsoft.QGemm")
def _quantized_gemm(
    call: Call,
    a: Node,
    a_scale: Node,
    a_zero: Node,
    b: Node,
    b_scale: Node,
    b_zero: Node,
    bias: Node | None = None,
    scale: Node | None = None,
    zero: Node | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    a, b = [ir.transpose_matrix(x) if flag else x for x, flag in ((a, transA), (b, transB))]
    steps = ir.cast(total(call.apply("MatMulInteger", a, b, a_zero, b_zero), bias), FLOAT32)
    y = call.apply("Mul", steps, a_scale * alpha * b_scale)
    return y if scale is None else _quantized(call, y, a, scale, zero)


@rule("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def _of_two(call: Call, *inputs: Any) -> Node:
    a, b = [call.apply("DequantizeLinear", *inputs[k : k + 3]) for k in (0, 3)]
    y = call.apply(call.operator.removeprefix("QLinear"), a, b)
    return _quantized(call, y, inputs[0], *inputs[6:])


_POOLING = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")


@rule("com.microsoft.QLinearSigmoid", "com.microsoft.QLinearGlobalAveragePool")
@rule("com.microsoft.QLinearLeakyRelu", shared=("alpha",))
@rule("com.microsoft.QLinearAveragePool", shared=_POOLING)
def _of_one(call: Call, *inputs: Any, channels_last: int = 0, **attributes: Any) -> Node:
    x = call.apply("DequantizeLinear", *inputs[:3])
    channels = x.rank - 1 if channels_last else 1
    x = ir.move_axis(x, channels, 1) if channels_last else x
    y = call.apply(call.operator.removeprefix("QLinear"), x, **attributes)
    y = ir.move_axis(y, 1, channels) if channels_last else y
    return _quantized(call, y, inputs[0], *inputs[3:])


@rule("com.microsoft.QLinearConcat")
def _concat(call: Call, scale: Node, zero: Node, *inputs: Node, axis: int) -> Node:
    parts = [call.apply("DequantizeLinear", *inputs[k : k + 3]) for k in range(0, len(inputs), 3)]
    return _quantized(call, call.apply("Concat", *parts, axis=axis), zero, scale, zero)


@rule("com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear", sees_halves=True)
def _as_standard(call: Call, *inputs: Node | None, axis: int = 1) -> Node:
    return call.apply(call.operator, *inputs, axis=axis)


@rule("com.microsoft.QEmbedLayerNormalization")
def _embedding(
    call: Call, ids: Node, segments: Node | None, *inputs: Any, epsilon: float = 1e-12
) -> list[Node]:
    """The three tables, the scale and the offset come as steps, then a mask, scales and zeros."""
    steps, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    floats = [
        None if parts[0] is None else call.apply("DequantizeLinear", *parts)
        for parts in zip(steps, scales, zeros, strict=True)
    ]
    operands = [ids, segments, *floats, mask]
    return call.results("com.microsoft.EmbedLayerNormalization", operands, 2, epsilon=epsilon)


@rule("com.microsoft.QLinearSoftmax")
def _softmax(call: Call, *inputs: Any, opset: int, axis: int = -1) -> Node:
    x = call.apply("DequantizeLinear", *inputs[:3])
    rows = call.apply("Flatten", x, axis=axis) if opset < 13 else x
    y = call.apply("Softmax", rows, axis=-1 if opset < 13 else axis)
    return _quantized(call, ir.reshape(y, x.shape), inputs[0], *inputs[3:])
