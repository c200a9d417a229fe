"""Internal: arithmetic on a number that is either known now, or a float64 node.

Rates and momenta are worked out by one formula: in Python for a `Trainer`, so that a new schedule
compiles nothing, and in the graph for a loop.
"""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from graphkit import ir
from graphkit.ir import FLOAT64, Node

#: A float or a `Node`.
Scalar: TypeAlias = Any
#: From a count, the counts at which the stages end, and the stages' values, to one of those.
LookUp: TypeAlias = Callable[[Scalar, Sequence[int], Sequence[float]], Scalar]


def as_node(x: Scalar) -> Node:
    """A node, in either case."""
    return x if isinstance(x, Node) else ir.literal(x, FLOAT64)


def sqrt(x: Scalar) -> Scalar:
    """The square root."""
    return ir.sqrt(x) if isinstance(x, Node) else math.sqrt(x)


def cos(x: Scalar) -> Scalar:
    """The cosine."""
    return ir.cos(x) if isinstance(x, Node) else math.cos(x)


def power(x: Scalar, y: Scalar) -> Scalar:
    """`x` to the power of `y`."""
    return ir.power(x, y) if isinstance(x, Node) or isinstance(y, Node) else math.pow(x, y)


def where(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    """One of two values."""
    if isinstance(condition, Node):
        return ir.select(condition, as_node(if_true), if_false)
    return if_true if condition else if_false


def bisected(count: float, ends: Sequence[int], values: Sequence[float]) -> float:
    """The `LookUp` for a count that is known."""
    return values[bisect.bisect_right(ends, count)]
