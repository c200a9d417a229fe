"""What sources return, and the limits on how much they return."""

from typing import Any

import numpy as np

from graphkit.graph.data import Value
from graphkit.io.chunks import Sequences
from graphkit.io.streams import StreamInformation
from graphkit.ops import INFINITELY_REPEAT as INFINITELY_REPEAT

#: As `max_samples`: all of the data, once.
FULL_DATA_SWEEP = 2**64 - 2


class MinibatchData:
    """One stream's part of a minibatch. It can be fed wherever data can."""

    def __init__(self, value: Value, num_sequences: int, num_samples: int, sweep_end: bool) -> None:
        if not isinstance(value, Value):
            raise TypeError(f"value must be a C.Value, not {type(value).__name__}.")
        self.data = value
        self.num_sequences = num_sequences
        self.num_samples = num_samples
        self.end_of_sweep = bool(sweep_end)

    def __len__(self) -> int:
        return self.num_sequences

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.data, dtype)

    def __repr__(self) -> str:
        return f"MinibatchData({self.shape}, samples={self.num_samples}, seqs={self.num_sequences})"

    @property
    def number_of_sequences(self) -> int:
        """The same as `num_sequences`."""
        return self.num_sequences

    @property
    def number_of_samples(self) -> int:
        """The same as `num_samples`."""
        return self.num_samples

    @property
    def sweep_end(self) -> bool:
        """The same as `end_of_sweep`."""
        return self.end_of_sweep

    def asarray(self) -> Any:
        """The data as an array."""
        return self.data.asarray()

    def as_sequences(self, variable: Any = None) -> list[Any]:
        """An array for each sequence, without padding."""
        return self.data.as_sequences(variable)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the data. From a file, that is (sequences, longest, *shape of a step)."""
        return self.data.shape

    @property
    def mask(self) -> Any:
        """For each step: 2 if it starts a sequence, 1 if it continues one, 0 if it is padding."""
        return self.data.mask

    @property
    def is_sparse(self) -> bool:
        """Whether the data is sparse."""
        return self.data.is_sparse


def sequence_data(
    sequences: Sequences, stream: StreamInformation, sweep_end: bool, continues: bool = False
) -> MinibatchData:
    """Internal: sequences as a user gets them. They may continue those of the minibatch before."""
    rows, lengths = sequences.rows, sequences.lengths
    starts = np.zeros(len(lengths), bool) if continues else None
    value = Value.from_rows(rows, lengths, starts)
    if stream.is_sparse and len(stream.sample_shape) > 1:
        value._row_shape = stream.sample_shape
    return MinibatchData(value, len(lengths), rows.shape[0], sweep_end)


def whole_number(number: Any, what: str, least: int = 0) -> int:
    """Internal: an argument that counts something. Users write large ones as floats: 1e6."""
    is_whole = isinstance(number, (int, float, np.number)) and float(number).is_integer()
    if not (is_whole and number >= least):
        raise ValueError(f"{what} must be a whole number, {least} or more, not {number!r}.")
    return int(number)


def worker_share(workers: Any, rank: Any) -> tuple[int, int]:
    """Internal: the number of workers and this one's rank, checked."""
    workers = whole_number(1 if workers is None else workers, "the number of workers", least=1)
    rank = whole_number(rank or 0, "the worker's rank")
    if rank >= workers:
        raise ValueError(f"the ranks of {workers} workers are 0 to {workers - 1}, not {rank}.")
    return workers, rank
