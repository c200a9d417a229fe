"""The logarithm of the gamma function, and its derivatives, as formulas over the primitives.

They work in float64 whatever the operand is, because their terms cancel.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from graphkit import ir
from graphkit.graph.operation import operation
from graphkit.ir import FLOAT64, Composite, Node

__all__ = ["lgamma"]

#: The Bernoulli numbers of even order, from 2 on, of which Stirling's series is made.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
#: From here on, that series is exact to float64.
_LARGE = 10
#: How many terms of the series around 2 each dtype needs.
_TERMS = {ir.FLOAT32: 14, FLOAT64: 28}


@functools.cache
def _series_around_two(count: int) -> list[float]:
    """The coefficients of lgamma(2 + t) / t, lowest power first."""
    from scipy.special import zetac  # slow to import

    return [1 - np.euler_gamma, *[(-1) ** k * float(zetac(k)) / k for k in range(2, count + 1)]]


def _polynomial(coefficients: Sequence[float], x: Node) -> Node:
    total = ir.literal(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _nearest_whole(x: Node) -> Node:
    below = ir.floor(x)
    return ir.select(x - below > 0.5, below + 1, below)


class _LogGamma(Composite):
    """Γ(z + 1) = z Γ(z) leads from near 2, where a series is exact, up to Stirling's range."""

    def expand(self, given: Node) -> Node:
        x = ir.cast(given, FLOAT64)
        is_mirrored = x < -0.5
        z = ir.select(is_mirrored, -x, x)
        whole = _nearest_whole(z)
        t, series = z - whole, _series_around_two(_TERMS[given.dtype])
        odd, even = t * _polynomial(series[::2], t * t), t * t * _polynomial(series[1::2], t * t)

        is_large = whole > _LARGE
        factors = ir.select(whole < 1, t, 1)
        for k in range(2, _LARGE):
            factors = factors * ir.select(whole > k, t + k, 1)
        logarithm = ir.log(ir.select(is_large, z, ir.absolute(factors)))
        small = odd + even + ir.select(whole < 2, -(logarithm + ir.log1p(t)), logarithm)
        inverse = 1 / ir.select(is_large, z, 1)
        terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
        rest = math.log(2 * math.pi) / 2 - 0.5 + inverse * _polynomial(terms, inverse * inverse)
        direct = ir.select(is_large, (z - 0.5) * (logarithm - 1) + rest, small)

        # Γ(-z) Γ(z) is π / (z sin πz) but for its sign, and πt / sin πt is Γ(1 + t) Γ(1 - t).
        divisor = ir.select(is_mirrored, z * ir.absolute(t) * (1 - t * t), 1)
        result = ir.select(is_mirrored, 2 * even - ir.log(divisor) - direct, direct)
        return ir.cast(ir.select(ir.equal(z, math.inf), math.inf, result), given.dtype)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [grad * _Polygamma(0)(x)]


class _Polygamma(Composite):
    """The derivative of `lgamma`, differentiated `order` more times."""

    order: int

    def expand(self, given: Node) -> Node:
        x = ir.cast(given, FLOAT64)
        is_mirrored = x < -0.5
        direct = self._by_series(ir.select(is_mirrored, 1 - x, x))
        # The value at x less the mirrored one has period 1, so it is taken near 0.
        t, sign = ir.select(is_mirrored, x - _nearest_whole(x), 0.5), (-1) ** self.order
        mirrored = sign * (direct - self._by_series(1 - t)) + self._by_series(t)
        return ir.cast(ir.select(is_mirrored, mirrored, direct), given.dtype)

    def _by_series(self, x: Node) -> Node:
        """From -0.5 up: the terms of the nearest poles, then Stirling's series for the rest."""
        order, factorial, poles = self.order, math.factorial, _LARGE + 2 * self.order
        inverse = 1 / (x + poles)
        terms = [
            b * factorial(2 * k + order - 1) / factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)
        ]
        tail = factorial(order) / 2 + inverse * _polynomial(terms, inverse * inverse)
        total = _power(inverse, order + 1) * tail
        total += factorial(order - 1) * _power(inverse, order) if order else -ir.log(x + poles)
        for k in reversed(range(poles)):
            total += factorial(order) * _power(1 / (x + k if k else x), order + 1)
        return total if order % 2 else -total

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [grad * _Polygamma(self.order + 1)(x)]


def _power(x: Node, exponent: int) -> Node:
    return functools.reduce(Node.__mul__, [x] * exponent)


@operation("LogGamma/lgamma")
def lgamma(x: Node) -> Node:
    """The logarithm of the gamma function's magnitude. It is infinite at 0, -1, -2 and so on.

    >>> C.exp(C.lgamma([1, 5])).eval().round(3)  # 0! and 4!
    array([ 1., 24.], dtype=float32)
    """
    return _LogGamma()(x)
