"""Convolutions as a stack of matrix products, between two linear maps on tiles of the images.

Winograd's method cuts an image into overlapping tiles, and maps each tile and each filter to t by t
numbers. In that form a convolution is elementwise, so each of the t * t planes is one product over
the channels. With t = 6, a 3x3 convolution takes a quarter of the multiplications. Both gradients
are the same three steps transposed, so they share their planes with it.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from graphkit import ir
from graphkit.compiler.access import Native
from graphkit.compiler.target import Target
from graphkit.ir import Node, Program, Shape, Size, TensorType, Window
from graphkit.ir.convolution import as_columns, as_filters
from graphkit.ir.sizes import estimate, symbols_of

Matrix: TypeAlias = tuple[tuple[float, ...], ...]

#: For each t, where polynomials are evaluated, besides infinity. These keep float32 within 1e-5.
_POINTS = {3: (0, 1), 4: (0, 1, -1), 5: (0, 1, -1, 0.5), 6: (0, 0.625, -0.625, 1.5, -1.5)}
#: Planes are used only if the estimate promises this share of the plain cost.
_WORTHWHILE = 0.8
_MIN_CHANNELS = 8
#: The most pixels or planes that a tile has along an axis.
MAX_SIDE = 8


class Tiles(NamedTuple):
    """`window` cuts an axis into tiles, and `matrix` maps a tile's pixels to its planes.

    At each of the window's places there are `phases` tiles, each one pixel after the last.
    """

    window: Window
    matrix: Matrix
    phases: int = 1


class ToPlanes(Native):
    """From (batch, height, width, channels) to (planes, batch * tiles, channels)."""

    axes: tuple[Tiles, ...]

    def infer(self, images: Node) -> TensorType:
        planes = ir.product(len(x.matrix) for x in self.axes)
        tiles = images.shape[0] * ir.product(x.window.places * x.phases for x in self.axes)
        return TensorType((planes, tiles, images.shape[-1]), images.dtype)


class FromPlanes(Native):
    """The transpose of that, which gives images of `shape`. Tiles that overlap add up."""

    axes: tuple[Tiles, ...]
    shape: Shape

    def infer(self, planes: Node) -> TensorType:
        return TensorType(self.shape, planes.dtype)


def through_planes(node: Node, target: Target) -> Node | None:
    """A convolution or one of its gradients in this form, if that is cheaper."""
    op = node.op
    if isinstance(op, ir.Convolution):
        forward, (images, filters), maps = op, node.inputs, node
    elif isinstance(op, ir.TransposedConvolution):
        forward, images, (maps, filters) = op.forward, node, node.inputs
    elif isinstance(op, ir.FilterGradient):
        forward, (images, maps), filters = op.forward, node.inputs, node
    else:
        return None
    channels, outputs = images.shape[1], maps.shape[1]
    is_suited = forward.groups == 1 and len(forward.windows) <= 2 and node.dtype == ir.FLOAT32
    if not (is_suited and isinstance(channels, int) and isinstance(outputs, int)):
        return None
    windows: Any = (Window(1, 1, 1), *forward.windows)[-2:]
    if min(channels, outputs) < _MIN_CHANNELS or max(x.taps for x in windows) > MAX_SIDE:
        return None
    batch = estimate(images.shape[0], target.typical_batch)
    taps = windows[0].taps, windows[1].taps
    if (sides := _best_sides(windows, batch, channels, outputs, target)) is not None:
        for_images, for_filters, for_maps = zip(*map(_winograd, windows, sides), strict=True)
        columns = ir.reshape(as_columns(filters, 1), (1, *taps, channels * outputs))
        of_images = ToPlanes(for_images)(_channels_last(images))
        of_filters = ir.reshape(
            ToPlanes(for_filters)(columns), (of_images.shape[0], channels, outputs)
        )
        of_maps = ToPlanes(for_maps)(_channels_last(maps))
    elif node is images and _is_better_scattered(windows, batch, outputs):
        # Each tap is a plane: its share of each pixel. The filters are read where they lie.
        for_images = tuple(Tiles(x, _identity(x.taps)) for x in windows)
        of_filters = ir.reshape(as_columns(filters, 1), (math.prod(taps), channels, outputs))
        rows = ir.reshape(_channels_last(maps), (maps.size // outputs, outputs))
        of_maps = ir.broadcast(rows, (math.prod(taps), *rows.shape))
    else:
        return None
    if node is maps:
        return _as_images(node, for_maps, ir.matmul(of_images, of_filters))
    if node is images:
        return _as_images(node, for_images, ir.matmul(of_maps, ir.transpose_matrix(of_filters)))
    planes = ir.matmul(ir.transpose_matrix(of_images), of_maps)
    found = FromPlanes(for_filters, columns.shape)(planes)
    return as_filters(ir.reshape(found, (1, *filters.shape[2:], channels, outputs)))


def batches_that_matter(program: Program, target: Target) -> set[Size]:
    """The symbolic batches for which a single sample would have a convolution in another form."""
    if ToPlanes not in target.whole:
        return set()
    alone = dataclasses.replace(target, typical_batch=1)
    composites = [x for x in ir.toposort(program.roots) if isinstance(x.op, ir.Composite)]
    return {
        node.inputs[0].shape[0]
        for node in ir.one_of_each_kind(composites)
        if through_planes(node, target) is not through_planes(node, alone)
    }


def free_sides(program: Program, target: Target) -> set[str]:
    """The symbols in the heights and widths of the images that are convolved."""
    nodes = ir.toposort(program.roots) if ToPlanes in target.whole else []
    sides = [x.shape[2:] for x in nodes if isinstance(x.op, ir.Convolution) and x.rank == 4]
    return symbols_of(*itertools.chain(*sides))


def _channels_last(images: Node) -> Node:
    lengths = (1, *images.shape[2:])[-2:]
    moved = ir.move_axis(images, 1, images.rank - 1)
    return ir.reshape(moved, (images.shape[0], *lengths, images.shape[1]))


def _as_images(like: Node, axes: tuple[Tiles, ...], planes: Node) -> Node:
    found = FromPlanes(axes, _channels_last(like).shape)(planes)
    found = ir.reshape(found, (like.shape[0], *like.shape[2:], like.shape[1]))
    return ir.move_axis(found, like.rank - 1, 1)


def _identity(size: int) -> Matrix:
    return tuple(map(tuple, np.eye(size).tolist()))


def _is_better_scattered(windows: Sequence[Window], batch: int, outputs: int) -> bool:
    """Otherwise the gradient is a convolution with a rearranged copy of the filters."""
    if any(window.stride > 1 for window in windows):
        return True
    places = batch * estimate(ir.product(window.places for window in windows))
    return any(window.taps > 1 for window in windows) and places < 4 * outputs


def _best_sides(
    windows: Sequence[Window], batch: int, channels: int, outputs: int, target: Target
) -> tuple[int, ...] | None:
    """How many results along each axis a tile should give, unless the plain product is better."""
    if any(window.stride > 1 for window in windows):
        return None
    places, pairs = [estimate(x.places, target.typical_side) for x in windows], channels * outputs

    def cost(sides: tuple[int, ...]) -> float:
        planes = math.prod(side + x.taps - 1 for side, x in zip(sides, windows, strict=True))
        tiles = batch * math.prod(
            -(-n // (side * x.gap)) * x.gap
            for n, side, x in zip(places, sides, windows, strict=True)
        )
        moved = tiles * (channels + outputs) + pairs
        return planes * (tiles * pairs + moved * target.terms_per_element)

    choices = [[1] if x.taps == 1 else range(2, max(_POINTS) + 2 - x.taps) for x in windows]
    best = min(itertools.product(*choices), key=cost, default=None)
    plain = batch * math.prod(places) * math.prod(x.taps for x in windows) * pairs
    return best if best and cost(best) < _WORTHWHILE * plain else None


def _winograd(window: Window, side: int) -> tuple[Tiles, Tiles, Tiles]:
    """The tiles of the images, the filters and the maps along an axis, after Toom and Cook."""
    # A dilated convolution is a plain one for each remainder of the positions by the gap.
    gap, stride, size = window.gap, side * window.gap, side + window.taps - 1
    count = (window.places + stride - 1) // stride
    matrices = _matrices(side, window.taps) if size > 1 else [_identity(1)] * 3
    return (
        Tiles(Window(count, stride, size, gap, window.before), matrices[0], gap),
        Tiles(Window(1, window.taps, window.taps), matrices[1]),
        Tiles(Window(count, stride, side, gap), matrices[2], gap),
    )


@functools.cache
def _matrices(side: int, taps: int) -> list[Matrix]:
    points = np.array(_POINTS[side + taps - 1], float)
    others = [np.delete(points, k) for k in range(len(points))]
    for_images = [[*np.poly(x)[::-1], 0] for x in others] + [np.poly(points)[::-1]]

    def powers(count: int, divisors: Any = 1) -> np.ndarray:
        at_points = np.vander(points, count, increasing=True) / divisors
        return np.vstack([at_points, np.eye(count)[-1]])

    divisors = [[np.prod(point - x)] for point, x in zip(points, others, strict=True)]
    found = np.array(for_images), powers(taps, np.array(divisors)), powers(side)
    return [tuple(map(tuple, matrix.tolist())) for matrix in found]
