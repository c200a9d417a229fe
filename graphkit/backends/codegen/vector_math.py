"""exp, log, tanh and sin as straight-line code, the same for a scalar and every lane of a vector.

Each reduces its argument to a small interval and sums a Taylor series there. The errors are at
most 2 ulps for exp and log, and 4 for expm1, log1p and tanh. sin, cos and power are for float32
and ordinary arguments only; they work in float64, so they are within 1 ulp.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphkit.backends.codegen.numbers import Number, Operand
from graphkit.ir import FLOAT32, FLOAT64, INT32, INT64


class _Format(NamedTuple):
    integer: np.dtype
    fraction_bits: int
    bias: int
    #: ln 2 in two parts. The first has so few digits that its product with an exponent is exact.
    ln2: tuple[float, float]
    exp_terms: int
    log_terms: int


_FORMATS = {
    FLOAT32: _Format(INT32, 23, 127, (355 / 512, math.log(2) - 355 / 512), 7, 4),
    FLOAT64: _Format(INT64, 52, 1023, (2977044471 / 2**32, 1.9082149292705877e-10), 13, 10),
}


def _multiply_add(x: Number, factor: Operand, term: Operand) -> Number:
    return x.intrinsic("fmuladd", factor, term)


def _polynomial(x: Number, coefficients: Sequence[float]) -> Number:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = _multiply_add(total, x, coefficient)
    return total


def _in_pairs(x: Number, coefficients: Sequence[float]) -> Number:
    """A polynomial with an even number of terms. Its chain of waiting steps is half as long."""
    neighbours = zip(coefficients[::2], coefficients[1::2], strict=True)
    *lower, total = [_multiply_add(x, odd, even) for even, odd in neighbours]
    for pair in reversed(lower):
        total = _multiply_add(total, x * x, pair)
    return total


def _split_exponential(x: Number, factor: int = 1, parts: int = 2) -> tuple[Number, Number]:
    """An integer n and a small p with exp(factor * x) = 2**n * (1 + factor * p).

    With ln 2 in only one part, p loses a few digits where n is large.
    """
    form = _FORMATS[x.dtype]
    # Adding this pushes the fraction out of the float, leaving the nearest integer in its low bits.
    rounder = x.like(1.5 * 2.0**form.fraction_bits)
    shifted = _multiply_add(x, factor / math.log(2), rounder)
    n, r = shifted - rounder, x
    for part in form.ln2 if parts == 2 else [math.log(2)]:
        r = _multiply_add(n, -part / factor, r)
    terms = [factor ** (k - 1) / math.factorial(k) for k in range(2, form.exp_terms + 1)]
    exponent = shifted.bits_as(form.integer) - rounder.bits_as(form.integer)
    return exponent, _multiply_add(r * r, _in_pairs(r, terms), r)


def _power_of_two(n: Number, dtype: np.dtype) -> Number:
    form = _FORMATS[dtype]
    return ((n + form.bias) << form.fraction_bits).bits_as(dtype)


def _exp_limit(x: Number) -> float:
    form = _FORMATS[x.dtype]
    return (form.bias + form.fraction_bits + 4) * math.log(2)


def _scaled(n: Number, p: Number) -> Number:
    # Scaling in two halves overflows and underflows exactly where the true result does.
    first, second = _power_of_two(n >> 1, p.dtype), _power_of_two(n - (n >> 1), p.dtype)
    return _multiply_add(p, first, first) * second


def exp(x: Number) -> Number:
    """e to the power x."""
    return _scaled(*_split_exponential(x.at_least(-_exp_limit(x)).at_most(_exp_limit(x))))


def exp_of_negative(x: Number) -> Number:
    """The same for x <= 0, but 0 where the result would be subnormal, which is slow to multiply."""
    n, p = _split_exponential(x)
    scale = _power_of_two(n, x.dtype)
    is_tiny = x < (2 - _FORMATS[x.dtype].bias) * math.log(2)
    return is_tiny.select(0, _multiply_add(p, scale, scale))


def _scaled_less_one(n: Number, p: Number) -> Number:
    scale = _power_of_two(n, p.dtype)
    return _multiply_add(p, scale, scale - 1)


#: Beyond this, exp(x) is lost beside 1 or 1 beside exp(x), in either precision.
_SATURATED = 40


def expm1(x: Number) -> Number:
    """exp(x) - 1, accurate near 0."""
    parts = _split_exponential(x.at_least(-_SATURATED).at_most(_exp_limit(x)))
    return (x > _SATURATED).select(_scaled(*parts), _scaled_less_one(*parts))


def tanh(x: Number) -> Number:
    """The hyperbolic tangent."""
    n, p = _split_exponential(abs(x).at_most(_SATURATED / 2), factor=2, parts=1)
    scale = _power_of_two(n, x.dtype)
    grown = _multiply_add(p, scale, _multiply_add(scale, 0.5, -0.5))  # (exp(2x) - 1) / 2
    return (grown / (grown + 1)).intrinsic("copysign", x)


def log(x: Number) -> Number:
    """The natural logarithm."""
    form = _FORMATS[x.dtype]
    is_subnormal = x < float(np.finfo(x.dtype).tiny)
    bits = is_subnormal.select(x * 2.0**form.fraction_bits, x).bits_as(form.integer)
    # x = 2**n * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    n = (bits - x.like(math.sqrt(0.5)).bits_as(form.integer)) >> form.fraction_bits
    f = (bits - (n << form.fraction_bits)).bits_as(x.dtype) - 1
    power = is_subnormal.select(n - form.fraction_bits, n).to(INT32).to(x.dtype)
    # log(1 + f) = 2 atanh(s), arranged so that the leading term, f, is exact.
    s = f / (f + 2)
    series = _polynomial(s * s, [2 / (2 * k + 1) for k in range(1, form.log_terms + 1)])
    rest = _multiply_add(s, _multiply_add(s * s, series, -f), power * form.ln2[1])
    result = _multiply_add(power, form.ln2[0], f + rest)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Number) -> Number:
    """log(1 + x), accurate near 0."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return log(rounded) + ((rounded > 0) & (rounded < math.inf)).select(lost, 0)


#: Pi in two parts, for arguments up to `MAX_ANGLE`. The first times a count of half turns is exact.
_PI = 1686629713 / 2**29, 1.2154201013012384e-10
MAX_ANGLE = 2.0**20


def _sine(x: Number, half_turns: float) -> Number:
    """sin(x + half_turns * pi)."""
    wide = x.to(FLOAT64)
    rounder = wide.like(1.5 * 2.0**52)
    shifted = _multiply_add(wide, 1 / math.pi, half_turns) + rounder
    n = shifted - rounder - half_turns
    r = _multiply_add(n, -_PI[1], _multiply_add(n, -_PI[0], wide))
    sine = r * _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    sign = shifted.bits_as(INT64) << 63  # it changes with every half turn
    return (sine.bits_as(INT64) ^ sign).bits_as(FLOAT64).to(x.dtype)


def sin(x: Number) -> Number:
    """The sine, up to `MAX_ANGLE`."""
    return _sine(x, 0)


def cos(x: Number) -> Number:
    """The cosine, up to `MAX_ANGLE`."""
    return _sine(x, 0.5)


def power(x: Number, y: Number) -> Number:
    """x to the power y, for a positive x, with both finite."""
    return exp(y.to(FLOAT64) * log(x.to(FLOAT64))).to(x.dtype)
