"""Ranges of elements: `slice`, and Python's subscripts."""

import builtins
import operator
import sys
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.default_options import default_override_or, get_default_override, get_global_option
from graphkit.graph.function import Function
from graphkit.graph.lower import Tensor
from graphkit.graph.nodes import Takes, require_known
from graphkit.graph.operation import operation
from graphkit.ir import Node, ShapeError, Size

__all__ = ["slice"]

_Range = builtins.slice
#: Beyond any axis, and far from overflowing an int64.
_FAR = 2**60


def _take_range(x: Node, axis: int, bounds: _Range) -> Node:
    """Python's slicing. On a free axis, bounds count as in range until data says otherwise."""
    length, step = x.shape[axis], 1 if bounds.step is None else operator.index(bounds.step)
    if step == 0:
        raise ShapeError("cannot take steps of 0.")
    if isinstance(length, int):
        chosen = range(length)[bounds]
        return ir.narrow(x, axis, chosen.start if chosen else 0, len(chosen), step)

    def position(bound: int | None, default: Size) -> Size:
        if bound is None:
            return default
        return max(bound, -_FAR) + length if bound < 0 else min(bound, _FAR)

    start = position(bounds.start, 0 if step > 0 else length - 1)
    stop = position(bounds.stop, length if step > 0 else -1)
    if exact := ir.exact_comparisons():
        return exact.narrow(x, axis, start, stop, step)
    count = ((stop - start if step > 0 else start - stop) + abs(step) - 1) // abs(step)
    return ir.narrow(x, axis, start, max(count, 0) if isinstance(count, int) else count, step)


def _take_then_stride(x: Node, axis: int, bounds: _Range) -> Node:
    """CNTK's slicing: first the range, then steps through it, backwards if they are negative."""
    whole_range = _take_range(x, axis, _Range(bounds.start, bounds.stop))
    return _take_range(whole_range, axis, _Range(None, None, bounds.step))


@operation("Slice/slice", takes=Takes.ANYTHING)
def slice(x: Tensor, axis: Any, begin_index: Any, end_index: Any, strides: Any = None) -> Tensor:
    """The range [begin_index, end_index) along an axis, or lists of those for several axes.

    An end of 0 means "to the end". A negative stride goes through the range backwards.
    """
    axes, begins, ends = [
        v if isinstance(v, tuple) else (v,) for v in (axis, begin_index, end_index)
    ]
    steps = (
        strides if isinstance(strides, tuple) else (1 if strides is None else strides,) * len(axes)
    )
    if not len(axes) == len(begins) == len(ends) == len(steps):
        raise ShapeError("needs as many begins, ends and strides as axes.")
    node = x.node
    for along, begin, end, step in zip(axes, begins, ends, steps, strict=True):
        for bound in (begin, end):
            require_known(bound)
        node = _take_then_stride(node, x.node_axis(along), _Range(begin, end or None, step))
    return x.holding(node)


def _take_one(x: Node, axis: int, index: int) -> Node:
    length = x.shape[axis]
    if isinstance(length, int) and not -length <= index < length:
        raise ir.index_error(index, length)
    return ir.narrow(x, axis, index + length if index < 0 else index, 1)


def _ascends(bounds: _Range, length: Size) -> bool:
    """Whether both bounds are given, and the start comes before the stop."""
    positions = range(length if isinstance(length, int) else sys.maxsize)
    return None not in (bounds.start, bounds.stop) and bool(positions[bounds.start : bounds.stop])


@operation("Slice/subscript", takes=Takes.ANYTHING)
def _subscript(x: Tensor, items: tuple[Any, ...], as_numpy: bool = False) -> Tensor:
    named = sum(item is not None and item is not ... for item in items)
    if named > x.rank or items.count(...) > 1:
        raise ShapeError(
            f"was given {named} indices for {x.rank} axes, or more than one `...`.\n"
            "The batch axis takes no index."
        )
    node, axis, places = x.node, len(x.axes), []
    for item in items:
        places.append(axis)
        if item is None:
            node = ir.expand_dims(node, axis)
        elif isinstance(item, _Range):
            is_cntks = not as_numpy and _ascends(item, node.shape[axis])
            node = (_take_then_stride if is_cntks else _take_range)(node, axis, item)
        elif isinstance(item, tuple):
            parts = [_take_one(node, axis, operator.index(index)) for index in item]
            node = ir.concatenate(parts or [ir.narrow(node, axis, 0, 0)], axis)
        elif item is not ...:
            node = _take_one(node, axis, operator.index(item))
        axis += x.rank - named if item is ... else 1
    return x.holding(_in_numpys_shape(node, items, places, len(x.axes)) if as_numpy else node)


def _in_numpys_shape(x: Node, items: tuple[Any, ...], places: list[int], first: int) -> Node:
    """Without the axes of integers. If anything parts one from the list, the list's axis leads."""
    picks = [k for k, item in enumerate(items) if isinstance(item, (int, tuple))]
    dropped = [places[k] for k in picks if isinstance(items[k], int)]
    kept = [axis for axis in range(x.rank) if axis not in dropped]
    order = list(range(len(kept)))
    for k in picks:
        if isinstance(items[k], tuple) and picks[-1] - picks[0] >= len(picks):
            order.insert(first, order.pop(kept.index(places[k])))
    return ir.transpose(ir.reshape(x, tuple(x.shape[axis] for axis in kept)), order)


def _is_integer_or_list(item: np.ndarray) -> bool:
    return item.ndim <= 1 and (item.size == 0 or item.dtype.kind in "iu")


def subscript(x: Any, key: Any, as_numpy: bool = False) -> Function:
    """Internal: `x[key]`, as in NumPy but for three habits of CNTK.

    An integer keeps its axis, with length 1. Each list picks along its own axis. `x[1:4:-1]`,
    which would be empty, is `x[1:4]` backwards. With `as_numpy` it is `x.np[key]`, which has none.
    """
    items = key if isinstance(key, tuple) else (key,)
    for item in items:
        for number in (item.start, item.stop, item.step) if isinstance(item, _Range) else [item]:
            require_known(number)
        is_numeric = not (item is None or item is ... or isinstance(item, _Range))
        if is_numeric and not _is_integer_or_list(np.asarray(item)):
            raise TypeError(
                f"a subscript is an integer, a slice or a list of integers, not {item!r}."
            )
    if as_numpy and sum(np.ndim(item) for item in items) > 1:
        raise TypeError("x.np[...] takes one list at most. To pair up indices, use C.gather_nd.")
    if get_global_option("align_axis", 0) == 1 and not as_numpy:
        items = _without_dynamic_axes(x, items)
    return _subscript(x, items, as_numpy)


def _without_dynamic_axes(x: Any, items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Under the global option "align_axis", the first subscripts are for the dynamic axes."""
    own = default_override_or(len(x.dynamic_axes))
    for _ in range(get_default_override(None, axis_offset=own) if x.dynamic_axes else 0):
        if not items or items[0] is ...:
            break
        if not isinstance(items[0], _Range) or items[0] not in (_Range(None), _Range(0, None)):
            raise ValueError(
                f'with the option "align_axis", a dynamic axis takes only `:`, not {items[0]!r}.'
            )
        items = items[1:]
    return items
