"""Operations that users write as numba functions."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NoReturn

from graphkit import ir
from graphkit.backends.compiling import undisturbed
from graphkit.graph.bodies import functions_like
from graphkit.graph.lower import Tensor, repeated_along, share_dynamic_axes
from graphkit.graph.nodes import Takes
from graphkit.graph.operation import operation
from graphkit.ir import Node, ShapeError, TensorType
from graphkit.ops import composites
from graphkit.ops.control.derivatives import custom_gradient, is_in_rule

__all__ = ["numba_op"]


@dataclass(eq=False, repr=False)
class _Kernel:
    """A user's function with its shape rules. Saving a graph that has one shows its `repr`."""

    function: Any
    rules: list[Any]
    is_in_rule: bool

    def __repr__(self) -> str:
        return f"of the numba_op {self.function.__name__}"


class _Underived(ir.Composite):
    """Its first operand, a kernel's result in a gradient rule. The others are the kernel's inputs.

    Taking it as a constant would make forward mode and second derivatives 0 without a word.
    """

    name: str

    def expand(self, value: Node, *inputs: Node) -> Node:
        return value

    def vjp(self, grad: Node, out: Node, *operands: Node) -> NoReturn:
        raise ValueError(
            f"a gradient rule calls the numba_op {self.name}, which has no gradient itself. "
            "Forward mode and second derivatives need one: give it a `gradient`, or apply "
            "C.stop_gradient to its result if that is a constant."
        )


def _compiled(function: Any) -> Any:
    with undisturbed():
        import numba  # it is slow to import, and most programs find their kernels in the cache

    is_compiled = isinstance(function, numba.core.dispatcher.Dispatcher)
    return function if is_compiled else numba.njit(boundscheck=True)(function)


@operation("NumbaOp/numba_op", output_count=lambda kernel: len(kernel.rules), takes=Takes.A_MIX)
def _numba_op(*operands: Tensor, kernel: Any) -> list[Tensor]:
    (axes, dynamic), types = share_dynamic_axes(*operands), []
    dtype = next((x.node.dtype for x in operands if ir.is_float(x.node.dtype)), ir.FLOAT32)
    for rule in kernel.rules:
        found = rule(*[x.shape for x in operands]) if callable(rule) else rule
        shape = tuple(found) if isinstance(found, (tuple, list)) else (found,)
        shape = tuple(int(n) if isinstance(n, Integral) else n for n in shape)
        if not all(
            isinstance(n, ir.sizes.Polynomial) or (isinstance(n, int) and n >= 0) for n in shape
        ):
            raise ShapeError(f"has a shape rule that gave {found!r}, which is not a shape.")
        types.append(TensorType((*dynamic, *shape), dtype))
    inputs = [repeated_along(x, *operands).node if x.axes else x.node for x in operands]
    leading = tuple(len(axes) if x.axes else 0 for x in operands)
    call = ir.NativeCall(kernel.function, len(axes), leading, tuple(types))
    results = ir.results_of(call(*map(composites.stop_gradient, inputs)))
    if kernel.is_in_rule:
        results = [_Underived(kernel.function.__name__)(node, *inputs) for node in results]
    return [Tensor(node, axes) for node in results]


def numba_op(
    function: Any = None, shape: Any = None, gradient: Callable[..., Any] | None = None
) -> Any:
    """An operation that calls `function(*inputs, *outputs)` on each sample, from the compiled step.

    The function gets arrays without the dynamic axes, and writes to the outputs, which start as
    zeros. Samples may run in parallel. A plain Python function is compiled with index checks.

    `shape` is the output's, or a function from the inputs' shapes to it; a list of those gives
    several outputs. `gradient` is the `backward` of `custom_gradient`. Without it the result counts
    as a constant, as an index does. Without `function`, this is a decorator.
    """
    if shape is None:
        raise TypeError("numba_op needs a shape, or a function from the inputs' shapes to it.")
    if function is None:
        return functools.partial(numba_op, shape=shape, gradient=gradient)
    compiled, rules = _compiled(function), shape if isinstance(shape, list) else [shape]

    def apply(*inputs: Any) -> Any:
        if not inputs:
            raise TypeError(f"the numba_op {compiled.__name__} needs at least one input.")
        signature = inspect.signature(compiled.py_func)
        try:
            signature.bind(*inputs, *rules)
        except TypeError:
            raise TypeError(
                f"the numba_op {compiled.__name__}({', '.join(signature.parameters)}) cannot take "
                f"{len(inputs)} inputs and {len(rules)} outputs. One output's shape is a tuple; a "
                "list has a shape for each output."
            ) from None
        node = _numba_op(*inputs, kernel=_Kernel(compiled, rules, is_in_rule.get()))
        return functions_like(tuple(node.outputs), node) if isinstance(shape, list) else node

    return apply if gradient is None else custom_gradient(apply, gradient)
