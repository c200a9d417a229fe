"""Changing the resolution of images and signals."""

import math
from collections.abc import Sequence
from fractions import Fraction
from numbers import Integral, Real
from typing import Any

from graphkit import ir
from graphkit.graph.lower import Tensor
from graphkit.graph.nodes import Takes
from graphkit.graph.operation import operation
from graphkit.ir import FLOAT64, INT64, Composite, Node, ShapeError, Size
from graphkit.ir.autodiff import partials
from graphkit.ops.nn.interpolation import Kernel, Stretch, interpolated

__all__ = ["resize"]

_MODES = {
    **{name: name for name in ("nearest", "nearest-exact", "linear", "cubic")},
    **{"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"},
}


class Resize(Composite):
    """Internal: the last axes at new `lengths`. A scale is None for new over old, or a fraction."""

    lengths: ir.Shape
    scales: tuple[tuple[int, int] | None, ...]
    mode: str
    aligns_corners: bool
    antialias: bool

    def expand(self, x: Node) -> Node:
        pairs = zip(self.lengths, self.scales, strict=True)
        for axis, (new, scale) in enumerate(pairs, x.rank - len(self.lengths)):
            old = x.shape[axis]
            up, down = scale or (new, old)
            if up != down:
                along = self._nearest if self.mode.startswith("nearest") else self._blended
                x = along(x, axis, new, up, down)
        return x

    def _nearest(self, x: Node, axis: int, new: Size, up: Size, down: Size) -> Node:
        """In integers, which leave no doubt on the border of two pixels."""
        halves = 2 * ir.Iota(new, INT64)() + int(self.mode == "nearest-exact")
        scaled = halves * ir.size_value(down, INT64)
        sources = ir.elementwise("quotient", scaled, ir.size_value(2 * up, INT64))
        return ir.Gather(axis, 0)(x, sources)

    def _blended(self, x: Node, axis: int, new: Size, up: Any, down: Any) -> Node:
        old: Any = x.shape[axis]
        are_numbers = isinstance(up, int) and isinstance(down, int)
        stretch = Stretch(old, new, up / down if are_numbers else None)
        sources = stretch.sources("align_corners" if self.aligns_corners else "half_pixel", FLOAT64)
        assert sources is not None
        kernel = Kernel(self.mode)
        if self.antialias:
            kernel = Kernel(self.mode, max(1, down / up), cubic_a=-0.5, excludes_outside=True)
        return interpolated(x, axis, sources, kernel, lambda places, _: ir.cast(places, INT64))

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return partials(self.expand, [x], grad)


def _for_each_axis(given: Any, x: Tensor, what: str, kind: type) -> tuple[Any, ...]:
    numbers = given if isinstance(given, tuple) else (given,) * max(x.rank - 1, 1)
    if not 0 < len(numbers) <= x.rank:
        raise ShapeError(f"was given a {what} for {len(numbers)} axes, but there are {x.rank}.")
    if not all(isinstance(n, kind) and 0 < n < math.inf for n in numbers):  # type: ignore[operator]
        whole = " whole" if kind is Integral else ""
        raise ShapeError(f"needs a {what} of positive{whole} numbers, not {given}.")
    return numbers


@operation("Resize/resize", takes=Takes.ANYTHING)
def resize(
    x: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
) -> Tensor:
    """`x` with its last axes at a new `size`, or at `scale_factor` times theirs, rounded down.

    One number stands for all axes after the channels. As in PyTorch's `interpolate`, `mode` is
    "nearest", "nearest-exact", "linear" or "cubic"; "bilinear", "trilinear" and "bicubic" are other
    names. With `align_corners`, the first and last pixels stay in place. With `antialias`,
    shrinking averages all the pixels that a new one covers.

    >>> C.resize([0, 4], 4, mode="linear").eval()
    array([0., 1., 3., 4.], dtype=float32)
    """
    if mode not in _MODES:
        raise ShapeError(f"has no mode {mode!r}.\nGive one of {', '.join(_MODES)}.")
    if mode.startswith("nearest") and (align_corners or antialias):
        raise ShapeError(
            'takes align_corners and antialias only in the modes "linear" and "cubic".'
        )
    if align_corners and antialias:
        raise ShapeError("takes either align_corners or antialias.")
    if not (mode.startswith("nearest") or ir.is_float(x.node.dtype)):
        raise ShapeError(f"cannot interpolate {x.node.dtype}.\nConvert it to floats with C.cast.")
    if (size is None) == (scale_factor is None):
        raise ShapeError("needs either a size or a scale_factor.")
    if size is None:
        factors = _for_each_axis(scale_factor, x, "scale_factor", Real)
        scales: Any = tuple(Fraction(k).limit_denominator().as_integer_ratio() for k in factors)
        pairs = zip(x.shape[-len(scales) :], scales, strict=True)
        lengths = tuple(old * up // down for old, (up, down) in pairs)
    else:
        lengths = _for_each_axis(size, x, "size", Integral)
        scales = (None,) * len(lengths)
        if antialias and not all(isinstance(old, int) for old in x.shape[-len(lengths) :]):
            raise ShapeError("cannot antialias a free axis to a size.\nGive a scale_factor.")
    if 0 in (*lengths, *x.shape[-len(lengths) :]):
        raise ShapeError(f"cannot resize {x.shape[-len(lengths) :]} to {lengths}: one is empty.")
    options = _MODES[mode], bool(align_corners), bool(antialias)
    return x.holding(Resize(lengths, scales, *options)(x.node))
