"""Deserializers written in Python."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkit.io.chunks import Chunk, Sequences
from graphkit.io.deserializer import Deserializer
from graphkit.io.minibatch import whole_number
from graphkit.io.streams import StreamInformation
from graphkit.io.user_data import as_rows, as_sequences, plain


class UserDeserializer:
    """Chunks of data that a `MinibatchSource` shuffles and batches. Override all three methods."""

    def __init__(self) -> None:
        """There is nothing to set up."""

    def stream_infos(self) -> list[StreamInformation]:
        """The streams."""
        raise NotImplementedError(f"{type(self).__name__} must define stream_infos.")

    def num_chunks(self) -> int:
        """The number of chunks."""
        raise NotImplementedError(f"{type(self).__name__} must define num_chunks.")

    def get_chunk(self, chunk_id: int) -> Mapping[str, Any]:
        """By stream name, an array or CSR matrix of samples, or a list of one for each sequence."""
        raise NotImplementedError(f"{type(self).__name__} must define get_chunk.")


class UserChunks(Deserializer):
    """Internal: a `UserDeserializer`, with its chunks checked and packed."""

    is_constant = False

    def __init__(self, user: UserDeserializer) -> None:
        self._user = user
        self.streams = list(user.stream_infos())
        self.chunk_count = whole_number(user.num_chunks(), "num_chunks()", least=1)
        if not self.streams:
            raise ValueError(f"{type(user).__name__}.stream_infos() returned no streams.")

    def __str__(self) -> str:
        return type(self._user).__name__

    def read(self, index: int) -> Chunk:
        data = self._user.get_chunk(index)
        call = f"{type(self._user).__name__}.get_chunk({index})"
        names = [stream.name for stream in self.streams]
        if not (isinstance(data, Mapping) and all(name in data for name in names)):
            raise ValueError(f"{call} must return a dict with the data of the streams {names}.")
        streams = {stream.name: _pack(data[stream.name], stream) for stream in self.streams}
        counts = {name: len(sequences.lengths) for name, sequences in streams.items()}
        if len(set(counts.values())) > 1:
            raise ValueError(f"{call} returned different numbers of sequences: {counts}.")
        return Chunk(streams)


def _pack(data: Any, stream: StreamInformation) -> Sequences:
    data = plain(data, stream.name)
    if isinstance(data, (list, tuple)):
        return as_sequences([_with_steps(x, stream) for x in data], stream)
    # The copy lets the user fill the same array for the next chunk.
    return Sequences.of_single_steps(as_rows(data, stream).copy())


def _with_steps(entry: Any, stream: StreamInformation) -> Any:
    """In a list, an array in the shape of one sample is a sequence of one step."""
    is_sample = isinstance(entry, np.ndarray) and entry.shape == tuple(stream.sample_shape)
    return entry[None] if is_sample else entry
