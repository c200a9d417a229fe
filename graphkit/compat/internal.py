"""Internal: `cntk.internal` and its submodules, which check and convert arguments.

What they give is in the form that graphkit's API takes, so axes keep their order.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graphkit.axis import Axis
from graphkit.compat.native import DataType
from graphkit.graph.data import NDArrayView, Value, as_array, float_dtype, own_dtype
from graphkit.graph.function import Function
from graphkit.graph.nodes import Constant, Variable, as_shape, as_variable, is_symbolic
from graphkit.graph.nodes.signatures import required_parameters
from graphkit.graph.run.feeding import match_keys
from graphkit.ops import combine
from graphkit.ops import typemap as typemap


def _as_tuple(x: Any) -> tuple[Any, ...]:
    return (x,) if np.isscalar(x) else tuple(x)


def map_if_possible(obj: Any) -> None:
    """CNTK wraps native objects with this. Here all have their Python class already."""


def is_string(s: Any) -> bool:
    """Whether it is text."""
    return isinstance(s, str)


def sanitize_shape(shape: Any) -> tuple[int, ...]:
    """A shape as a tuple."""
    return as_shape(shape)


def sanitize_2d_number(x: Any) -> tuple[Any, ...]:
    """A pair, from a pair or from one number for both."""
    if len(entries := _as_tuple(x)) not in (1, 2):
        raise ValueError(f"expected a number or a pair of numbers, not {x!r}.")
    return entries[0], entries[-1]


sanitize_range = sanitize_2d_number


def sanitize_dtype_numpy(dtype: Any) -> type:
    """NumPy's type for a float dtype."""
    return float_dtype(dtype).type


sanitize_precision = sanitize_dtype_numpy


def sanitize_dtype_cntk(dtype: Any) -> DataType:
    """CNTK's number for a float dtype."""
    return DataType[float_dtype(dtype).name]


def data_type_to_dtype(data_type: int) -> type:
    """NumPy's type for CNTK's number."""
    return DataType(data_type).dtype.type


def get_data_type(*args: Any) -> type:
    """The widest float dtype of the variables or, without any, of the arrays."""
    declared = [as_variable(x).dtype for x in args if is_symbolic(x)]
    found: list[Any] = [*filter(None, declared)] or [*filter(None, map(own_dtype, args))]
    return np.result_type(*found or [np.float32]).type


def sanitize_axis(axis: Any) -> Axis:
    """An `Axis`. None stands for all static ones."""
    if axis is None:
        return Axis.all_static_axes()
    return axis if isinstance(axis, Axis) else Axis(axis)


def sanitize_axis_list(axes: Any) -> list[Axis]:
    """One axis or several as a list."""
    return [sanitize_axis(x) for x in (axes if isinstance(axes, (list, tuple)) else [axes])]


def sanitize_input(arg: Any, fallback_dtype: Any = np.float32, reshape: Any = None) -> Any:
    """A variable or a function as it is, and numbers as a constant."""
    if is_symbolic(arg):
        return arg
    array = as_array(arg, float_dtype(fallback_dtype), "the operand")
    return Constant(array if reshape is None else array.reshape(reshape), dtype=array.dtype)


def sanitize_function(arg: Any) -> Function:
    """A function as it is, and a variable as the function that gives it."""
    return arg if isinstance(arg, Function) else combine(as_variable(arg))


def sanitize_value(shape: Any, value: Any, dtype: Any, device: Any) -> NDArrayView:
    """The value that a constant would have, given these."""
    return NDArrayView.from_dense(Constant(value, shape, dtype, device).asarray(), borrow=True)


def sanitize_batch(var: Any, batch: Any, seq_starts: Any = None, device: Any = None) -> Value:
    """Data for a variable as a `Value`."""
    return Value.create(var, batch, seq_starts, device)


def sanitize_var_map(op_arguments: Sequence[Variable], arguments: Any) -> dict[Variable, Value]:
    """Data in any form that `eval` takes, as a `Value` for each of `op_arguments`."""
    data, keys = match_keys(arguments, op_arguments, op_arguments)
    return {x: Value.create(x, data[key]) for x, key in zip(op_arguments, keys, strict=True)}


def get_python_function_arguments(f: Callable[..., Any]) -> tuple[list[str], dict[str, Any]]:
    """The names of the parameters that have no default, and the function's annotations."""
    return [x.name for x in required_parameters(f)], inspect.get_annotations(f)
