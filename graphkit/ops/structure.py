"""Operations on the graph itself: naming, grouping, blocks, dtypes, gradients and assignment."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.apply import Combine, leaves_under
from graphkit.graph.arrays import float_dtype
from graphkit.graph.cloning import Block
from graphkit.graph.function import Function
from graphkit.graph.operands import as_operands, as_variable, flatten_outputs, is_symbolic
from graphkit.graph.operation import operation, settle_by_broadcasting
from graphkit.graph.primitive import Context
from graphkit.graph.tensor import Tensor
from graphkit.graph.variables import Stored
from graphkit.ir import Node, ShapeError
from graphkit.ops import composites
from graphkit.ops.arithmetic import listed

__all__ = [
    "alias",
    "as_block",
    "as_composite",
    "assign",
    "cast",
    "combine",
    "ones_like",
    "stop_gradient",
    "zeros_like",
]


@operation("NoOp")
def alias(x: Node) -> Node:
    """`x` under another name."""
    return x


@operation("StopGradient")
def stop_gradient(input: Node) -> Node:
    """`input`, taken as a constant by gradients.

    >>> w = C.parameter(init=[3])
    >>> (w * C.stop_gradient(w)).grad({}, wrt=[w])
    array([3.], dtype=float32)
    """
    return composites.stop_gradient(input)


@operation("ConstantOp")
def zeros_like(x: Node) -> Node:
    """Zeros with the shape and dynamic axes of `x`."""
    return ir.full(x.shape, 0, x.dtype)


@operation("ConstantOp")
def ones_like(x: Node) -> Node:
    """Ones with the shape and dynamic axes of `x`."""
    return ir.full(x.shape, 1, x.dtype)


@operation("Cast")
def _cast(x: Node, dtype: np.dtype) -> Node:
    return ir.cast(x if dtype == ir.FLOAT64 else ir.cast(x, ir.FLOAT32), dtype)


def cast(node_input: Any, dtype: Any, name: str = "") -> Function:
    """`node_input` converted to np.float32, np.float64 or np.float16."""
    return _cast(node_input, float_dtype(dtype), name)


@operation("Assign", settle=settle_by_broadcasting)
def assign(ref: Tensor, input: Tensor, *, context: Context) -> Tensor:
    """`input`; and once the pass has ended, the parameter or constant `ref` takes that value.

    >>> online, target = C.parameter(init=[8]), C.parameter(init=[0])
    >>> follow = C.assign(target, (target + online) / 2)
    >>> _ = follow.eval(), follow.eval()
    >>> target.value
    array([6.], dtype=float32)
    """
    if input.axes or (input.shape != ref.shape and ir.product(input.shape) != 1):
        raise ShapeError(
            "needs a value of the target's shape, without a batch axis.\n"
            "Reduce over the batch with axis=C.Axis.default_batch_axis()."
        )
    value = input.node if input.shape == ref.shape else ir.reshape(input.node, ())
    context.overwrite_operand(0, ir.broadcast(value, ref.shape))
    return Tensor(ir.broadcast(value, ref.shape))


def combine(*operands: Any, **kw_name: str) -> Function:
    """One function with the outputs of all operands, which may also be given as one list.

    >>> x = C.input_variable(2)
    >>> least, most = C.reduce_min(x), C.reduce_max(x)
    >>> results = C.combine(least, most).eval([[4, 7]])
    >>> results[least].item(), results[most].item()
    (4.0, 7.0)
    """
    return _combine(listed(operands), **kw_name)


def _combine(operands: Sequence[Any], name: str = "") -> Function:
    variables = [x if is_symbolic(x) else as_operands([x])[0] for x in flatten_outputs(operands)]
    return Function._around(Combine(variables, name))


def as_composite(root_function: Function, name: str = "") -> Function:
    """The whole graph under a node."""
    if name and name != root_function.name:
        return _combine([root_function], name)
    return Function._around(root_function._root)


def as_block(
    composite: Function,
    block_arguments_map: Sequence[tuple[Any, Any]],
    block_op_name: str,
    block_instance_name: str = "",
) -> Function:
    """A graph as a single node. The map pairs each of its placeholders with an argument."""
    pairs = (
        block_arguments_map.items()
        if isinstance(block_arguments_map, dict)
        else block_arguments_map
    )
    arguments = [(as_variable(inner), as_operands([inner, outer])[1]) for inner, outer in pairs]
    mapped = {inner for inner, _ in arguments}
    leaves = leaves_under(composite.outputs)
    if unmapped := [x for x in leaves if not isinstance(x, Stored) and x not in mapped]:
        raise ValueError(f"block_arguments_map has no argument for {unmapped}.")
    block = Block(composite._root, arguments, block_op_name, block_instance_name)
    block.refresh()
    return Function._around(block)
