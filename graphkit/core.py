"""Data outside the graph, and its conversion to and from NumPy."""

from typing import Any

import numpy as np

from graphkit.graph.data import NDArrayView, Value, as_array, as_dtype, holding_dtype
from graphkit.graph.nodes import Variable
from graphkit.graph.user_function import user_function

__all__ = ["NDArrayView", "Value", "asarray", "asvalue", "user_function"]


def asarray(value: Any, dtype: Any = None) -> np.ndarray:
    """A `Value`, an `NDArrayView`, a parameter or a constant as a NumPy array."""
    array = value.asarray() if hasattr(value, "asarray") else value
    return as_array(array, as_dtype(dtype) if dtype else holding_dtype(array), "the value")


def asvalue(variable: Variable, data_array: Any) -> Value:
    """Data for `variable` as a `Value`."""
    return Value.create(variable, data_array)
