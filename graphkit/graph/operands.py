"""Turning what users pass to an operation into variables, and agreeing on their dtype."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphkit.graph.arrays import own_dtype
from graphkit.graph.callers import warn
from graphkit.graph.operators import Operators
from graphkit.graph.variables import Constant, Variable, default_dtype, require_known
from graphkit.ir import FLOAT16, FLOAT32, FLOAT64, ShapeError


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


def as_operands(values: Sequence[Any]) -> list[Variable]:
    """Variables for `values`. Numbers and arrays become constants of the others' dtype."""
    operands = [as_variable(value) if is_symbolic(value) else value for value in values]
    variables = [operand for operand in operands if isinstance(operand, Variable)]
    if len(variables) == len(operands):
        return operands
    if variables:
        dtype = next((x._known().dtype for x in _deciding(variables)), None)
    else:
        own = [dtype for value in values if (dtype := own_dtype(value))]
        dtype = np.result_type(*own) if own else default_dtype()

    def constant(value: Any) -> Variable:
        if value is None:
            raise TypeError("an operand is None, where a variable, array or number is needed.")
        require_known(value)
        if isinstance(value, bool):
            warn(
                f"an operand is Python's {value}. If that came from == or !=, which ask whether "
                "two variables are the same one, use C.equal or C.not_equal. If not, use float()."
            )
        made = Constant(value, dtype=FLOAT64 if dtype is None else _precise(dtype, bool(variables)))
        made._awaits_dtype = dtype is None
        return made

    return [x if isinstance(x, Variable) else constant(x) for x in operands]


def _precise(dtype: np.dtype, beside_variables: bool) -> np.dtype:
    # Arithmetic on float16 variables is done in float32, where 1e-8 is not 0.
    return FLOAT32 if (dtype == FLOAT16 and beside_variables) or dtype.kind != "f" else dtype


def _deciding(operands: Sequence[Variable]) -> list[Variable]:
    """The operands that decide the dtype. Constants follow the others, or else the widest."""
    resolved = [operand._resolved() for operand in operands]
    for operand in resolved:
        operand._known()
    if varying := [x for x in resolved if not x._is_from_constants]:
        return [x for x in varying if x._type.dtype is not None]
    typed = [x for x in resolved if x._type.dtype and not getattr(x, "_awaits_dtype", False)]
    return sorted(typed or resolved, key=lambda x: -np.dtype(x._type.dtype).itemsize)[:1]


def common_dtype(operands: Sequence[Variable]) -> np.dtype | None:
    """The dtype that an operation works in, or None if it is not known yet."""
    dtypes = {operand._type.dtype for operand in _deciding(operands)}
    if len(dtypes) > 1:
        raise ShapeError("needs operands of one dtype.\nConvert one with C.cast.")
    dtype = dtypes.pop() if dtypes else None
    for operand in operands:
        operand = operand._resolved()
        if dtype is not None and isinstance(operand, Constant) and operand._awaits_dtype:
            operand._adopt(_precise(dtype, True))
    return dtype


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of the arithmetic: float16 is only a way to store values."""
    return FLOAT32 if dtype == FLOAT16 else dtype
