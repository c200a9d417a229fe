"""Internal: each IR op as ONNX operators.

First, rewrites express whatever ONNX lacks in ops that it has. Then `write` spells each node. It
may look past an operand to use one operator for both; what is left unused is dropped later.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.ir import FLOAT32, INT64, Node
from graphkit.ir.rewrite import Rules
from graphkit.onnx.metadata import MENDING
from graphkit.onnx.writing.builder import Builder, element_type
from graphkit.ops import composites
from graphkit.ops.math.error_function import Erf

_FUNCTIONS = {
    **{"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg"},
    **{"maximum": "Max", "minimum": "Min", "power": "Pow", "select": "Where"},
    **{"less_equal": "LessOrEqual", "quotient": "Div", "round_to_even": "Round"},
}
_REDUCTIONS = {
    "add": "ReduceSum",
    "multiply": "ReduceProd",
    "maximum": "ReduceMax",
    "minimum": "ReduceMin",
}

TO_ONNX_OPS = Rules()


_Condition = Callable[[Node], bool]
_kept: dict[type, _Condition] = {}


def keep(*composites: type) -> Callable[[_Condition], _Condition]:
    """A decorator for the condition under which these composites have an operator of their own."""

    def add(condition: _Condition) -> _Condition:
        _kept.update(dict.fromkeys(composites, condition))
        return condition

    return add


keep(composites.Relu, composites.Sigmoid, ir.RandomUniform)(lambda node: True)
keep(Erf)(lambda node: node.dtype == FLOAT32)
keep(ir.Softmax, ir.LogSoftmax)(lambda node: len(node.op.axes) == 1)


@TO_ONNX_OPS.on(ir.Composite)
def _expand_unless_kept(node: Node) -> Node | None:
    is_kept = type(node.op) in _kept and _kept[type(node.op)](node)
    return None if is_kept else node.op.expand(*node.inputs)


@TO_ONNX_OPS.on(ir.Elementwise)
def _spell_out_missing_functions(node: Node) -> Node | None:
    name, x = node.op.name, node.inputs[0]
    if name in ("copy", "stop_gradient"):
        return x
    if name == "select" and node.dtype == ir.BOOL:
        return (x & node.inputs[1]) | (~x & node.inputs[2])
    if name == "not_equal":
        return ~ir.equal(*node.inputs)
    if name == "expm1":  # for small x, put back what rounding took from exp(x)
        near = ir.select(is_small := ir.absolute(x) < 0.5, ir.exp(x), 1)
        return ir.exp(x) - 1 + ir.select(is_small, (x - ir.log(near)) * near, 0)
    if name == "log1p":  # for small x, put back what rounding took from 1 + x
        return ir.log(1 + x) + ir.select(ir.absolute(x) < 0.5, (x - (1 + x - 1)) / (1 + x), 0)
    return None


@TO_ONNX_OPS.on(ir.Distinct)
def _drop_labels(node: Node) -> Node:
    return node.inputs[0]


@TO_ONNX_OPS.on(ir.Gather)
def _gather_right_behind_the_shared_axes(node: Node) -> Node | None:
    (table, indices), axis, shared = node.inputs, node.op.axis, node.op.shared
    if shared in (0, axis):
        return None
    taken = ir.Gather(shared, shared)(ir.move_axis(table, axis, shared), indices)
    own, stop = indices.rank, indices.rank + axis - shared
    order = [*range(shared), *range(own, stop), *range(shared, own), *range(stop, node.rank)]
    return ir.transpose(taken, order)


@TO_ONNX_OPS.on(ir.ScatterAdd)
def _scatter_into_a_vector(node: Node) -> Node | None:
    """The same gather from a table of positions says where in the flat table each update goes."""
    if node.rank == 1 and len(node.inputs) == 2 and node.inputs[1].rank == 1:
        return None
    table = ir.reshape(ir.Iota(node.size, INT64)(), node.shape)
    places = [node.op.gather(table, indices) for indices in node.inputs[::2]]
    flat = [
        ir.concatenate([ir.reshape(x, (x.size,)) for x in side], 0)
        for side in (places, node.inputs[1::2])
    ]
    return ir.reshape(ir.ScatterAdd(ir.Gather(0, 0), (node.size,))(*flat), node.shape)


@functools.singledispatch
def write(op: Any, graph: Builder, node: Node) -> str:
    """Add what computes `node`, whose operands are written, and return its value."""
    raise ValueError(f"{type(op).__name__} cannot be exported to ONNX.")


@write.register
def _literal(op: ir.Literal, graph: Builder, node: Node) -> str:
    return graph.constant(op.reference(), node.dtype)


@write.register
def _size_value(op: ir.SizeValue, graph: Builder, node: Node) -> str:
    return graph.size(op.size)


@write.register
def _iota(op: ir.Iota, graph: Builder, node: Node) -> str:
    counted = graph.op("Range", graph.constant(0), graph.size(op.length), graph.constant(1))
    return counted if op.dtype == INT64 else graph.op("Cast", counted, to=element_type(op.dtype))


@write.register
def _random(op: ir.RandomUniform, graph: Builder, node: Node) -> str:
    like, margin = graph.op("ConstantOfShape", graph.sizes(op.shape)), np.finfo(FLOAT32).epsneg
    bounds = {"low": float(margin), "high": float(1 - margin)}
    return graph.op("RandomUniformLike", like, dtype=element_type(op.dtype), **bounds)


@write.register
def _elementwise(op: ir.Elementwise, graph: Builder, node: Node) -> str:
    first = node.inputs[0]
    is_product = isinstance(first.op, ir.MatMul) and first.rank == 2 and first.shape == node.shape
    if op.name == "add" and is_product:
        return graph.op("Gemm", *first.inputs, node.inputs[1])
    if op.name == "fmod":
        return graph.op("Mod", *node.inputs, fmod=1)
    if op.name in ("shift_left", "shift_right"):
        return graph.op("BitShift", *node.inputs, direction=op.name.removeprefix("shift_").upper())
    if op.name in ("and", "or", "xor", "not") and node.dtype != ir.BOOL:
        if graph.opset < 18:
            raise ValueError("bitwise operations need opset 18 or later.")
        return graph.op(f"Bitwise{op.name.capitalize()}", *node.inputs)
    return graph.op(_FUNCTIONS.get(op.name, op.name.capitalize()), *node.inputs)


@write.register
def _activation(op: composites.Relu | composites.Sigmoid | Erf, graph: Builder, node: Node) -> str:
    return graph.op(type(op).__name__, *node.inputs)


@write.register
def _softmax(op: ir.Softmax | ir.LogSoftmax, graph: Builder, node: Node) -> str:
    return graph.op(type(op).__name__, *node.inputs, axis=op.axes[0])


@write.register
def _cast(op: ir.Cast, graph: Builder, node: Node) -> str:
    return graph.op("Cast", *node.inputs, to=element_type(op.dtype))


@write.register
def _reduce(op: ir.Reduce, graph: Builder, node: Node) -> str:
    (x,), axes = node.inputs, graph.constant(op.axes)
    if graph.opset < 18 and op.combine != "add":
        result = graph.op(_REDUCTIONS[op.combine], x, axes=op.axes, keepdims=1)
    else:
        result = graph.op(_REDUCTIONS[op.combine], x, axes, keepdims=1)
    if op.combine in ("add", "multiply") or not ir.is_float(node.dtype):
        return result
    # A runtime's maximum may skip a NaN. A sum of magnitudes is NaN exactly if there is one.
    total = graph.op("ReduceSum", graph.op("Abs", x), axes, keepdims=1)
    return graph.op("Where", graph.op("Equal", total, total), result, total, doc_string=MENDING)


@write.register
def _matmul(op: ir.MatMul, graph: Builder, node: Node) -> str:
    return graph.op("MatMul", *node.inputs)


@write.register
def _broadcast(op: ir.Broadcast | ir.Stretch, graph: Builder, node: Node) -> str:
    return graph.op("Expand", *node.inputs, graph.sizes(op.shape))


@write.register
def _reshape(op: ir.Reshape, graph: Builder, node: Node) -> str:
    (x,) = node.inputs
    while isinstance(x.op, ir.Reshape):
        (x,) = x.inputs
    lengths = [size if isinstance(size, int) else -1 for size in op.shape]
    # A -1 would hide data that does not fit, by changing the batch size.
    if lengths.count(-1) <= 1 and 0 not in lengths and node.size == x.size:
        return graph.op("Reshape", x, graph.constant(lengths))
    return graph.op("Reshape", x, graph.sizes(op.shape), allowzero=1)


@write.register
def _assume_shape(op: ir.AssumeShape, graph: Builder, node: Node) -> str:
    return graph.values[node.inputs[0]]


@write.register
def _transpose(op: ir.Transpose, graph: Builder, node: Node) -> str:
    return graph.op("Transpose", *node.inputs, perm=op.order)


@write.register
def _slice(op: ir.Slice, graph: Builder, node: Node) -> str:
    (x,) = node.inputs
    # Going backwards, the end counts from the far end, because -1 would mean the last element.
    start, end = op.start, op.start + op.length * op.step - (x.shape[op.axis] if op.step < 0 else 0)
    bounds = (0, 0, op.axis, 1) if op.length == 0 else (start, end, op.axis, op.step)
    return graph.op("Slice", x, *[graph.sizes([bound]) for bound in bounds])


@write.register
def _pad(op: ir.Pad, graph: Builder, node: Node) -> str:
    widths = [ir.with_axis((0,) * node.rank, op.axis, width) for width in (op.before, op.after)]
    return graph.op("Pad", *node.inputs, graph.sizes(widths[0] + widths[1]))


@write.register
def _concatenate(op: ir.Concatenate, graph: Builder, node: Node) -> str:
    return graph.op("Concat", *node.inputs, axis=op.axis)


@write.register
def _to_index(op: ir.ToIndex, graph: Builder, node: Node) -> str:
    """For an index that is computed with, so that no gather would notice it being out of range."""
    whole, bound, zero = _indices(graph, node), graph.size(op.bound), graph.constant(0)
    position = graph.op(
        "Where", graph.op("Less", whole, zero), graph.op("Add", whole, bound), whole
    )
    is_outside = graph.op(
        "Or", graph.op("Less", position, zero), graph.op("GreaterOrEqual", position, bound)
    )
    checked = graph.op("Add", position, graph.alarm(is_outside, "an index is out of range"))
    return graph.op("Cast", checked, to=element_type(node.dtype))


def _indices(graph: Builder, node: Node) -> str:
    """ONNX's gathers count negative indices from the end, and check the range, themselves."""
    (source,) = node.inputs if isinstance(node.op, ir.ToIndex) else (node,)
    if source.dtype == INT64:
        return graph.values[source]
    return graph.op("Cast", source, to=element_type(INT64))


@write.register
def _gather(op: ir.Gather, graph: Builder, node: Node) -> str:
    table, indices = node.inputs[0], _indices(graph, node.inputs[1])
    if not op.shared:
        return graph.op("Gather", table, indices, axis=op.axis)
    tuples = graph.op("Unsqueeze", indices, graph.constant([-1]))
    return graph.op("GatherND", table, tuples, batch_dims=op.shared)


@write.register
def _top_indices(op: ir.TopIndices, graph: Builder, node: Node) -> str:
    keys = graph.values[x := node.inputs[0]]
    if ir.is_float(x.dtype):  # ONNX does not say where a NaN ranks
        keys = graph.op("Where", graph.op("Equal", x, x), x, graph.constant(np.inf, x.dtype))
    return graph.op_with_outputs("TopK", 2, keys, graph.sizes([op.count]))[1]


@write.register
def _scatter(op: ir.ScatterAdd, graph: Builder, node: Node) -> str:
    zeros = graph.op("Expand", graph.constant(0, node.dtype), graph.sizes(op.shape))
    indices, updates = _indices(graph, node.inputs[0]), node.inputs[1]
    return graph.op("ScatterElements", zeros, indices, updates, reduction="add")
