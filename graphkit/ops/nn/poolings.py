"""Pooling, and the unpooling that puts values back where the maxima were."""

import math
from typing import Any

from graphkit import ir
from graphkit.graph.lower import Tensor, broadcast_together, common_size
from graphkit.graph.operation import operation
from graphkit.ir import INT64, Node, Shape, ShapeError, Window
from graphkit.ops.composites import first_extreme
from graphkit.ops.nn.windows import padding_per_axis, place_window, steps_per_axis

__all__ = ["AVG_POOLING", "MAX_POOLING", "MAX_UNPOOLING", "pooling", "unpooling"]

MAX_POOLING, AVG_POOLING = 0, 1
MAX_UNPOOLING = 0
#: Internal: CNTK's unknown shape. As a window, it covers all axes but the first.
WHOLE_IMAGE = (-2,)


@operation("Pooling/pooling")
def pooling(
    operand: Tensor,
    pooling_type: int,
    pooling_window_shape: Any,
    strides: Any = (1,),
    auto_padding: Any = (False,),
    ceil_out_dim: bool = False,
    include_pad: bool = False,
) -> Tensor:
    """The maximum or the average of each window along the last axes.

    `ceil_out_dim` adds a last window that overhangs the end. Padding never wins a maximum, and
    counts in an average only with `include_pad`. The first of equal maxima gets the gradient.
    """
    if pooling_type not in (MAX_POOLING, AVG_POOLING):
        raise ShapeError(f"needs C.MAX_POOLING or C.AVG_POOLING, not {pooling_type!r}.")
    if pooling_window_shape == WHOLE_IMAGE:
        return _pool_globally(operand, pooling_type)
    windows = pooling_windows(
        operand.shape, pooling_window_shape, strides, auto_padding, ceil_out_dim
    )
    if pooling_type == MAX_POOLING:
        return operand.holding(ir.MaxPool(windows)(operand.node))
    return operand.holding(ir.AveragePool(windows, bool(include_pad))(operand.node))


def _pool_globally(x: Tensor, pooling_type: int) -> Tensor:
    if x.rank < 2:
        raise ShapeError("needs an operand with channels and at least one more axis.")
    if pooling_type == AVG_POOLING:
        return x.holding(ir.reduce_mean(x.node, x.static_axes[1:]))
    flat = x.reshaped((x.shape[0], ir.product(x.shape[1:]))).node
    axis = flat.rank - 1
    largest = ir.take_along_axis(flat, first_extreme("maximum", flat, axis), axis)
    return x.holding(largest).reshaped((x.shape[0], *[1] * (x.rank - 1)))


def pooling_windows(
    shape: Shape, window: Any, strides: Any, padding: Any, rounds_up: bool = False
) -> tuple[Window, ...]:
    """Internal: the windows on the last axes of `shape`."""
    rank = max(len(x) if isinstance(x, tuple) else 1 for x in (window, strides))
    if rank > len(shape):
        raise ShapeError(f"has a window or strides with {rank} axes, more than its operand has.")
    window = window if isinstance(window, tuple) else (window,)
    settings = zip(
        shape[-rank:],
        steps_per_axis((1,) * (rank - len(window)) + window, rank, "the window's shape"),
        steps_per_axis(strides, rank, "strides"),
        padding_per_axis(padding, len(shape))[-rank:],
        strict=True,
    )
    return tuple(place_window(n, k, s, 1, is_padded, rounds_up) for n, k, s, is_padded in settings)


@operation("Unpooling/unpooling")
def unpooling(
    operand: Tensor,
    pooling_input: Tensor,
    unpooling_type: int,
    unpooling_window_shape: Any,
    strides: Any = (1,),
    auto_padding: Any = (False,),
) -> Tensor:
    """Zeros like `pooling_input`, with each of `operand` where its window has its maximum.

    If overlapping windows have the same maximum, the last of them writes its value.
    """
    if unpooling_type != MAX_UNPOOLING:
        raise ShapeError(f"needs C.MAX_UNPOOLING, not {unpooling_type!r}.")
    windows = pooling_windows(pooling_input.shape, unpooling_window_shape, strides, auto_padding)
    pooled = (*pooling_input.shape[: -len(windows)], *[window.places for window in windows])
    pairs = zip(operand.shape, pooled, strict=True)
    if operand.rank != len(pooled) or None in map(common_size, pairs):
        raise ShapeError(f"needs a first operand of the shape {pooled}, which the pooling gives.")
    values, x = on_common_axes(operand, pooling_input)
    written = ir.assume_shape(values.node, (*x.dynamic_shape, *pooled))
    if any(window.taps > window.stride for window in windows):
        written = ir.select(_is_overwritten(_winners(x.node, windows), windows), 0, written)
    return x.holding(ir.MaxPool(windows).unpool(written, x.node))


def on_common_axes(*tensors: Tensor) -> list[Tensor]:
    """Internal: the tensors, each repeated along the dynamic axes that it lacks."""
    blanks = [x.holding(ir.full(x.dynamic_shape, 0, x.node.dtype)) for x in tensors]
    return [broadcast_together(x, *blanks)[0] for x in tensors]


def _winners(x: Node, windows: tuple[Window, ...]) -> Node:
    """For each window, the number of the element that is its first maximum, counted from 1."""
    image = x.shape[-len(windows) :]
    numbers = ir.slide(ir.reshape(ir.Iota(ir.product(image), INT64)() + 1, image), windows)
    taps, largest = ir.slide(x, windows), ir.MaxPool(windows)(x)
    is_hit = (ir.equal(taps, _with_taps(largest, windows)) | ir.is_nan(taps)) & (numbers > 0)
    return _over_taps("minimum", ir.select(is_hit, numbers, 2**62), largest.shape)


def _is_overwritten(winners: Node, windows: tuple[Window, ...]) -> Node:
    """Whether one of the later windows that overlap a window has the same winner."""
    radii = [(window.taps - 1) // window.stride for window in windows]
    around = [Window(w.places, 1, 2 * r + 1, 1, r, r) for w, r in zip(windows, radii, strict=True)]
    lengths = tuple(length for window in around for length in (1, window.taps))
    order = ir.reshape(ir.Iota(math.prod(lengths), INT64)(), lengths)
    is_rival = ir.equal(ir.slide(winners, around), _with_taps(winners, windows))
    last_rival = _over_taps("maximum", ir.select(is_rival, order, 0), winners.shape)
    return last_rival > math.prod(lengths) // 2  # the window itself is in the middle


def _with_taps(pooled: Node, windows: tuple[Window, ...]) -> Node:
    """A value for each window, in a shape that broadcasts against the windows' taps."""
    lengths = [length for window in windows for length in (window.places, 1)]
    return ir.reshape(pooled, (*pooled.shape[: -len(windows)], *lengths))


def _over_taps(combine: str, taps: Node, shape: Shape) -> Node:
    first = 2 * len(shape) - taps.rank + 1
    return ir.reshape(ir.reduce(combine, taps, range(first, taps.rank, 2)), shape)
