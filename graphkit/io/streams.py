"""Descriptions of streams: what a user asks a deserializer for, and what a source offers."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphkit.graph.data import float_dtype
from graphkit.ir import named_dtype
from graphkit.variables import Record


def StreamDef(
    field: str | None = None,
    shape: Any = None,
    is_sparse: bool = False,
    transforms: Any = None,
    context: Any = None,
    scp: Any = None,
    mlf: Any = None,
    broadcast: Any = None,
    defines_mb_size: bool = False,
    max_sequence_length: int = 65535,
    dtype: Any = None,
) -> Record:
    """A stream that reads the `field` of a file as samples of `shape`.

    With `defines_mb_size`, minibatch sizes count its steps. `transforms` are for images. `context`,
    `scp`, `mlf` and `broadcast` are for HTK files and are refused. `max_sequence_length` limits
    nothing in these formats, as in CNTK. With `dtype=np.int64`, a dense field of a CTF file is read
    as exact integers, such as ids.
    """
    if any(option is not None for option in (context, scp, mlf, broadcast)):
        raise ValueError("context, scp, mlf and broadcast are for HTK files, which are not read.")
    if dtype is not None and named_dtype(dtype) != np.float32:
        if named_dtype(dtype) != np.int64 or is_sparse:
            raise ValueError("dtype must be np.float32, or np.int64 for a dense stream.")
        dtype = named_dtype(dtype)
    optional = {"dim": shape, "transforms": transforms, "dtype": dtype}
    return Record(
        stream_alias=field,
        is_sparse=is_sparse,
        defines_mb_size=defines_mb_size,
        max_sequence_length=max_sequence_length,
        **{key: value for key, value in optional.items() if value is not None},
    )


def StreamDefs(**args_dict: Record) -> Record:
    """Streams by name: `StreamDefs(features=StreamDef("x", 784))`."""
    return Record(**args_dict)


@dataclass
class StreamConfiguration:
    """CNTK's older description of a stream. Deserializers take a list of them for `streams`."""

    name: str
    dim: int
    is_sparse: bool = False
    stream_alias: str = ""
    defines_mb_size: bool = False


class StreamInformation:
    """A stream of a source, and the key of its data in a minibatch.

    `storage_format` is "dense" or "sparse", and `shape` is that of one step.
    """

    def __init__(
        self,
        name: str,
        stream_id: int,
        storage_format: str,
        dtype: Any,
        shape: Any,
        defines_mb_size: bool = False,
    ) -> None:
        if storage_format not in ("dense", "sparse"):
            raise ValueError(f"storage_format must be 'dense' or 'sparse', not {storage_format!r}.")
        lengths = tuple(shape) if np.iterable(shape) else (shape,)
        if not all(isinstance(length, numbers.Integral) and int(length) > 0 for length in lengths):
            raise ValueError(f"stream {name!r} needs a shape of positive integers, not {shape!r}.")
        self.m_name = name
        self.m_id = stream_id
        self.m_defines_mb_size = defines_mb_size
        self.storage_format = storage_format
        self.dtype = _stream_dtype(dtype)
        self.sample_shape = tuple(map(int, lengths))

    @property
    def name(self) -> str:
        """The stream's name."""
        return self.m_name

    @property
    def is_sparse(self) -> bool:
        """Whether its data is sparse."""
        return self.storage_format == "sparse"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StreamInformation) and self._key() == other._key()

    def __hash__(self) -> int:
        return hash(self.m_name)

    def __repr__(self) -> str:
        return f"{self.name}([{' x '.join(map(str, self.sample_shape))}])"

    def _key(self) -> tuple[Any, ...]:
        return self.m_name, self.m_id, self.storage_format, self.dtype, self.sample_shape


def _stream_dtype(dtype: Any) -> np.dtype:
    """As in CNTK, Python's int means float32. NumPy's integers and bool mean themselves."""
    if dtype is not int and dtype is not None and named_dtype(dtype).kind in "biu":
        return named_dtype(dtype)
    return float_dtype(dtype)


def definitions(streams: Any) -> dict[str, Record]:
    """Internal: a deserializer's `streams` argument as a `StreamDef` for each name."""
    if isinstance(streams, (list, tuple)):
        streams = {
            s.name: StreamDef(s.stream_alias, s.dim, s.is_sparse, defines_mb_size=s.defines_mb_size)
            for s in streams
        }
    if not (isinstance(streams, Mapping) and all(isinstance(s, Record) for s in streams.values())):
        raise TypeError(f"streams must be StreamDefs(name=StreamDef(...), ...), not {streams!r}.")
    return {
        name: stream.updated_with(stream_alias=stream.stream_alias or name)
        for name, stream in streams.items()
    }


def refuse_dtypes(streams: Mapping[str, Record]) -> None:
    """Internal: check the definitions of streams whose file decides the type of their numbers."""
    for name, stream in streams.items():
        if "dtype" in stream:
            raise ValueError(f"stream {name!r} has a dtype, which only CTF fields can have.")


def refuse_transforms(streams: Mapping[str, Record]) -> None:
    """Internal: check the definitions of streams that do not hold images."""
    for name, stream in streams.items():
        if stream.get("transforms"):
            raise ValueError(f"stream {name!r} has transforms, which only images can have.")
