"""Pooling: reductions over the taps of sliding windows along the last axes."""

import math
from collections.abc import Sequence

from graphkit.ir.node import INT32, Composite, Node
from graphkit.ir.primitives.elementwise import cast, equal, is_nan, select
from graphkit.ir.primitives.reductions import reduce, reduce_sum
from graphkit.ir.primitives.sources import Iota
from graphkit.ir.primitives.views import full, reshape
from graphkit.ir.primitives.windows import Window, slide, unslide


class MaxPool(Composite):
    """The largest element of each window. The first of several equal ones gets the gradient."""

    windows: tuple[Window, ...]

    def expand(self, x: Node) -> Node:
        return _without_taps(self._largest(x)[1], self.windows)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        return [self.unpool(grad, x)]

    def unpool(self, values: Node, x: Node) -> Node:
        """Zeros like `x`, plus each of `values` at the place of its window's maximum."""
        taps, largest = self._largest(x)
        lengths = tuple(length for window in self.windows for length in (1, window.taps))
        order = reshape(Iota(math.prod(lengths), INT32)(), lengths)
        hits = select(equal(taps, largest) | is_nan(taps), order, math.prod(lengths))
        is_first = equal(order, reduce("minimum", hits, _tap_axes(taps, self.windows)))
        return unslide(select(is_first, reshape(values, largest.shape), 0), self.windows, x.shape)

    def _largest(self, x: Node) -> tuple[Node, Node]:
        taps = slide(x, self.windows)
        if _has_padding(self.windows):
            taps = select(_inside(x, self.windows) > 0, taps, -math.inf)
        return taps, reduce("maximum", taps, _tap_axes(taps, self.windows))


class AveragePool(Composite):
    """The mean of each window: of the elements of the operand, or of the padding too."""

    windows: tuple[Window, ...]
    counts_padding: bool

    def expand(self, x: Node) -> Node:
        taps = slide(x, self.windows)
        total = reduce_sum(taps, _tap_axes(taps, self.windows))
        return _without_taps(total / self._count(x), self.windows)

    def vjp(self, grad: Node, out: Node, x: Node) -> Sequence[Node]:
        taps = slide(x, self.windows)
        axes = _tap_axes(taps, self.windows)
        share = reshape(grad, tuple(1 if k in axes else n for k, n in enumerate(taps.shape)))
        return [
            unslide(share / self._count(x) * full(taps.shape, 1, x.dtype), self.windows, x.shape)
        ]

    def _count(self, x: Node) -> Node | int:
        if self.counts_padding or not _has_padding(self.windows):
            return math.prod(window.taps for window in self.windows)
        inside = _inside(x, self.windows)
        return cast(reduce_sum(inside, _tap_axes(inside, self.windows)), x.dtype)


def _has_padding(windows: Sequence[Window]) -> bool:
    return any(window.before != 0 or window.after != 0 for window in windows)


def _inside(x: Node, windows: Sequence[Window]) -> Node:
    """1 for the taps that are on `x`, and 0 for those on padding."""
    return slide(full(x.shape[x.rank - len(windows) :], 1, x.dtype), windows)


def _tap_axes(taps: Node, windows: Sequence[Window]) -> range:
    return range(taps.rank - 2 * len(windows) + 1, taps.rank, 2)


def _without_taps(reduced: Node, windows: Sequence[Window]) -> Node:
    axes = _tap_axes(reduced, windows)
    return reshape(reduced, tuple(n for k, n in enumerate(reduced.shape) if k not in axes))
