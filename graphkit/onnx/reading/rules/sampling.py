"""Reading images between their pixels, at places that the data gives."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from graphkit import ir
from graphkit.ir import INT64, Node, ShapeError, Size
from graphkit.onnx.reading.call import Call, Unsupported, rule, same_size
from graphkit.onnx.reading.rules.arithmetic import round_to_even
from graphkit.ops import composites
from graphkit.ops.nn.interpolation import RADII, is_inside, nearest_inside, tap_weight

#: RoiAlign may take a sample for each pixel of a box, however far outside the image.
_MAX_BIN = 4096


class _Tap(NamedTuple):
    """One of the pixels along an axis that a sample is made of."""

    position: Node
    weight: Node
    counts: Node


def _neighbours(place: Node, mode: str) -> list[tuple[Node, Node]]:
    """The whole numbers around a place, and their weights."""
    if mode == "nearest":
        return [(round_to_even(place), ir.literal(1, place.dtype))]
    below = ir.floor(place)
    part = place - below
    if mode == "linear":
        return [(below, 1 - part), (below + 1, part)]
    return [(below + k, tap_weight(mode, k - part if k > 0 else part - k)) for k in range(-1, 3)]


def _sampled(
    table: Node,
    gather: ir.Gather,
    lengths: ir.Shape,
    axes: Sequence[list[_Tap]],
    start: Node | None = None,
) -> Node:
    """The sum over each way to take a tap from each axis. `table` has those axes as one."""
    terms = []
    for taps in itertools.product(*axes):
        flat = ir.literal(0, INT64) if start is None else start
        for tap, length in zip(taps, lengths, strict=True):
            flat = flat * ir.size_value(length, INT64) + ir.cast(tap.position, INT64)
        counts = functools.reduce(operator.and_, [tap.counts for tap in taps])
        weight = functools.reduce(operator.mul, [tap.weight for tap in taps])
        pixels = ir.move_axis(gather(table, flat), gather.shared, 0)
        terms.append(ir.select(counts, pixels, 0) * weight)
    return functools.reduce(operator.add, terms)


def _reflected(place: Node, low: float, high: Node) -> Node:
    period = 2 * (high - low)
    turns = ir.floor(composites.GuardedDivide()(place - low, period) + 0.5)
    return low + ir.absolute(place - low - turns * period)


@rule("GridSample")
def _grid_sample(
    call: Call,
    x: Node,
    grid: Node,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Node:
    mode, lengths = mode.removeprefix("bi"), x.shape[2:]
    if mode not in ("nearest", *RADII) or padding_mode not in ("zeros", "border", "reflection"):
        raise Unsupported(f"has the modes {mode!r} and {padding_mode!r}")
    if not ir.is_float(x.dtype):
        raise Unsupported("samples integers")
    if grid.rank != x.rank:
        raise ShapeError("needs a grid with as many axes as the images.")
    batch = same_size(x.shape[0], grid.shape[0])
    shape = (batch, *grid.shape[1:-1], same_size(len(lengths), grid.shape[-1]))
    grid, axes = ir.assume_shape(ir.cast(grid, x.dtype), shape), []
    for k, length in enumerate(lengths, 1):
        # The grid names the last axis first, and has -1 and 1 at the ends.
        unit = ir.reshape(ir.narrow(grid, grid.rank - 1, len(lengths) - k, 1), shape[:-1])
        size, margin = ir.size_value(length, x.dtype), 0.0 if align_corners else 0.5
        place = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        taps = []
        for pixel, weight in _neighbours(place, mode):
            if padding_mode == "reflection":
                pixel = _reflected(pixel, -margin, size - 1 + margin)
            counts = is_inside(pixel, length) | ir.literal(padding_mode != "zeros", ir.BOOL)
            taps.append(_Tap(nearest_inside(call.positions, pixel, length), weight, counts))
        axes.append(taps)
    table = ir.reshape(x, (batch, x.shape[1], ir.product(lengths)))
    return ir.move_axis(_sampled(table, ir.Gather(2, 1), lengths, axes), 0, 1)


def _most_samples(call: Call, counts: Node) -> Size:
    complaint = (
        f"an ONNX RoiAlign has a box with bins that are NaN, or over {_MAX_BIN} pixels long."
    )
    call.scope.lowering.require(counts <= _MAX_BIN, complaint)
    return call.scope.lowering.longest(ir.cast(ir.maximum(counts, 0), INT64))


@rule("RoiAlign")
def _roi_align(
    call: Call,
    x: Node,
    boxes: Node,
    images: Node,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Node:
    if mode != "avg":  # the runtimes take another maximum than the specification does
        raise Unsupported(f"has the mode {mode!r}")
    if min(output_height, output_width) < 1 or sampling_ratio < 0:
        raise ShapeError("needs a positive output size, and no negative sampling_ratio.")
    is_shifted = {"half_pixel": call.opset >= 16, "output_half_pixel": False}[
        coordinate_transformation_mode
    ]
    (batch, channels, *lengths), count = x.shape, same_size(boxes.shape[0], images.size)
    # The samples have the axes (box, row, row within it, column, column within it).
    corners = ir.reshape(boxes, (count, 4, 1, 1, 1)) * spatial_scale - 0.5 * is_shifted
    axes, samples = [], []
    for k, (bins, length) in enumerate(zip([output_height, output_width], lengths, strict=True)):
        start, end = ir.narrow(corners, 1, 1 - k, 1), ir.narrow(corners, 1, 3 - k, 1)
        width = (end - start if is_shifted else ir.maximum(end - start, 1)) / bins
        own = ir.literal(sampling_ratio, x.dtype) if sampling_ratio else -ir.floor(-width)
        most = sampling_ratio or _most_samples(call, own)
        number = ir.positions((1, bins, 1, bins, 1), 1 + 2 * k, x.dtype)
        within = ir.positions((1, 1, most, 1, most), 2 + 2 * k, x.dtype)
        samples.append(ir.maximum(own, 1))
        place = start + number * width + (within + 0.5) * width / samples[-1]
        counts = (within < own) & is_inside(place + 1, length + 2)
        near = _neighbours(place, "linear")
        axes.append([_Tap(nearest_inside(call.positions, at, length), w, counts) for at, w in near])
    table = ir.reshape(ir.move_axis(x, 1, 0), (channels, batch * ir.product(lengths)))
    image = ir.cast(call.positions(ir.reshape(images, (count, 1, 1, 1, 1)), batch), INT64)
    values = _sampled(table, ir.Gather(1, 0), tuple(lengths), axes, image)
    mean = ir.reduce_sum(values, [3, 5]) / (samples[0] * samples[1])
    return ir.move_axis(ir.reshape(mean, (channels, count, output_height, output_width)), 0, 1)
