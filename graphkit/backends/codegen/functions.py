"""The IR's elementwise functions, on the values of a kernel."""

import functools
import math
import operator
from collections.abc import Callable

import numpy as np

from graphkit.backends.codegen import vector_math
from graphkit.backends.codegen.numbers import Number, call, llvm_type, unify
from graphkit.compiler.nest import Check
from graphkit.ir import FLOAT32, FLOAT64, INT32, INT64
from graphkit.ir.floats import DROPPED_BITS
from graphkit.ir.primitives.elementwise import HASH_ROUNDS, HASH_STEP


def _extreme(beats: Callable[[Number, Number], Number]) -> Callable[[Number, Number], Number]:
    def choose(x: Number, y: Number) -> Number:
        return (beats(x, y) | x.differs_from(x)).select(x, y)  # NaN wins on either side

    return choose


def from_library(name: str) -> Callable[..., Number]:
    """A function that is named as C's are, with an f for float32. It is called for each lane."""

    def apply(*operands: Number) -> Number:
        operands = tuple(unify(*operands))
        result = operands[0]
        builder, dtype = result.builder, result.dtype
        symbol = name + "f" if dtype == FLOAT32 else name
        for lane in range(result.lanes):
            scalar = call(builder, symbol, llvm_type(dtype), *[x.lane(lane).llvm for x in operands])
            if result.lanes > 1:
                scalar = builder.insert_element(result.llvm, scalar, llvm_type(INT32)(lane))
            result = result.holding(scalar)
        return result

    return apply


def _usually(
    quick: Callable[..., Number], suits: Callable[..., Number], name: str
) -> Callable[..., Number]:
    """Vector code for float32. The C library is called only if some lane does not suit it."""
    exact = from_library(name)

    def apply(*operands: Number) -> Number:
        operands = tuple(unify(*operands))
        if operands[0].dtype != FLOAT32:
            return exact(*operands)
        result, is_suited, builder = quick(*operands), suits(*operands), operands[0].builder
        usual = builder.block
        with builder.if_then((~is_suited).lane_bits().differs_from(0).llvm, likely=False):
            mended, rare = is_suited.select(result, exact(*operands)), builder.block
        either = builder.phi(result.llvm.type)
        either.add_incoming(result.llvm, usual)
        either.add_incoming(mended.llvm, rare)
        return result.holding(either)

    return apply


def _is_moderate_angle(x: Number) -> Number:
    return abs(x) < vector_math.MAX_ANGLE


def _is_plain_power(x: Number, y: Number) -> Number:
    return (x > 0) & (x < math.inf) & (abs(y) < math.inf)


def cast(x: Number, dtype: np.dtype) -> Number:
    """LLVM may do anything with a float that does not fit its integer, so none reaches it."""
    if not x.is_float or dtype.kind not in "iu" or dtype == x.dtype:
        return x.to(dtype)
    through = dtype if dtype == np.uint64 else INT32 if np.can_cast(dtype, INT32) else INT64
    limit = 2.0 ** (8 * through.itemsize - (through.kind == "i"))
    fits = (x < limit) & (x >= (0 if dtype == np.uint64 else -limit))
    return fits.select(x, 0).to(through).to(dtype)


def to_index(value: Number, bound: Number, check: Check) -> tuple[Number, Number]:
    """What a `Check` gives, and whether it fails."""
    dtype = check.dtype
    if value.is_float:  # what does not fit the integer, NaN included, becomes its most negative
        limit, number = 2.0 ** (8 * dtype.itemsize - 1), value.to(max(value.dtype, FLOAT32))
        whole = (abs(number) < limit).select(number, -limit).to(dtype)
    else:
        whole = value.to(dtype if np.can_cast(value.dtype, dtype) else INT64)
        whole = (whole < 0).select(-(2**63), whole) if value.dtype == np.uint64 else whole
    index = (whole < 0).select(whole + bound.to(whole.dtype), whole)
    is_fail = isinstance(check.bound, int) and check.bound < 0
    is_wrong = whole.differs_from(0) if is_fail else ~index.is_below(bound.to(whole.dtype))
    return index.to(dtype), is_wrong


def _quotient(x: Number, y: Number) -> Number:
    # The processor would stop on a divisor of 0, and on the most negative number over -1.
    x, y = unify(x, y)
    if x.dtype.kind == "u":
        return y.equals(0).select(0, x // y.at_least(1))
    is_special = y.equals(0) | y.equals(-1)
    return is_special.select(x * y, x.holding(x.builder.sdiv(x.llvm, is_special.select(1, y).llvm)))


def _shift_left(x: Number, by: Number) -> Number:
    return by.is_below(8 * x.dtype.itemsize).select(x << by, 0)


def _shift_right(x: Number, by: Number) -> Number:
    bits = 8 * x.dtype.itemsize
    if x.dtype.kind == "u":
        return by.is_below(bits).select(x.shift_in_zeros(by), 0)
    return x >> by.is_below(bits).select(by, bits - 1)


def _hash_to_unit(key: Number, counter: Number) -> Number:
    bits = key + (counter + 1) * _signed(HASH_STEP)
    for shift, multiplier in HASH_ROUNDS:
        bits = (bits ^ bits.shift_in_zeros(shift)) * _signed(multiplier)
    return (bits.shift_in_zeros(12).to(FLOAT64) + 0.5) * 2.0**-52


def _signed(word: int) -> int:
    return word - 2**64 if word >= 2**63 else word


FUNCTIONS: dict[str, Callable[..., Number]] = {
    "copy": lambda x: x,
    "negative": operator.neg,
    "abs": abs,
    "floor": lambda x: x.intrinsic("floor"),
    "round_to_even": lambda x: x.intrinsic("rint"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": _extreme(operator.gt),
    "minimum": _extreme(operator.lt),
    "select": Number.select,
    "exp": vector_math.exp,
    "expm1": vector_math.expm1,
    "log": vector_math.log,
    "log1p": vector_math.log1p,
    "tanh": vector_math.tanh,
    "power": _usually(vector_math.power, _is_plain_power, "pow"),
    "sin": _usually(vector_math.sin, _is_moderate_angle, "sin"),
    "cos": _usually(vector_math.cos, _is_moderate_angle, "cos"),
    **{name: from_library(name) for name in ("tan", "sinh", "cosh")},
    **{name: from_library(name) for name in ("asin", "acos", "atan", "asinh", "atanh")},
    "fmod": from_library("fmod"),
    **{
        f"round_to_{name}": functools.partial(Number.rounded_off, dropped=bits)
        for name, bits in DROPPED_BITS.items()
    },
    "quotient": _quotient,
    "shift_left": _shift_left,
    "shift_right": _shift_right,
    "equal": Number.equals,
    "not_equal": Number.differs_from,
    "less": operator.lt,
    "less_equal": operator.le,
    "not": operator.invert,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "hash_to_unit": _hash_to_unit,
}
