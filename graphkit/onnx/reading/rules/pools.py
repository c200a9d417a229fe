"""Pooling, and its partial inverse."""

from typing import Any

from graphkit import ir
from graphkit.ir import FLOAT32, INT64, Node, Window
from graphkit.onnx.reading.call import Call, Unsupported, rule
from graphkit.onnx.reading.rules.convolutions import PLACEMENT, declared_windows, windows_on
from graphkit.onnx.reading.rules.indexing import with_shape
from graphkit.onnx.reading.rules.normalization import p_norm
from graphkit.onnx.reading.rules.scattering import scatter_rows
from graphkit.onnx.reading.rules.shapes import lengths_in

_POOLING = ("ceil_mode", *PLACEMENT)


def _tap_axes(x: Node) -> tuple[int, ...]:
    return tuple(range(3, 2 * x.rank - 2, 2))


def _per_window(reduced: Node) -> Node:
    return ir.reshape(reduced, (*reduced.shape[:2], *reduced.shape[2::2]))


@rule("MaxPool", shared=_POOLING)
def _max_pool(call: Call, x: Node, *, storage_order: int = 0, **placement: Any) -> list[Node]:
    windows = windows_on(call, x.shape[2:], **placement)
    floats = x if ir.is_float(x.dtype) else ir.cast(x, FLOAT32)
    largest = ir.MaxPool(windows)(floats)
    if call.output_count == 1:
        return [ir.cast(largest, x.dtype)]
    lengths, area = x.shape[2:], ir.product(x.shape[2:])
    found = _first_largest(floats, windows)
    if storage_order:
        numbers = ir.reshape(ir.Iota(area, INT64)(), lengths[::-1])
        by_columns = ir.reshape(ir.transpose(numbers, range(len(lengths))[::-1]), (area,))
        found = ir.Gather(0, 0)(by_columns, call.positions(found, area))
    planes = ir.reshape(
        ir.Iota(ir.product(x.shape[:2]), INT64)(), x.shape[:2] + (1,) * len(lengths)
    )
    return [ir.cast(largest, x.dtype), planes * ir.size_value(area, INT64) + found]


def _first_largest(x: Node, windows: tuple[Window, ...]) -> Node:
    """Where in its flattened plane each window has its maximum."""
    numbers = ir.reshape(ir.Iota(ir.product(x.shape[2:]), INT64)(), x.shape[2:])
    taps, places = ir.slide(x, windows), ir.slide(numbers + 1, windows) - 1  # -1 on the padding
    spaced = (*x.shape[:2], *[n for window in windows for n in (window.places, 1)])
    is_hit = ir.equal(taps, ir.reshape(ir.MaxPool(windows)(x), spaced)) | ir.is_nan(taps)
    hits = ir.select(is_hit & (places >= 0), places, 2**62)
    return _per_window(ir.reduce("minimum", hits, _tap_axes(x)))


@rule("AveragePool", shared=PLACEMENT)
def _average_pool(
    call: Call, x: Node, *, count_include_pad: int = 0, ceil_mode: int = 0, **placement: Any
) -> Node:
    windows = windows_on(call, x.shape[2:], ceil_mode, **placement)
    if not (count_include_pad and ceil_mode) or placement.get("auto_pad", "").startswith("SAME"):
        return ir.AveragePool(windows, bool(count_include_pad))(x)
    if any(window.gap > 1 for window in windows):  # ONNX's tests and onnxruntime count differently
        raise Unsupported("has dilations together with ceil_mode and count_include_pad")
    # The declared padding counts, but not what rounding up has added to it.
    overhanging = []
    for k, declared in enumerate(declared_windows(len(windows), **placement)):
        x = ir.pad(x, 2 + k, declared.before, declared.after)
        overhanging.append(windows[k]._replace(before=0, after=windows[k].after - declared.after))
    return ir.AveragePool(tuple(overhanging), False)(x)


@rule("LpPool", shared=_POOLING)
def _lp_pool(call: Call, x: Node, *, p: int = 2, **placement: Any) -> Node:
    taps = ir.slide(x, windows_on(call, x.shape[2:], **placement))
    return _per_window(p_norm(taps, _tap_axes(x), p))


@rule("GlobalAveragePool")
def _global_average_pool(call: Call, x: Node) -> Node:
    return ir.reduce_mean(x, range(2, x.rank))


@rule("GlobalMaxPool")
def _global_max_pool(call: Call, x: Node) -> Node:
    return ir.reduce("maximum", x, range(2, x.rank))


@rule("GlobalLpPool")
def _global_lp_pool(call: Call, x: Node, *, p: int = 2) -> Node:
    return p_norm(x, tuple(range(2, x.rank)), p)


@rule("MaxUnpool", shared=("kernel_shape", "pads", "strides"))
def _max_unpool(
    call: Call, x: Node, indices: Node, output_shape: Node | None = None, **placement: Any
) -> Node:
    pairs = zip(declared_windows(x.rank - 2, **placement), x.shape[2:], strict=True)
    lengths = [(places - 1) * w.stride + w.taps - w.before - w.after for w, places in pairs]
    shape = lengths_in(call, [*x.shape[:2], *lengths] if output_shape is None else output_shape)
    targets = call.positions(ir.reshape(with_shape(indices, x.shape), (x.size,)), ir.product(shape))
    zeros, rows = ir.full((ir.product(shape), 1), 0, x.dtype), ir.reshape(x, (x.size, 1))
    return ir.reshape(scatter_rows(zeros, targets, rows, "none"), shape)
