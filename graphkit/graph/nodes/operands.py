"""Turning what users pass to an operation into variables."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphkit.graph.data import as_numbers, own_dtype
from graphkit.graph.nodes.dtypes import agreed_dtype, working_dtype
from graphkit.graph.nodes.stored import Constant
from graphkit.graph.nodes.variables import Variable, default_dtype, require_known
from graphkit.graph.operators import Operators
from graphkit.graph.user_lines import warn
from graphkit.ir import FLOAT32, FLOAT64, ShapeError, is_float


def is_symbolic(value: Any) -> bool:
    """Whether it is a variable or a function, rather than data."""
    return isinstance(value, Operators)


def as_variable(value: Any) -> Variable:
    """A variable, or the output of a function."""
    if not is_symbolic(value):
        raise TypeError(f"expected a variable or a function, not {type(value).__name__}.")
    return value if isinstance(value, Variable) else value.output


def flatten_outputs(values: Iterable[Any]) -> list[Any]:
    """The values, with each function replaced by all of its outputs."""
    return [
        item
        for value in values
        for item in (
            value.outputs if is_symbolic(value) and not isinstance(value, Variable) else [value]
        )
    ]


def as_variables(values: Any) -> tuple[Variable, ...]:
    """One variable or function, or a collection of them, as distinct variables."""
    variables = flatten_outputs([values] if is_symbolic(values) else values)
    if wrong := [value for value in variables if not isinstance(value, Variable)]:
        raise TypeError(f"expected variables or functions, but got {wrong[0]!r}.")
    return tuple(dict.fromkeys(variables))


def as_operands(values: Sequence[Any]) -> list[Variable]:
    """Variables for `values`. Numbers and arrays become constants of the others' float dtype.

    An operation that works on integers converts those that were written as integers.
    """
    operands = [as_variable(value) if is_symbolic(value) else value for value in values]
    variables = [operand for operand in operands if isinstance(operand, Variable)]
    if len(variables) == len(operands):
        return operands
    if variables:
        try:
            dtype = agreed_dtype(variables, are_promoted=False)
        except ShapeError:  # the operation explains it
            dtype = FLOAT32
        dtype = None if dtype is None else working_dtype(dtype)  # 1e-8 is 0 in float16
    else:
        own = [dtype for value in values if (dtype := own_dtype(value))]
        dtype = np.result_type(*own) if own else default_dtype()

    def constant(value: Any) -> Variable:
        if value is None:
            raise TypeError("an operand is None, where a variable, array or number is needed.")
        require_known(value)
        if isinstance(value, bool) and all(x.dtype is not np.bool_ for x in variables):
            warn(
                f"an operand is Python's {value}. If that came from == or != between variables, "
                "which asks whether they are the same one, use C.equal or C.not_equal. If not, "
                "use float()."
            )
        numbers = as_numbers(value, "the value of a Constant")
        made = Constant(numbers, dtype=FLOAT64 if dtype is None else dtype)
        made.awaits_dtype = dtype is None
        made.integers = numbers.copy() if not is_float(numbers.dtype) else None
        return made

    return [x if isinstance(x, Variable) else constant(x) for x in operands]
