"""Evenly spaced numbers, and running sums."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph.function import Function
from graphkit.graph.operation import operation
from graphkit.graph.tensor import Tensor
from graphkit.graph.variables import Constant
from graphkit.ir import FLOAT64, Node, ShapeError
from graphkit.ops.structure import alias

__all__ = ["arange", "cumsum", "linspace"]


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: Any = None, name: str = ""
) -> Function:
    """The vector `start`, `start + step`, ... that ends before `stop`. `arange(n)` starts at 0."""
    start, stop = (0, start) if stop is None else (start, stop)
    _require_numbers("arange", start, stop, step)
    if step == 0:
        raise ValueError("arange cannot take steps of 0.")
    return alias(Constant(np.arange(start, stop, step, dtype=FLOAT64), dtype=dtype), name)


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    name: str = "",
) -> Function:
    """`num` evenly spaced numbers from `start` to `stop`, which is the last if `endpoint`."""
    _require_numbers("linspace", start, stop, num)
    return alias(Constant(np.linspace(start, stop, num, endpoint), dtype=dtype), name)


def _require_numbers(function: str, *numbers: float) -> None:
    if not all(isinstance(x, Real) and math.isfinite(x) for x in numbers):
        raise ValueError(f"{function} needs plain, finite numbers, but got {numbers}.")


@operation("CumSum")
def cumsum(x: Tensor, axis: Any = -1, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running sums along a static axis, the sequence axis or the batch axis.

    An `exclusive` sum leaves out its own element. With `reverse`, sums run from the end.
    """
    if not (isinstance(axis, Axis) and axis.is_dynamic_axis()):
        return x.holding(_running_sum(x.node, x.node_axis(axis), exclusive, reverse))
    if x.axes[-1:] != (axis,):
        raise ShapeError(
            f"cannot work along {axis!r}.\nGive a static axis or the last dynamic one."
        )
    totals = x.holding(_running_sum(x.masked(0), len(x.axes) - 1, exclusive, reverse))
    return totals.repadded() if x.is_sequence else totals


def _running_sum(x: Node, axis: int, exclusive: bool, reverse: bool) -> Node:
    if x.size == 0:
        return x
    terms = ir.move_axis(x, axis, 0)
    loop = ir.Loop(terms.shape[0], bool(reverse))
    before = loop.state(ir.full(terms.shape[1:], 0, FLOAT64))  # or a long sum loses its small terms
    after = before + ir.cast(loop.slice(terms), FLOAT64)
    loop.update(before, after)
    (totals,), _ = loop.finish([ir.cast(before if exclusive else after, x.dtype)])
    return ir.move_axis(totals, 0, axis)
