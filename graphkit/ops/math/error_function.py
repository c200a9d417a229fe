"""The error function, as a formula over the primitives."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from graphkit import ir
from graphkit.graph.operation import operation
from graphkit.ir import Composite, Node

__all__ = ["erf"]

_SLOPE_AT_ZERO = 2 / math.sqrt(math.pi)
#: From here on, erf rounds to 1 in float32 and in float64.
_SINGLE_LIMIT, _DOUBLE_LIMIT = 3.92, 6
#: atanh(erf(x)) / x as a polynomial in x * x, lowest power first, fitted to the error in erf.
_SINGLE_COEFFICIENTS = (
    *(1.12837928, 0.102768363, -1.88973377e-4, -6.23243107e-4),
    *(8.92486244e-5, -5.97034229e-6, 1.60692544e-7),
)
_DOUBLE_DEGREE = 28


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    total = ir.literal(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _in_single(x: Node) -> Node:
    """The tanh damps the polynomial's error where the result nears 1, which a GELU's tail needs."""
    return ir.tanh(x * _polynomial(ir.minimum(x * x, _SINGLE_LIMIT**2), _SINGLE_COEFFICIENTS))


def _in_double(x: Node) -> Node:
    """For x >= 0, erf is `1 - exp(-x * (slope + x * p(x)))` with a nearly constant p.

    So one polynomial serves the whole range, and the result is accurate near 0 too.
    """
    size = ir.minimum(ir.absolute(x), _DOUBLE_LIMIT)
    rest = _polynomial(size * (2 / _DOUBLE_LIMIT) - 1, _double_coefficients())
    negated = ir.expm1(-size * (_SLOPE_AT_ZERO + size * rest))
    return ir.select(x > 0, -negated, ir.select(x < 0, negated, x))


@functools.cache
def _double_coefficients() -> list[float]:
    """Of that p, with 0 to the limit mapped onto -1 to 1."""

    def exact(position: float) -> float:
        x = (position + 1) * _DOUBLE_LIMIT / 2
        logarithm = math.log1p(-math.erf(x)) if x < 0.5 else math.log(math.erfc(x))
        return (-logarithm / x - _SLOPE_AT_ZERO) / x

    chebyshev = np.polynomial.chebyshev
    series = chebyshev.chebinterpolate(np.vectorize(exact), _DOUBLE_DEGREE)
    return chebyshev.cheb2poly(series).tolist()


class Erf(Composite):
    """Internal: the error function."""

    def expand(self, x: Node) -> Node:
        return _in_double(x) if x.dtype == ir.FLOAT64 else _in_single(x)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [grad * _SLOPE_AT_ZERO * ir.exp(-(x * x))]


@operation("Erf/erf")
def erf(x: Node) -> Node:
    """The error function."""
    return Erf()(x)
