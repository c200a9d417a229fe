"""Convolution and its two gradients, each a matrix product on a view of sliding windows.

Images are (batch, channels, *lengths), and filters (outputs, channels per group, *taps). The three
ops are bilinear, and the gradients of each are the other two.
"""

from collections.abc import Callable, Sequence

from graphkit.ir.node import Composite, Node
from graphkit.ir.primitives.reductions import TensorProduct
from graphkit.ir.primitives.views import flip, move_axis, pad, reshape, spread, transpose
from graphkit.ir.primitives.windows import Window, crop, slide
from graphkit.ir.sizes import Shape, product


class Convolution(Composite):
    """Each window of the images, multiplied by each filter and summed."""

    windows: tuple[Window, ...]
    groups: int

    def expand(self, images: Node, filters: Node) -> Node:
        patches, spatial = patches_of(images, self.windows, self.groups), len(self.windows)
        places, inner = patches.shape[1 : spatial + 2], patches.shape[spatial + 2 :]
        width = filters.shape[0] // self.groups
        columns = reshape(as_columns(filters, self.groups), (self.groups, product(inner), width))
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
        return self.by_phases(maps, filters, self._convolved)

    def _convolved(self, maps: Node, filters: Node, windows: tuple[Window, ...]) -> Node:
        groups, spatial = self.forward.groups, len(windows)
        split, inner = filters.shape[: spatial + 2], filters.shape[spatial + 2 :]
        phases = Convolution(windows, groups)(maps, reshape(filters, (product(split), *inner)))
        phases = reshape(phases, (maps.shape[0], *split, *phases.shape[2:]))
        pairs = [axis for k in range(spatial) for axis in (3 + spatial + k, 2 + k)]
        return transpose(phases, [0, *pairs, 1, 2 + spatial])

    def by_phases(self, maps: Node, filters: Node, convolve: Callable[..., Node]) -> Node:
        """Pixels whose positions leave one remainder by the stride, a phase, see the same taps.

        So each phase is a convolution with stride 1. `convolve` gets the maps, filters with the
        axes (group, *phases, channel, map, *taps), and the windows. Its result has the batch, a
        window and a phase for each spatial axis, the group and the channel.
        """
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
        images, batch = convolve(maps, filters, tuple(windows)), maps.shape[0]
        merged = [x.places * stride for x, stride in zip(windows, strides, strict=True)]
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
        patches = patches_of(images, self.forward.windows, groups)
        places, inner = patches.shape[1 : spatial + 2], patches.shape[spatial + 2 :]
        width = maps.shape[1] // groups
        maps = move_axis(maps, 1, spatial + 1)
        rows = transpose(patches, [0, *range(spatial + 2, patches.rank), *range(1, spatial + 2)])
        columns = move_axis(reshape(maps, (product(places), groups, width)), 1, 0)
        result = TensorProduct(len(places))(rows, columns)
        return as_filters(reshape(result, (groups, *inner, width)))

    def vjp(self, grad: Node, out: Node, images: Node, maps: Node) -> Sequence[Node]:
        transposed = TransposedConvolution(self.forward, images.shape[2:])
        return [transposed(maps, grad), self.forward(images, grad)]


def as_columns(filters: Node, groups: int) -> Node:
    """Filters with the axes (group, *taps, channel, output)."""
    filters = reshape(filters, (groups, filters.shape[0] // groups, *filters.shape[1:]))
    return transpose(filters, [0, *range(3, filters.rank), 2, 1])


def as_filters(columns: Node) -> Node:
    """The reverse of `as_columns`."""
    result = transpose(
        columns, [0, columns.rank - 1, columns.rank - 2, *range(1, columns.rank - 2)]
    )
    return reshape(result, (product(result.shape[:2]), *result.shape[2:]))


def patches_of(images: Node, windows: Sequence[Window], groups: int) -> Node:
    """A view with the axes (group, batch, *windows, *taps, channel)."""
    taps = slide(images, windows)
    taps = reshape(taps, (taps.shape[0], groups, taps.shape[1] // groups, *taps.shape[2:]))
    return transpose(taps, [1, 0, *range(3, taps.rank, 2), *range(4, taps.rank, 2), 2])
