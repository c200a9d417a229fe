"""What a user function gets with `as_numpy=False`.

There CNTK hands over native objects, which have methods where a `Value` has properties. These are
both: `value.shape` is the shape, and so is `value.shape()`.
"""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from graphkit.device import DeviceDescriptor
from graphkit.graph.data.arrays import NDArrayView, Wrapper
from graphkit.graph.data.values import Value

_DATA_TYPES = {"float32": 1, "float64": 2, "float16": 4}


class _Shape(tuple[int, ...]):
    def __call__(self) -> Self:
        return self

    def dimensions(self) -> tuple[int, ...]:
        return tuple(self)

    def rank(self) -> int:
        return len(self)

    def total_size(self) -> int:
        return math.prod(self)


class _Truth(int):
    def __call__(self) -> bool:
        return bool(self)


class _Device(DeviceDescriptor):
    __hash__ = DeviceDescriptor.__hash__

    def __call__(self) -> DeviceDescriptor:
        return DeviceDescriptor(*dataclasses.astuple(self))

    def __eq__(self, other: object) -> bool:
        return other == self()


class _Mask(np.ndarray):
    def __call__(self) -> Self | None:
        """As in CNTK, there is none if every sequence is whole."""
        return None if (self[:, :1] == 2).all() and self.all() else self

    def to_ndarray(self) -> np.ndarray:
        return np.array(self)

    asarray = to_ndarray


class _Native(Wrapper):
    @property
    def shape(self) -> _Shape:
        return _Shape(super().shape)

    @property
    def device(self) -> _Device:
        return _Device()

    @property
    def is_sparse(self) -> Any:
        return _Truth(super().is_sparse)

    @property
    def is_read_only(self) -> Any:
        return _Truth(super().is_read_only)

    def get_data_type(self) -> int:
        """CNTK's number for the dtype, or 0 if it has none."""
        return _DATA_TYPES.get(np.dtype(self.dtype).name, 0)


class _NativeView(_Native, NDArrayView):
    def __call__(self) -> Self:
        return self

    def as_shape(self, shape: Any) -> NDArrayView:
        return _as_native(super().as_shape(shape), _NativeView)


class _NativeValue(_Native, Value):
    @property
    def data(self) -> NDArrayView:
        return _as_native(super().data, _NativeView)

    @property
    def mask(self) -> _Mask:
        return super().mask.view(_Mask)

    @property
    def is_valid(self) -> Any:
        return _Truth(True)

    def masked_count(self) -> int:
        """The number of steps that are padding."""
        return int((super().mask == 0).sum())


def _as_native(wrapper: Wrapper, kind: Any) -> Any:
    twin = kind.__new__(kind)
    vars(twin).update(vars(wrapper))
    return twin


def native_value(value: Value) -> Value:
    """The same data, with CNTK's native methods too."""
    return _as_native(value, _NativeValue)
