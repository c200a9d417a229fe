"""ONNX's element types and tensors, as NumPy's."""

import math

import numpy as np

from graphkit import ir
from graphkit.onnx.reading.standard import protos


class Unsupported(ValueError):
    """Valid ONNX that graphkit cannot run. The message completes "the node ..."."""


_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NAMES = {"FLOAT": "float32", "DOUBLE": "float64"} | {
    name.upper(): name for name in ("float16", "bfloat16", "bool", *_INTEGERS)
}
_DTYPES = {protos.TensorProto.DataType.Value(name): dtype for name, dtype in _NAMES.items()}
_ELEMENT_TYPES = {dtype: number for number, dtype in _DTYPES.items()}
#: Where a tensor without raw data has its elements, unless that is `int32_data`.
_FIELDS = {
    "float32": "float_data",
    "float64": "double_data",
    "int64": "int64_data",
    **dict.fromkeys(["uint32", "uint64"], "uint64_data"),
}


def name_of(element_type: int) -> str:
    """What ONNX calls an element type."""
    names = protos.TensorProto.DataType
    return names.Name(element_type) if element_type in names.values() else str(element_type)


def dtype_of(element_type: int) -> np.dtype:
    """The dtype for one of ONNX's element types."""
    if element_type not in _DTYPES:
        raise Unsupported(f"has elements of type {name_of(element_type)}")
    return ir.named_dtype(_DTYPES[element_type])


def element_type_of(dtype: np.dtype) -> int:
    """ONNX's element type for a dtype."""
    return _ELEMENT_TYPES[dtype.name]


def size_of(tensor: protos.TensorProto) -> int:
    """The number of elements that a tensor claims to have."""
    if min(tensor.dims, default=0) < 0:
        raise ValueError(f"the tensor {tensor.name!r} has a negative length")
    return math.prod(tensor.dims)


def is_external(tensor: protos.TensorProto) -> bool:
    """Whether the tensor only says where its elements are."""
    return tensor.data_location == tensor.EXTERNAL


def require_whole(tensor: protos.TensorProto) -> None:
    """Refuse one that only says where its elements are."""
    if is_external(tensor):
        raise ValueError(f"the tensor {tensor.name!r} is in another file; load the model by path")


def array_of(tensor: protos.TensorProto) -> np.ndarray:
    """A tensor's elements. They are not to be written to."""
    dtype, size = dtype_of(tensor.data_type), size_of(tensor)
    require_whole(tensor)
    if tensor.HasField("raw_data"):
        flat = np.frombuffer(tensor.raw_data, np.uint8 if dtype == ir.BOOL else dtype)
    elif dtype.name in _FIELDS:
        flat = np.array(getattr(tensor, _FIELDS[dtype.name]))
    else:
        flat = np.array(tensor.int32_data, np.int32)
        flat = flat.astype(np.uint16).view(dtype) if ir.is_half(dtype) else flat
    if flat.size != size or tensor.HasField("segment"):
        raise ValueError(f"the tensor {tensor.name!r} has {flat.size} elements, not {size}")
    return flat.astype(dtype, copy=False).reshape(tuple(tensor.dims))


def tensor_of(array: np.ndarray, name: str) -> protos.TensorProto:
    """An array as a tensor."""
    data_type = element_type_of(array.dtype)
    return protos.TensorProto(
        name=name, dims=array.shape, data_type=data_type, raw_data=array.tobytes()
    )
