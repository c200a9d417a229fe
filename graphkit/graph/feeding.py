"""Checking the user's data against the inputs of a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphkit.axis import InferredDimension
from graphkit.graph.arrays import as_array
from graphkit.graph.lowering import symbolic_shapes
from graphkit.graph.operands import as_variable, is_symbolic
from graphkit.graph.tensor import BATCH
from graphkit.graph.variables import Variable
from graphkit.ir import ShapeError


def match_keys(
    arguments: Any, needed: Sequence[Variable], known: Sequence[Variable]
) -> tuple[Mapping[Any, Any], list[Any]]:
    """The data as a mapping, and its key for each needed input. Names are looked up in `known`."""
    if arguments is None:
        arguments = {}
    elif not isinstance(arguments, Mapping):
        candidates = needed if len(needed) == 1 else known
        if len(candidates) != 1:
            raise ValueError(
                f"the function has {len(known)} inputs, {list(known)}, so its data must be a dict "
                "from variables or their names to arrays."
            )
        arguments = {candidates[0]: arguments}
    keys: dict[Variable, Any] = {}
    for key in arguments:
        variable = _variable_for(key, known)
        if variable in keys:
            raise ValueError(f"the data for {variable!r} is given twice.")
        keys[variable] = key
    if missing := [variable for variable in needed if variable not in keys]:
        raise ValueError(f"there is no data for {', '.join(map(repr, missing))}.")
    return arguments, [keys[variable] for variable in needed]


def _variable_for(key: Any, known: Sequence[Variable]) -> Variable:
    if is_symbolic(key):
        variable = as_variable(key)
        if not (variable.is_input or variable.is_placeholder):
            raise ValueError(f"only inputs can be fed, and {variable!r} is not one.")
        return variable
    named = [variable for variable in known if variable.name == key]
    if len(named) != 1:
        problem = "several inputs are" if named else "no input is"
        raise ValueError(f"{problem} named {key!r}; the inputs are {list(known)}.")
    return named[0]


def settle_from_data(variable: Variable, data: Any) -> None:
    """Give an input's inferred lengths those of its first data."""
    if InferredDimension in variable.shape:
        actual = fitted(variable, data).shape[len(variable.dynamic_axes) :]
        pairs = zip(variable._known().shape or (), actual, strict=True)
        variable._settle(tuple(new if old == InferredDimension else old for old, new in pairs))


def fitted(variable: Variable, data: Any) -> np.ndarray:
    """`data` with the variable's dtype, and its shape behind any batch axis."""
    dtype, shape = variable._type.dtype, variable.shape
    assert dtype is not None
    array = data
    if type(data) is not np.ndarray or data.dtype != dtype:
        array = as_array(data, dtype, f"the data for {variable!r}")
    split = max(array.ndim - len(shape), 0)
    leading, sample = array.shape[:split], array.shape[split:]
    fits = sample == shape or (
        len(sample) == len(shape)
        and all(n < 0 or n == m for n, m in zip(shape, sample, strict=True))
    )
    # A lone sample gains a batch axis, and axes of length 1 after the batch axis are dropped.
    batch = (leading or (1,))[:1] if variable._type.axes else ()
    if not fits or any(length != 1 for length in leading[len(batch) :]):
        wanted = ", ".join(["samples"] * len(batch) + ["any" if n < 0 else str(n) for n in shape])
        raise ShapeError(
            f"the data for {variable!r} has shape {array.shape}, where ({wanted}) is needed."
        )
    return array if leading == batch else array.reshape(batch + sample)


class SizeReader:
    """Reads the value of each size symbol off the shapes of the data."""

    def __init__(self, fed: Sequence[Variable]) -> None:
        self._fed = fed
        self._places = [
            (str(length), slot, axis)
            for slot, shape in enumerate(symbolic_shapes(fed))
            for axis, length in enumerate(shape)
            if not isinstance(length, int)
        ]

    def __call__(self, arrays: Sequence[np.ndarray]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for name, slot, axis in self._places:
            if sizes.setdefault(name, arrays[slot].shape[axis]) != arrays[slot].shape[axis]:
                counts = [
                    f"{self._fed[slot]!r} has {len(arrays[slot])}"
                    for name, slot, _ in self._places
                    if name == BATCH
                ]
                raise ShapeError(
                    f"all inputs need the same number of samples: {', '.join(counts)}."
                )
        return sizes
