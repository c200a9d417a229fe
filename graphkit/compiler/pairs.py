"""Products of 16-bit numbers, where one instruction multiplies two pairs and adds them.

Two neighbours along the depth then take the place of one float32, so the same tiles do twice the
work. The operands of an 8-bit model become int16, which holds them less their zero points.
"""

from typing import NamedTuple

import numpy as np

from graphkit import ir
from graphkit.compiler.access import Native
from graphkit.compiler.target import Target
from graphkit.ir import FLOAT32, INT32, Node, TensorType

_INT16 = np.dtype(np.int16)
#: An int32 holds a sum of this many products of two differences of bytes.
_MAX_DEPTH = 2**15
_VIEWS = (ir.Reshape, ir.AssumeShape, ir.Distinct, ir.Transpose, ir.Broadcast)
#: With a smaller side than this, rearranging the operands costs more than the pairs save.
_MIN_SIDE = 16


class PairProduct(Native):
    """Of (rows, depth) and (panels, depth / 2, width, 2). A panel has `width` of the `columns`."""

    columns: int

    def infer(self, left: Node, right: Node) -> TensorType:
        return TensorType((left.shape[0], self.columns), INT32 if left.dtype == _INT16 else FLOAT32)


class _Scaled(NamedTuple):
    """Small integers, times a scale that broadcasts against them."""

    integers: Node
    scale: Node | None


def in_pairs(product: Node, target: Target) -> Node | None:
    """A matrix product in this form, if its operands are small integers or are bfloat16."""
    sides = product.inputs[1].shape
    if len(sides) != 2 or not all(isinstance(n, int) and n >= _MIN_SIDE for n in sides):
        return None
    if target.pairs_bfloat16 and all(x.op == ir.Rounded("bfloat16") for x in product.inputs):
        left, right = [ir.cast(x.inputs[0], ir.BFLOAT16) for x in product.inputs]
        return _multiplied(left, right, target.panel_width)
    first, second = map(_as_scaled, product.inputs)
    if first is None or second is None or ir.sizes.estimate(sides[0]) > _MAX_DEPTH:
        return None
    scales = [(x.scale, axis) for x, axis in ((first, 1), (second, 0)) if x.scale is not None]
    if any(scale.rank and scale.shape[depth] != 1 for scale, depth in scales):
        return None
    result = ir.cast(
        _multiplied(first.integers, second.integers, target.panel_width), product.dtype
    )
    for scale, _ in scales:
        result = result * scale
    return result


def _multiplied(left: Node, right: Node, width: int) -> Node:
    depth, columns = map(ir.sizes.estimate, right.shape)
    right = ir.pad(ir.pad(right, 0, 0, depth % 2), 1, 0, -columns % width)
    panels = ir.reshape(right, (right.shape[0] // 2, 2, right.shape[1] // width, width))
    return PairProduct(columns)(ir.pad(left, 1, 0, depth % 2), ir.transpose(panels, (2, 0, 3, 1)))


def _as_scaled(node: Node) -> _Scaled | None:
    if (integers := _as_int16(node)) is not None:
        return _Scaled(integers, None)
    if (
        isinstance(node.op, _VIEWS)
        and (inner := _as_scaled(node.inputs[0]))
        and inner.scale is not None
    ):
        if inner.scale.rank and not isinstance(node.op, (ir.Transpose, ir.Distinct)):
            return None
        return _Scaled(
            node.op(inner.integers), node.op(inner.scale) if inner.scale.rank else inner.scale
        )
    if node.op == ir.Elementwise("multiply") and node.inputs[0].shape == node.shape:
        integers, scale = _as_int16(node.inputs[0]), node.inputs[1]
        shape = () if scale.size == 1 else (1,) * (node.rank - scale.rank) + scale.shape
        return None if integers is None else _Scaled(integers, ir.reshape(scale, shape))
    return None


def _as_int16(node: Node) -> Node | None:
    """If it holds bytes, or differences of two bytes of one kind."""
    if (own := _as_bytes(node)) is not None:
        return ir.cast(own, _INT16)
    if node.op == ir.Elementwise("subtract") and _holds_differences(node.dtype):
        first, second = map(_as_bytes, node.inputs)
        if first is not None and second is not None and first.dtype == second.dtype:
            return ir.cast(first, _INT16) - ir.cast(second, _INT16)
    is_widened = isinstance(node.op, ir.Cast) and _holds_differences(node.dtype)
    if (is_widened or isinstance(node.op, _VIEWS)) and (
        inner := _as_int16(node.inputs[0])
    ) is not None:
        return inner if is_widened else node.op(inner)
    return None


def _as_bytes(node: Node) -> Node | None:
    if node.dtype.kind in "iu" and node.dtype.itemsize == 1:
        return node
    is_widened = isinstance(node.op, ir.Cast) and _holds_differences(node.dtype)
    return _as_bytes(node.inputs[0]) if is_widened else None


def _holds_differences(dtype: np.dtype) -> bool:
    return dtype.kind in "if" and dtype.itemsize >= 4
