"""Operations that users write as numba functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from graphkit import ir
from graphkit.graph.operation import operation
from graphkit.graph.tensor import Tensor, repeated_along, share_dynamic_axes
from graphkit.ir import ShapeError, TensorType
from graphkit.ops import composites
from graphkit.ops.derivatives import as_functions, custom_gradient

__all__ = ["numba_op"]


class _Kernel:
    """A user's function with its shape rules. Saving a graph that has one shows its `repr`."""

    def __init__(self, function: Any, rules: list[Any]) -> None:
        import numba  # it is slow to import, and most programs find their kernels in the cache

        is_compiled = isinstance(function, numba.core.dispatcher.Dispatcher)
        self.function = function if is_compiled else numba.njit(boundscheck=True)(function)
        self.rules = rules

    def __repr__(self) -> str:
        return f"of the numba_op {self.function.__name__}"


@operation("NumbaOp", output_count=lambda kernel: len(kernel.rules))
def _numba_op(*operands: Tensor, kernel: Any) -> list[Tensor]:
    (axes, dynamic), types = share_dynamic_axes(*operands), []
    for rule in kernel.rules:
        found = rule(*[x.shape for x in operands]) if callable(rule) else rule
        shape = tuple(found) if isinstance(found, (tuple, list)) else (found,)
        if not all(
            isinstance(n, ir.sizes.Polynomial) or (isinstance(n, int) and n >= 0) for n in shape
        ):
            raise ShapeError(f"has a shape rule that gave {found!r}, which is not a shape.")
        types.append(TensorType((*dynamic, *shape), operands[0].node.dtype))
    nodes = [
        composites.stop_gradient(repeated_along(x, *operands).node if x.axes else x.node)
        for x in operands
    ]
    leading = tuple(len(axes) if x.axes else 0 for x in operands)
    call = ir.NativeCall(kernel.function, len(axes), leading, tuple(types))(*nodes)
    return [Tensor(node, axes) for node in ir.results_of(call)]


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
    kernel = _Kernel(function, shape if isinstance(shape, list) else [shape])

    def apply(*inputs: Any) -> Any:
        node = _numba_op(*inputs, kernel=kernel)
        return tuple(as_functions(node, True)) if isinstance(shape, list) else node

    return apply if gradient is None else custom_gradient(apply, gradient)
