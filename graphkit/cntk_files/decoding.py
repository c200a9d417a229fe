"""From a file's bytes to plain Python values, with shapes and axes in Python's order."""

import io
import math
from typing import Any, NamedTuple

import numpy as np

from graphkit.axis import Axis
from graphkit.cntk_files.messages import Dictionary

#: By CNTK's number for them.
DTYPES: dict[int, np.dtype] = {
    1: np.dtype(np.float32),
    2: np.dtype(np.float64),
    4: np.dtype(np.float16),
}

_LARGE_FILE = b"ktnc"
_DYNAMIC, _END = 2**31 - 1, 2**31 - 4
_SPECIAL_AXES = {
    2**31 - 2: Axis.all_static_axes(),
    2**31 - 3: Axis.unknown_dynamic_axes()[0],
    2**31 - 5: Axis.all_axes(),
}


class Refused(ValueError):
    """A file may be whole and still be of no use. The message goes on from the file's name."""


class UnreadArray(NamedTuple):
    """Stands for a tensor of a kind that graphkit does not have."""

    kind: str


def decode(data: bytes) -> dict[str, Any]:
    """The dictionary that a file holds. Its arrays are read-only."""
    if not data.startswith(_LARGE_FILE):
        return _Decoder(None).dictionary(Dictionary.FromString(data))
    # Protobuf stops at 2 GB, so the numbers of the tensors follow the message, in its order.
    file = io.BytesIO(data)
    length = int.from_bytes(file.read(8)[4:], "little")
    message = Dictionary.FromString(file.read(length))
    decoder = _Decoder(memoryview(data)[file.tell() :])
    dictionary = decoder.dictionary(message)
    if decoder.appendix:
        raise ValueError(f"{len(decoder.appendix)} bytes belong to no tensor")
    return dictionary


class _Decoder:
    """Its recursion is bounded, because protobuf refuses messages that nest 100 deep."""

    def __init__(self, appendix: memoryview | None) -> None:
        self.appendix = appendix

    def dictionary(self, message: Any) -> dict[str, Any]:
        return {entry.key: self._value(entry.value) for entry in message.entries}

    def _value(self, value: Any) -> Any:
        match value.tag:
            case 0:
                return None
            case 1:
                return value.flag
            case 2:
                return value.integer
            case 3:
                return value.size
            case 4:
                return value.float32
            case 5:
                return value.float64
            case 6:
                return _text(value.text)
            case 7:
                return _shape(value.shape)
            case 8:
                return _axis(value.axis)
            case 9:
                return [self._value(item) for item in value.vector.values]
            case 10:
                return self.dictionary(value.dictionary)
            case 11:
                return self._array(value.array)
        raise ValueError(f"a value has the unknown type {value.tag}")

    def _array(self, array: Any) -> np.ndarray | UnreadArray:
        if array.storage:
            return UnreadArray("sparse")
        if array.data_type not in DTYPES:
            return UnreadArray("integer")
        shape, dtype = _shape(array.shape), DTYPES[array.data_type]
        width = max(dtype.itemsize, 4)  # a float16 takes four bytes too
        size = math.prod(shape) * width
        data: bytes | memoryview
        if self.appendix is None:
            data = b"".join((array.doubles if width == 8 else array.floats).runs)
        else:
            data, self.appendix = self.appendix[:size], self.appendix[size:]
        if len(data) != size or min(shape, default=0) < 0:
            raise ValueError(f"a tensor of shape {shape} has {len(data)} bytes")
        if dtype == np.float16 and self.appendix is not None:
            return np.frombuffer(data, "<f2")[::2].reshape(shape)  # there it is only padded
        return np.frombuffer(data, f"<f{width}").reshape(shape)


def _text(encoded: bytes) -> str:
    return encoded.decode(errors="backslashreplace")


def _shape(shape: Any) -> tuple[int, ...]:
    return tuple(shape.lengths)[::-1]


def _axis(axis: Any) -> Axis | int:
    """A static axis becomes an integer. CNTK's 0 is the last axis, and its -1 the first."""
    if axis.index in _SPECIAL_AXES:
        return _SPECIAL_AXES[axis.index]
    if axis.index == _DYNAMIC:
        return Axis(_text(axis.name), axis.is_ordered)
    return Axis.new_leading_axis() if axis.index == _END else -axis.index - 1
