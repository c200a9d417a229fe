"""Elementwise operators, and matrix products. They are plain IEEE, without CNTK's guards."""

import functools
import math
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.nodes import working_dtype
from graphkit.ir import BOOL, FLOAT16, FLOAT32, FLOAT64, Node, ShapeError
from graphkit.onnx.metadata import MENDING
from graphkit.onnx.reading.call import Call, aligned, rule, same_size
from graphkit.ops import composites
from graphkit.ops.math.error_function import Erf

_PRIMITIVES = {
    **{
        name: name.lower()
        for name in [
            "Abs",
            "Floor",
            "Sqrt",
            "Exp",
            "Expm1",
            "Log1p",
            "Tanh",
            "Sin",
            "Cos",
            "Tan",
        ]
    },
    **{
        name: name.lower()
        for name in ["Sinh", "Cosh", "Asin", "Acos", "Atan", "Asinh", "Atanh", "Equal", "Less"]
    },
    **{
        f"{prefix}{name}": name.lower()
        for prefix in ("", "Bitwise")
        for name in ("And", "Or", "Xor", "Not")
    },
    **{"Neg": "negative", "Add": "add", "Sub": "subtract", "Mul": "multiply", "Where": "select"},
    "LessOrEqual": "less_equal",
}


@rule(*_PRIMITIVES)
def _primitive(call: Call, *inputs: Node) -> Node:
    if call.operator == "Where" and call.node.doc_string == MENDING:
        return inputs[1]
    return ir.Elementwise(_PRIMITIVES[call.operator])(*aligned(*inputs))


@rule("Log")
def _log(call: Call, x: Node) -> Node:
    """A log-softmax that is spelt out keeps the accuracy of the operator."""
    total = _unrounded(x)
    if isinstance(total.op, ir.Reduce) and total.op.combine == "add" and total.dtype == x.dtype:
        terms = _unrounded(total.inputs[0])
        if terms.op == ir.Elementwise("exp") and terms.dtype == x.dtype:
            return ir.log_of_sum_of_exp(terms.inputs[0], total.op.axes)
    return ir.log(x)


def _unrounded(x: Node) -> Node:
    while isinstance(x.op, ir.Cast) and all(
        working_dtype(y.dtype) == FLOAT32 for y in (x, *x.inputs)
    ):
        (x,) = x.inputs
    return x


def round_to_even(x: Node) -> Node:
    """The nearest integer, and of two the even one."""
    return ir.elementwise("round_to_even", x)


def _sign(x: Node) -> Node:
    if ir.is_float(x.dtype):
        return ir.sign(x)
    return ir.cast(x > 0, x.dtype) - ir.cast(x < 0, x.dtype)


_FORMULAS: dict[str, Any] = {
    "Greater": lambda x, y: x > y,
    "GreaterOrEqual": lambda x, y: x >= y,
    "Div": lambda x, y: x / y if ir.is_float(x.dtype) else ir.elementwise("quotient", x, y),
    "Max": lambda *inputs: functools.reduce(ir.maximum, inputs),
    "Min": lambda *inputs: functools.reduce(ir.minimum, inputs),
    "Sum": lambda first, *others: sum(others, first),
    "Mean": lambda first, *others: sum(others, first) / (1 + len(others)),
    "Reciprocal": lambda x: 1 / x,
    "Ceil": lambda x: -ir.floor(-x),
    "Round": round_to_even,
    "Sign": _sign,
    "IsNaN": ir.is_nan,
    "Acosh": lambda x: ir.log1p(x - 1 + ir.sqrt(x - 1) * ir.sqrt(x + 1)),
    "Erf": lambda x: Erf()(x),
    "Relu": lambda x: composites.Relu()(x),
    "Sigmoid": lambda x: composites.Sigmoid()(x),
    "Softplus": lambda x: composites.LogAddExp()(x, ir.literal(0, x.dtype)),
    "PRelu": lambda x, slope: ir.select(x < 0, x * slope, x),
    "Softsign": lambda x: x / (1 + ir.absolute(x)),
}


@rule(*_FORMULAS)
def _formula(call: Call, *inputs: Node) -> Node:
    return _FORMULAS[call.operator](*aligned(*inputs))


@rule("LeakyRelu")
def _leaky_relu(call: Call, x: Node, *, alpha: float = 0.01) -> Node:
    return ir.select(x < 0, x * alpha, x)


@rule("Elu")
def _elu(call: Call, x: Node, *, alpha: float = 1.0) -> Node:
    return ir.select(x < 0, ir.expm1(ir.minimum(x, 0)) * alpha, x)


@rule("Selu")
def _selu(call: Call, x: Node, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Node:
    return _elu(call, x, alpha=alpha) * gamma


@rule("HardSigmoid")
def _hard_sigmoid(call: Call, x: Node, *, alpha: float = 0.2, beta: float = 0.5) -> Node:
    return composites.clip(x * alpha + beta, 0, 1)


@rule("Clip")
def _clip(
    call: Call,
    x: Node,
    low: Node | float | None = None,
    high: Node | float | None = None,
    *,
    min: float | None = None,
    max: float | None = None,
) -> Node:
    low, high = min if low is None else low, max if high is None else high
    x = x if low is None else ir.maximum(low, x)
    return x if high is None else ir.minimum(high, x)


@rule("IsInf")
def _is_inf(call: Call, x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    bounds = [math.inf if detect_positive else math.nan, -math.inf if detect_negative else math.nan]
    return ir.equal(x, bounds[0]) | ir.equal(x, bounds[1])


@rule("Pow")
def _pow(call: Call, base: Node, exponent: Node) -> Node:
    base, exponent = aligned(base, exponent)
    shape, known = ir.broadcast_shapes(base.shape, exponent.shape), call.scope.known.value(exponent)
    if known is not None and known.size == 1 and known.item() in (1, 2, 3, 4):
        return ir.broadcast(math.prod([base] * (int(known.item()) - 1), start=base), shape)
    if ir.is_float(base.dtype) or ir.is_float(exponent.dtype):
        wide = base.dtype if base.dtype == exponent.dtype else FLOAT64
        return ir.cast(ir.power(ir.cast(base, wide), ir.cast(exponent, wide)), base.dtype)
    # By squaring, because floats would lose digits. Only 1 and -1 have a whole negative power.
    result, square, rest = ir.full(shape, 1, base.dtype), base, ir.absolute(exponent)
    for _ in range(8 * exponent.dtype.itemsize):
        result = ir.select(ir.equal(rest & ir.literal(1, rest.dtype), 1), result * square, result)
        square, rest = square * square, ir.elementwise("shift_right", rest, 1)
    return ir.select((exponent < 0) & ir.not_equal(ir.absolute(base), 1), 0, result)


@rule("Mod")
def _mod(call: Call, x: Node, y: Node, *, fmod: int = 0) -> Node:
    x, y = aligned(x, y)
    is_float = ir.is_float(x.dtype)
    rest = ir.elementwise("fmod", x, y) if is_float else x - ir.elementwise("quotient", x, y) * y
    if fmod:
        return rest
    has_wrong_sign = ir.not_equal(rest, 0) & ir.elementwise("xor", rest < 0, y < 0)
    if is_float:
        rest = ir.select(ir.equal(rest, 0), ir.select(y < 0, -0.0, ir.absolute(rest)), rest)
    return ir.select(has_wrong_sign, rest + y, rest)


@rule("BitShift")
def _bit_shift(call: Call, x: Node, by: Node, *, direction: str) -> Node:
    name = {"LEFT": "shift_left", "RIGHT": "shift_right"}[direction]
    return ir.elementwise(name, *aligned(x, by))


def converted(x: Node, dtype: np.dtype) -> Node:
    """`x` in another dtype. Processors convert float16 only to and from float32."""
    if FLOAT16 in (x.dtype, dtype) and x.dtype != dtype:
        x = ir.cast(x, FLOAT32)
    return ir.not_equal(x, 0) if dtype == BOOL != x.dtype else ir.cast(x, dtype)


def matrix_product(a: Node, b: Node) -> Node:
    """NumPy's `matmul`."""
    if 0 in (a.rank, b.rank):
        raise ShapeError("cannot multiply a scalar as a matrix.")
    if a.dtype != b.dtype:
        raise ShapeError("needs operands of one dtype.")
    shape = a.shape[-2:-1] + (b.shape[-1:] if b.rank > 1 else ())
    a, b = ir.expand_dims(a, 0) if a.rank == 1 else a, ir.expand_dims(b, 1) if b.rank == 1 else b
    (m, _), (_, n), k = a.shape[-2:], b.shape[-2:], same_size(a.shape[-1], b.shape[-2])
    stacks = [x.shape for x in aligned(*[ir.full(x.shape[:-2], 0, x.dtype) for x in (a, b)])]
    a, b = ir.assume_shape(a, (*a.shape[:-1], k)), ir.assume_shape(b, (*b.shape[:-2], k, n))
    a, b = ir.stretch(a, (*stacks[0], m, k)), ir.stretch(b, (*stacks[1], k, n))
    stack = ir.broadcast_shapes(*stacks)
    if not ir.is_float(a.dtype):
        product = ir.reduce_sum(
            ir.expand_dims(a, a.rank) * ir.expand_dims(b, b.rank - 2), [len(stack) + 1]
        )
    elif ir.product(stacks[1]) == 1:
        product = ir.matmul(ir.reshape(a, (ir.product(stack) * m, k)), ir.reshape(b, (k, n)))
    else:
        product = ir.matmul(ir.broadcast(a, (*stack, m, k)), ir.broadcast(b, (*stack, k, n)))
    return ir.reshape(product, (*stack, *shape))


@rule("MatMul")
def _matmul(call: Call, a: Node, b: Node) -> Node:
    return matrix_product(a, b)


@rule("Gemm")
def _gemm(
    call: Call,
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    def scaled(x: Node, factor: float) -> Node:
        wide = x if ir.is_float(x.dtype) else ir.cast(x, FLOAT64)
        return x if factor == 1 else wide * factor

    product = matrix_product(
        *[ir.transpose_matrix(x) if t else x for x, t in ((a, transA), (b, transB))]
    )
    terms = [scaled(product, alpha), *([] if c is None or beta == 0 else [scaled(c, beta)])]
    dtype = np.result_type(*[term.dtype for term in terms])
    first, *others = aligned(*[ir.cast(term, dtype) for term in terms])
    return ir.cast(sum(others, first), a.dtype)
