"""Internal: what lies beyond the ends of an axis, under each boundary rule of `compute`."""

from graphkit import ir
from graphkit.ir import Node, Size

BOUNDARIES = ("error", "zero", "clamp", "wrap", "reflect")


def extended(x: Node, axis: int, margin: int, boundary: str) -> Node:
    """`x` with `margin` more elements at each end of `axis`, whose length is a positive number."""
    length = x.shape[axis]
    assert isinstance(length, int)
    if boundary == "zero" or margin == 0:
        return ir.pad(x, axis, margin, margin)
    if boundary == "clamp" or length == 1:
        shape = ir.with_axis(x.shape, axis, margin)
        head, tail = [ir.broadcast(ir.narrow(x, axis, k, 1), shape) for k in (0, length - 1)]
        return ir.concatenate([head, x, tail], axis)
    if boundary == "wrap":
        width = min(margin, length)
        head, tail = ir.narrow(x, axis, length - width, width), ir.narrow(x, axis, 0, width)
    else:
        width = min(margin, length - 1)
        head, tail = ir.narrow(x, axis, width, width, -1), ir.narrow(x, axis, length - 2, width, -1)
    # With a whole copy at each end, the same rule continues the same pattern.
    return extended(ir.concatenate([head, x, tail], axis), axis, margin - width, boundary)


def brought_inside(position: Node, length: Size, boundary: str) -> Node:
    """For whole numbers as floats, the positions that hold their values. NaN stays NaN.

    Under "zero" it is the nearest one, and the caller masks it.
    """
    last = ir.size_value(length - 1, position.dtype)
    if boundary == "wrap":
        return _modulo(position, last + 1)
    if boundary == "reflect":
        return last - ir.absolute(_modulo(position, ir.maximum(2 * last, 1)) - last)
    return ir.minimum(ir.maximum(position, 0), last)


def _modulo(x: Node, period: Node) -> Node:
    return x - ir.floor(x / period) * period
