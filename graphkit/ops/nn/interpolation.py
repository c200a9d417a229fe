"""Internal: reading an axis between its elements."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from graphkit import ir
from graphkit.ir import INT64, Node, Size

#: How far each kind of interpolation reaches.
RADII = {"linear": 1, "cubic": 2}
#: From whole numbers on an axis, and its length, to integers that a gather takes.
ToPositions: TypeAlias = Callable[[Node, Size], Node]


def tap_weight(mode: str, distance: Node, a: float = -0.75) -> Node:
    """A triangle, or Keys's cubic kernel with the slope `a` at a distance of 1."""
    if mode == "linear":
        return ir.maximum(0, 1 - distance)
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return ir.select(distance > 2, 0, ir.select(distance > 1, far, near))


def is_inside(place: Node, length: Size) -> Node:
    """Whether a place is from the first element of an axis to the last."""
    return (place >= 0) & (place <= ir.size_value(length - 1, place.dtype))


def nearest_inside(to_positions: ToPositions, place: Node, length: Size) -> Node:
    """Whole numbers as positions on an axis, where those beyond an end, or NaN, move to an end."""
    last = ir.size_value(length - 1, place.dtype)
    return to_positions(ir.select(place > 0, ir.minimum(place, last), 0), length)


class Stretch(NamedTuple):
    """An axis that goes from the length `old` to `new`. Without a `scale`, it is their ratio."""

    old: Size
    new: Size
    scale: float | None

    def sources(
        self, transformation: str, dtype: np.dtype, box: Sequence[Node] = ()
    ) -> Node | None:
        """Where on the old axis each new element lies, or None for an unknown transformation."""
        old, new = ir.size_value(self.old, dtype), ir.size_value(self.new, dtype)
        scale = new / old if self.scale is None else ir.literal(self.scale, dtype)
        x = ir.cast(ir.Iota(self.new, INT64)(), dtype)
        centred, steps = (x + 0.5) / scale - 0.5, ir.maximum(new - 1, 1)
        match transformation:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return old / 2 * (1 - new / (scale * old)) + centred
            case "pytorch_half_pixel":
                return ir.select(new > 1, centred, 0)
            case "tf_half_pixel_for_nn":
                return ir.select(ir.equal(scale, 1), x, (x + 0.5) / scale)
            case "asymmetric":
                return x / scale
            case "align_corners":
                return x * (old - 1) / steps
            case "tf_crop_and_resize":
                start, end = [ir.cast(edge, dtype) for edge in box]
                spaced = start * (old - 1) + x * (end - start) * (old - 1) / steps
                return ir.select(new > 1, spaced, 0.5 * (start + end) * (old - 1))
        return None


class Kernel(NamedTuple):
    """How neighbours are weighted. It is made `blur` times as wide."""

    mode: str
    blur: float = 1
    cubic_a: float = -0.75
    #: Whether those beyond an end are left out. Otherwise they repeat the end.
    excludes_outside: bool = False


def along_axis(values: Node, x: Node, axis: int) -> Node:
    """`values`, with their last axis lined up with `axis` of `x`."""
    return ir.reshape(values, values.shape + (1,) * (x.rank - 1 - axis))


def interpolated(
    x: Node, axis: int, sources: Node, kernel: Kernel, to_positions: ToPositions
) -> Node:
    """A weighted sum of the neighbours of each of `sources`, which are places along `axis`."""
    mode, blur, cubic_a, excludes_outside = kernel
    reach, length = math.ceil(RADII[mode] * blur), x.shape[axis]
    taps = ir.floor(sources) + (ir.positions((2 * reach, 1), 0, sources.dtype) + (1 - reach))
    weights = tap_weight(mode, ir.absolute(taps - sources) / blur, cubic_a)
    if excludes_outside:
        weights = ir.select(is_inside(taps, length), weights, 0)
    if excludes_outside or blur > 1:
        weights = weights / ir.reduce_sum(weights, [0])
    neighbours = ir.Gather(axis, 0)(x, nearest_inside(to_positions, taps, length))
    terms = neighbours * along_axis(ir.cast(weights, x.dtype), x, axis)
    return ir.reshape(ir.reduce_sum(terms, [axis]), ir.with_axis(x.shape, axis, sources.size))
