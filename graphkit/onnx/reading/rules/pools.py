"""Pooling, and its partial inverse."""

from __future__ import annotations

from typing import Any

from graphkit import ir
from graphkit.ir import FLOAT32, INT64, Node, Window
from graphkit.onnx.reading.call import Call, rule
from graphkit.onnx.reading.rules.convolutions import (
    PLACEMENT,
    declared_windows,
    placed,
    span,
    windows_on,
)
from graphkit.onnx.reading.rules.families import family_rule
from graphkit.onnx.reading.rules.indexing import with_shape
from graphkit.onnx.reading.rules.normalization import p_norm
from graphkit.onnx.reading.rules.scattering import _scatter_rows
from graphkit.onnx.reading.rules.shapes import lengths_in

_POOLING = ("ceil_mode", *PLACEMENT)


def _windows(call: Call, x: Node, ceil_mode: int = 0, **placement: Any) -> tuple[Window, ...]:
    windows = windows_on(call, x.shape[2:], **placement)
    if not ceil_mode or placement.get("auto_pad", "").startswith("SAME"):
        return windows
    # Rounding up is more padding, though never so much that a window would start on it.
    return tuple(
        placed(w._replace(after=min(w.after + w.stride, span(w)) - 1), length)
        for w, length in zip(windows, x.shape[2:], strict=True)
    )


def _tap_axes(x: Node) -> tuple[int, ...]:
    return tuple(range(3, 2 * x.rank - 2, 2))


def _per_window(reduced: Node) -> Node:
    return ir.reshape(reduced, (*reduced.shape[:2], *reduced.shape[2::2]))


@family_rule("MaxPool", _POOLING)
def _max_pool(call: Call, x: Node, *, storage_order: int = 0, **placement: Any) -> list[Node]:
    windows, floats = _windows(call, x, **placement), x
    if x.dtype.kind != "f":
        floats = ir.cast(x, FLOAT32)
    largest = ir.MaxPool(windows)(floats)
    if call.output_count == 1:
        return [ir.cast(largest, x.dtype)]
    lengths, area = x.shape[2:], ir.product(x.shape[2:])
    numbers = ir.Iota(area, INT64)()
    taps = ir.slide(floats, windows)
    tapped = ir.slide(ir.reshape(numbers, lengths) + 1, windows) - 1  # -1 on the padding
    spaced = (*x.shape[:2], *[n for window in windows for n in (window.places, 1)])
    is_hit = (ir.equal(taps, ir.reshape(largest, spaced)) | ir.is_nan(taps)) & (tapped >= 0)
    first = _per_window(ir.reduce("minimum", ir.select(is_hit, tapped, 2**62), _tap_axes(x)))
    if storage_order:
        by_columns = ir.transpose(ir.reshape(numbers, lengths[::-1]), range(len(lengths))[::-1])
        first = ir.Gather(0, 0)(ir.reshape(by_columns, (area,)), call.positions(first, area))
    plane = ir.reshape(ir.Iota(ir.product(x.shape[:2]), INT64)(), x.shape[:2] + (1,) * len(lengths))
    return [ir.cast(largest, x.dtype), plane * ir.size_value(area, INT64) + first]


@family_rule("AveragePool", _POOLING)
def _average_pool(
    call: Call, x: Node, *, count_include_pad: int = 0, ceil_mode: int = 0, **placement: Any
) -> Node:
    windows, stated = _windows(call, x, ceil_mode, **placement), _windows(call, x, **placement)
    if not count_include_pad or windows == stated:
        return ir.AveragePool(windows, bool(count_include_pad))(x)
    # The stated padding counts, but not what rounding up has added to it.
    for axis, window in enumerate(stated, 2):
        x = ir.pad(x, axis, window.before, window.after)
    pairs = zip(windows, stated, strict=True)
    return ir.AveragePool(
        tuple(a._replace(before=0, after=a.after - b.after) for a, b in pairs), False
    )(x)


@family_rule("LpPool", _POOLING)
def _lp_pool(call: Call, x: Node, *, p: int = 2, **placement: Any) -> Node:
    return _per_window(p_norm(ir.slide(x, _windows(call, x, **placement)), _tap_axes(x), p))


@rule("GlobalAveragePool")
def _global_average_pool(call: Call, x: Node) -> Node:
    return ir.reduce_mean(x, range(2, x.rank))


@rule("GlobalMaxPool")
def _global_max_pool(call: Call, x: Node) -> Node:
    return ir.reduce("maximum", x, range(2, x.rank))


@rule("GlobalLpPool")
def _global_lp_pool(call: Call, x: Node, *, p: int = 2) -> Node:
    return p_norm(x, tuple(range(2, x.rank)), p)


@family_rule("MaxUnpool", ("kernel_shape", "pads", "strides"))
def _max_unpool(
    call: Call, x: Node, indices: Node, output_shape: Node | None = None, **placement: Any
) -> Node:
    pairs = zip(declared_windows(x.rank - 2, **placement), x.shape[2:], strict=True)
    lengths = [(places - 1) * w.stride + w.taps - w.before - w.after for w, places in pairs]
    shape = lengths_in(call, [*x.shape[:2], *lengths] if output_shape is None else output_shape)
    targets = call.positions(ir.reshape(with_shape(indices, x.shape), (x.size,)), ir.product(shape))
    zeros, rows = ir.full((ir.product(shape), 1), 0, x.dtype), ir.reshape(x, (x.size, 1))
    return ir.reshape(_scatter_rows(zeros, targets, rows, "none"), shape)
