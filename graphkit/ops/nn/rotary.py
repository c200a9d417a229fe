"""Rotary position embedding."""

import math
import operator
from typing import Any

from graphkit import ir
from graphkit.graph.function import Function
from graphkit.graph.lower import AsItIs, Tensor, align
from graphkit.graph.operation import operation
from graphkit.ir import FLOAT64, ShapeError
from graphkit.ops.math.angles import cos_and_sin

__all__ = ["rotary_embedding"]


def _own_positions(x: Tensor) -> Tensor:
    if x.rank > 1:
        return Tensor(ir.Iota(x.shape[-2], ir.INT64)())
    if not x.is_sequence:
        raise ShapeError("needs a row for each position, a sequence of vectors, or `positions`.")
    return x.holding(ir.minimum(x.positions, x.steps.column - 1))  # padding repeats the last step


@operation("RotaryEmbedding/rotary_embedding")
def _rotary_embedding(
    x: Tensor, *given: AsItIs, num_heads: int, base: float, interleaved: bool, rotary_dim: Any
) -> Tensor:
    total = x.shape[-1] if x.rank else None
    if not isinstance(total, int) or operator.index(num_heads) < 1 or total % num_heads:
        raise ShapeError(f"needs a last axis of a fixed length that {num_heads} heads divide.")
    width = total // num_heads
    turned = width if rotary_dim is None else operator.index(rotary_dim)
    if turned % 2 or not 0 < turned <= width:
        raise ShapeError(
            f"cannot turn {turned} of a head's {width} elements in pairs.\n"
            "Give an even rotary_dim, up to the width of a head."
        )
    if not 0 < base < math.inf:
        raise ShapeError(f"needs a positive base, not {base}.")
    positions = given[0] if given else _own_positions(x)
    (heads, places), axes = align(
        x.reshaped((*x.shape[:-1], num_heads, width)), positions.reshaped((*positions.shape, 1, 1))
    )
    heads = ir.broadcast(heads, ir.broadcast_shapes(heads.shape, places.shape))
    if heads.shape[len(axes) : -2] != x.shape[:-1] and (
        positions.rank >= x.rank
        or any(n == 1 != m for n, m in zip(x.shape[-2::-1], positions.shape[::-1], strict=False))
    ):
        raise ShapeError(f"needs positions that broadcast to {x.shape[:-1]}: one for each row.")

    # In float64, or the angles of late positions would lose their last digits.
    rates = ir.exp(ir.Iota(turned // 2, FLOAT64)() * (-2 * math.log(base) / turned))
    cos, sin = cos_and_sin(ir.cast(places, FLOAT64) * (rates / (2 * math.pi)), heads.dtype)
    last, half = heads.rank - 1, turned // 2
    gap, step = (1, 2) if interleaved else (half, 1)
    a, b = [ir.narrow(heads, last, start, half, step) for start in (0, gap)]
    pairs = [a * cos - b * sin, a * sin + b * cos]
    if interleaved:
        woven = ir.concatenate([ir.expand_dims(part, last + 1) for part in pairs], last + 1)
        pairs = [ir.reshape(woven, (*heads.shape[:-1], turned))]
    result = ir.concatenate([*pairs, ir.narrow(heads, last, turned, width - turned)], last)
    return Tensor(ir.reshape(result, (*heads.shape[:-2], total)), axes)


def rotary_embedding(
    x: Any,
    positions: Any = None,
    num_heads: int = 1,
    base: float = 10000.0,
    interleaved: bool = False,
    rotary_dim: int | None = None,
    name: str = "",
) -> Function:
    """Queries or keys with pairs of their elements turned by angles that grow with the position.

    `x` is a matrix with a row for each position, a stack of those, or a sequence of vectors.
    `positions` count from 0 unless given, with one for each row or step.

    In each of `num_heads` parts of the width, the first `rotary_dim` elements turn, by default all.
    Pair k turns by `position * base ** (-2 * k / rotary_dim)`. It is element k of both halves, or
    if `interleaved`, the elements 2k and 2k + 1.

    >>> C.rotary_embedding([[1, 0], [1, 0]]).eval().round(2)
    array([[1.  , 0.  ],
           [0.54, 0.84]], dtype=float32)
    """
    operands = [x] if positions is None else [x, positions]
    options = {"base": base, "interleaved": interleaved, "rotary_dim": rotary_dim}
    return _rotary_embedding(*operands, num_heads=num_heads, **options, name=name)
