"""Reductions.

`axis` is a static axis, the batch axis, a list of those, `Axis.all_static_axes()` or
`Axis.all_axes()`. Reduced static axes keep length 1 unless `keepdims` is false. Without an axis,
and for the two "all" axes, the result has shape ().
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graphkit import ir
from graphkit.axis import Axis
from graphkit.graph.operation import operation
from graphkit.graph.tensor import Tensor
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


def reduced_axes(x: Tensor, axis: Any) -> tuple[int, ...]:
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
    return tuple(sorted(found))


def _reduce(
    fold: Callable[[Node, tuple[int, ...]], Node], x: Tensor, axis: Any, keepdims: bool
) -> Tensor:
    axes = reduced_axes(x, axis)
    keeps = keepdims and not any(
        item in _EVERYTHING for item in (axis if isinstance(axis, tuple) else [axis])
    )
    node = fold(x.node, axes)
    shape = [n for k, n in enumerate(node.shape) if k not in axes or (keeps and k in x.static_axes)]
    remaining = [dynamic for k, dynamic in enumerate(x.axes) if k not in axes]
    return Tensor(ir.reshape(node, tuple(shape)), tuple(remaining))


@operation("ReduceElements")
def reduce_sum(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The sum."""
    return _reduce(ir.reduce_sum, x, axis, keepdims)


@operation("ReduceElements")
def reduce_mean(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The mean."""
    return _reduce(ir.reduce_mean, x, axis, keepdims)


@operation("ReduceElements")
def reduce_prod(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The product."""
    return _reduce(lambda node, axes: ir.reduce("multiply", node, axes), x, axis, keepdims)


@operation("ReduceElements")
def reduce_max(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The largest element. Each of several equal ones gets the whole gradient."""
    return _reduce(lambda node, axes: ir.reduce("maximum", node, axes), x, axis, keepdims)


@operation("ReduceElements")
def reduce_min(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The smallest element. Each of several equal ones gets the whole gradient."""
    return _reduce(lambda node, axes: ir.reduce("minimum", node, axes), x, axis, keepdims)


@operation("ReduceElements")
def reduce_log_sum_exp(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """log(sum(exp(x))), without overflow."""
    return _reduce(lambda node, axes: composites.LogSumExp(axes)(node), x, axis, keepdims)


@operation("ReduceL1")
def reduce_l1(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The sum of the absolute values."""
    return _reduce(ir.reduce_sum, x.holding(ir.absolute(x.node)), axis, keepdims)


@operation("ReduceL2")
def reduce_l2(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The Euclidean length. Its gradient at the origin is 0."""
    return _reduce(lambda node, axes: composites.Norm(axes)(node), x, axis, keepdims)


@operation("ReduceSumSquare")
def reduce_sum_square(x: Tensor, axis: Any = None, keepdims: bool = True) -> Tensor:
    """The sum of the squares."""
    return _reduce(ir.reduce_sum, x.holding(x.node * x.node), axis, keepdims)


def _position_of(combine: str, x: Tensor, axis: Any) -> Tensor:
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
        found = composites.keeping_nan(found, ir.reduce(combine, rows, [along]))
        return ir.reshape(found, tuple(1 if k in axes else n for k, n in enumerate(node.shape)))

    return _reduce(fold, x, axis, keepdims=True)


@operation("ReduceElements")
def argmax(x: Tensor, axis: Any = None) -> Tensor:
    """The position of the first largest element, as a float; without `axis`, in the flat sample."""
    return _position_of("maximum", x, axis)


@operation("ReduceElements")
def argmin(x: Tensor, axis: Any = None) -> Tensor:
    """The position of the first smallest element, as a float, counted as `argmax` does."""
    return _position_of("minimum", x, axis)
