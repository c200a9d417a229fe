"""From a point to its angle, and back."""

import math
from collections.abc import Sequence

import numpy as np

from graphkit import ir
from graphkit.graph.operation import operation
from graphkit.ir import Composite, Node
from graphkit.ops import composites

__all__ = ["atan2"]


def cos_and_sin(turns: Node, dtype: np.dtype) -> tuple[Node, Node]:
    """Internal: of an angle in whole turns, as float64. Both are exact at each quarter turn."""
    quarters = ir.floor(turns * 4 + 0.5)
    angle = ir.cast((turns - quarters * 0.25) * (2 * math.pi), dtype)
    quadrant = ir.cast(quarters - 4 * ir.floor(quarters * 0.25), dtype)
    cos, sin = ir.cos(angle), ir.elementwise("sin", angle)
    is_odd = ir.equal(quadrant, 1) | ir.equal(quadrant, 3)
    cos, sin = ir.select(is_odd, -sin, cos), ir.select(is_odd, cos, sin)
    return ir.select(quadrant > 1, -cos, cos), ir.select(quadrant > 1, -sin, sin)


def _side(x: Node) -> Node:
    """1 or -1, also for 0.0 and -0.0."""
    return ir.select((x < 0) | (1 / x < 0), ir.literal(-1, x.dtype), 1)


class Atan2(Composite):
    """Internal: the arctangent of the smaller coordinate over the larger, in its quadrant."""

    def expand(self, y: Node, x: Node) -> Node:
        up, right, height, width = _side(y), _side(x), ir.absolute(y), ir.absolute(x)
        is_steep = height > width
        is_far = ir.equal(ir.minimum(height, width), math.inf)
        is_origin = ir.equal(x, 0) & ir.equal(y, 0)
        smaller = ir.select(is_far, up, ir.select(is_steep, x, y))
        larger = ir.select(is_far | is_origin, right, ir.select(is_steep, y, x))
        angle = ir.elementwise("atan", smaller / larger)
        flat = ir.select(right < 0, angle + up * math.pi, angle)
        return ir.select(is_steep, up * (math.pi / 2) - angle, flat)

    def vjp(self, grad: Node, out: Node, y: Node, x: Node) -> Sequence[Node]:
        # Scaled, so that no square overflows or vanishes.
        scale = composites.stop_gradient(ir.maximum(ir.absolute(y), ir.absolute(x)))
        is_level = ir.equal(scale, 0) | ir.equal(scale, math.inf)
        scale = ir.select(is_level, 1, scale)
        v, u = [ir.select(is_level, 0, coordinate) / scale for coordinate in (y, x)]
        squared = ir.select(is_level, 1, u * u + v * v)
        return [grad * (u / squared / scale), -grad * (v / squared / scale)]


@operation("Atan2/atan2")
def atan2(y: Node, x: Node) -> Node:
    """The angle of the point (x, y), from -π to π. At the origin and at infinity its slope is 0.

    >>> C.atan2([1, 0], [0, -1]).eval().round(3)
    array([1.571, 3.142], dtype=float32)
    """
    return Atan2()(y, x)
