"""Convolution and transposed convolution, over static axes and along sequences."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from graphkit import ir
from graphkit.axis import InferredDimension
from graphkit.graph.lower import Context, Steps, Tensor, common_size, repeated_along, take_steps
from graphkit.graph.operation import operation
from graphkit.ir import INT64, Node, Shape, ShapeError, Window
from graphkit.ops.nn.windows import (
    padding_per_axis,
    per_axis,
    place_window,
    span_of,
    steps_per_axis,
)
from graphkit.ops.sequence.steps import scaled_name

__all__ = ["convolution", "convolution_transpose"]

#: Internal: the attributes that `window_settings` takes.
WINDOW_OPTIONS = ("strides", "dilation", "auto_padding")


#: From a convolution, its operand and its filters to the result.
_Apply = Callable[[ir.Op, Tensor, Node], Tensor]


def _wrong_rank(lengths: int) -> ShapeError:
    return ShapeError(
        f"needs an operand with {lengths + 1} axes: the channels, then those of the window.\n"
        "Reshape it, or for one without channels pass reduction_rank=0."
    )


def _settle_convolution(
    filters: Shape, x: Shape, reduction_rank: int, sequential: bool, groups: int, **others: Any
) -> tuple[Shape, Shape]:
    axis = len(filters) - len(x) - sequential
    if sequential and axis == 2 and filters[1] in (InferredDimension, 1):  # steps of one channel
        return ir.with_axis(filters, 1, 1), x
    # Filters that are taken to have no axis of outputs cannot infer their second.
    if reduction_rank and axis != 1 and (axis != 0 or InferredDimension in filters[1:2]):
        raise _wrong_rank(len(filters) - 2 - sequential)
    if not (reduction_rank and x and groups >= 1):
        return filters, x
    if filters[axis] == InferredDimension and x[0] != InferredDimension:
        return ir.with_axis(filters, axis, x[0] // groups), x
    if x[0] == InferredDimension and filters[axis] != InferredDimension:
        return filters, (filters[axis] * groups, *x[1:])
    return filters, x


def _guess_convolution(filters: Any, x: Any, **options: Any) -> Shape | None:
    """In a recurrence, the state's channels are not known until this result is."""
    if filters is None or x is None or len(x) != len(filters) - 1:
        return None
    with suppress(ShapeError):
        settings = window_settings(filters[2:], *[options[key] for key in WINDOW_OPTIONS])
        return (filters[0], *_places(place_windows(x[1:], settings)))
    return None


@operation("Convolution/convolution", settle=_settle_convolution, guess=_guess_convolution)
def convolution(
    convolution_map: Tensor,
    operand: Tensor,
    strides: Any = (1,),
    sharing: Any = (True,),
    auto_padding: Any = (True,),
    sequential: bool = False,
    dilation: Any = (1,),
    reduction_rank: int = 1,
    groups: int = 1,
    max_temp_mem_size_in_samples: int = 0,
    *,
    context: Context,
) -> Tensor:
    """Slide the filters (outputs, channels / groups, *window) over an operand (channels, *lengths).

    `strides`, `auto_padding` and `dilation` line up with the last axes, and their first entry
    repeats; an entry for the channels has no effect. With `reduction_rank=0` neither operand has a
    channel axis. If `sequential`, the window's first axis slides along the sequence.
    `max_temp_mem_size_in_samples` has no effect, as windows are never copied out. Filters with a
    batch axis are each sample's own.

    >>> difference, signal = [[[-1, 1]]], [[1, 4, 9, 16]]
    >>> C.convolution(difference, signal, auto_padding=[False]).eval()
    array([[3., 5., 7.]], dtype=float32)
    """
    if sequential and reduction_rank and convolution_map.rank == operand.rank + 3:
        operand = operand.with_rank(operand.rank + 1)  # the window takes all axes of a step
    x = _with_channels(operand, reduction_rank)
    rank = x.rank - 1 + sequential
    if sequential and convolution_map.axes:
        raise ShapeError("needs filters without a batch axis to slide along a sequence.")
    filters, apply = _filters(convolution_map, rank, reduction_rank, sharing)
    filters = filters if reduction_rank else ir.expand_dims(filters, 1)
    if groups < 1 or filters.shape[0] // groups * groups != filters.shape[0]:
        raise ShapeError(f"cannot split {filters.shape[0]} filters into {groups} groups.")
    x = _expect_channels(x, filters.shape[1] * groups)
    settings = window_settings(filters.shape[2:], strides, dilation, auto_padding)
    if sequential:
        return _along_sequence(x, filters, settings, groups, context)
    windows = place_windows(x.shape[1:], settings)
    return apply(ir.Convolution(windows, groups), x, filters)


def _along_sequence(
    x: Tensor, filters: Node, settings: list[Any], groups: int, context: Context
) -> Tensor:
    steps, (taps, stride, gap, is_padded) = x.whole_steps, settings[0]
    needed = 1 if is_padded else span_of(taps, gap)
    if needed > 1:
        context.require(steps.lengths >= needed, f"needs sequences of {needed} steps or more.")
    room = ir.maximum(steps.lengths - needed, 0)
    moves = _quotient(room, stride)
    padded = x.masked(0) if is_padded else x.node
    along = place_window(padded.shape[1], *settings[0])
    if is_padded and stride > 2:
        # Each sequence centres its own windows, so that it does not depend on its neighbours.
        span, skipped = span_of(taps, gap), _quotient(room - moves * stride, 2)
        padded = ir.pad(padded, 1, (span - 1) // 2, span // 2 + stride)
        reach = ir.Iota((along.places - 1) * stride + span, INT64)()
        padded = take_steps(padded, ir.expand_dims(skipped, 1) + reach)
        along = Window(along.places, stride, taps, gap)
    across = place_windows(x.shape[1:], settings[1:])
    maps = ir.Convolution((along, *across), groups)(ir.move_axis(padded, 1, 2), filters)
    maps = ir.move_axis(maps, 2, 1)
    if (needed, stride) == (1, 1):
        return x.holding(maps).repadded()
    name = scaled_name(steps, 1, 1 - needed) + (f"_every_{stride}" if stride > 1 else "")
    steps = Steps(name, moves + 1, steps.is_tight)
    return context.sequence(Tensor(maps, (x.axes[0], steps)).repadded().node, steps)


def _quotient(counts: Node, divisor: int) -> Node:
    return counts if divisor == 1 else ir.cast(ir.cast(counts, ir.FLOAT64) / divisor, INT64)


def _settle_transposed(
    filters: Shape, x: Shape, reduction_rank: int, **others: Any
) -> tuple[Shape, Shape]:
    if reduction_rank and len(filters) != len(x) + 1:
        raise _wrong_rank(len(filters) - 2)
    if not (reduction_rank and x):
        return filters, x
    channels = x[0] if filters[0] == InferredDimension else filters[0]
    return (channels, *filters[1:]), (channels if x[0] == InferredDimension else x[0], *x[1:])


@operation("Convolution/convolution_transpose", settle=_settle_transposed)
def convolution_transpose(
    convolution_map: Tensor,
    operand: Tensor,
    strides: Any = (1,),
    sharing: Any = (True,),
    auto_padding: Any = (True,),
    output_shape: Any = None,
    dilation: Any = (1,),
    reduction_rank: int = 1,
    max_temp_mem_size_in_samples: int = 0,
) -> Tensor:
    """The transpose of a `convolution`, with filters (channels, outputs, *window).

    With a stride, that convolution maps several shapes to the operand's. The result has the
    smallest, or else `output_shape`, which is (outputs, *lengths).
    """
    x = _with_channels(operand, reduction_rank)
    filters, apply = _filters(convolution_map, x.rank - 1, reduction_rank, sharing)
    filters = filters if reduction_rank else ir.expand_dims(filters, 0)
    x = _expect_channels(x, filters.shape[0])
    settings = window_settings(filters.shape[2:], strides, dilation, auto_padding)
    lengths = tuple(
        (places - 1) * stride + (1 if is_padded else span_of(taps, gap))
        for places, (taps, stride, gap, is_padded) in zip(x.shape[1:], settings, strict=True)
    )
    if output_shape not in (None, 0, (0,)):
        lengths = _chosen_lengths(output_shape, (filters.shape[1], *lengths), settings)
    windows = place_windows(lengths, settings)
    x = x.holding(ir.assume_shape(x.node, (*x.node.shape[: -len(windows)], *_places(windows))))
    forward = ir.Convolution(windows, 1)
    return apply(ir.TransposedConvolution(forward, lengths), x, filters)


def _places(windows: tuple[Window, ...]) -> Shape:
    return tuple(window.places for window in windows)


def _chosen_lengths(wanted: Any, smallest: tuple[Any, ...], settings: list[Any]) -> Shape:
    """The lengths in `output_shape`. For a free one, the smallest is taken."""
    slack = (0, *[stride - 1 for _, stride, _, _ in settings])
    if isinstance(wanted, tuple) and len(wanted) == len(smallest):
        chosen = [least if n < 0 else n for n, least in zip(wanted, smallest, strict=True)]
        if all(
            not isinstance(least, int) or least <= n <= least + extra
            for n, least, extra in zip(chosen, smallest, slack, strict=True)
        ):
            for n, least, extra in zip(chosen, smallest, slack, strict=True):
                ir.require_in_file((n - least) * (least + extra - n))
            return tuple(chosen[1:])
    largest = tuple(least + extra for least, extra in zip(smallest, slack, strict=True))
    raise ShapeError(f"needs an output_shape from {smallest} to {largest}, not {wanted}.")


def window_settings(window: Shape, strides: Any, dilation: Any, padding: Any) -> list[Any]:
    """Internal: for each axis of the window, its taps, stride, gap and whether it is padded."""
    count = len(window) + 1
    return list(
        zip(
            window,
            steps_per_axis(strides, count, "strides")[1:],
            steps_per_axis(dilation, count, "dilation")[1:],
            padding_per_axis(padding, count)[1:],
            strict=True,
        )
    )


def place_windows(lengths: Shape, settings: list[Any]) -> tuple[Window, ...]:
    """Internal: the windows on axes of these lengths."""
    return tuple(place_window(n, *each) for n, each in zip(lengths, settings, strict=True))


def _with_channels(x: Tensor, reduction_rank: int) -> Tensor:
    if reduction_rank not in (0, 1):
        raise ShapeError(f"needs a reduction_rank of 0 or 1, not {reduction_rank}.")
    if reduction_rank > x.rank:
        raise ShapeError("needs an operand with a channel axis.\nOr pass reduction_rank=0.")
    return x if reduction_rank else x.with_rank(x.rank + 1)


def _expect_channels(x: Tensor, channels: ir.Size) -> Tensor:
    if common_size([x.shape[0], channels]) is None:
        raise ShapeError(
            f"has filters for {channels} channels, but an operand with {x.shape[0]}.\n"
            "Channels are the operand's first axis, as in (channels, height, width)."
        )
    return x.holding(ir.assume_shape(x.node, (*x.dynamic_shape, channels, *x.shape[1:])))


def _filters(
    filters: Tensor, window_rank: int, reduction_rank: int, sharing: Any
) -> tuple[Node, _Apply]:
    """One sample's filters, and how to apply them. A first axis of length 1 may be left out."""
    rank = 1 + reduction_rank + window_rank
    if not all(isinstance(length, int) and length for length in filters.shape):
        raise ShapeError("needs filters of a fixed shape.")
    if not window_rank or filters.rank not in (rank - 1, rank):
        raise ShapeError(
            "needs filters whose window has an axis for each of the operand's, after its channels."
            "\nFor an operand without a channel axis, pass reduction_rank=0."
        )
    if not all(per_axis(sharing, window_rank + 1, "sharing")[1:]):
        raise ShapeError("needs sharing=True: the filters have no axis for the positions.")
    filters = filters.with_rank(rank)
    if not filters.axes:
        return filters.node, lambda op, x, shared: _like(x, op(_as_images(x), shared))
    one = ir.hole(filters.shape, filters.node.dtype)
    return one, functools.partial(_with_own_filters, filters, one)


def _with_own_filters(filters: Tensor, one: Node, op: ir.Op, x: Tensor, own: Node) -> Tensor:
    """A convolution of one sample, batched over the samples and their filters."""
    x, count = repeated_along(x, filters), ir.product(filters.dynamic_shape)
    filters = filters.holding(ir.reshape(filters.node, (count, *filters.shape)))
    each = ir.hole((ir.product(x.dynamic_shape[len(filters.axes) :]), *x.shape), x.node.dtype)
    given = {each: ir.reshape(x.node, (count, *each.shape)), one: filters.node}
    (maps,) = ir.batched([op(each, own)], given, count)
    return x.holding(ir.reshape(maps, (*x.dynamic_shape, *maps.shape[2:])))


def _as_images(x: Tensor) -> Node:
    """The node with exactly one axis before the channels."""
    return ir.reshape(x.node, (ir.product(x.dynamic_shape), *x.shape))


def _like(x: Tensor, images: Node) -> Tensor:
    """The reverse of `_as_images`."""
    return x.holding(ir.reshape(images, (*x.dynamic_shape, *images.shape[1:])))
