"""Elementwise arithmetic and mathematical functions. Operands broadcast as in NumPy."""

import functools
import operator
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.function import Function
from graphkit.graph.nodes import Takes
from graphkit.graph.operation import operation
from graphkit.ir import Node, ShapeError
from graphkit.ops import composites

__all__ = [
    "abs",
    "acos",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "ceil",
    "clip",
    "cos",
    "cosh",
    "element_divide",
    "element_max",
    "element_min",
    "element_times",
    "exp",
    "expm1",
    "floor",
    "floor_divide",
    "log",
    "log1p",
    "log_add_exp",
    "maximum",
    "mean",
    "minimum",
    "minus",
    "negate",
    "plus",
    "pow",
    "reciprocal",
    "remainder",
    "round",
    "rsqrt",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "sum",
    "tan",
]

#: Up to this power, `x ** n` is written as multiplications.
_MAX_UNROLLED_POWER = 16


@operation("Plus/plus", associative=True, takes=Takes.NUMBERS)
def plus(left: Node, right: Node) -> Node:
    """The sum of two or more operands."""
    return left + right


@operation("Minus/minus", takes=Takes.NUMBERS)
def minus(left: Node, right: Node) -> Node:
    """The difference."""
    return left - right


@operation("ElementTimes/element_times", associative=True, takes=Takes.NUMBERS)
def element_times(left: Node, right: Node) -> Node:
    """The product of two or more operands."""
    return left * right


@operation("ElementDivide/element_divide")
def element_divide(left: Node, right: Node) -> Node:
    """The quotient, or 0 where `right` is 0."""
    return composites.GuardedDivide()(left, right)


@operation("Remainder/remainder", takes=Takes.NUMBERS)
def remainder(left: Node, right: Node) -> Node:
    """`left % right`, which has the sign of `right`, as in Python.

    >>> C.remainder([7, -7], 3).eval()
    array([1., 2.], dtype=float32)
    """
    rest = composites.remainder(left, right)
    return rest if ir.is_float(rest.dtype) else ir.select(ir.equal(right, 0), 0, rest)


@operation("FloorDivide/floor_divide", takes=Takes.NUMBERS)
def floor_divide(left: Node, right: Node) -> Node:
    """`left // right`: the quotient rounded down, or 0 where `right` is 0."""
    if ir.is_float(left.dtype):  # `left / right` may round up to a whole number
        whole = ir.floor((left - composites.remainder(left, right)) / right + 0.5)
        return ir.select(ir.equal(right, 0), 0, whole)
    quotient = ir.elementwise("quotient", left, right)
    is_too_large = ir.not_equal(quotient * right, left) & ir.elementwise("xor", left < 0, right < 0)
    return ir.select(is_too_large & ir.not_equal(right, 0), quotient - 1, quotient)


@operation("Reciprocal/reciprocal")
def reciprocal(x: Node) -> Node:
    """1 / x, or 0 where `x` is 0."""
    return composites.GuardedDivide()(ir.literal(1, x.dtype), x)


@operation("Pow/pow")
def pow(base: Node, exponent: Node) -> Node:
    """The power. A negative power of 0 is 0."""
    return composites.GuardedPower()(base, exponent)


@operation("Pow/integer_power", takes=Takes.NUMBERS)
def _integer_power(base: Node, exponent: int) -> Node:
    if not 1 <= exponent <= _MAX_UNROLLED_POWER:
        raise ShapeError(f"needs an exponent from 1 to {_MAX_UNROLLED_POWER}, not {exponent}.")
    return functools.reduce(operator.mul, [base] * exponent)


def power_operator(base: Any, exponent: Any) -> Function:
    """Internal: `base ** exponent`."""
    if isinstance(exponent, (int, float, np.integer)) and exponent in range(
        1, _MAX_UNROLLED_POWER + 1
    ):
        return _integer_power(base, int(exponent))
    return pow(base, exponent)


@operation("LogPlus/log_add_exp", associative=True)
def log_add_exp(left: Node, right: Node) -> Node:
    """log(exp(left) + exp(right) + ...), without overflow."""
    return composites.LogAddExp()(left, right)


@operation("ElementMax/element_max", associative=True, takes=Takes.NUMBERS)
def element_max(left: Node, right: Node) -> Node:
    """The largest of two or more operands. On a tie, the last gets the gradient."""
    return ir.maximum(left, right)


@operation("ElementMin/element_min", associative=True, takes=Takes.NUMBERS)
def element_min(left: Node, right: Node) -> Node:
    """The smallest of two or more operands. On a tie, the last gets the gradient."""
    return ir.minimum(left, right)


maximum, minimum = element_max, element_min


@operation("Clip/clip", takes=Takes.NUMBERS)
def clip(x: Node, min_value: Node, max_value: Node) -> Node:
    """`x` within bounds. On a bound, `x` gets the gradient; if they cross, `max_value` wins."""
    return composites.clip(x, min_value, max_value)


@operation("Sum/sum", takes=Takes.NUMBERS)
def _sum(*operands: Node) -> Node:
    return functools.reduce(operator.add, operands)


@operation("Mean/mean")
def _mean(*operands: Node) -> Node:
    return functools.reduce(operator.add, operands) / len(operands)


def sum(*operands: Any, **kw_name: str) -> Function:
    """The elementwise sum of the operands, or of one list of them."""
    return _sum(*listed(operands), **kw_name)


def mean(*operands: Any, **kw_name: str) -> Function:
    """The elementwise mean of the operands, or of one list of them."""
    return _mean(*listed(operands), **kw_name)


def listed(operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """Internal: the operands of a call that takes several, or one list of them."""
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    if not operands:
        raise ValueError("at least one operand is needed.")
    return operands


@operation("Negate/negate", takes=Takes.NUMBERS)
def negate(x: Node) -> Node:
    """-x."""
    return -x


@operation("Abs/abs", takes=Takes.NUMBERS)
def abs(x: Node) -> Node:
    """The absolute value. Its slope at 0 is 0."""
    return ir.absolute(x)


@operation("ElementTimes/square", takes=Takes.NUMBERS)
def square(x: Node) -> Node:
    """x * x."""
    return x * x


@operation("Sqrt/sqrt")
def sqrt(x: Node) -> Node:
    """The square root, or 0 for a negative number."""
    return composites.GuardedSqrt()(x)


@operation("Rsqrt/rsqrt")
def rsqrt(x: Node) -> Node:
    """1 / sqrt(x), with no guard: infinity at 0, and NaN for a negative number."""
    return 1 / ir.sqrt(x)


@operation("Exp/exp")
def exp(x: Node) -> Node:
    """The exponential."""
    return ir.exp(x)


@operation("Log/log")
def log(x: Node) -> Node:
    """The natural logarithm, or -85.1 for anything below 1e-37."""
    return composites.GuardedLog()(x)


@operation("Expm1/expm1")
def expm1(x: Node) -> Node:
    """`exp(x) - 1`, with all its digits for a small `x`.

    >>> C.expm1([1e-10]).eval()
    array([1.e-10], dtype=float32)
    """
    return ir.expm1(x)


@operation("Log1p/log1p")
def log1p(x: Node) -> Node:
    """`log(1 + x)`, with all its digits for a small `x`. It is -inf at -1, and NaN below.

    >>> C.log1p([1e-10]).eval()
    array([1.e-10], dtype=float32)
    """
    return ir.log1p(x)


@operation("Floor/floor", takes=Takes.NUMBERS)
def floor(arg: Node) -> Node:
    """The largest integer that is not greater."""
    return ir.floor(arg) if ir.is_float(arg.dtype) else arg


@operation("Negate/ceil", takes=Takes.NUMBERS)
def ceil(arg: Node) -> Node:
    """The smallest integer that is not less."""
    return -ir.floor(-arg) if ir.is_float(arg.dtype) else arg


@operation("Floor/round", takes=Takes.NUMBERS)
def round(arg: Node) -> Node:
    """The nearest integer. Halves go up."""
    if not ir.is_float(arg.dtype):
        return arg
    below = ir.floor(arg)
    return ir.select(arg - below >= 0.5, below + 1, below)


def _standard(key: str, meaning: str) -> Any:
    name = key.split("/")[1]

    def definition(x: Node) -> Node:
        return ir.elementwise(name, x)

    definition.__name__ = definition.__qualname__ = name
    definition.__doc__ = f"The {meaning}."
    return operation(key)(definition)


sin = _standard("Sin/sin", "sine")
cos = _standard("Cos/cos", "cosine")
tan = _standard("Tan/tan", "tangent")
asin = _standard("Asin/asin", "inverse sine")
acos = _standard("Acos/acos", "inverse cosine")
atan = _standard("Atan/atan", "inverse tangent")
sinh = _standard("Sinh/sinh", "hyperbolic sine")
cosh = _standard("Cosh/cosh", "hyperbolic cosine")
asinh = _standard("Asinh/asinh", "inverse hyperbolic sine")
atanh = _standard("Atanh/atanh", "inverse hyperbolic tangent")
