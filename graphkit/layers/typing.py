"""Types for the arguments of a `@Function`: `def model(words: Sequence[SparseTensor[1000]])`.

A function whose arguments all have types gets inputs in place of placeholders, so it can be trained
and evaluated at once.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphkit.axis import Axis
from graphkit.graph.nodes import BATCH_AXIS, Signature, VariableType, as_dynamic_axes, as_shape

__all__ = [
    "ParameterTensor",
    "Sequence",
    "SequenceOver",
    "Signature",
    "SparseTensor",
    "Tensor",
    "tensor",
]


def _is_float_type(item: Any) -> bool:
    if not isinstance(item, type):
        return False
    return item in (float, np.float16, np.float32, np.float64) or item.__name__ == "bfloat16"


class _Subscripted:
    """A function that is called with square brackets."""

    def __init__(self, function: Callable[[Any], Any], doc: str) -> None:
        self._function, self.__doc__ = function, doc

    def __getitem__(self, key: Any) -> Any:
        return self._function(key)


def _shaped(like: VariableType, key: Any) -> VariableType:
    items = key if isinstance(key, (tuple, list)) else (key,)
    if items and _is_float_type(items[0]):
        like, items = like.updated_with(dtype=None if items[0] is float else items[0]), items[1:]
    return like.updated_with(shape=as_shape(items))


def _sequence_of(axis: Axis, step: Any) -> VariableType:
    if _is_float_type(step):
        step = Tensor[step]
    if not isinstance(step, VariableType):
        raise TypeError(f"a sequence is one of a type such as Tensor[3], not of {step!r}.")
    if len(step.dynamic_axes) > 1:
        raise TypeError("sequences of sequences are not supported.")
    return step.updated_with(dynamic_axes=as_dynamic_axes([BATCH_AXIS, axis]))


def _sequences_on(axis: Axis) -> _Subscripted:
    doc = "`Sequence[Tensor[3]]` is a batch of sequences with such steps."
    return _Subscripted(functools.partial(_sequence_of, axis), doc)


#: A sample of any shape.
tensor = VariableType()

Tensor = _Subscripted(
    functools.partial(_shaped, tensor),
    "`Tensor[2, 3]` is a batch of samples of that shape. A dtype may come first.",
)
SparseTensor = _Subscripted(
    functools.partial(_shaped, VariableType(is_sparse=True)),
    "`SparseTensor[1000]` is a batch of sparse samples, such as one-hot words.",
)
ParameterTensor = _Subscripted(
    functools.partial(_shaped, VariableType(dynamic_axes=())),
    "`ParameterTensor[2, 3]` is one array of that shape, without a batch axis.",
)
Sequence = _sequences_on(Axis.default_dynamic_axis())
SequenceOver = _Subscripted(_sequences_on, "`SequenceOver[axis]` is `Sequence` on another axis.")
