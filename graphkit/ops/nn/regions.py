"""Parts of images: crops, and pooling over regions of interest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from graphkit import ir
from graphkit.graph.lower import Context, OperationNode, Tensor, common_size
from graphkit.graph.nodes import Block, Variable
from graphkit.graph.operation import operation
from graphkit.ir import FLOAT32, INT64, Node, Shape, ShapeError, Window
from graphkit.ops.composites import first_extreme, stop_gradient
from graphkit.ops.nn.convolutions import WINDOW_OPTIONS, place_windows, window_settings
from graphkit.ops.nn.poolings import MAX_POOLING, WHOLE_IMAGE, on_common_axes, pooling_windows
from graphkit.ops.nn.windows import span_of, steps_per_axis

__all__ = ["crop_automatic", "crop_automatic_with_ancestors", "crop_manual", "roipooling"]


# ---- Regions of interest


@operation("ROIPooling/roipooling")
def roipooling(
    operand: Tensor, rois: Tensor, pooling_type: int, roi_output_shape: Any, spatial_scale: float
) -> Tensor:
    """The maxima in a grid of bins over each region, as (regions, channels, *roi_output_shape).

    A row of `rois` is (x1, y1, x2, y2). Times `spatial_scale` and rounded, these are the first and
    last pixels of the region. A bin outside the image gives 0.
    """
    if pooling_type != MAX_POOLING:
        raise ShapeError(f"needs C.MAX_POOLING, not {pooling_type!r}.")
    if operand.rank != 3 or rois.rank != 2 or common_size([rois.shape[1], 4]) is None:
        raise ShapeError("needs an operand (channels, height, width) and rois (regions, 4).")
    grid = steps_per_axis(roi_output_shape, 2, "roi_output_shape")
    operand, rois = on_common_axes(operand, rois)
    batch, regions = ir.product(operand.dynamic_shape), rois.shape[0]
    channels, height, width = operand.shape
    images = ir.reshape(operand.node, (batch, channels, height, width))
    corners = ir.reshape(stop_gradient(rois.node), (batch, regions, 4)) * spatial_scale
    corners = ir.cast(ir.sign(corners) * ir.floor(ir.absolute(corners) + 0.5), FLOAT32)
    x1, y1, x2, y2 = [ir.narrow(corners, 2, k, 1) for k in range(4)]

    # The axes are (batch, channel, region, bin's row, bin's column, pixel). The maximum is found in
    # two steps, its row and then its column, and only that pixel is read with a gradient.
    in_rows = ir.reshape(_bins(y1, y2, grid[0], height), (batch, 1, regions, grid[0], 1, height))
    in_columns = ir.reshape(_bins(x1, x2, grid[1], width), (batch, 1, regions, 1, grid[1], width))
    pixels = stop_gradient(images)
    lines = ir.reshape(pixels, (batch, channels, 1, height, 1, width))
    by_row = ir.reduce("maximum", ir.select(in_columns, lines, -math.inf), [5])
    row = _first_maximum(ir.transpose(by_row, [0, 1, 2, 5, 4, 3]), in_rows)
    column = _first_maximum(ir.Gather(2, 2)(pixels, row), in_columns)
    flat = ir.reshape(images, (batch, channels, height * width))
    found = ir.Gather(2, 2)(flat, row * ir.size_value(width, INT64) + column)
    found = ir.move_axis(ir.select(_any(in_rows) & _any(in_columns), found, 0), 2, 1)
    return operand.holding(ir.reshape(found, (*operand.dynamic_shape, regions, channels, *grid)))


def _bins(first: Node, last: Node, count: int, length: ir.Size) -> Node:
    """Whether each of `count` bins, which may overlap, has each of the `length` pixels."""
    first, last = ir.expand_dims(first, 3), ir.expand_dims(last, 3)
    size, bins = ir.maximum(last - first + 1, 1) / count, ir.positions((count, 1), 0, FLOAT32)
    pixel = ir.Iota(length, FLOAT32)() - first
    return (pixel >= ir.floor(bins * size)) & (pixel < (bins + 1) * size)


def _first_maximum(values: Node, is_inside: Node) -> Node:
    position = first_extreme("maximum", ir.select(is_inside, values, -math.inf), 5)
    return ir.reshape(position, position.shape[:5])


def _any(is_inside: Node) -> Node:
    return ir.reshape(ir.reduce_sum(ir.cast(is_inside, INT64), [5]), is_inside.shape[:5]) > 0


# ---- Crops


@operation("Crop/crop_manual")
def crop_manual(node_input: Tensor, node_referent: Tensor, offset_x: int, offset_y: int) -> Tensor:
    """As many rows and columns as `node_referent` has, from (`offset_y`, `offset_x`) on."""
    return _cropped(node_input, node_referent, (offset_y, offset_x))


@operation("Crop/crop_automatic")
def crop_automatic(node_input: Tensor, node_referent: Tensor, *, context: Context) -> Tensor:
    """The part of `node_input` that lies over `node_referent` in an image that both come from.

    The paths from that image may have convolutions, poolings, crops and elementwise operations.
    """
    return _cropped(node_input, node_referent, _offsets(context.node))


@operation("Crop/crop_automatic_with_ancestors")
def crop_automatic_with_ancestors(
    node_input: Tensor,
    node_referent: Tensor,
    ancestor_input: Tensor,
    ancestor_referent: Tensor,
    *,
    context: Context,
) -> Tensor:
    """`crop_automatic` for operands that come from two images, which lie over each other."""
    return _cropped(node_input, node_referent, _offsets(context.node))


def _cropped(x: Tensor, like: Tensor, offsets: tuple[int, ...]) -> Tensor:
    if min(x.rank, like.rank) < 2:
        raise ShapeError("needs operands with a height and a width.")
    node = x.node
    for axis, offset in zip((-2, -1), offsets, strict=True):
        spare = x.shape[axis] - offset - like.shape[axis]
        if not isinstance(offset, int) or offset < 0 or (isinstance(spare, int) and spare < 0):
            raise ShapeError(f"cannot fit the referent into the input at the offsets {offsets}.")
        node = ir.narrow(node, node.rank + axis, offset, like.shape[axis])
    return x.holding(node)


class _Place(NamedTuple):
    """Along one axis, pixel i of an image lies over pixel `scale * i + offset` of another."""

    scale: Fraction = Fraction(1)
    offset: Fraction = Fraction(0)

    def then(self, other: _Place) -> _Place:
        return _Place(other.scale * self.scale, other.scale * self.offset + other.offset)

    def inverse(self) -> _Place:
        return _Place(1 / self.scale, -self.offset / self.scale)


_UNMOVED = (_Place(), _Place())
_KEEP_PLACES = ("BatchNormalization", "Dropout", "Splice")


def _offsets(crop: OperationNode) -> tuple[int, ...]:
    """The row and column of a crop's input that its referent's first pixel lies over."""
    if "offset_x" in crop.attributes:
        return crop.attributes["offset_y"], crop.attributes["offset_x"]
    x, referent, *ancestors = map(_source, crop.inputs)
    of_x, of_referent = _ancestors(x), _ancestors(referent)
    for own, other in [ancestors] if ancestors else [[image, image] for image in of_x]:
        if own in of_x and other in of_referent:
            pairs = zip(of_referent[other], of_x[own], strict=True)
            places = [up.then(down.inverse()) for up, down in pairs]
            if any(place.scale != 1 for place in places):
                raise ShapeError("needs operands at one resolution, but their strides differ.")
            return tuple(int(place.offset) for place in places)
    raise ShapeError(
        "finds no image that both operands come from by convolutions, poolings, crops and "
        "elementwise operations.\nGive the offsets with C.crop_manual."
    )


def _source(variable: Variable) -> Variable:
    """The leaf, or the output of an operation, that a variable is, looking through blocks."""
    variable = variable.resolved()
    while isinstance(owner := variable.producer, Block):
        variable = owner.sources(variable)[0].resolved()
    return variable


def _ancestors(image: Variable) -> dict[Variable, tuple[_Place, ...]]:
    """Where an image lies in each that it comes from, nearest first."""
    found: dict[Variable, tuple[_Place, ...]] = {image: _UNMOVED}
    for child in (queue := [image]):
        for parent, places in _parents(child):
            if parent not in found:
                found[parent] = tuple(map(_Place.then, found[child], places))
                queue.append(parent)
    return found


def _parents(image: Variable) -> Iterator[tuple[Variable, tuple[_Place, ...]]]:
    node = image.producer
    if not isinstance(node, OperationNode):
        return
    inputs, options = [_source(x) for x in node.inputs], node.attributes
    if node.op_name == "Convolution":
        is_transposed = "output_shape" in options
        settings = window_settings(_plane(inputs[0]), *[options[key] for key in WINDOW_OPTIONS])
        lengths = _plane(image if is_transposed else inputs[1])
        places = _centres(place_windows(lengths, settings))
        yield inputs[1], tuple(map(_Place.inverse, places)) if is_transposed else places
    elif node.op_name == "Pooling" and options["pooling_window_shape"] != WHOLE_IMAGE:
        keys = ("pooling_window_shape", "strides", "auto_padding", "ceil_out_dim")
        windows = pooling_windows(inputs[0].known.shape or (), *[options[key] for key in keys])
        yield inputs[0], (*_UNMOVED, *_centres(windows))[-2:]
    elif node.op_name == "Unpooling":
        yield inputs[1], _UNMOVED
    elif node.op_name == "Crop":
        yield inputs[0], tuple(_Place(offset=Fraction(offset)) for offset in _offsets(node))
    elif node.operation.is_elementwise or node.op_name in _KEEP_PLACES:
        yield from ((x, _UNMOVED) for x in inputs if _plane(x) == _plane(image))


def _plane(variable: Variable) -> Shape:
    return (variable.known.shape or ())[-2:]


def _centres(windows: Sequence[Window]) -> tuple[_Place, ...]:
    """Where the windows' centres are. That of an even window is the earlier of its middle taps."""
    places = []
    for window in windows:
        centre = (span_of(window.taps, window.gap) - 1) // 2 - window.before
        if not isinstance(centre, int):
            raise ShapeError(
                "cannot follow padding that a free length decides.\nUse C.crop_manual."
            )
        places.append(_Place(Fraction(window.stride), Fraction(centre)))
    return tuple(places)
