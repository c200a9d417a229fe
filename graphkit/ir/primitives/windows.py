"""Sliding windows: the one view that convolution and pooling are made of."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit.ir.node import Node, TensorType
from graphkit.ir.primitives.views import View, narrow, pad, reshape, spread
from graphkit.ir.sizes import Shape, Size


class Windows(View):
    """`axis` split in two: `count` windows `stride` apart, each of `taps` elements `gap` apart."""

    axis: int
    count: Size
    stride: int
    taps: int
    gap: int

    @property
    def reach(self) -> Size:
        """How long the axis must be."""
        return (self.count - 1) * self.stride + (self.taps - 1) * self.gap + 1

    def infer(self, x: Node) -> TensorType:
        shape = (*x.shape[: self.axis], self.count, self.taps, *x.shape[self.axis + 1 :])
        return TensorType(shape, x.dtype)

    def assumptions(self, x: Node) -> Iterable[Size]:
        return [x.shape[self.axis] - self.reach]

    def reference(self, x: np.ndarray) -> np.ndarray:
        count: Any = self.count
        starts, offsets = np.arange(count) * self.stride, np.arange(self.taps) * self.gap
        return x.take(np.add.outer(starts, offsets), self.axis)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node | None]:
        return [self.overlap_add(grad, x.shape[self.axis])]

    def overlap_add(self, windows: Node, length: Size) -> Node:
        """The transpose: each tap added to its place on an axis of `length`."""
        axis, stride = self.axis, self.stride
        windows = spread(windows, axis + 1, self.gap)
        span, rest = windows.shape[axis + 1], windows.shape[axis + 2 :]
        assert isinstance(span, int)
        if self.count == 1:
            return pad(
                reshape(windows, (*windows.shape[:axis], span, *rest)), axis, 0, length - span
            )
        # Cut into pieces as long as the stride, the windows tile the axis without overlap.
        pieces = -(-span // stride)
        windows = pad(windows, axis + 1, 0, pieces * stride - span)
        shifted = [
            pad(narrow(windows, axis + 1, k * stride, stride), axis, k, pieces - 1 - k)
            for k in range(pieces)
        ]
        total = functools.reduce(operator.add, shifted)
        merged = reshape(total, (*total.shape[:axis], total.shape[axis] * stride, *rest))
        return pad(narrow(merged, axis, 0, self.reach), axis, 0, length - self.reach)

    def source_index(self, index: Shape, x: Node) -> Shape:
        position = index[self.axis] * self.stride + index[self.axis + 1] * self.gap
        return (*index[: self.axis], position, *index[self.axis + 2 :])


class Window(NamedTuple):
    """How a window slides to so many `places` on an axis that is padded by `before` and `after`.

    A negative `before` skips elements, and whatever the last window does not reach is ignored.
    """

    places: Size
    stride: int
    taps: int
    gap: int = 1
    before: Size = 0
    after: Size = 0


def shift(x: Node, axis: int, before: Size, after: Size) -> Node:
    """`pad`, except that a width known to be negative cuts elements off."""
    head, tail = [-n if isinstance(n, int) and n < 0 else 0 for n in (before, after)]
    return pad(
        narrow(x, axis, head, x.shape[axis] - head - tail), axis, before + head, after + tail
    )


def slide(x: Node, windows: Sequence[Window]) -> Node:
    """The last axes of `x`, padded with zeros, each as a pair: which window, and which tap."""
    first = x.rank - len(windows)
    for axis, window in enumerate(windows, first):
        x = shift(x, axis, window.before, window.after)
    for axis, window in reversed(list(enumerate(windows, first))):
        x = Windows(axis, *window[:4])(x)
    return x


def unslide(taps: Node, windows: Sequence[Window], shape: Shape) -> Node:
    """The transpose of `slide`, for an operand of `shape`."""
    for axis, window in enumerate(windows, len(shape) - len(windows)):
        length = window.before + shape[axis] + window.after
        padded = Windows(axis, *window[:4]).overlap_add(taps, length)
        taps = crop(padded, axis, window.before, shape[axis])
    return taps


def crop(x: Node, axis: int, start: Size, length: Size) -> Node:
    """`length` elements from `start`, with zeros where they are known to lie outside `x`."""
    beyond = start + length - x.shape[axis]
    head, tail = [max(n, 0) if isinstance(n, int) else 0 for n in (-start, beyond)]
    return pad(narrow(x, axis, start + head, length - head - tail), axis, head, tail)
