"""Convolutions, and the placing of windows that pooling shares with them."""

from collections.abc import Sequence
from typing import Any

from graphkit import ir
from graphkit.ir import FLOAT32, FLOAT64, INT32, Node, Shape, ShapeError, Size, Window
from graphkit.ir.primitives.windows import unslide
from graphkit.onnx.reading.call import Call, rule, same_size
from graphkit.onnx.reading.rules.quantization import saturated
from graphkit.onnx.reading.rules.shapes import lengths_in

#: The attributes that say how windows lie on an image.
PLACEMENT = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")


def _per_axis(name: str, values: Sequence[int], count: int, least: int) -> Sequence[int]:
    """An attribute with `count` entries, which by default are the least that is allowed."""
    if values and (len(values) != count or min(values) < least):
        raise ShapeError(f"needs {count} {name} of at least {least}, not {list(values)}.")
    return values or [least] * count


def declared_windows(
    rank: int,
    kernel_shape: Sequence[int],
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    auto_pad: str = "NOTSET",
) -> list[Window]:
    """The windows as the attributes give them, without `places` yet."""
    if rank < 1 or len(kernel_shape) != rank:
        raise ShapeError("needs images of (batch, channels, *lengths), and a kernel to match.")
    if auto_pad not in ("", "NOTSET") and any(pads):
        raise ShapeError("cannot have both pads and auto_pad.")
    if auto_pad not in ("", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ShapeError(f"has no auto_pad {auto_pad!r}.")
    pads = _per_axis("pads", pads, 2 * rank, 0)
    named = {"strides": strides, "kernel lengths": kernel_shape, "dilations": dilations}
    columns = [_per_axis(name, values, rank, 1) for name, values in named.items()]
    return [Window(0, *row) for row in zip(*columns, pads[:rank], pads[rank:], strict=True)]


def _span(window: Window) -> int:
    """The length from a window's first tap to its last."""
    return (window.taps - 1) * window.gap + 1


def _placed(window: Window, length: Size, rounds_up: bool) -> Window:
    """The window at all the places that an axis and its padding have room for."""
    if rounds_up:  # that is more padding, though never so much that a window would start on it
        after: Any = window.after
        window = window._replace(after=min(after + window.stride, _span(window)) - 1)
    room = window.before + length + window.after - _span(window)
    if isinstance(room, int) and room < 0:
        raise ShapeError(f"has a window of {_span(window)} on an axis of only {length}.")
    ir.require_in_file(room)
    return window._replace(places=room // window.stride + 1)


def _auto_padded(call: Call, window: Window, total: Size, auto_pad: str) -> Window:
    total = call.compare.maximum(total, 0)
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return window._replace(before=before, after=total - before)


def windows_on(
    call: Call, lengths: Shape, ceil_mode: int = 0, **placement: Any
) -> tuple[Window, ...]:
    """The windows that the attributes in `PLACEMENT` put on an image."""
    windows, auto_pad = [], placement.get("auto_pad", "")
    for window, length in zip(declared_windows(len(lengths), **placement), lengths, strict=True):
        if auto_pad.startswith("SAME"):
            last = (length - 1) // window.stride
            total = last * window.stride + _span(window) - length if window.taps > 1 else 0
            windows.append(_auto_padded(call, window, total, auto_pad)._replace(places=last + 1))
        else:
            windows.append(_placed(window, length, bool(ceil_mode)))
    return tuple(windows)


def per_channel(values: Node, x: Node) -> Node:
    """A vector with an element for each channel, in a shape that broadcasts against images."""
    return ir.reshape(ir.cast(values, x.dtype), (x.shape[1], *[1] * (x.rank - 2)))


def _fit_for(filters: Node, images: Node, count: Size) -> Node:
    """The images, which must have `count` channels."""
    if images.dtype != filters.dtype or not ir.is_float(images.dtype):
        raise ShapeError("needs images and filters of one float type.")
    if isinstance(images.shape[1] - count, int) and images.shape[1] != count:
        raise ShapeError(f"has filters for {count} channels, but gets {images.shape[1]}.")
    return ir.assume_shape(images, ir.with_axis(images.shape, 1, count))


def _with_kernel(call: Call, filters: Node, groups: int, placement: Any) -> dict[str, Any]:
    """The attributes, completed by and checked against the filters."""
    count, _, *taps = call.numbers(filters.shape)
    if groups < 1 or count % groups:
        raise ShapeError(f"cannot split {count} filters into {groups} groups.")
    if placement.get("kernel_shape", taps) != taps:
        raise ShapeError(f"has filters of {taps}, not of its kernel_shape.")
    return {**placement, "kernel_shape": taps}


@rule("Conv", shared=PLACEMENT)
def _conv(
    call: Call, x: Node, w: Node, bias: Node | None = None, *, group: int = 1, **placement: Any
) -> Node:
    windows = windows_on(call, x.shape[2:], **_with_kernel(call, w, group, placement))
    y = ir.Convolution(windows, group)(_fit_for(w, x, w.shape[1] * group), w)
    return y if bias is None else y + per_channel(bias, y)


@rule("ConvTranspose", shared=PLACEMENT)
def _conv_transpose(
    call: Call,
    x: Node,
    w: Node,
    bias: Node | None = None,
    *,
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    **placement: Any,
) -> Node:
    rank, auto_pad = x.rank - 2, placement.get("auto_pad", "")
    declared = declared_windows(rank, **_with_kernel(call, w, group, placement))
    extras = _per_axis("output paddings", output_padding, rank, 0)
    wanted = _per_axis("output lengths", output_shape[-rank:], rank, 1)
    windows, lengths = [], []
    for window, places, extra, asked in zip(declared, x.shape[2:], extras, wanted, strict=True):
        whole = (places - 1) * window.stride + _span(window) + extra
        length = whole - window.before - window.after
        if output_shape or auto_pad.startswith("SAME"):
            length = asked if output_shape else places * window.stride
            window = _auto_padded(call, window, whole - length, auto_pad)
        windows.append(window._replace(places=places))
        lengths.append(length)
    forward = ir.Convolution(tuple(windows), group)
    y = ir.TransposedConvolution(forward, lengths_in(call, lengths))(_fit_for(w, x, w.shape[0]), w)
    return y if bias is None else y + per_channel(bias, y)


@rule("Col2Im", shared=("dilations", "pads", "strides"))
def _columns_to_image(
    call: Call, columns: Node, image_shape: Node, block_shape: Node, **placement: Any
) -> Node:
    lengths, taps = lengths_in(call, image_shape), call.numbers(block_shape)
    windows = windows_on(call, lengths, kernel_shape=taps, **placement)
    (batch, rows, count), places = columns.shape, [window.places for window in windows]
    same_size(count, ir.product(places))
    channels, rank = rows // ir.product(taps), len(taps)
    blocks = ir.reshape(columns, (batch, channels, *taps, *places))
    pairs = [axis for k in range(2, 2 + rank) for axis in (k + rank, k)]
    return unslide(ir.transpose(blocks, [0, 1, *pairs]), windows, (batch, channels, *lengths))


def _centred(x: Node, zero: Node | None) -> Node:
    """Bytes less their zero point, in float64, where any sum of their products is exact."""
    wide = ir.cast(x, FLOAT64)
    if zero is None:
        return wide
    return wide - ir.reshape(ir.cast(zero, FLOAT64), (zero.size, *[1] * (x.rank - 1)))


@rule("ConvInteger", shared=("group", *PLACEMENT))
def _conv_integer(
    call: Call,
    x: Node,
    w: Node,
    x_zero: Node | None = None,
    w_zero: Node | None = None,
    **attributes: Any,
) -> Node:
    return ir.cast(_conv(call, _centred(x, x_zero), _centred(w, w_zero), **attributes), INT32)


@rule("QLinearConv", shared=("group", *PLACEMENT))
def _quantized_conv(call: Call, *inputs: Node, **attributes: Any) -> Node:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = inputs
    sums = _conv(call, _centred(x, x_zero), _centred(w, w_zero), *bias, **attributes)
    scale = ir.reshape(x_scale * w_scale / y_scale, (w_scale.size, *[1] * (x.rank - 2)))
    return saturated(ir.cast(sums, FLOAT32) * scale, ir.reshape(y_zero, ()))
