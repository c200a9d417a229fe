"""Operators that files have in the default domain, though their opset does not.

CNTK writes those that were experimental up to opset 8, and onnxruntime its normalisations.
"""

from collections.abc import Sequence

from graphkit import ir
from graphkit.ir import Node, ShapeError
from graphkit.onnx.reading.call import Call, aligned, axes_of, axis_of, rule
from graphkit.onnx.reading.rules.convolutions import per_channel

#: They are read in any opset.
UNOFFICIAL = frozenset(
    [
        *["Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale"],
        *["ScaledTanh", "SimplifiedLayerNormalization", "LayerNormalization"],
        *["MeanVarianceNormalization", "ThresholdedRelu"],
    ]
)


@rule("Affine")
def _affine(call: Call, x: Node, *, alpha: float = 1.0, beta: float = 0.0) -> Node:
    return x * alpha + beta


@rule("Scale")
def _scale(call: Call, x: Node, *, scale: float = 1.0) -> Node:
    return x * scale


@rule("ScaledTanh")
def _scaled_tanh(call: Call, x: Node, *, alpha: float, beta: float) -> Node:
    return ir.tanh(x * beta) * alpha


@rule("ParametricSoftplus")
def _parametric_softplus(call: Call, x: Node, *, alpha: float, beta: float) -> Node:
    return call.apply("Softplus", x * beta) * alpha


@rule("ThresholdedRelu")
def _thresholded_relu(call: Call, x: Node, *, alpha: float = 1.0) -> Node:
    return ir.select(x > alpha, x, 0)


@rule("ImageScaler")
def _image_scaler(call: Call, x: Node, *, scale: float = 1.0, bias: Sequence[float] = ()) -> Node:
    return x * scale + per_channel(call.constant(bias, x.dtype), x) if bias else x * scale


@rule("Crop")
def _crop(call: Call, x: Node, *, border: Sequence[int], scale: Sequence[int] = ()) -> Node:
    if x.rank != 4 or len(border) != 4 or len(scale) not in (0, 2) or min([*border, *scale]) < 0:
        raise ShapeError("needs a batch of images, four borders, and two lengths or none.")
    left, top, right, bottom = border
    for axis, before, after in ((2, top, bottom), (3, left, right)):
        length = scale[axis - 2] if scale else x.shape[axis] - before - after
        if not (call.allows(length, 0) and call.allows(x.shape[axis], before + length)):
            raise ShapeError(f"reaches outside an axis of length {x.shape[axis]}.")
        x = ir.narrow(x, axis, before, length)
    return x


@rule("DynamicSlice")
def _dynamic_slice(call: Call, *inputs: Node | None) -> Node:
    return call.apply("Slice", *inputs)


@rule("MeanVarianceNormalization")
def _mean_variance_normalization(
    call: Call,
    x: Node,
    *,
    axes: Sequence[int] = (0, 2, 3),
    epsilon: float = 1e-9,
    across_channels: int = 0,
    normalize_variance: int = 1,
) -> Node:
    along = sorted(axes_of(range(x.rank) if across_channels or not axes else axes, x.rank))
    centred = x - ir.reduce_mean(x, along)
    if not normalize_variance:
        return centred
    return centred / (ir.sqrt(ir.reduce_mean(centred * centred, along)) + epsilon)


@rule("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    call: Call, x: Node, scale: Node, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Node]:
    """The result, and the factor that normalised it. It is never computed in under 32 bits."""
    x, scale = aligned(x, ir.cast(scale, x.dtype))
    factor = 1 / ir.sqrt(ir.reduce_mean(x * x, range(axis_of(axis, x.rank), x.rank)) + epsilon)
    return [x * factor * scale, factor]
