"""Data outside the graph: CNTK's wrappers around arrays, and the conversion of users' data."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit.device import DeviceDescriptor, cpu, require_device
from graphkit.ir import FLOAT16, FLOAT32, FLOAT64

_FLOATS = (FLOAT32, FLOAT64, FLOAT16)


def float_dtype(dtype: Any) -> np.dtype:
    """One of the three dtypes that variables can have. As in CNTK, int and "float" are float32."""
    if dtype is int or (isinstance(dtype, str) and dtype == "float"):
        return FLOAT32
    if dtype is None or np.dtype(dtype) not in _FLOATS:
        raise ValueError(f"dtype must be np.float32, np.float64 or np.float16, not {dtype!r}.")
    return np.dtype(dtype)


def own_dtype(data: Any) -> np.dtype | None:
    """The dtype of a float array. Lists, numbers and other arrays have none of their own."""
    is_array = isinstance(data, (np.ndarray, NDArrayView, Value))
    return np.dtype(data.dtype) if is_array and data.dtype in _FLOATS else None


def as_array(data: Any, dtype: np.dtype, what: str) -> np.ndarray:
    """Numbers, in any of the forms that users have them, as an array. It may be `data` itself."""
    if type(data) is not np.ndarray:
        if isinstance(data, (NDArrayView, Value)):
            data = data._array
        elif hasattr(data, "toarray"):  # SciPy's sparse matrices
            data = data.toarray()
        try:
            data = np.asarray(data)
            if data.dtype == object and all(isinstance(x, int) for x in data.flat):
                data = data.astype(FLOAT64)  # integers too large for NumPy
        except ValueError:
            raise ValueError(f"{what} has rows of different lengths.") from None
    if data.dtype == dtype:
        return data
    if data.dtype.kind not in "biuf":
        found = type(data.flat[0]).__name__ if data.size else data.dtype
        raise TypeError(f"{what} must be real numbers, not {found}.")
    with np.errstate(over="ignore"):
        return data.astype(dtype)


class _Wrapper:
    """What `NDArrayView` and `Value` share."""

    _array: np.ndarray

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype)

    def asarray(self) -> np.ndarray:
        """A copy of the data."""
        return self._array.copy()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, with any batch axis."""
        return self._array.shape

    @property
    def dtype(self) -> type:
        """The type of the elements."""
        return self._array.dtype.type

    @property
    def device(self) -> DeviceDescriptor:
        """Where the data is."""
        return cpu()

    @property
    def is_sparse(self) -> bool:
        """False: data is held dense."""
        return False

    @property
    def is_read_only(self) -> bool:
        """Whether writing to it is refused."""
        return not self._array.flags.writeable

    def deep_clone(self) -> Any:
        """A copy that shares no memory."""
        return self._around(self._array.copy())

    @classmethod
    def _around(cls, array: np.ndarray, read_only: bool = False) -> Any:
        wrapper = cls.__new__(cls)
        wrapper._array = array.view()
        wrapper._array.flags.writeable &= not read_only
        return wrapper


class NDArrayView(_Wrapper):
    """An array on a device, at first filled with zeros."""

    def __init__(self, shape: Any, data_type: Any, device: DeviceDescriptor | None = None) -> None:
        require_device(device)
        self._array = np.zeros(shape, float_dtype(data_type))

    @staticmethod
    def from_dense(
        np_array: Any,
        device: DeviceDescriptor | None = None,
        read_only: bool = False,
        borrow: bool = False,
    ) -> NDArrayView:
        """A view of a copy of `np_array`, or with `borrow` of the array itself."""
        require_device(device)
        array = as_array(np_array, own_dtype(np_array) or FLOAT32, "the data")
        return NDArrayView._around(array if borrow else array.copy(), read_only)

    @staticmethod
    def from_data(
        data: Any,
        device: DeviceDescriptor | None = None,
        read_only: bool = False,
        borrow: bool = False,
    ) -> NDArrayView:
        """The same as `from_dense`."""
        return NDArrayView.from_dense(data, device, read_only, borrow)

    def to_ndarray(self) -> np.ndarray:
        """The same as `asarray`."""
        return self.asarray()

    def as_shape(self, shape: Sequence[int]) -> NDArrayView:
        """A view of the same elements in another shape."""
        return NDArrayView._around(self._array.reshape(shape))

    def copy_from(self, source: Any) -> None:
        """Overwrite the elements with those of an array of the same shape."""
        array = as_array(source, self._array.dtype, "the source")
        if array.shape != self.shape:
            raise ValueError(f"cannot copy an array of shape {array.shape} into {self.shape}.")
        self._array[...] = array

    def slice_view(
        self, start_offset: Sequence[int], extent: Sequence[int], read_only: bool = True
    ) -> NDArrayView:
        """A view of a box. Leading axes that `extent` leaves out are dropped."""
        lengths = (1,) * (len(start_offset) - len(extent)) + tuple(extent)
        box = [slice(a, a + n) for a, n in zip(start_offset, lengths, strict=True)]
        part = self._array[tuple(box)]
        if part.size != math.prod(extent):
            raise ValueError(f"{tuple(extent)} from {tuple(start_offset)} is outside {self.shape}.")
        return NDArrayView._around(part.reshape(extent), read_only)


class Value(_Wrapper):
    """A minibatch. `eval` takes one as data, and returns one with `as_numpy=False`."""

    def __init__(self, batch: Any, seq_starts: Any = None, device: Any = None) -> None:
        if seq_starts is not None:
            raise ValueError("seq_starts needs a sequence axis, which graphkit does not have.")
        self._array = NDArrayView.from_dense(batch, device)._array

    @staticmethod
    def create(
        var: Any, data: Any, seq_starts: Any = None, device: Any = None, read_only: bool = False
    ) -> Value:
        """A copy of `data` in the dtype of the variable `var`."""
        array = as_array(data, np.dtype(var.dtype), f"the data for {var!r}")
        return Value._around(Value(array, seq_starts, device)._array, read_only)

    def __len__(self) -> int:
        return len(self._array)

    def as_sequences(self, variable: Any = None) -> list[np.ndarray]:
        """A copy of each sample. No `variable` has a sequence axis, so it makes no difference."""
        return list(self.asarray())

    @property
    def data(self) -> NDArrayView:
        """The elements."""
        return NDArrayView._around(self._array)

    @property
    def is_valid(self) -> bool:
        """True: a value is never taken back."""
        return True


def wrap(array: np.ndarray, as_numpy: bool) -> Any:
    """A result in the form that the user asked for."""
    return array if as_numpy else Value._around(array)
