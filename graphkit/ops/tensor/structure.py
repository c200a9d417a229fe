"""Operations on the graph itself: naming, grouping, blocks, dtypes, gradients and assignment."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit import ir
from graphkit.graph.data import as_dtype, as_numbers
from graphkit.graph.function import Function, as_function
from graphkit.graph.lower import Context, Tensor, settle_by_broadcasting
from graphkit.graph.nodes import (
    Block,
    Combine,
    Constant,
    Stored,
    Takes,
    as_operands,
    as_variable,
    flatten_outputs,
    is_symbolic,
    leaves_under,
    working_dtype,
)
from graphkit.graph.operation import operation
from graphkit.ir import Node, ShapeError
from graphkit.ops import composites
from graphkit.ops.math.arithmetic import listed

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


@operation("NoOp/alias", takes=Takes.ANYTHING)
def alias(x: Node) -> Node:
    """`x` under another name."""
    return x


@operation("StopGradient/stop_gradient", takes=Takes.ANYTHING)
def stop_gradient(input: Node) -> Node:
    """`input`, taken as a constant by gradients.

    >>> w = C.parameter(init=[3])
    >>> (w * C.stop_gradient(w)).grad({}, wrt=[w])
    array([3.], dtype=float32)
    """
    return composites.stop_gradient(input)


@operation("ConstantOp/zeros_like", takes=Takes.ANYTHING)
def zeros_like(x: Node) -> Node:
    """Zeros with the shape and dynamic axes of `x`."""
    return ir.full(x.shape, 0, x.dtype)


@operation("ConstantOp/ones_like", takes=Takes.ANYTHING)
def ones_like(x: Node) -> Node:
    """Ones with the shape and dynamic axes of `x`."""
    return ir.full(x.shape, 1, x.dtype)


@operation("Cast/cast", takes=Takes.ANYTHING)
def _cast(x: Node, dtype: np.dtype) -> Node:
    if dtype == ir.BOOL:
        return ir.not_equal(x, 0)
    if ir.is_float(dtype):
        return ir.cast(ir.cast(x, working_dtype(dtype)), dtype)
    if np.can_cast(x.dtype, dtype):
        return ir.cast(x, dtype)
    wanted = np.iinfo(dtype)
    if ir.is_float(x.dtype):  # these bounds are powers of 2, which floats hold exactly
        whole = ir.select(x < 0, -ir.floor(-x), x)
        fits = (whole >= float(wanted.min)) & (whole < float(wanted.max + 1))
    else:
        own = np.iinfo(x.dtype)
        fits = (x >= max(wanted.min, own.min)) & (x <= min(wanted.max, own.max))
    return ir.failing_if(~fits, ir.DOES_NOT_FIT, wanted.bits, ir.cast(x, dtype))


def cast(node_input: Any, dtype: Any, name: str = "") -> Function:
    """`node_input` converted to a float dtype, an integer dtype or bool.

    Floats become integers by truncation. If one is NaN or does not fit, the call raises ValueError.

    >>> C.cast([2.7, -2.7], np.int64).eval()
    array([ 2, -2])
    """
    dtype = as_dtype(dtype)
    if not ir.is_float(dtype) and not is_symbolic(node_input):
        numbers = as_numbers(node_input, "the operand of cast")
        node_input = Constant(numbers, dtype=numbers.dtype)
    return _cast(node_input, dtype, name)


@operation("Assign/assign", settle=settle_by_broadcasting, takes=Takes.ANYTHING)
def assign(ref: Tensor, input: Tensor, *, context: Context) -> Tensor:
    """`input`; and once the pass has ended, the parameter or constant `ref` takes that value.

    >>> online, target = C.parameter(init=[8]), C.parameter(init=[0])
    >>> follow = C.assign(target, (target + online) / 2)
    >>> _ = follow.eval(), follow.eval()
    >>> target.value
    array([6.], dtype=float32)
    """
    # A free length, such as that of an unpacked batch, is checked when the data comes.
    is_alike = input.rank == ref.rank and all(
        n == m or not isinstance(n, int) for n, m in zip(input.shape, ref.shape, strict=True)
    )
    if input.axes or not (is_alike or ir.product(input.shape) == 1):
        raise ShapeError(
            "needs a value of the target's shape, without a batch axis.\n"
            "Reduce over the batch with axis=C.Axis.default_batch_axis()."
        )
    value = ir.assume_shape(input.node, ref.shape) if is_alike else ir.reshape(input.node, ())
    target = np.dtype(context.node.inputs[0].dtype)
    if not ir.is_float(target) and target != value.dtype:
        raise ShapeError(f"cannot store {value.dtype} in {target}.\nConvert the value with C.cast.")
    if context.lowering.step is not None:
        raise ShapeError("cannot change a parameter or constant inside a loop, a branch or a vmap.")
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
    is_empty_list = (
        len(operands) == 1 and isinstance(operands[0], (list, tuple)) and not operands[0]
    )
    return _combine([] if is_empty_list else listed(operands), **kw_name)


def _combine(operands: Sequence[Any], name: str = "") -> Function:
    variables = [x if is_symbolic(x) else as_operands([x])[0] for x in flatten_outputs(operands)]
    return as_function(Combine(variables, name))


def as_composite(root_function: Function, name: str = "") -> Function:
    """The whole graph under a node."""
    if name and name != root_function.name:
        return _combine([root_function], name)
    return as_function(root_function.root_node)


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
    block = Block(composite.root_node, arguments, block_op_name, block_instance_name)
    block.refresh()
    return as_function(block)
