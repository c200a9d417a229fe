"""The softmax and its relatives, which exponentiate without overflow."""

import math
from collections.abc import Sequence

from graphkit.ir.node import Composite, Node
from graphkit.ir.primitives.elementwise import absolute, cast, equal, exp, log, log1p, select
from graphkit.ir.primitives.reductions import reduce, reduce_sum


def _shifted(x: Node, axes: tuple[int, ...]) -> tuple[Node, Node]:
    """`x` less its largest element, which keeps exponentials in range, and that element."""
    largest = reduce("maximum", x, axes)
    shift = select(equal(absolute(largest), float("inf")), 0, largest)
    return x - shift, shift


def _without_empty_rows(y: Node, x: Node, axes: tuple[int, ...], fill: float = 0) -> Node:
    """A row of `x` that is all -inf has no softmax. Its NaN must not reach a gradient."""
    return select(equal(reduce("maximum", x, axes), -math.inf), fill, y)


def log_of_sum_of_exp(x: Node, axes: tuple[int, ...]) -> Node:
    """Leaving a term of 1 out of the sum keeps the digits of a result close to 0."""
    is_zero = equal(x, 0)
    others = reduce_sum(exp(x) - cast(is_zero, x.dtype), axes)
    ones = reduce_sum(cast(is_zero, x.dtype), axes)
    return select(ones > 0, log1p(select(ones > 0, others + (ones - 1), 0)), log(others + ones))


class Softmax(Composite):
    """Exponentials that sum to 1 along `axes`."""

    axes: tuple[int, ...]

    def expand(self, x: Node) -> Node:
        grown = exp(_shifted(x, self.axes)[0])
        return grown / reduce_sum(grown, self.axes)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        shares = _without_empty_rows(out, x, self.axes)
        return [shares * (grad - reduce_sum(grad * shares, self.axes))]


class LogSoftmax(Composite):
    """The logarithm of the softmax along `axes`."""

    axes: tuple[int, ...]

    def expand(self, x: Node) -> Node:
        shifted = _shifted(x, self.axes)[0]
        return shifted - log_of_sum_of_exp(shifted, self.axes)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        shares = exp(_without_empty_rows(out, x, self.axes, -math.inf))
        return [grad - shares * reduce_sum(grad, self.axes)]


class LogSumExp(Composite):
    """log(sum(exp(x))) along `axes`, which keep length 1."""

    axes: tuple[int, ...]

    def expand(self, x: Node) -> Node:
        shifted, shift = _shifted(x, self.axes)
        return shift + log(reduce_sum(exp(shifted), self.axes))

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [grad * _without_empty_rows(Softmax(self.axes)(x), x, self.axes)]
