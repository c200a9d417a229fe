"""Internal: formulas that stay whole in the IR.

Each has a derivative of its own, where that of its expansion would differ from CNTK's or lose
accuracy, and exporters can recognise it. None of the guards turns NaN into a number.
"""

from collections.abc import Sequence

from graphkit import ir
from graphkit.ir import Composite, Node

#: Below LOG_FLOOR, the logarithm and its slope stay at these values.
LOG_FLOOR, LOG_OF_FLOOR, _SLOPE_AT_FLOOR = 1e-37, -85.0999984741211, 9.087821e36


class GuardedLog(Composite):
    """The logarithm, but -85.1 at zero and below."""

    def expand(self, x: Node) -> Node:
        return ir.select(x < LOG_FLOOR, LOG_OF_FLOOR, ir.log(x))

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [grad / ir.select(x < LOG_FLOOR, 1 / _SLOPE_AT_FLOOR, x)]


class GuardedSqrt(Composite):
    """The square root, but 0 below zero."""

    def expand(self, x: Node) -> Node:
        return ir.sqrt(ir.maximum(x, 0))

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [grad * 0.5 / out]


class GuardedDivide(Composite):
    """The quotient, but 0 where the divisor is."""

    def expand(self, x: Node, y: Node) -> Node:
        return x / ir.select(ir.equal(y, 0), float("inf"), y)

    def vjp(self, grad: Node, out: Node, x: Node, y: Node) -> Sequence[Node]:
        return [self(grad, y), -(self(grad, y) * out)]


class GuardedPower(Composite):
    """The power, but 0 for a negative power of 0. The exponent's slope needs a positive base."""

    def expand(self, x: Node, y: Node) -> Node:
        return ir.select(ir.equal(x, 0) & (y < 0), 0, ir.power(x, y))

    def vjp(self, grad: Node, out: Node, x: Node, y: Node) -> Sequence[Node]:
        for_exponent = ir.select(x <= 0, 0, grad * out * ir.log(ir.select(x <= 0, 1, x)))
        return [grad * y * self(x, ir.select(ir.equal(y, 0), 0, y - 1)), for_exponent]


class Relu(Composite):
    """max(x, 0). Its slope is read off the result, so that the operand need not be kept."""

    def expand(self, x: Node) -> Node:
        return ir.maximum(x, 0)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [ir.select(out <= 0, 0, grad)]


class Sigmoid(Composite):
    """1 / (1 + exp(-x))."""

    def expand(self, x: Node) -> Node:
        return 1 / (1 + ir.exp(-x))

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [grad * (out * (1 - out))]


class LogAddExp(Composite):
    """log(exp(x) + exp(y)), without overflow."""

    def expand(self, x: Node, y: Node) -> Node:
        return ir.maximum(x, y) + ir.log1p(ir.exp(-ir.absolute(_difference(x, y))))

    def vjp(self, grad: Node, out: Node, x: Node, y: Node) -> Sequence[Node]:
        return [grad * Sigmoid()(_difference(x, y)), grad * Sigmoid()(-_difference(x, y))]


def _difference(x: Node, y: Node) -> Node:
    """x - y, but 0 for two equal infinities."""
    is_infinite = ir.equal(ir.absolute(x), float("inf"))
    return x if ir.is_literal(y, 0) else ir.select(ir.equal(x, y) & is_infinite, 0, x - y)


class Norm(Composite):
    """The Euclidean length along `axes`, which keep length 1. Its slope at the origin is 0."""

    axes: tuple[int, ...]

    def expand(self, x: Node) -> Node:
        return ir.sqrt(ir.reduce_sum(x * x, self.axes))

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [x * GuardedDivide()(grad, out)]


class Standardize(Composite):
    """`(x - mean) * spread * scale + bias`, where `mean` and `spread` come from `x` along `axes`.

    `spread` is 1 / sqrt(variance + epsilon), over the `count` elements whose `weight` is 1 and not
    0. The derivative for `x` covers the way through both statistics. It needs only the two sums
    that are the gradients of `bias` and `scale`, which must not vary along `axes`.
    """

    axes: tuple[int, ...]

    def expand(self, x: Node, scale: Node, bias: Node, mean: Node, spread: Node, *_: Node) -> Node:
        return (x - mean) * (spread * scale) + bias

    def vjp(self, grad: Node, out: Node, *inputs: Node) -> Sequence[Node | None]:
        x, scale, _, mean, spread, weight, count = inputs
        for_bias = ir.reduce_sum(grad, self.axes)
        for_scale = ir.reduce_sum(grad * (x - mean), self.axes) * spread
        through_statistics = for_bias / count + (x - mean) * (for_scale * spread / count)
        for_x = (grad - weight * through_statistics) * (spread * scale)
        return [for_x, for_scale, for_bias, None, None, None, None]


def sum_in_groups(x: Node, axis: int, groups: int) -> Node:
    """For each of `groups` runs along `axis`, its sum in place of each of its elements."""
    split = (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])
    return ir.reshape(ir.broadcast(ir.reduce_sum(ir.reshape(x, split), [axis + 1]), split), x.shape)


class StandardizeGroups(Composite):
    """The same, with statistics over the axes after `axis` and over `groups` runs along it.

    Only sums are split into groups, so `x` keeps the layout that a convolution gave it.
    """

    axis: int
    groups: int

    def expand(self, x: Node, scale: Node, bias: Node, mean: Node, spread: Node, _: Node) -> Node:
        return (x - mean) * (spread * scale) + bias

    def vjp(self, grad: Node, out: Node, *inputs: Node) -> Sequence[Node | None]:
        (x, scale, _, mean, spread, count), axes = inputs, range(self.axis + 1, grad.rank)
        for_bias = ir.reduce_sum(grad, axes)
        for_scale = ir.reduce_sum(grad * (x - mean), axes) * spread
        offset, slope = [
            sum_in_groups(total * scale, self.axis, self.groups) * spread / count
            for total in (for_bias, for_scale * spread)
        ]
        for_x = grad * (spread * scale) - (offset + (x - mean) * slope)
        return [for_x, for_scale, for_bias, None, None, None]


class StraightThrough(Composite):
    """The sign, 0 counting as negative, with the slope that clipping to [-1, 1] would have."""

    def expand(self, x: Node) -> Node:
        return ir.select(x > 0, 1, ir.select(x <= 0, -1, x))

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [ir.select(ir.absolute(x) > 1, 0, grad)]


def stop_gradient(x: Node) -> Node:
    """`x`, taken as a constant by derivatives."""
    return ir.elementwise("stop_gradient", x)


def clip(x: Node, low: Node | float, high: Node | float) -> Node:
    """`x` within bounds. On a bound, `x` gets the gradient; if they cross, `high` wins."""
    return ir.minimum(high, ir.maximum(low, x))


def truncated_remainder(x: Node, y: Node) -> Node:
    """What is left of `x` after dividing by `y`, with the sign of `x`, as in C."""
    if ir.is_float(x.dtype):
        return ir.elementwise("fmod", x, y)
    return x - ir.elementwise("quotient", x, y) * y


def remainder(x: Node, y: Node) -> Node:
    """The same with the sign of `y`, as in Python."""
    rest = truncated_remainder(x, y)
    has_wrong_sign = ir.not_equal(rest, 0) & ir.elementwise("xor", rest < 0, y < 0)
    return ir.select(has_wrong_sign, rest + y, rest)


def counted(x: Node) -> Node:
    """`x`, or if it has truth values, 0 and 1."""
    return ir.cast(x, ir.INT64) if x.dtype == ir.BOOL else x


def first_extreme(combine: str, x: Node, axis: int) -> Node:
    """The int64 position of the first "maximum" or "minimum" along an axis, or of the first NaN."""
    is_hit = ir.equal(x, ir.reduce(combine, x, [axis])) | ir.is_nan(x)
    positions = ir.select(is_hit, ir.positions(x.shape, axis, ir.INT64), 2**62)
    return ir.reduce("minimum", positions, [axis])


def keeping_nan(result: Node, source: Node) -> Node:
    """`result` in the dtype of `source`, and NaN wherever `source` is."""
    return ir.select(ir.is_nan(source), stop_gradient(source), ir.cast(result, source.dtype))
