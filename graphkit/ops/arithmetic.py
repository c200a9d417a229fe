"""Elementwise arithmetic and mathematical functions. Operands broadcast as in NumPy."""

from __future__ import annotations

import functools
import operator
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.dtypes import Takes
from graphkit.graph.function import Function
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
    "floor",
    "floor_divide",
    "log",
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


@operation("Plus", associative=True, takes=Takes.NUMBERS)
def plus(left: Node, right: Node) -> Node:
    """The sum of two or more operands."""
    return left + right


@operation("Minus", takes=Takes.NUMBERS)
def minus(left: Node, right: Node) -> Node:
    """The difference."""
    return left - right


@operation("ElementTimes", associative=True, takes=Takes.NUMBERS)
def element_times(left: Node, right: Node) -> Node:
    """The product of two or more operands."""
    return left * right


@operation("ElementDivide")
def element_divide(left: Node, right: Node) -> Node:
    """The quotient, or 0 where `right` is 0."""
    return composites.GuardedDivide()(left, right)


@operation("Remainder", takes=Takes.NUMBERS)
def remainder(left: Node, right: Node) -> Node:
    """`left % right`, which has the sign of `right`, as in Python.

    >>> C.remainder([7, -7], 3).eval()
    array([1., 2.], dtype=float32)
    """
    rest = composites.remainder(left, right)
    return rest if rest.dtype.kind == "f" else ir.select(ir.equal(right, 0), 0, rest)


@operation("FloorDivide", takes=Takes.NUMBERS)
def floor_divide(left: Node, right: Node) -> Node:
    """`left // right`: the quotient rounded down, or 0 where `right` is 0."""
    if left.dtype.kind == "f":  # `left / right` may round up to a whole number
        whole = ir.floor((left - composites.remainder(left, right)) / right + 0.5)
        return ir.select(ir.equal(right, 0), 0, whole)
    quotient = ir.elementwise("quotient", left, right)
    is_too_large = ir.not_equal(quotient * right, left) & ir.elementwise("xor", left < 0, right < 0)
    return ir.select(is_too_large & ir.not_equal(right, 0), quotient - 1, quotient)


@operation("Reciprocal")
def reciprocal(x: Node) -> Node:
    """1 / x, or 0 where `x` is 0."""
    return composites.GuardedDivide()(ir.literal(1, x.dtype), x)


@operation("Pow")
def pow(base: Node, exponent: Node) -> Node:
    """The power. A negative power of 0 is 0."""
    return composites.GuardedPower()(base, exponent)


@operation("Pow", takes=Takes.NUMBERS)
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


@operation("LogPlus", associative=True)
def log_add_exp(left: Node, right: Node) -> Node:
    """log(exp(left) + exp(right) + ...), without overflow."""
    return composites.LogAddExp()(left, right)


@operation("ElementMax", associative=True, takes=Takes.NUMBERS)
def element_max(left: Node, right: Node) -> Node:
    """The largest of two or more operands. On a tie, the last gets the gradient."""
    return ir.maximum(left, right)


@operation("ElementMin", associative=True, takes=Takes.NUMBERS)
def element_min(left: Node, right: Node) -> Node:
    """The smallest of two or more operands. On a tie, the last gets the gradient."""
    return ir.minimum(left, right)


maximum, minimum = element_max, element_min


@operation("Clip", takes=Takes.NUMBERS)
def clip(x: Node, min_value: Node, max_value: Node) -> Node:
    """`x` within bounds. On a bound, `x` gets the gradient; if they cross, `max_value` wins."""
    return composites.clip(x, min_value, max_value)


@operation("Sum", takes=Takes.NUMBERS)
def _sum(*operands: Node) -> Node:
    return functools.reduce(operator.add, operands)


@operation("Mean")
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


@operation("Negate", takes=Takes.NUMBERS)
def negate(x: Node) -> Node:
    """-x."""
    return -x


@operation("Abs", takes=Takes.NUMBERS)
def abs(x: Node) -> Node:
    """The absolute value. Its slope at 0 is 0."""
    return ir.absolute(x)


@operation("ElementTimes", takes=Takes.NUMBERS)
def square(x: Node) -> Node:
    """x * x."""
    return x * x


@operation("Sqrt")
def sqrt(x: Node) -> Node:
    """The square root, or 0 for a negative number."""
    return composites.GuardedSqrt()(x)


@operation("Rsqrt")
def rsqrt(x: Node) -> Node:
    """1 / sqrt(x), with no guard: infinity at 0, and NaN for a negative number."""
    return 1 / ir.sqrt(x)


@operation("Exp")
def exp(x: Node) -> Node:
    """The exponential."""
    return ir.exp(x)


@operation("Log")
def log(x: Node) -> Node:
    """The natural logarithm, or -85.1 for anything below 1e-37."""
    return composites.GuardedLog()(x)


@operation("Floor", takes=Takes.NUMBERS)
def floor(arg: Node) -> Node:
    """The largest integer that is not greater."""
    return ir.floor(arg) if arg.dtype.kind == "f" else arg


@operation("Negate", takes=Takes.NUMBERS)
def ceil(arg: Node) -> Node:
    """The smallest integer that is not less."""
    return -ir.floor(-arg) if arg.dtype.kind == "f" else arg


@operation("Floor", takes=Takes.NUMBERS)
def round(arg: Node) -> Node:
    """The nearest integer. Halves go up."""
    if arg.dtype.kind != "f":
        return arg
    below = ir.floor(arg)
    return ir.select(arg - below >= 0.5, below + 1, below)


def _standard(name: str, meaning: str) -> Any:
    def definition(x: Node) -> Node:
        return ir.elementwise(name, x)

    definition.__name__ = definition.__qualname__ = name
    definition.__doc__ = f"The {meaning}."
    return operation(name.capitalize())(definition)


sin = _standard("sin", "sine")
cos = _standard("cos", "cosine")
tan = _standard("tan", "tangent")
asin = _standard("asin", "inverse sine")
acos = _standard("acos", "inverse cosine")
atan = _standard("atan", "inverse tangent")
sinh = _standard("sinh", "hyperbolic sine")
cosh = _standard("cosh", "hyperbolic cosine")
asinh = _standard("asinh", "inverse hyperbolic sine")
atanh = _standard("atanh", "inverse hyperbolic tangent")
