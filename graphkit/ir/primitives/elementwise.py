"""Functions applied to each element, with NumPy's broadcasting."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from graphkit.ir.floats import DROPPED_BITS, round_off
from graphkit.ir.node import BOOL, FLOAT64, Node, Op, ShapeError, TensorType, common_dtype
from graphkit.ir.primitives.sources import SizeValue, literal
from graphkit.ir.sizes import Shape, Size


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape that `shapes` broadcast to. Symbolic sizes must be provably equal."""
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                raise ShapeError(f"cannot broadcast sizes {result[axis]} and {size} together.")
    return tuple(result)


class Elementwise(Op):
    """The entry of `FUNCTIONS` called `name`."""

    name: str

    def __repr__(self) -> str:
        return self.name

    def infer(self, *inputs: Node) -> TensorType:
        values = inputs[1:] if self.name == "select" else inputs
        dtype = common_dtype(*values)
        shape = broadcast_shapes(*[node.shape for node in inputs])
        return TensorType(shape, FUNCTIONS[self.name].dtype or dtype)

    def reference(self, *arrays: np.ndarray) -> np.ndarray:
        return FUNCTIONS[self.name].numpy(*arrays)

    def vjp(self, grad: Node, out: Node, *inputs: Node) -> Sequence[Node | None]:
        rule = FUNCTIONS[self.name].vjp
        return rule(grad, out, *inputs) if rule else [None] * len(inputs)


class Cast(Op):
    """Conversion to `dtype`. Floats become integers by truncation; out of range, any integer."""

    dtype: np.dtype

    def infer(self, x: Node) -> TensorType:
        return TensorType(x.shape, self.dtype)

    def reference(self, x: np.ndarray) -> np.ndarray:
        return x.astype(self.dtype)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node | None]:
        return [cast(grad, x.dtype)]


def elementwise(name: str, *operands: Node | float) -> Node:
    """Apply the function `name`. Numbers take the dtype of the nodes beside them."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Node))
    return Elementwise(name)(*[_as_node(operand, dtype) for operand in operands])


Node.elementwise = staticmethod(elementwise)


def cast(x: Node, dtype: np.dtype) -> Node:
    """`x` converted to `dtype`."""
    return x if x.dtype == dtype else Cast(dtype)(x)


def size_value(size: Size, dtype: np.dtype) -> Node:
    """A size as a scalar of `dtype`."""
    return literal(size, dtype) if isinstance(size, int) else cast(SizeValue(size)(), dtype)


def select(condition: Node, if_true: Node | float, if_false: Node | float) -> Node:
    """One of two values for each element. At least one of the two is a node."""
    dtype = next(value.dtype for value in (if_true, if_false) if isinstance(value, Node))
    return Elementwise("select")(condition, _as_node(if_true, dtype), _as_node(if_false, dtype))


def _as_node(operand: Node | float, dtype: np.dtype) -> Node:
    return operand if isinstance(operand, Node) else literal(operand, dtype)


def _builder(name: str) -> Callable[..., Node]:
    return lambda *operands: elementwise(name, *operands)


absolute, floor, sqrt = _builder("abs"), _builder("floor"), _builder("sqrt")
exp, expm1, log, log1p = _builder("exp"), _builder("expm1"), _builder("log"), _builder("log1p")
sin, cos, sinh, cosh = _builder("sin"), _builder("cos"), _builder("sinh"), _builder("cosh")
tanh, power = _builder("tanh"), _builder("power")
maximum, minimum = _builder("maximum"), _builder("minimum")
equal, not_equal = _builder("equal"), _builder("not_equal")


def is_nan(x: Node) -> Node:
    """Where `x` is NaN."""
    return not_equal(x, x)


def sign(x: Node) -> Node:
    """-1, 0 or 1; NaN for NaN."""
    return select(x > 0, 1, select(x < 0, -1, select(is_nan(x), x, 0)))


def _route(to_first: Node, grad: Node) -> tuple[Node, Node]:
    return select(to_first, grad, 0), select(to_first, 0, grad)


def _power_vjp(grad: Node, out: Node, x: Node, y: Node) -> tuple[Node, Node]:
    # x ** 0 is constant even at 0, and only a positive base has a logarithm.
    for_base = grad * y * power(x, select(equal(y, 0), 1, y - 1))
    return for_base, select(x <= 0, 0, grad * out * log(select(x <= 0, 1, x)))


#: SplitMix64: the step between counters, then each (shift, multiplier) of its finaliser.
HASH_STEP = 0x9E3779B97F4A7C15
HASH_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def _hash_to_unit(key: np.ndarray, counter: np.ndarray) -> np.ndarray:
    bits = key.astype(np.uint64) + (counter.astype(np.uint64) + np.uint64(1)) * np.uint64(HASH_STEP)
    for shift, multiplier in HASH_ROUNDS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52


def _quotient(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x - np.fmod(x, y)) // y


class ScalarFunction(NamedTuple):
    """One elementwise function."""

    numpy: Callable[..., np.ndarray]
    #: From (grad, out, *inputs) to the inputs' gradients. None for a step function.
    vjp: Callable[..., Sequence[Node | None]] | None = None
    #: Roughly the number of vector instructions, which fusion weighs against storing the result.
    cost: int = 1
    #: The result's dtype, where it is not that of the operands.
    dtype: np.dtype | None = None


_F = ScalarFunction
FUNCTIONS: dict[str, ScalarFunction] = {
    "copy": _F(np.copy, lambda g, out, x: [g], cost=0),
    "stop_gradient": _F(np.asarray, cost=0),
    "negative": _F(np.negative, lambda g, out, x: [-g]),
    "abs": _F(np.abs, lambda g, out, x: [g * sign(x)]),
    "floor": _F(np.floor),
    "round_to_even": _F(np.rint),
    "add": _F(np.add, lambda g, out, x, y: [g, g]),
    "subtract": _F(np.subtract, lambda g, out, x, y: [g, -g]),
    "multiply": _F(np.multiply, lambda g, out, x, y: [g * y, g * x]),
    "divide": _F(np.divide, lambda g, out, x, y: [g / y, -(g / y * out)], cost=4),
    # Both pass NaN on. On a tie the second operand gets the gradient.
    "maximum": _F(np.maximum, lambda g, out, x, y: _route(x > y, g), cost=2),
    "minimum": _F(np.minimum, lambda g, out, x, y: _route(x < y, g), cost=2),
    "select": _F(np.where, lambda g, out, flag, x, y: [None, *_route(flag, g)]),
    "sqrt": _F(np.sqrt, lambda g, out, x: [g * 0.5 / out], cost=5),
    "exp": _F(np.exp, lambda g, out, x: [g * out], cost=16),
    "expm1": _F(np.expm1, lambda g, out, x: [g * exp(x)], cost=20),
    "log": _F(np.log, lambda g, out, x: [g / x], cost=24),
    "log1p": _F(np.log1p, lambda g, out, x: [g / (1 + x)], cost=30),
    "tanh": _F(np.tanh, lambda g, out, x: [g * (1 - out * out)], cost=22),
    "power": _F(np.power, _power_vjp, cost=300),
    "sin": _F(np.sin, lambda g, out, x: [g * cos(x)], cost=200),
    "cos": _F(np.cos, lambda g, out, x: [-(g * sin(x))], cost=200),
    "tan": _F(np.tan, lambda g, out, x: [g * (1 + out * out)], cost=200),
    "sinh": _F(np.sinh, lambda g, out, x: [g * cosh(x)], cost=200),
    "cosh": _F(np.cosh, lambda g, out, x: [g * sinh(x)], cost=200),
    "asin": _F(np.arcsin, lambda g, out, x: [g / sqrt(1 - x * x)], cost=200),
    "acos": _F(np.arccos, lambda g, out, x: [-(g / sqrt(1 - x * x))], cost=200),
    "atan": _F(np.arctan, lambda g, out, x: [g / (1 + x * x)], cost=200),
    "asinh": _F(np.arcsinh, lambda g, out, x: [g / cosh(out)], cost=200),
    "atanh": _F(np.arctanh, lambda g, out, x: [g / (1 - x * x)], cost=200),
    "fmod": _F(np.fmod, lambda g, out, x, y: [g, g * (out - x) / y], cost=200),
    # Of float32. They are `Rounded`'s definition, which no exporter meets.
    **{
        f"round_to_{name}": _F(functools.partial(round_off, dropped=bits), cost=5)
        for name, bits in DROPPED_BITS.items()
    },
    # Of integers. The quotient is rounded towards 0, and is 0 for a divisor of 0.
    "quotient": _F(_quotient, cost=100),
    "shift_left": _F(np.left_shift, cost=2),
    "shift_right": _F(np.right_shift, cost=2),
    "equal": _F(np.equal, dtype=BOOL),
    "not_equal": _F(np.not_equal, dtype=BOOL),
    "less": _F(np.less, dtype=BOOL),
    "less_equal": _F(np.less_equal, dtype=BOOL),
    "not": _F(np.invert),
    "and": _F(np.bitwise_and),
    "or": _F(np.bitwise_or),
    "xor": _F(np.bitwise_xor),
    # A random number in (0, 1) that depends only on two int64 operands, a key and a counter.
    "hash_to_unit": _F(_hash_to_unit, cost=60, dtype=FLOAT64),
}
