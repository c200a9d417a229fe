"""The deserializer of CNTK's binary format. docs/data.md has the layout."""

import itertools
import math
import os
import struct
from typing import Any, BinaryIO

import numpy as np

from graphkit.backends.compiling import undisturbed
from graphkit.files import FileName
from graphkit.io.chunks import Chunk, Sequences, offsets, sparse_rows
from graphkit.io.deserializer import Deserializer
from graphkit.io.streams import StreamInformation, definitions, refuse_dtypes, refuse_transforms
from graphkit.io.watched import WatchedFile

_MAGIC = int.from_bytes(b"cntk_bin", "big")
_VERSION = 1
_STORAGE_FORMATS = ("dense", "sparse")
_DTYPES = (np.float32, np.float64)


class CBFDeserializer(Deserializer):
    """Reads every stream of a binary file. A `StreamDefs` in `streams` renames some of them."""

    def __init__(self, filename: FileName, streams: Any = None) -> None:
        wanted = definitions(streams or {})
        refuse_transforms(wanted)
        refuse_dtypes(wanted)
        self._file = WatchedFile(filename)
        with self._file.open() as file:
            try:
                self._read_header(file)
            except (IndexError, OSError, ValueError) as error:
                raise ValueError(f"{self._file} is not a whole CBF file: {error}") from None
        stored = {stream.name: stream for stream in self.streams}
        for name, definition in wanted.items():
            stream = stored.pop(definition.stream_alias, None)
            if stream is None or np.prod(definition.get("dim", 0)) not in (0, *stream.sample_shape):
                raise ValueError(
                    f"stream {name!r} asks for {definition.stream_alias!r} of shape "
                    f"{definition.get('dim')}, but {self._file} has {self.streams}."
                )
            stream.m_name, stream.m_defines_mb_size = name, definition.defines_mb_size

    def __str__(self) -> str:
        return str(self._file)

    def _read_header(self, file: BinaryIO) -> None:
        if _unpack(file, "<QI") != (_MAGIC, _VERSION):
            raise ValueError(f"it does not start as version {_VERSION} does.")
        file.seek(-8, os.SEEK_END)
        (header,) = _unpack(file, "<q")
        file.seek(header)
        magic, self.chunk_count, stream_count = _unpack(file, "<QII")
        if magic != _MAGIC or not (self.chunk_count and stream_count):
            raise ValueError("its header is missing or empty.")
        self.streams = []
        for number in range(stream_count):
            storage, length = _unpack(file, "<BI")
            name, dtype, dim = _unpack(file, f"<{length}sBI")
            layout = _STORAGE_FORMATS[storage], _DTYPES[dtype], dim
            self.streams.append(StreamInformation(name.decode(), number, *layout))
        table = [_unpack(file, "<qII") for _ in range(self.chunk_count)]
        self._bounds = [begin for begin, _, _ in table] + [header]
        self._counts = [sequences for _, sequences, _ in table]
        if not all(0 < begin <= end for begin, end in itertools.pairwise(self._bounds)):
            raise ValueError("its chunks are out of order.")

    def read(self, index: int) -> Chunk:
        """Internal: one of the chunks."""
        with undisturbed():
            from graphkit.io.cbf.parser import split_stream

        begin, end = self._bounds[index : index + 2]
        with self._file.open() as file:
            words = np.fromfile(file, "<u4", (end - begin) // 4, offset=begin)
        count = at = self._counts[index]  # the chunk opens with a length for each sequence
        streams = {}
        for stream in self.streams:
            dim, width = math.prod(stream.sample_shape), stream.dtype.itemsize // 4
            at, lengths, values, columns, sizes = split_stream(
                words, at, count, dim, width, stream.is_sparse
            )
            if at < 0 or (columns >= dim).any():
                raise ValueError(f"{self._file}, chunk {index}: stream {stream.name!r} is damaged.")
            values = values.view(stream.dtype)
            if stream.is_sparse:
                rows = sparse_rows(values, columns, offsets(sizes), dim)
            else:
                rows = values.reshape(-1, dim)
            streams[stream.name] = Sequences(rows, lengths)
        if at < len(words):
            raise ValueError(f"{self._file}, chunk {index} has more data than the header says.")
        return Chunk(streams)


def _unpack(file: BinaryIO, layout: str) -> tuple[Any, ...]:
    size = struct.calcsize(layout)
    if size > os.fstat(file.fileno()).st_size - file.tell():  # before any memory is set aside
        raise ValueError("it ends too early.")
    return struct.unpack(layout, file.read(size))
