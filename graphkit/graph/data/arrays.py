"""Data outside the graph: CNTK's wrappers around arrays, and the conversion of users' data."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from graphkit.backends.cuda import devices
from graphkit.device import DeviceDescriptor, cpu, require_device
from graphkit.graph.operators import Operators
from graphkit.ir import (
    FLOAT16,
    FLOAT32,
    FLOAT64,
    float_limits,
    is_bfloat16,
    is_float,
    is_number,
    named_dtype,
)

_FLOATS = (FLOAT32, FLOAT64, FLOAT16)
_REALS = (int, float, np.integer, np.floating, np.bool_)


def _is_usable_float(dtype: Any) -> bool:
    return dtype in _FLOATS or (is_bfloat16(dtype) and dtype.isnative)


def float_dtype(dtype: Any) -> np.dtype:
    """`as_dtype`, for what cannot be an integer or a truth value."""
    if not is_float(found := as_dtype(dtype)):
        raise ValueError(
            f'dtype must be np.float32, np.float64, np.float16 or "bfloat16" here, not {found}.'
        )
    return found


def as_dtype(dtype: Any) -> np.dtype:
    """A dtype that variables can have. As in CNTK, Python's int and "float" are float32."""
    if dtype is int or (isinstance(dtype, str) and dtype == "float"):
        return FLOAT32
    kind: type[Exception]
    try:
        found = named_dtype(dtype)
        is_usable = _is_usable_float(found) or (found.kind in "biu" and found.isnative)
        if dtype is not None and is_usable:
            return found
        kind, cure = ValueError, ""
    except TypeError:
        kind, cure = TypeError, " Is an argument out of place? Pass it by name."
    raise kind(
        'dtype must be np.float32, np.float64, np.float16, "bfloat16", an integer type such as '
        f"np.int64, or bool, not {dtype!r}.{cure}"
    )


def exact_up_to(dtype: np.dtype) -> int:
    """A float dtype holds every whole number up to this one, and only some beyond."""
    return 2 ** (float_limits(dtype).nmant + 1)


def rounded_whole_number(data: np.ndarray, dtype: np.dtype) -> int | None:
    """The first whole number in `data` that the float `dtype` cannot hold, if there is one."""
    if not is_float(dtype) or not is_number(data.dtype) or data.dtype.itemsize < dtype.itemsize:
        return None
    with np.errstate(over="ignore", invalid="ignore"):
        large = data[np.abs(data.astype(FLOAT64)) >= exact_up_to(dtype)]
        changed = large[(large.astype(dtype).astype(data.dtype) != large) & (large % 1 == 0)]
    return int(changed[0]) if len(changed) else None


def rounded_index(what: Any, number: int, dtype: np.dtype) -> ValueError:
    """The error for such a number, if it would pick the wrong element."""
    return ValueError(
        f"{what} has {number}, which is used as an index, and which {dtype} would round. "
        "Declare it with dtype=np.int64."
    )


def is_sparse(data: Any) -> bool:
    """Whether it is one of SciPy's sparse matrices. Importing SciPy to ask would take long."""
    return not isinstance(data, Operators) and hasattr(data, "tocsr")


def own_dtype(data: Any) -> np.dtype | None:
    """The dtype of a float array. Lists, numbers and other arrays have none of their own."""
    is_array = isinstance(data, (np.ndarray, Wrapper)) or is_sparse(data)
    return dtype if is_array and _is_usable_float(dtype := np.dtype(data.dtype)) else None


class DataFor(NamedTuple):
    """A variable's data in a message. It is put into words only then, as that takes a while."""

    variable: Any
    words: str = "the data for"

    def __str__(self) -> str:
        return f"{self.words} {self.variable!r}"


def by_position(data: Any) -> Any:
    """A pandas table or series without its labels, so that `data[0]` is its first row."""
    if isinstance(data, Operators) or not hasattr(data, "iloc"):
        return data
    data = data.to_numpy()
    return data.tolist() if data.dtype == object and data.ndim == 1 else data


def require_unmasked(data: Any, what: str | DataFor) -> None:
    """Refuse a masked array, whose hidden values NumPy would hand over as if they were data."""
    if isinstance(data, (list, tuple)):
        if not set(map(type, data)) <= {int, float, np.ndarray}:
            for item in data:
                require_unmasked(item, what)
    elif isinstance(data, np.ndarray) and hasattr(data, "mask") and np.ma.is_masked(data):
        raise ValueError(
            f"{what} has masked values. Fill them with data.filled(value), or leave their samples "
            "out."
        )


def as_numbers(data: Any, what: str | DataFor) -> np.ndarray:
    """Numbers, in any of the forms that users have them, as an array. It may be `data` itself."""
    if type(data) is not np.ndarray:
        if isinstance(data, Wrapper):
            data = data._array
        elif is_sparse(data):
            data = data.toarray()
        elif devices.holds(data):
            data = devices.wrapped(data)
        require_unmasked(data, what)
        try:
            data = np.asarray(by_position(data))
        except ValueError:
            raise ValueError(f"{what} has rows of different lengths.") from None
    if not is_number(data.dtype):
        # Numbers as objects come from tables of mixed columns, and from very large integers.
        for item in data.flat:
            if data.dtype != object or not isinstance(item, _REALS):
                raise TypeError(f"{what} must be real numbers, not {type(item).__name__}.")
        data = np.array(data.tolist()).reshape(data.shape)
    return data.astype(FLOAT64) if data.dtype == object else data


def holding_dtype(data: Any) -> np.dtype:
    """The dtype for data that no variable has claimed yet: float32, if that rounds no integer."""
    if (own := own_dtype(data)) is not None or is_sparse(data):
        return own or FLOAT32
    numbers = as_numbers(data, "the data")
    is_rounded = numbers.dtype.kind in "iu" and rounded_whole_number(numbers, FLOAT32)
    return numbers.dtype if is_rounded else FLOAT32


def as_array(data: Any, dtype: np.dtype, what: str | DataFor) -> np.ndarray:
    """`as_numbers` in `dtype`. Neither an integer nor an index may change on the way."""
    data = as_numbers(data, what)
    if data.dtype == dtype:
        return data
    is_index = isinstance(what, DataFor) and what.variable.is_index
    if is_index and (number := rounded_whole_number(data, dtype)):
        raise rounded_index(what, number, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        converted = data.astype(dtype)
    if not is_float(dtype) and (is_changed := converted != data).any():
        raise ValueError(f"{what} has {data[is_changed][0]}, which {dtype} cannot hold.")
    return converted


class Wrapper:
    """What `NDArrayView` and `Value` share."""

    #: An array, or a CSR matrix.
    contents: Any
    #: What a row of sparse data stands for, if not a vector.
    _row_shape: tuple[int, ...] | None = None

    @property
    def _array(self) -> np.ndarray:
        return self.contents.toarray().reshape(self.shape) if self.is_sparse else self.contents

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._array, dtype)

    def asarray(self) -> np.ndarray:
        """A dense copy of the data."""
        return self._array.copy()

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, with any batch axis."""
        shape = self.contents.shape
        return shape if self._row_shape is None else (shape[0], *self._row_shape)

    @property
    def dtype(self) -> type:
        """The type of the elements."""
        return self.contents.dtype.type

    @property
    def device(self) -> DeviceDescriptor:
        """Where the data is."""
        return cpu()

    @property
    def is_sparse(self) -> bool:
        """Whether only the nonzeros are held."""
        return is_sparse(self.contents)

    @property
    def is_read_only(self) -> bool:
        """Whether writing to it is refused."""
        return self.is_sparse or not self.contents.flags.writeable

    def deep_clone(self) -> Any:
        """A copy that shares no memory."""
        twin = copy.copy(self)
        twin.contents = self.contents.copy()
        return twin


class NDArrayView(Wrapper):
    """An array on a device, at first filled with zeros."""

    def __init__(self, shape: Any, data_type: Any, device: DeviceDescriptor | None = None) -> None:
        require_device(device)
        self.contents = np.zeros(shape, as_dtype(data_type))

    @staticmethod
    def _around(data: Any, read_only: bool = False) -> NDArrayView:
        view = NDArrayView.__new__(NDArrayView)
        view.contents = data if is_sparse(data) else data.view()
        if read_only and not view.is_sparse:
            view.contents.flags.writeable = False
        return view

    @staticmethod
    def from_csr(
        csr_array: Any,
        device: DeviceDescriptor | None = None,
        read_only: bool = False,
        borrow: bool = False,
        shape: Any = None,
    ) -> NDArrayView:
        """A read-only view of a copy of a SciPy matrix, or with `borrow` of the matrix itself.

        With `shape`, its rows are those of an array of that shape, whose first axis is kept.
        """
        require_device(device)
        if not is_sparse(csr_array):
            raise TypeError(
                f"from_csr takes a SciPy sparse matrix, not {type(csr_array).__name__}."
            )
        matrix = csr_array if shape is None else csr_array.reshape(shape[0], math.prod(shape[1:]))
        view = NDArrayView._around(
            matrix.tocsr().astype(own_dtype(matrix) or FLOAT32, copy=not borrow)
        )
        view._row_shape = tuple(shape[1:]) if shape is not None and len(shape) > 2 else None
        return view

    @staticmethod
    def from_dense(
        np_array: Any,
        device: DeviceDescriptor | None = None,
        read_only: bool = False,
        borrow: bool = False,
    ) -> NDArrayView:
        """A view of a copy of `np_array`, or with `borrow` of the array itself."""
        require_device(device)
        array = as_array(np_array, holding_dtype(np_array), "the data")
        return NDArrayView._around(array if borrow else array.copy(), read_only)

    @staticmethod
    def from_data(
        data: Any,
        device: DeviceDescriptor | None = None,
        read_only: bool = False,
        borrow: bool = False,
    ) -> NDArrayView:
        """`from_dense` or `from_csr`, whichever suits `data`."""
        if isinstance(data, NDArrayView) and data.is_sparse:
            return NDArrayView.from_csr(data.contents, device, read_only, borrow, data.shape)
        data = data.contents if isinstance(data, NDArrayView) else data
        make = NDArrayView.from_csr if is_sparse(data) else NDArrayView.from_dense
        return make(data, device, read_only, borrow)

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
        if self.is_read_only:
            raise ValueError("the view is read-only.")
        self.contents[...] = array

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
