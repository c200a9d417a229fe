"""Operators that work along axes."""

from collections.abc import Callable, Sequence

from graphkit import ir
from graphkit.graph.nodes import working_dtype
from graphkit.ir import BOOL, FLOAT64, INT32, INT64, Node
from graphkit.onnx.reading.call import Call, axes_of, axis_of, rule
from graphkit.ops import composites

_Axes = tuple[int, ...]


def _mean(x: Node, axes: _Axes) -> Node:
    if ir.is_float(x.dtype):
        return ir.reduce_mean(x, axes)
    count = ir.size_value(ir.product(x.shape[axis] for axis in axes), x.dtype)
    return ir.elementwise("quotient", ir.reduce_sum(x, axes), count)


def _in_floats(fold: Callable[[Node, _Axes], Node]) -> Callable[[Node, _Axes], Node]:
    return lambda x, axes: ir.cast(
        fold(x if ir.is_float(x.dtype) else ir.cast(x, FLOAT64), axes), x.dtype
    )


_FOLDS: dict[str, Callable[[Node, _Axes], Node]] = {
    "ReduceSum": ir.reduce_sum,
    "ReduceMean": _mean,
    "ReduceProd": lambda x, axes: ir.reduce("multiply", x, axes),
    "ReduceMax": lambda x, axes: ir.reduce("maximum", x, axes),
    "ReduceMin": lambda x, axes: ir.reduce("minimum", x, axes),
    "ReduceL1": lambda x, axes: ir.reduce_sum(ir.absolute(x), axes),
    "ReduceSumSquare": lambda x, axes: ir.reduce_sum(x * x, axes),
    "ReduceL2": _in_floats(lambda x, axes: composites.Norm(axes)(x)),
    "ReduceLogSum": _in_floats(lambda x, axes: ir.log(ir.reduce_sum(x, axes))),
    "ReduceLogSumExp": _in_floats(lambda x, axes: ir.LogSumExp(axes)(x)),
}


def _without(x: Node, axes: Sequence[int]) -> Node:
    return ir.reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in axes))


@rule(*_FOLDS)
def _reduce(
    call: Call,
    x: Node,
    given: Node | None = None,
    *,
    axes: Sequence[int] = (),
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Node:
    named = (
        ()
        if given is not None and given.size == 0
        else call.numbers(axes if given is None else given)
    )
    chosen = tuple(
        sorted(axes_of(named if named or noop_with_empty_axes else range(x.rank), x.rank))
    )
    if x.dtype == BOOL:
        result = _FOLDS[call.operator](ir.cast(x, INT32), chosen) > 0
    else:
        result = _FOLDS[call.operator](x, chosen)
    return result if keepdims else _without(result, chosen)


@rule("ArgMax", "ArgMin")
def _position(
    call: Call, x: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Node:
    axis, combine = axis_of(axis, x.rank), "maximum" if call.operator == "ArgMax" else "minimum"
    found = composites.first_extreme(combine, ir.flip(x, axis) if select_last_index else x, axis)
    found = ir.size_value(x.shape[axis] - 1, INT64) - found if select_last_index else found
    return found if keepdims else _without(found, [axis])


@rule("Softmax", "LogSoftmax", "Hardmax", sees_halves=True)
def _softmax(call: Call, x: Node, *, axis: int | None = None) -> Node:
    # Before opset 13, all axes from `axis` on count as one.
    is_old, (shape, dtype) = call.opset < 13, x.type
    x = ir.cast(x, working_dtype(dtype))
    axis = axis_of((1 if is_old else -1) if axis is None else axis, x.rank)
    x = ir.reshape(x, (*shape[:axis], ir.product(shape[axis:]))) if is_old else x
    if call.operator == "Hardmax":
        winner = composites.first_extreme("maximum", x, axis)
        result = ir.cast(ir.equal(ir.positions(x.shape, axis, INT64), winner), x.dtype)
    elif call.operator == "Softmax" and ir.is_half(dtype):  # ONNX defines it with each step rounded

        def rounded(value: Node) -> Node:
            return ir.cast(ir.cast(value, dtype), x.dtype)

        grown = rounded(ir.exp(rounded(x - ir.reduce("maximum", x, [axis]))))
        result = grown / rounded(ir.reduce_sum(grown, [axis]))
    else:
        result = getattr(ir, call.operator)((axis,))(x)
    return ir.cast(ir.reshape(result, shape), dtype)
