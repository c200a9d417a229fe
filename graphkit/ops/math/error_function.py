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
#: For each dtype, where erf rounds to 1, and the degree that keeps it within a few ulps.
_FITS = {ir.FLOAT32: (4, 8), ir.FLOAT64: (6, 28)}


@functools.cache
def _coefficients(limit: int, degree: int) -> list[float]:
    """Of the polynomial in `Erf`, lowest power first, with 0 to `limit` mapped onto -1 to 1."""

    def exact(position: float) -> float:
        x = (position + 1) * limit / 2
        logarithm = math.log1p(-math.erf(x)) if x < 0.5 else math.log(math.erfc(x))
        return (-logarithm / x - _SLOPE_AT_ZERO) / x

    chebyshev = np.polynomial.chebyshev
    return chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(exact), degree)).tolist()


class Erf(Composite):
    """Internal: for x >= 0, erf is `1 - exp(-x * (slope + x * p(x)))` with a nearly constant p.

    So one polynomial serves the whole range, and the result is accurate near 0 too.
    """

    def expand(self, x: Node) -> Node:
        limit, degree = _FITS[x.dtype]
        size = ir.minimum(ir.absolute(x), limit)
        position = size * (2 / limit) - 1
        polynomial = ir.literal(0, x.dtype)
        for coefficient in reversed(_coefficients(limit, degree)):
            polynomial = polynomial * position + coefficient
        negated = ir.expm1(-size * (_SLOPE_AT_ZERO + size * polynomial))
        return ir.select(x < 0, negated, -negated)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [grad * _SLOPE_AT_ZERO * ir.exp(-(x * x))]


@operation("Erf/erf")
def erf(x: Node) -> Node:
    """The error function."""
    return Erf()(x)
