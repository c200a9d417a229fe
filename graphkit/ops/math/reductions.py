"""Reductions. `reduce_sum` describes their arguments."""

import math
from collections.abc import Callable
from typing import Any

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph.lower import Context, Tensor, per_step
from graphkit.graph.nodes import Takes
from graphkit.graph.operation import operation
from graphkit.ir import Node, ShapeError
from graphkit.ops import composites

__all__ = [
    "argmax",
    "argmin",
    "reduce_l1",
    "reduce_l2",
    "reduce_log_sum_exp",
    "reduce_max",
    "reduce_mean",
    "reduce_min",
    "reduce_prod",
    "reduce_sum",
    "reduce_sum_square",
]

_EVERYTHING = (None, Axis.all_static_axes(), Axis.all_axes())


def reduced_axes(x: Tensor, axis: Any, masks_padding: bool = False) -> tuple[int, ...]:
    """Internal: the axes of the node that a user's `axis` stands for."""
    found: set[int] = set()
    if axis == ():
        raise ShapeError("was given an empty list of axes.\nLeave `axis` out to reduce them all.")
    for item in axis if isinstance(axis, tuple) else [axis]:
        if item in _EVERYTHING:
            found.update(range(x.node.rank) if item == Axis.all_axes() else x.static_axes)
        elif isinstance(item, Axis) and item.is_dynamic_axis():
            if item not in x.axes:
                raise ShapeError(f"cannot work along {item!r}, which the operand does not have.")
            found.add(x.axes.index(item))
        else:
            found.add(x.node_axis(item))
    if x.is_sequence and found & {0, 1} and not (masks_padding and 1 in found):
        raise ShapeError("cannot work along that dynamic axis of a sequence.\nSee C.sequence.")
    return tuple(sorted(found))


def reduced(
    fold: Callable[[Node, tuple[int, ...]], Node],
    neutral: float | None,
    x: Tensor,
    axis: Any,
    keepdims: bool = True,
) -> Tensor:
    """Internal: `fold` along a user's `axis`. Padding counts as `neutral`, if there is one."""
    axes = reduced_axes(x, axis, masks_padding=neutral is not None)
    keeps = keepdims and not any(
        item in _EVERYTHING for item in (axis if isinstance(axis, tuple) else [axis])
    )
    node = fold(
        x.masked(neutral) if neutral is not None and x.is_sequence and 1 in axes else x.node, axes
    )
    shape = [n for k, n in enumerate(node.shape) if k not in axes or (keeps and k in x.static_axes)]
    remaining = [dynamic for k, dynamic in enumerate(x.axes) if k not in axes]
    return Tensor(ir.reshape(node, tuple(shape)), tuple(remaining))


def largest(node: Node, axes: tuple[int, ...]) -> Node:
    """Internal: the fold of `reduce_max`."""
    return ir.reduce("maximum", node, axes)


@operation("ReduceElements/reduce_sum", takes=Takes.WIDE_NUMBERS)
def reduce_sum(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The sum along `axis`, by default over all of a sample. The other reductions work alike.

    `axis` is a static axis, a dynamic axis, a list of those, `Axis.all_static_axes()` or
    `Axis.all_axes()`. Reduced static axes keep length 1 unless `keepdims` is false. Without an
    axis, and for the two "all" axes, the result has shape ().

    >>> x = C.input_variable((2, 3))
    >>> C.reduce_sum(x).shape, C.reduce_sum(x, axis=1).shape  # still one for each sample
    ((), (2, 1))
    >>> C.reduce_sum(x, axis=C.Axis.all_axes()).eval(np.ones((10, 2, 3))).item()
    60.0
    """
    return reduced(ir.reduce_sum, 0, x, axis, keepdims)


@operation("ReduceElements/reduce_mean")
def reduce_mean(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The mean along `axis`, as in `reduce_sum`."""

    def mean(node: Node, axes: tuple[int, ...]) -> Node:
        if not (x.is_sequence and 1 in axes):
            return ir.reduce_mean(node, axes)
        steps = x.sample_count if 0 in axes else per_step(x.steps.lengths, node)
        return ir.reduce_mean(ir.reduce_sum(node, axes[: 1 + (0 in axes)]), axes) / ir.cast(
            steps, node.dtype
        )

    return reduced(mean, 0, x, axis, keepdims)


@operation("ReduceElements/reduce_prod", takes=Takes.WIDE_NUMBERS)
def reduce_prod(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The product along `axis`, as in `reduce_sum`."""
    return reduced(lambda node, axes: ir.reduce("multiply", node, axes), 1, x, axis, keepdims)


@operation("ReduceElements/reduce_max", takes=Takes.NUMBERS)
def reduce_max(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The largest element. Each of several equal ones gets the whole gradient."""
    return reduced(largest, -math.inf, x, axis, keepdims)


@operation("ReduceElements/reduce_min", takes=Takes.NUMBERS)
def reduce_min(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The smallest element. Each of several equal ones gets the whole gradient."""
    return reduced(lambda node, axes: ir.reduce("minimum", node, axes), math.inf, x, axis, keepdims)


@operation("ReduceElements/reduce_log_sum_exp")
def reduce_log_sum_exp(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    return reduced(lambda node, axes: ir.LogSumExp(axes)(node), -math.inf, x, axis, keepdims)


@operation("ReduceL1/reduce_l1", takes=Takes.WIDE_NUMBERS)
def reduce_l1(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The sum of the absolute values."""
    return reduced(ir.reduce_sum, 0, x.holding(ir.absolute(x.node)), axis, keepdims)


@operation("ReduceL2/reduce_l2")
def reduce_l2(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The Euclidean length. Its gradient at the origin is 0."""
    return reduced(lambda node, axes: composites.Norm(axes)(node), 0, x, axis, keepdims)


@operation("ReduceSumSquare/reduce_sum_square", takes=Takes.WIDE_NUMBERS)
def reduce_sum_square(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The sum of the squares."""
    return reduced(ir.reduce_sum, 0, x.holding(x.node * x.node), axis, keepdims)


def _position_of(combine: str, x: Tensor, axis: Any, context: Context) -> Tensor:
    def fold(node: Node, axes: tuple[int, ...]) -> Node:
        kept = [k for k in range(node.rank) if k not in axes]
        length = ir.product(node.shape[k] for k in axes)
        if length == 0:
            raise ShapeError("cannot choose among no elements.")
        rows, along = node, axes[0] if axes else 0
        if len(axes) != 1:  # positions count through the reduced axes in row-major order
            moved = ir.transpose(node, [*kept, *axes])
            rows, along = ir.reshape(moved, (*moved.shape[: len(kept)], length)), len(kept)
        found = composites.first_extreme(combine, rows, along)
        found = context.positions(found, length, ir.reduce(combine, rows, [along]))
        return ir.reshape(found, tuple(1 if k in axes else n for k, n in enumerate(node.shape)))

    return reduced(fold, None, x.holding(composites.counted(x.node)), axis)


@operation("ReduceElements/argmax", takes=Takes.A_MIX)
def argmax(x: Tensor, axis: Any = None, *, context: Context) -> Tensor:
    """The position of the first largest element; without `axis`, in the flat sample.

    It is a float like `x`. If `x` has integers, or its floats would round a position, it is int64.

    >>> C.argmax([[1, 9, 3], [8, 2, 8]], axis=1).eval()
    array([[1.],
           [0.]], dtype=float32)
    """
    return _position_of("maximum", x, axis, context)


@operation("ReduceElements/argmin", takes=Takes.A_MIX)
def argmin(x: Tensor, axis: Any = None, *, context: Context) -> Tensor:
    """The position of the first smallest element, counted as `argmax` does."""
    return _position_of("minimum", x, axis, context)
