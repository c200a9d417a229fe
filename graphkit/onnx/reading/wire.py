"""A model's structure without its weights.

Protobuf would copy every weight while it parses, and reads no message over 2 GB. So each large
tensor is first rewritten as external data, with its place in the model's own file.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from graphkit.onnx.reading.standard import protos

#: The `location` of data in the model's own file.
OWN_FILE = ""
#: A smaller message is left as it is.
_LARGE = 2**12
#: Protobuf's own limit.
_MAX_DEPTH = 100
_VARINT, _WITH_LENGTH, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}
#: For each kind of message, the numbers of the fields that lead to tensors, and their kinds.
_HOLDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
_DATA_TYPE, _RAW_DATA, _EXTERNAL_DATA = 2, 9, 13
_DATA_FIELDS = {4, 5, 6, 7, _RAW_DATA, 10, 11, _EXTERNAL_DATA}
#: The fields whose packed elements are laid out as raw data is, and the type that each is for.
_LIKE_RAW = {4: protos.TensorProto.FLOAT, 10: protos.TensorProto.DOUBLE}


class _Field(NamedTuple):
    number: int
    has_length: bool
    start: int
    #: Where its content starts.
    content: int
    end: int


def structure_of(data: Any) -> protos.ModelProto:
    """The model in some bytes, or in a mapping. It does not refer to their memory."""
    return protos.ModelProto.FromString(_lightened(data, 0, len(data), "model", 0))


def _lightened(data: Any, start: int, end: int, kind: str, depth: int) -> bytes:
    if depth > _MAX_DEPTH:
        raise ValueError("its graphs are nested too deeply")
    if kind == "tensor":
        return _tensor(data, start, end)
    parts, copied = [], start
    for field in _fields(data, start, end):
        if field.end - field.content >= _LARGE and field.number in _HOLDS[kind]:
            inner = _lightened(
                data, field.content, field.end, _HOLDS[kind][field.number], depth + 1
            )
            key = _encoded(field.number << 3 | _WITH_LENGTH)
            parts += [data[copied : field.start], key, _encoded(len(inner)), inner]
            copied = field.end
    return b"".join([*parts, data[copied:end]])


def _tensor(data: Any, start: int, end: int) -> bytes:
    found, data_type = None, None
    for field in _fields(data, start, end):
        if field.number == _DATA_TYPE:
            data_type = _varint(data, field.content, end)[0]
        elif field.number in _DATA_FIELDS:
            if found or not field.has_length:
                return data[start:end]
            found = field
    if not found or (found.number != _RAW_DATA and _LIKE_RAW.get(found.number, -1) != data_type):
        return data[start:end]
    place = protos.TensorProto(data_location=protos.TensorProto.EXTERNAL)
    entries = {"location": OWN_FILE, "offset": found.content, "length": found.end - found.content}
    for key, value in entries.items():
        place.external_data.add(key=key, value=str(value))
    return data[start : found.start] + data[found.end : end] + place.SerializeToString()


def _fields(data: Any, position: int, end: int) -> Iterator[_Field]:
    while position < end:
        key, content = _varint(data, position, end)
        number, form = key >> 3, key & 7
        if number == 0 or form not in (_VARINT, _WITH_LENGTH, *_FIXED_BYTES):
            raise ValueError(f"it is damaged at byte {position}")
        if form == _WITH_LENGTH:
            length, content = _varint(data, content, end)
            stop = content + length
        else:
            stop = (
                _varint(data, content, end)[1] if form == _VARINT else content + _FIXED_BYTES[form]
            )
        if stop > end:
            raise ValueError(f"it is cut short, or damaged at byte {position}")
        yield _Field(number, form == _WITH_LENGTH, position, content, stop)
        position = stop


def _varint(data: Any, start: int, end: int) -> tuple[int, int]:
    """A number of seven bits to the byte, and where it ends."""
    value = 0
    for position in range(start, min(end, start + 10)):
        value |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return value, position + 1
    raise ValueError(f"it is cut short, or damaged at byte {start}")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
