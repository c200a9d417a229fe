"""Internal: data in memory, with the steps of many sequences packed into one array."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np


def offsets(lengths: np.ndarray) -> np.ndarray:
    """Where each of these lengths begins when they are laid end to end, and then their total."""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def ranges(firsts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The indices from each first for its length, one range after another."""
    bounds = offsets(lengths)
    return np.repeat(firsts - bounds[:-1], lengths) + np.arange(bounds[-1])


def sparse_rows(values: np.ndarray, columns: np.ndarray, bounds: np.ndarray, dim: int) -> Any:
    """A CSR matrix. The values of a column that repeats in a row add up."""
    from scipy.sparse import csr_matrix

    matrix = csr_matrix((values, columns, bounds), shape=(len(bounds) - 1, dim))
    matrix.sum_duplicates()
    return matrix


@dataclass
class Sequences:
    """One stream's sequences. `rows` is an array or a CSR matrix with a row for every step."""

    rows: Any
    lengths: np.ndarray

    @staticmethod
    def of_single_steps(rows: Any) -> Sequences:
        """Each row as a sequence."""
        return Sequences(rows, np.ones(rows.shape[0], np.int64))

    @cached_property
    def bounds(self) -> np.ndarray:
        """The first row of each sequence, and then the number of rows."""
        return offsets(self.lengths)

    def __getitem__(self, which: slice | np.ndarray) -> Sequences:
        """A copy of some of the sequences."""
        lengths = self.lengths[which].copy()
        if isinstance(which, slice):
            begin, end, stride = which.indices(len(self.lengths))
            if stride == 1:
                return Sequences(self._run(self.bounds[begin], self.bounds[end]), lengths)
            which = np.arange(begin, end, stride)
        if self.rows.shape[0] == len(self.lengths):
            return Sequences(self._gather(which), lengths)
        return Sequences(self._gather(ranges(self.bounds[:-1][which], lengths)), lengths)

    def steps(self, first: int, count: int) -> Sequences:
        """Up to `count` steps from step `first`, of the sequences that go on that long."""
        going = self.lengths > first
        lengths = np.minimum(self.lengths[going] - first, count)
        return Sequences(self._gather(ranges(self.bounds[:-1][going] + first, lengths)), lengths)

    def _run(self, begin: int, end: int) -> Any:
        """A copy of `rows[begin:end]`."""
        rows = self.rows
        if isinstance(rows, np.ndarray):
            return rows[begin:end].copy()
        bounds = rows.indptr[begin : end + 1]
        stored = slice(bounds[0], bounds[-1])
        values, columns = rows.data[stored].copy(), rows.indices[stored].copy()
        return _matrix(values, columns, bounds - bounds[0], rows.shape[1])

    def _gather(self, which: np.ndarray) -> Any:
        """`rows[which]`, with a short cut for words and labels."""
        rows = self.rows
        if not self._has_one_value_a_row:
            return rows[which]
        bounds = np.arange(len(which) + 1, dtype=rows.indices.dtype)
        return _matrix(rows.data[which], rows.indices[which], bounds, rows.shape[1])

    @cached_property
    def _has_one_value_a_row(self) -> bool:
        return hasattr(self.rows, "indptr") and bool((np.diff(self.rows.indptr) == 1).all())


@dataclass
class Chunk:
    """The same sequences in every stream, by the stream's name, and their ids if they have any."""

    streams: dict[str, Sequences]
    ids: np.ndarray | None = None

    @staticmethod
    def concatenate(chunks: Sequence[Chunk]) -> Chunk:
        """The sequences of one chunk after another."""
        if len(chunks) == 1:
            return chunks[0]
        parts = {name: [chunk.streams[name] for chunk in chunks] for name in chunks[0].streams}
        return Chunk({name: _concatenate(sequences) for name, sequences in parts.items()})

    def __len__(self) -> int:
        return len(next(iter(self.streams.values())).lengths)

    def __getitem__(self, which: slice | np.ndarray) -> Chunk:
        return Chunk({name: sequences[which] for name, sequences in self.streams.items()})

    def longest(self) -> np.ndarray:
        """The steps of each sequence in its longest stream."""
        return np.max([sequences.lengths for sequences in self.streams.values()], axis=0)


def _matrix(values: np.ndarray, columns: np.ndarray, bounds: np.ndarray, dim: int) -> Any:
    """A CSR matrix of sound parts. SciPy's checks of them would take most of a minibatch's time."""
    matrix = copy.copy(_empty_matrix(len(bounds) - 1, dim))
    matrix.data, matrix.indices, matrix.indptr = values, columns, bounds
    return matrix


@lru_cache(maxsize=256)
def _empty_matrix(rows: int, columns: int) -> Any:
    from scipy.sparse import csr_matrix

    return csr_matrix((rows, columns))


def _concatenate(parts: Sequence[Sequences]) -> Sequences:
    return Sequences(stack([p.rows for p in parts]), np.concatenate([p.lengths for p in parts]))


def stack(parts: Sequence[Any]) -> Any:
    """The rows of arrays or of CSR matrices, one part after another."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    from scipy.sparse import vstack

    return vstack(parts, format="csr")
