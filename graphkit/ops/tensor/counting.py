"""Evenly spaced numbers, and running sums."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph.data import rounded_whole_number
from graphkit.graph.function import Function
from graphkit.graph.lower import Tensor
from graphkit.graph.nodes import Constant, Takes, default_dtype, require_known
from graphkit.graph.operation import operation
from graphkit.ir import FLOAT64, INT64, ShapeError
from graphkit.ops.tensor.structure import alias

__all__ = ["arange", "cumsum", "linspace"]


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: Any = None, name: str = ""
) -> Function:
    """The vector `start`, `start + step`, ... that ends before `stop`. `arange(n)` starts at 0."""
    start, stop = (0, start) if stop is None else (start, stop)
    _require_numbers("arange", start, stop, step)
    if step == 0:
        raise ValueError("arange cannot take steps of 0.")
    are_whole = all(isinstance(x, Integral) for x in (start, stop, step))
    if stop < 0 < step and start >= stop:  # as from `x.shape[0] + 1`, where that length is free
        raise ValueError(f"arange cannot count from {start} up to {stop}. Is a length not known?")
    numbers = np.arange(start, stop, step, dtype=INT64 if are_whole else FLOAT64)
    if rounded := are_whole and rounded_whole_number(numbers, dtype := default_dtype(dtype)):
        raise ValueError(
            f"arange reaches {rounded}, which {dtype} would round; use dtype=np.int64."
        )
    return alias(Constant(numbers, dtype=dtype), name)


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
    for number in numbers:
        require_known(number)
    if not all(isinstance(x, Real) and math.isfinite(x) for x in numbers):
        raise ValueError(f"{function} needs plain, finite numbers, but got {numbers}.")


@operation("CumSum/cumsum", takes=Takes.WIDE_NUMBERS)
def cumsum(x: Tensor, axis: Any = -1, exclusive: bool = False, reverse: bool = False) -> Tensor:
    """Running sums along a static axis, the sequence axis or the batch axis.

    An `exclusive` sum leaves out its own element. With `reverse`, sums run from the end.
    """
    options = bool(exclusive), bool(reverse)
    if not (isinstance(axis, Axis) and axis.is_dynamic_axis()):
        return x.holding(ir.RunningSum(x.node_axis(axis), *options)(x.node))
    if x.axes[-1:] != (axis,):
        raise ShapeError(
            f"cannot work along {axis!r}.\nGive a static axis or the last dynamic one."
        )
    totals = x.holding(ir.RunningSum(len(x.axes) - 1, *options)(x.masked(0)))
    return totals.repadded() if x.is_sequence else totals
