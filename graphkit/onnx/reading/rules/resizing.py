"""Resize and Upsample: an interpolation along one axis after another."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.ir import FLOAT32, INT64, Node, ShapeError, Size
from graphkit.onnx.reading.call import Call, Unsupported, axes_of, rule
from graphkit.onnx.reading.rules.shapes import lengths_in
from graphkit.ops.nn.interpolation import (
    RADII,
    Kernel,
    Stretch,
    along_axis,
    interpolated,
    is_inside,
    nearest_inside,
)

_ROUNDINGS: dict[str, Callable[[Node], Node]] = {
    "floor": ir.floor,
    "ceil": lambda x: -ir.floor(-x),
    "round_prefer_floor": lambda x: -ir.floor(0.5 - x),
    "round_prefer_ceil": lambda x: ir.floor(x + 0.5),
}


def _scaled(call: Call, length: Size, scale: float) -> Size:
    """The product in float32, rounded down: 10 times 0.7 is 7."""
    if not 0 < scale < math.inf:
        raise ShapeError(f"needs positive scales, not {scale}.")
    if isinstance(length, int):
        return int(np.float32(length) * np.float32(scale))
    numerator, denominator = scale.as_integer_ratio()
    if denominator <= 256:
        return length * numerator // denominator
    # No polynomial says how that product is rounded, so it is measured when the length is known.
    product = ir.cast(ir.size_value(length, FLOAT32) * scale, INT64)
    call.scope.lowering.require(product > 0, "an ONNX Resize would leave nothing of an axis.")
    return call.scope.lowering.longest(product)


def _stretches(
    call: Call, lengths: list[Any], scales: Any, sizes: Node | None, policy: str
) -> list[Stretch]:
    if sizes is None:
        pairs = zip(lengths, call.numbers(scales), strict=True)
        return [Stretch(old, _scaled(call, old, scale), scale) for old, scale in pairs]
    if policy == "stretch":
        return [Stretch(*pair, None) for pair in zip(lengths, lengths_in(call, sizes), strict=True)]
    ratios = [
        new / old for old, new in zip(call.numbers(lengths), call.numbers(sizes), strict=True)
    ]
    scale = {"not_larger": min, "not_smaller": max}[policy](ratios)
    return [Stretch(old, math.floor(scale * old + 0.5), scale) for old in lengths]


@rule("Resize", "Upsample")
def _resize(
    call: Call,
    x: Node,
    *given: Node | None,
    mode: str = "nearest",
    scales: Sequence[float] | Node | None = None,
    axes: Sequence[int] = (),
    antialias: int = 0,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "round_prefer_floor",
) -> Node:
    transformation, lengths = coordinate_transformation_mode, x.shape
    operands = [None if node is None or node.size == 0 else node for node in given]
    if is_old := call.opset < 11 or call.operator == "Upsample":
        transformation, operands = "asymmetric", [None, *operands]
    roi, fed_scales, sizes = [*operands, None, None, None][:3]
    scales = scales if fed_scales is None else fed_scales
    if (scales is None) == (sizes is None):
        raise ShapeError("needs either scales or sizes.")
    if mode != "nearest" and (mode not in RADII or transformation == "tf_half_pixel_for_nn"):
        raise Unsupported(f"has the mode {mode!r} with {transformation} coordinates")
    if (crops := transformation == "tf_crop_and_resize") and (sizes is None or roi is None):
        raise Unsupported("crops without both a roi and sizes")

    along = axes_of(axes or range(x.rank), x.rank)
    policy, masks = keep_aspect_ratio_policy, []
    stretches = _stretches(call, [lengths[axis] for axis in along], scales, sizes, policy)
    boxes = _boxes(roi if crops else None, len(along))
    for axis, stretch, box in zip(along, stretches, boxes, strict=True):
        old, new, scale = stretch
        if old == new and scale in (None, 1) and not crops:
            continue
        if mode != "nearest" and not ir.is_float(x.dtype):
            raise Unsupported("interpolates between integers")
        sources = stretch.sources(transformation, FLOAT32 if mode == "nearest" else x.dtype, box)
        if sources is None:
            raise Unsupported(f"has the coordinate_transformation_mode {transformation!r}")
        if mode == "nearest":
            rounding = ("floor" if (scale or 1) >= 1 else "ceil") if is_old else nearest_mode
            x = ir.Gather(axis, 0)(
                x, nearest_inside(call.positions, _ROUNDINGS[rounding](sources), old)
            )
        else:
            blur = _blur(call, stretch) if antialias else 1
            kernel = Kernel(mode, blur, cubic_coeff_a, bool(exclude_outside))
            x = interpolated(x, axis, sources, kernel, call.positions)
        if crops:
            masks.append(along_axis(is_inside(sources, old), x, axis))
    for mask in masks:
        x = ir.select(mask, x, extrapolation_value)
    return x


def _boxes(roi: Node | None, count: int) -> list[list[Node]]:
    """Where the region starts and ends on each axis."""
    if roi is None:
        return [[]] * count
    edges = ir.reshape(roi, (2 * count,))
    return [[ir.narrow(edges, 0, at, 1) for at in (k, count + k)] for k in range(count)]


def _blur(call: Call, stretch: Stretch) -> float:
    """How many old elements a new one stands for."""
    if stretch.scale is not None:
        return max(1, 1 / stretch.scale)
    old, new = call.numbers(stretch[:2])
    return max(1, old / new)
