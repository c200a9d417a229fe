"""A source of minibatches from arrays in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphkit.device import require_device
from graphkit.graph.data import Value, as_array, own_dtype
from graphkit.io.chunks import Chunk, Sequences
from graphkit.io.minibatch import (
    FULL_DATA_SWEEP,
    INFINITELY_REPEAT,
    MinibatchData,
    sequence_data,
    whole_number,
    worker_share,
)
from graphkit.io.streams import StreamInformation
from graphkit.io.user_data import RoundingError, as_rows, as_sequences, plain
from graphkit.io.user_source import UserMinibatchSource
from graphkit.ir import FLOAT32, FLOAT64


class MinibatchSourceFromData(UserMinibatchSource):
    """Minibatches of arrays, in order. A minibatch stops at the end of a sweep.

    `data_streams` maps a name to an array or CSR matrix with a row for each sample, or to a pair of
    data and its type. With a type such as `Sequence[Tensor[3]]`, the data is a list of sequences.
    Integers become floats, unless that would round one of them.

    >>> source = C.io.MinibatchSourceFromData({"x": np.ones((5, 2), np.float32)}, max_samples=5)
    >>> [source.next_minibatch(3)[source.streams["x"]].num_samples for _ in range(2)]
    [3, 2]
    """

    def __init__(
        self, data_streams: Mapping[str, Any], max_samples: int = INFINITELY_REPEAT
    ) -> None:
        if not (isinstance(data_streams, Mapping) and data_streams):
            raise ValueError("data_streams must be a dict from the names of streams to their data.")
        self._infos: list[StreamInformation] = []
        self._with_steps: set[str] = set()
        self._data = Chunk({name: self._add(name, data) for name, data in data_streams.items()})
        counts = {name: len(stream.lengths) for name, stream in self._data.streams.items()}
        if len(set(counts.values())) > 1:
            raise TypeError(f"all streams need the same number of samples, but they have {counts}.")
        if not len(self._data):
            raise ValueError("the data has no samples.")
        self._max_samples = whole_number(max_samples, "max_samples")
        self._cursor = self._samples = 0
        super().__init__()

    def _add(self, name: str, data: Any) -> Sequences:
        data, kind = data if isinstance(data, tuple) else (data, None)
        has_steps = kind is not None and len(kind.dynamic_axes) > 1
        data = plain(data, name)
        if isinstance(data, Value):
            data = data.as_sequences() if has_steps else data.asarray()
        if kind is None:
            is_sparse = hasattr(data, "tocsr")
            dtype = own_dtype(data.data if is_sparse else data) or FLOAT32
            what = f"the data of stream {name!r}"
            shape = (data if hasattr(data, "shape") else as_array(data, FLOAT64, what)).shape[1:]
        else:
            is_sparse, dtype, shape = kind.is_sparse, kind.dtype or FLOAT32, kind.shape
        storage = "sparse" if is_sparse else "dense"
        stream = StreamInformation(name, len(self._infos), storage, dtype, shape)
        self._infos.append(stream)
        if has_steps:
            self._with_steps.add(name)
        try:
            return _pack(data, stream, has_steps)
        except RoundingError:  # they stay exact, for the variable that they feed to decide
            stream.dtype = np.dtype(np.int64)
            return _pack(data, stream, has_steps)

    def stream_infos(self) -> list[StreamInformation]:
        """The streams."""
        return list(self._infos)

    def next_minibatch(
        self, num_samples: int, number_of_workers: int = 1, worker_rank: int = 0, device: Any = None
    ) -> dict[StreamInformation, MinibatchData]:
        """One worker's share of the next whole sequences that fit in every stream, at least one."""
        require_device(device)
        size = whole_number(num_samples, "the minibatch size", least=1)
        workers, rank = worker_share(number_of_workers, worker_rank)
        left = self._max_samples - self._samples
        between_sweeps = self._samples and not self._cursor
        if left <= 0 or (self._max_samples == FULL_DATA_SWEEP and between_sweeps):
            return {}
        begin, size = self._cursor, min(size, left)
        bounds = [stream.bounds for stream in self._data.streams.values()]
        fitting = min(b.searchsorted(b[begin] + min(size, int(b[-1])), "right") for b in bounds) - 1
        end = max(int(fitting), begin + 1)
        sweep_end = end == len(self._data)
        self._cursor = 0 if sweep_end else end
        self._samples += int(max(b[end] - b[begin] for b in bounds))
        share = self._data[begin + rank : end : workers]
        return {s: self._wrap(s, share, sweep_end) for s in self._infos} if len(share) else {}

    def _wrap(self, stream: StreamInformation, minibatch: Chunk, sweep_end: bool) -> MinibatchData:
        if (name := stream.name) in self._with_steps:
            return sequence_data(minibatch.streams[name], stream, sweep_end)
        value, count = Value.from_rows(minibatch.streams[name].rows, None), len(minibatch)
        return MinibatchData(value, count, count, sweep_end)

    def get_checkpoint_state(self) -> dict[str, Any]:
        """The position, as plain data."""
        return {"cursor": self._cursor, "total_num_samples": self._samples}

    def restore_from_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Return to the position of a `get_checkpoint_state`."""
        if not 0 <= checkpoint.get("cursor", -1) < len(self._data):
            raise ValueError(f"{checkpoint!r} is not a position in this data.")
        self._cursor, self._samples = checkpoint["cursor"], checkpoint["total_num_samples"]


def _pack(data: Any, stream: StreamInformation, has_steps: bool) -> Sequences:
    if has_steps:
        return as_sequences(data, stream)
    return Sequences.of_single_steps(as_rows(data, stream))
