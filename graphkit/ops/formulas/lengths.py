"""Internal: free lengths in a formula.

Such a length is not known until the data is, so it reaches an operation by a `ruler`: an operand
that is as long. An expression names it as `("length", k)`, for the operation's ruler k.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit import ir
from graphkit.graph.lower import AsItIs, Tensor
from graphkit.graph.nodes import Takes, Variable
from graphkit.graph.operation import operation


class FreeLength(NamedTuple):
    """What stands for the k of `("length", k)` while a formula is traced."""

    ruler: Variable
    #: That of the tensor, which the length and its indices take as numbers.
    dtype: np.dtype


@operation("FormulaLength/ruler", takes=Takes.ANYTHING)
def ruler(x: AsItIs, axis: int, dtype: np.dtype) -> Tensor:
    """A vector as long as an axis of `x`."""
    return Tensor(ir.Iota(x.node.shape[x.node_axis(axis)], dtype)())


def numbered(expressions: Any, found: list[FreeLength]) -> Any:
    """Nested tuples, with each free length replaced by its place in `found`, which may grow."""
    if isinstance(expressions, FreeLength):
        if expressions not in found:
            found.append(expressions)
        return found.index(expressions)
    if isinstance(expressions, (tuple, list)):
        return tuple(numbered(x, found) for x in expressions)
    return expressions


def is_free(expression: Any, grid: Sequence[Any]) -> bool:
    """Whether an expression has a free length, or an index that runs over one.

    It is asked before the expression is `numbered`, or once it is `measured`.
    """
    if not isinstance(expression, tuple):
        return False
    kind, *operands = expression
    if kind in ("index", "length"):
        return not isinstance(grid[operands[0]] if kind == "index" else operands[0], int)
    return any(is_free(x, grid) for x in operands)


def measured(expression: Any, rulers: Sequence[Tensor]) -> Any:
    """An expression with sizes in place of its rulers' numbers."""
    if not isinstance(expression, tuple) or expression[0] == "index":
        return expression
    kind, *operands = expression
    if kind == "length":
        return kind, rulers[operands[0]].shape[0]
    return kind, *[measured(x, rulers) for x in operands]
