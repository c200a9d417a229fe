"""Internal: convolution and pooling as ONNX operators."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.ir import Node, Size, Window
from graphkit.onnx.metadata import MENDING
from graphkit.onnx.writing.builder import Builder
from graphkit.onnx.writing.operators import TO_ONNX_OPS, keep, write

# onnxruntime has these operators only in float32. In float64 they are written out.


@keep(ir.Convolution, ir.TransposedConvolution)
def _is_single_precision(node: Node) -> bool:
    return node.dtype == ir.FLOAT32


@keep(ir.MaxPool, ir.AveragePool)
def _is_plain_pooling(node: Node) -> bool:
    windows = node.op.windows
    return (
        node.dtype == ir.FLOAT32
        and node.rank == len(windows) + 2 <= 5
        and all(window.gap == 1 for window in windows)  # as AveragePool needs before opset 19
        and all(
            _fits_attributes(window, length) and max(window.before, window.after) < window.taps
            for window, length in zip(windows, node.inputs[0].shape[2:], strict=True)
        )
    )


@TO_ONNX_OPS.on(ir.Windows)
def _windows_are_a_gather(node: Node) -> Node:
    op = node.op
    starts = ir.expand_dims(ir.Iota(op.count, ir.INT64)(), 1) * op.stride
    return ir.Gather(op.axis, 0)(*node.inputs, starts + ir.Iota(op.taps, ir.INT64)() * op.gap)


@TO_ONNX_OPS.on(ir.TensorProduct)
def _tensor_product_is_a_matmul(node: Node) -> Node:
    left, right = node.inputs
    return ir.matmul(ir.reshape(left, (*node.shape[:2], right.shape[1])), right)


def _reach(window: Window) -> Size:
    return ir.Windows(0, *window[:4]).reach


def _fits_attributes(window: Window, length: Size) -> bool:
    """Whether the padding is fixed, and ONNX would find as many places as there are."""
    before, after = window.before, window.after
    if not (isinstance(before, int) and isinstance(after, int) and min(before, after) >= 0):
        return False
    if (
        window.places
        == (before + length + after - _reach(window._replace(places=1))) // window.stride + 1
    ):
        return True
    spare = before + length + after - _reach(window)
    names, period = ir.sizes.symbols_of(spare), _period(spare)
    samples = [
        dict.fromkeys(names, 1000) | {name: 1000 + k} for name in names for k in range(period)
    ]
    return all(0 <= ir.sizes.evaluate(spare, sizes) < window.stride for sizes in samples or [{}])


def _period(size: Size) -> int:
    """After this many steps of a symbol, the remainders of all of a size's divisions repeat."""
    factors = [] if isinstance(size, int) else [x for term in size.terms for x in term]
    quotients = [x for x in factors if isinstance(x, ir.sizes.Quotient)]
    return math.lcm(*[_period(n) * (d if isinstance(d, int) else 1) for n, d in quotients])


def _attributes(windows: Sequence[Window], pads: Sequence[Size]) -> dict[str, Any]:
    return {
        "kernel_shape": [window.taps for window in windows],
        "strides": [window.stride for window in windows],
        "dilations": [x.gap for x in windows] if any(x.gap > 1 for x in windows) else None,
        "pads": pads,
    }


def _own_pads(windows: Sequence[Window]) -> list[Size]:
    return [window.before for window in windows] + [window.after for window in windows]


def _exact_pads(windows: Sequence[Window], lengths: ir.Shape) -> list[Size]:
    """The widths, which may be negative, that leave each axis just as long as its windows reach."""
    pairs = zip(windows, lengths, strict=True)
    return [x.before for x in windows] + [_reach(x) - x.before - length for x, length in pairs]


def _padded(graph: Builder, x: Node | str, pads: Sequence[Size]) -> str:
    before, after = pads[: len(pads) // 2], pads[len(pads) // 2 :]
    return graph.op("Pad", x, graph.sizes([0, 0, *before, 0, 0, *after]))


@write.register
def _convolution(op: ir.Convolution, graph: Builder, node: Node) -> str:
    images, filters = node.inputs
    source, pads = graph.values[images], _own_pads(op.windows)
    if not all(map(_fits_attributes, op.windows, images.shape[2:])):
        source = _padded(graph, images, _exact_pads(op.windows, images.shape[2:]))
        pads = [0] * len(pads)
    return graph.op("Conv", source, filters, group=op.groups, **_attributes(op.windows, pads))


@write.register
def _transposed(op: ir.TransposedConvolution, graph: Builder, node: Node) -> str:
    windows, groups = op.forward.windows, op.forward.groups
    pads = _exact_pads(windows, op.lengths)
    is_fixed = all(isinstance(width, int) and width >= 0 for width in pads)
    attributes = _attributes(windows, pads if is_fixed else [0] * len(pads))
    full = graph.op("ConvTranspose", *node.inputs, group=groups, **attributes)
    return full if is_fixed else _padded(graph, full, [-width for width in pads])


@write.register
def _average_pool(op: ir.AveragePool, graph: Builder, node: Node) -> str:
    attributes = _attributes(op.windows, _own_pads(op.windows))
    attributes["count_include_pad"] = int(op.counts_padding)
    return graph.op("AveragePool", *node.inputs, **attributes)


@write.register
def _max_pool(op: ir.MaxPool, graph: Builder, node: Node) -> str:
    """onnxruntime's maximum skips a NaN and is never -inf. In such a window, the mean is right."""
    attributes = _attributes(op.windows, _own_pads(op.windows))
    largest, mean = [graph.op(x, *node.inputs, **attributes) for x in ("MaxPool", "AveragePool")]
    lowest = graph.constant(np.finfo(node.dtype).min, node.dtype)
    is_right = graph.op("And", graph.op("Equal", mean, mean), graph.op("Greater", largest, lowest))
    return graph.op("Where", is_right, largest, mean, doc_string=MENDING)
