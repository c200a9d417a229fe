"""Internal: `DFT`, `Resize` and `ScatterElements`, for the composites that they can stand for."""

from graphkit import ir
from graphkit.ir import FLOAT32, INT64, Node
from graphkit.onnx.writing.builder import Builder, element_type
from graphkit.onnx.writing.loops import write_graph
from graphkit.onnx.writing.operators import keep, write
from graphkit.ops.math.fourier import Fourier
from graphkit.ops.nn.resizing import Resize
from graphkit.ops.tensor.scattering import ScatterMax

keep(Fourier, ScatterMax)(lambda node: node.size != 0)


@write.register
def _fourier(op: Fourier, graph: Builder, node: Node) -> str:
    *stack, length, _ = node.shape
    flat = graph.sizes([ir.product(stack), length, 2])
    signals = graph.op("Reshape", *node.inputs, flat, allowzero=1)
    # In float32, onnxruntime keeps only three digits at a long length that is no power of 2.
    is_widened = node.dtype == FLOAT32 and not (isinstance(length, int) and length.bit_count() == 1)
    if is_widened:
        signals = graph.op("Cast", signals, to=element_type(ir.FLOAT64))
    if graph.opset < 20:
        spectra = graph.op("DFT", signals, axis=1)
    else:
        spectra = graph.op("DFT", signals, "", graph.constant(1))
    if is_widened:
        spectra = graph.op("Cast", spectra, to=element_type(FLOAT32))
    return graph.op("Reshape", spectra, graph.sizes(node.shape), allowzero=1)


@keep(Resize)
def _is_plain_resize(node: Node) -> bool:
    """Of images, at ratios that leave a runtime no choice of pixel."""
    op, (x,) = node.op, node.inputs
    if (node.rank, len(op.lengths), node.dtype) != (4, 2, FLOAT32) or op.antialias:
        return False
    ratios = list(zip(x.shape[2:], op.lengths, op.scales, strict=True))
    if op.mode.startswith("nearest"):
        return all(_is_multiple(*(scale or (new, old))) for old, new, scale in ratios)
    return all(scale is None or old * scale[0] == new * scale[1] for old, new, scale in ratios)


def _is_multiple(new: ir.Size, old: ir.Size) -> bool:
    return isinstance(new, int) and isinstance(old, int) and new % old == 0


@write.register
def _resize(op: Resize, graph: Builder, node: Node) -> str:
    options = {"mode": op.mode, "coordinate_transformation_mode": "half_pixel"}
    if op.mode.startswith("nearest"):  # for a whole factor, both modes repeat each pixel
        options["mode"] = "nearest"
    elif op.aligns_corners:
        options["coordinate_transformation_mode"] = "align_corners"
    return graph.op("Resize", *node.inputs, "", "", graph.sizes(node.shape), **options)


@write.register
def _scatter_max(op: ScatterMax, graph: Builder, node: Node) -> str:
    if graph.opset < 18:
        return write_graph(graph, [op.expand(*node.inputs)])[0]
    (table, positions, updates), axis = node.inputs, op.gather.axis
    ones = (*positions.shape[:-1], *[1] * (node.rank - op.gather.shared))
    lined_up = graph.sizes(ir.with_axis(ones, axis, positions.shape[-1]))
    indices = graph.op("Cast", positions, to=element_type(INT64))
    indices = graph.op("Reshape", indices, lined_up, allowzero=1)
    indices = graph.op("Expand", indices, graph.sizes(updates.shape))
    result = graph.op("ScatterElements", table, indices, updates, axis=axis, reduction="max")
    if not ir.is_float(node.dtype):
        return result
    # A runtime's maximum may skip a NaN. A sum of magnitudes is NaN exactly if there is one.
    first, rest = graph.op("Abs", table), graph.op("Abs", updates)
    total = graph.op("ScatterElements", first, indices, rest, axis=axis, reduction="add")
    return graph.op("Where", graph.op("Equal", total, total), result, total)
