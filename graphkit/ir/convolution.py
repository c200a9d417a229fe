"""Convolution and its two gradients, each a matrix product on a view of sliding windows.

Images are (batch, channels, *lengths), and filters (outputs, channels per group, *taps). The three
ops are bilinear, and the gradients of each are the other two.
"""

from __future__ import annotations

from collections.abc import Sequence

from graphkit.ir.node import Composite, Node
from graphkit.ir.primitives.reductions import TensorProduct, reduce_sum
from graphkit.ir.primitives.views import (
    expand_dims,
    flip,
    move_axis,
    pad,
    reshape,
    spread,
    transpose,
)
from graphkit.ir.primitives.windows import Window, crop, slide
from graphkit.ir.sizes import Shape, product


class Convolution(Composite):
    """Each window of the images, multiplied by each filter and summed."""

    windows: tuple[Window, ...]
    groups: int

    def expand(self, images: Node, filters: Node) -> Node:
        patches, spatial = _patches(images, self.windows, self.groups), len(self.windows)
        places, inner = patches.shape[1 : spatial + 2], patches.shape[spatial + 2 :]
        width = filters.shape[0] // self.groups
        filters = reshape(filters, (self.groups, width, *filters.shape[1:]))
        filters = transpose(filters, [0, *range(3, filters.rank), 2, 1])
        if _is_thin(self.groups, width, inner):
            patches = expand_dims(move_axis(patches, 0, patches.rank - 1), patches.rank)
            terms = patches * move_axis(filters, 0, filters.rank - 2)
            result = reduce_sum(terms, range(len(places), terms.rank - 2))
        else:
            columns = reshape(filters, (self.groups, product(inner), width))
            result = move_axis(TensorProduct(len(inner))(patches, columns), 0, 1)
        return move_axis(reshape(result, (*places, self.groups * width)), spatial + 1, 1)

    def vjp(self, grad: Node, out: Node, images: Node, filters: Node) -> Sequence[Node]:
        return [
            TransposedConvolution(self, images.shape[2:])(grad, filters),
            FilterGradient(self)(images, grad),
        ]


class TransposedConvolution(Composite):
    """The gradient of a convolution for its images, which have these `lengths`."""

    forward: Convolution
    lengths: Shape

    def expand(self, maps: Node, filters: Node) -> Node:
        # Pixels whose positions leave one remainder by the stride see the same taps. So each
        # remainder is a channel of a convolution with stride 1, and they are interleaved after it.
        groups, spatial = self.forward.groups, len(self.lengths)
        outputs, channels = filters.shape[:2]
        filters = reshape(filters, (groups, outputs // groups, *filters.shape[1:]))
        windows: list[Window] = []
        starts, strides = [], [window.stride for window in self.forward.windows]
        for k, (window, length) in enumerate(zip(self.forward.windows, self.lengths, strict=True)):
            axis, stride, gap = 3 + 2 * k, window.stride, window.gap
            if stride > 1:
                filters, gap = spread(filters, axis, gap), 1
            span = filters.shape[axis]
            assert isinstance(span, int)
            taps = -(-span // stride)
            filters = pad(filters, axis, 0, taps * stride - span)
            split = (*filters.shape[:axis], taps, stride, *filters.shape[axis + 1 :])
            filters = flip(reshape(filters, split), axis)
            skipped = window.before // stride if isinstance(window.before, int) else 0
            starts.append(window.before - skipped * stride)
            count = (starts[-1] + length + stride - 1) // stride
            before, after = (taps - 1) * gap - skipped, count + skipped - window.places
            windows.append(Window(count, 1, taps, gap, before, after))
        tap_axes, phase_axes = range(3, filters.rank, 2), range(4, filters.rank, 2)
        filters = transpose(filters, [0, *phase_axes, 2, 1, *tap_axes])
        shape = (groups * product(strides) * channels, *filters.shape[spatial + 2 :])
        phases = Convolution(tuple(windows), groups)(maps, reshape(filters, shape))

        batch, counts = maps.shape[0], phases.shape[2:]
        phases = reshape(phases, (batch, groups, *strides, channels, *counts))
        pairs = [axis for k in range(spatial) for axis in (3 + spatial + k, 2 + k)]
        merged = [count * stride for count, stride in zip(counts, strides, strict=True)]
        images = transpose(phases, [0, *pairs, 1, 2 + spatial])
        images = move_axis(reshape(images, (batch, *merged, groups * channels)), spatial + 1, 1)
        for axis, (start, length) in enumerate(zip(starts, self.lengths, strict=True), 2):
            images = crop(images, axis, start, length)
        return images

    def vjp(self, grad: Node, out: Node, maps: Node, filters: Node) -> Sequence[Node]:
        return [self.forward(grad, filters), FilterGradient(self.forward)(grad, maps)]


class FilterGradient(Composite):
    """The gradient of a convolution for its filters."""

    forward: Convolution

    def expand(self, images: Node, maps: Node) -> Node:
        groups, spatial = self.forward.groups, len(self.forward.windows)
        patches = _patches(images, self.forward.windows, groups)
        places, inner = patches.shape[1 : spatial + 2], patches.shape[spatial + 2 :]
        width = maps.shape[1] // groups
        maps = move_axis(maps, 1, spatial + 1)
        if _is_thin(groups, width, inner):
            maps = reshape(maps, (*places, *[1] * len(inner), groups, width))
            terms = expand_dims(move_axis(patches, 0, patches.rank - 1), patches.rank) * maps
            result = reshape(reduce_sum(terms, range(len(places))), (product(inner), groups, width))
            result = move_axis(result, 1, 0)
        else:
            rows = transpose(
                patches, [0, *range(spatial + 2, patches.rank), *range(1, spatial + 2)]
            )
            columns = move_axis(reshape(maps, (product(places), groups, width)), 1, 0)
            result = TensorProduct(len(places))(rows, columns)
        result = reshape(result, (groups, *inner, width))
        result = transpose(result, [0, spatial + 2, spatial + 1, *range(1, spatial + 1)])
        return reshape(result, (groups * width, *result.shape[2:]))

    def vjp(self, grad: Node, out: Node, images: Node, maps: Node) -> Sequence[Node]:
        transposed = TransposedConvolution(self.forward, images.shape[2:])
        return [transposed(maps, grad), self.forward(images, grad)]


def _patches(images: Node, windows: Sequence[Window], groups: int) -> Node:
    """A view with the axes (group, batch, *windows, *taps, channel)."""
    taps = slide(images, windows)
    taps = reshape(taps, (taps.shape[0], groups, taps.shape[1] // groups, *taps.shape[2:]))
    return transpose(taps, [1, 0, *range(3, taps.rank, 2), *range(4, taps.rank, 2), 2])


def _is_thin(groups: int, width: object, inner: Shape) -> bool:
    """Whether a matrix product would leave its vectors nearly empty, as a depthwise one does."""
    return width == 1 or (groups > 1 and inner[-1] == 1)
