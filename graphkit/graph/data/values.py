"""`Value`: a minibatch, which may be ragged or sparse."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit.device import require_device
from graphkit.graph.data.arrays import (
    DataFor,
    NDArrayView,
    Wrapper,
    as_array,
    by_position,
    float_dtype,
    holding_dtype,
    is_sparse,
    require_unmasked,
)
from graphkit.ir import FLOAT32, ShapeError, is_float


class Value(Wrapper):
    """A minibatch. `eval` takes one as data, and returns one with `as_numpy=False`.

    `batch` is an array, a SciPy sparse matrix, or a list with one of those for each sequence.
    `seq_starts` is False for a sequence that continues the one in its place in the last minibatch.
    For a padded array it may also be a matrix, like `mask`.
    """

    #: In `one_hot`, the index of a row of zeros.
    ONE_HOT_SKIP = 2**32 - 1

    #: How many steps each sequence has, if there are sequences. `contents` then has all steps.
    lengths: np.ndarray | None

    def __init__(self, batch: Any, seq_starts: Any = None, device: Any = None) -> None:
        require_device(device)
        batch = _unwrapped(by_position(batch))
        if seq_starts is not None and np.ndim(seq_starts) == 2:
            mask = np.asarray(seq_starts)
            batch = [x[is_real] for x, is_real in zip(np.asarray(batch), mask > 0, strict=True)]
            seq_starts = mask[:, 0] == 2
        is_ragged = isinstance(batch, list) and any(
            is_sparse(item) or np.shape(item) != np.shape(batch[0]) for item in batch
        )
        if is_ragged or seq_starts is not None:
            dtypes = [holding_dtype(sequence) for sequence in batch]
            dtype = next((x for x in dtypes if not is_float(x)), dtypes[0] if dtypes else FLOAT32)
            self.contents, self.lengths = packed(list(batch), None, dtype, "the batch")
        else:
            view = NDArrayView.from_data(batch)
            self.contents, self.lengths, self._row_shape = view.contents, None, view._row_shape
        self._mark_starts(seq_starts)

    @staticmethod
    def from_rows(rows: Any, lengths: Any, starts: Any = None) -> Value:
        """Internal: sequences from all their steps in a row, in an array or a CSR matrix."""
        value = Value.__new__(Value)
        value.contents = rows
        value.lengths = None if lengths is None else np.asarray(lengths, np.int64)
        value._mark_starts(starts)
        return value

    @staticmethod
    def from_padded(array: np.ndarray, lengths: np.ndarray) -> Value:
        """Internal: sequences from an array with a row for each."""
        return Value.from_rows(array[np.arange(array.shape[1]) < lengths[:, None]], lengths)

    def _mark_starts(self, starts: Any) -> None:
        self.starts = None if starts is None else np.asarray(starts, bool)
        if self.starts is not None and self.starts.shape != (len(self),):
            raise ShapeError(f"there are {len(self)} sequences, but {np.size(starts)} starts.")

    @staticmethod
    def create(
        var: Any, data: Any, seq_starts: Any = None, device: Any = None, read_only: bool = False
    ) -> Value:
        """A copy of `data` for the variable `var`, in any form that can be fed to it."""
        require_device(device)
        value = Value.for_variable(
            var, data if seq_starts is None else (data, seq_starts)
        ).deep_clone()
        if value.lengths is not None and value.contents.shape == (0,):  # no step shows the shape
            value.contents = value.contents.reshape(0, *[max(length, 0) for length in var.shape])
        if read_only and not value.is_sparse:
            value.contents.flags.writeable = False
        return value

    @staticmethod
    def for_variable(variable: Any, data: Any) -> Value:
        """Internal: the user's data for a variable, cut into any sequences. Nothing is copied."""
        what, dtype = DataFor(variable), np.dtype(variable.dtype)
        rank = len(variable.shape)
        data, starts = split_starts(data)
        data = _unwrapped(by_position(data))
        if isinstance(data, NDArrayView) and data._row_shape:
            data = Value(data)
        is_bare = isinstance(data, (Value, np.ndarray, np.generic))  # in bfloat16, `data` raises
        if not is_bare and isinstance(getattr(data, "data", None), Value):
            data = data.data  # a reader's minibatch. A Value's own `data` would make it dense
        if isinstance(data, Value) and (data.lengths is not None or data.is_sparse):
            rows, lengths = data.contents, data.lengths
            starts = data.starts if starts is None else starts
            sample = data._row_shape or ()
            if lengths is None and variable.has_sequence_axis() and len(sample) == rank + 1:
                lengths, sample = np.full(len(data), sample[0]), sample[1:]  # a row is a sequence
                rows = rows.reshape(-1, math.prod(sample)).tocsr()
            elif lengths is None and variable.has_sequence_axis():
                lengths = np.array(rows.shape[:1])
            elif rank > 1 and len(data._row_shape or ()) == 1 and starts is None:
                # As in CNTK, a list of one sample's indices is a step of one sequence.
                are_steps = np.all(lengths == math.prod(variable.shape[:-1]))
                if are_steps and variable.has_sequence_axis():
                    lengths = np.array(rows.shape[:1])
            if len(sample) == rank > 1 and min(variable.shape) < 0:  # such an input is dense inside
                rows = rows.toarray().reshape(rows.shape[0], *sample)
            return Value.from_rows(*_whole_samples(variable, rows, lengths), starts)
        data = data.contents if isinstance(data, Wrapper) else data
        is_list = isinstance(data, (list, tuple)) and len(data) > 0
        if not variable.has_sequence_axis():
            if is_list and is_sparse(data[0]) and rank > 1 and min(variable.shape) < 0:
                data = [as_array(x, dtype, what) for x in data]  # only they show a sample's length
            elif is_list and is_sparse(data[0]):
                rows, lengths = packed(data, rank, dtype, what)
                return Value.from_rows(*_whole_samples(variable, rows, lengths), starts)
            rows = data if is_sparse(data) else as_array(data, dtype, what)
            return Value.from_rows(*_whole_samples(variable, rows, None), starts)
        if isinstance(data, np.ndarray) and data.dtype != object and data.ndim == rank + 2:
            rows = as_array(data, dtype, what).reshape(len(data) * data.shape[1], *data.shape[2:])
            return Value.from_rows(rows, np.full(len(data), data.shape[1]), starts)
        is_many = isinstance(data, (list, tuple)) or (
            isinstance(data, np.ndarray) and data.dtype.hasobject
        )
        is_many = is_many and not (is_list and rank and np.isscalar(data[0]))  # that is one step
        if is_many and variable.shape == (1,):  # a sequence may then be a vector of its steps
            require_unmasked(data, what)
            data = [np.reshape(x, (-1, 1)) if np.ndim(x) == 1 else x for x in data]
        rows, lengths = packed(data if is_many else [data], rank, dtype, what)
        return Value.from_rows(*_whole_samples(variable, rows, lengths), starts)

    @staticmethod
    def one_hot(batch: Any, num_classes: Any, dtype: Any = None, device: Any = None) -> Value:
        """Sparse rows with a 1 at each index. `batch` lists indices, or a list for each sequence.

        If `num_classes` is a shape, its last length counts the classes, and a step has as many
        indices as the others call for.

        >>> words = C.sequence.input_variable(3, is_sparse=True)
        >>> C.times(words, [[10], [20], [30]]).eval(C.Value.one_hot([[2, 0]], 3))
        [array([[30.],
               [10.]], dtype=float32)]
        """
        from scipy.sparse import csr_matrix

        require_device(device)
        require_unmasked(batch := by_position(batch), "the batch")
        shape = tuple(np.ravel(num_classes).tolist())
        is_flat = not len(batch) or np.ndim(batch[0]) == 0
        pieces = [np.ravel(batch)] if is_flat else [np.ravel(sequence) for sequence in batch]
        indices, per_step = np.concatenate(pieces), math.prod(shape[:-1])
        if any(len(piece) % per_step for piece in pieces):
            raise ShapeError(f"a step of shape {shape} takes {per_step} indices.")
        is_set = indices != Value.ONE_HOT_SKIP
        if (wrong := is_set & ~((indices >= 0) & (indices < shape[-1]) & (indices % 1 == 0))).any():
            raise ValueError(f"{indices[wrong][0]} is not a class from 0 to {shape[-1] - 1}.")
        columns = indices.astype(np.int64) + np.arange(len(indices)) % per_step * shape[-1]
        ends = np.concatenate([[0], np.cumsum(is_set)])[::per_step]
        ones = np.ones(ends[-1], np.promote_types(float_dtype(dtype or FLOAT32), FLOAT32))
        rows = csr_matrix((ones, columns[is_set], ends), (len(ends) - 1, math.prod(shape)))
        value = Value.from_rows(rows, None if is_flat else [len(x) // per_step for x in pieces])
        value._row_shape = shape
        return value

    def __len__(self) -> int:
        return self.contents.shape[0] if self.lengths is None else len(self.lengths)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, with the batch axis and any sequence axis, which is that of the longest."""
        longest = () if self.lengths is None else (int(self.lengths.max(initial=0)),)
        return (
            (len(self), *longest, *(self._row_shape or self.contents.shape[1:]))
            if self.contents.ndim
            else ()
        )

    @property
    def _array(self) -> np.ndarray:
        rows = self.contents.toarray() if self.is_sparse else self.contents
        if self.lengths is None:
            return rows.reshape(self.shape)
        padded = np.zeros(self.shape, rows.dtype)
        padded[self.mask > 0] = rows.reshape(len(rows), *self.shape[2:])
        return padded

    @property
    def mask(self) -> np.ndarray:
        """For each step: 2 if it starts a sequence, 1 if it continues one, and 0 for padding."""
        lengths = np.ones(len(self), int) if self.lengths is None else self.lengths
        mask = (np.arange(lengths.max(initial=0)) < lengths[:, None]).astype(np.int8)
        mask[slice(None) if self.starts is None else self.starts, :1] *= 2
        return mask

    def as_sequences(self, variable: Any = None) -> list[Any]:
        """A copy of each sequence or sample. Dense steps take the shape of `variable`."""
        rows = self.contents.copy()
        if variable is not None and not self.is_sparse and min(variable.shape, default=0) >= 0:
            lead = (
                rows.shape[:1]
                if self.lengths is not None
                else rows.shape[: len(variable.dynamic_axes)]
            )
            rows = rows.reshape(*lead, *variable.shape)
        if self.lengths is None and self._row_shape and len(self._row_shape) == 2:
            return [row.reshape(self._row_shape).tocsr() for row in rows]
        if self.lengths is None:
            return list(rows)
        ends = np.cumsum(self.lengths).tolist()
        return [rows[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    @property
    def data(self) -> NDArrayView:
        """The elements. Sequences are padded with zeros."""
        if self.lengths is not None:
            return NDArrayView._around(self._array)
        view = NDArrayView._around(self.contents)
        view._row_shape = self._row_shape
        return view

    @property
    def is_valid(self) -> bool:
        """True: a value is never taken back."""
        return True


def _unwrapped(data: Any) -> Any:
    """A list of sparse views as a list of their matrices."""
    if isinstance(data, list) and data and isinstance(data[0], NDArrayView) and data[0].is_sparse:
        return [x.contents if isinstance(x, NDArrayView) else x for x in data]
    return data


def _whole_samples(variable: Any, rows: Any, lengths: Any) -> tuple[Any, Any]:
    """Sparse rows along the last of a sample's axes, joined into one row for each sample."""
    *between, width = variable.shape or (1,)
    count = math.prod(between)
    if not (is_sparse(rows) and rows.ndim == 2 and count > 1 and rows.shape[1] == width):
        return rows, lengths
    if np.any(left := (rows.shape[0] if lengths is None else lengths) % count):
        raise ShapeError(
            f"{DataFor(variable)} has {np.max(left)} rows left over, where a sample has {count}."
        )
    return rows.reshape(-1, count * width).tocsr(), None if lengths is None else lengths // count


def split_starts(data: Any) -> tuple[Any, Any]:
    """CNTK's pair `(data, [True, False, ...])` as its two parts, or the data and None."""
    is_pair = isinstance(data, tuple) and len(data) == 2 and np.ndim(data[1]) == 1
    return data if is_pair and np.asarray(data[1]).dtype == bool else (data, None)


def packed(
    sequences: Sequence[Any], rank: int | None, dtype: np.dtype, what: str | DataFor
) -> tuple[Any, np.ndarray]:
    """All steps one after another, and each sequence's length. One of `rank` is a single step."""
    if len(sequences) and all(map(is_sparse, sequences)):
        from scipy.sparse import vstack

        pieces, join = sequences, lambda pieces: vstack(pieces, "csr")
    else:
        pieces, join = [as_array(sequence, dtype, what) for sequence in sequences], np.concatenate
        pieces = [x[None] if x.ndim in (0, rank) and x.size else x for x in pieces]
    if len(shapes := {piece.shape[1:] for piece in pieces if piece.shape[0]}) > 1:
        raise ShapeError(f"{what} has steps of different shapes: {sorted(shapes)}.")
    filled = [piece for piece in pieces if piece.shape[0]] or [np.zeros(0, dtype)]
    lengths = np.array([piece.shape[0] for piece in pieces], np.int64)
    return (join if shapes else np.concatenate)(filled), lengths


def padded(rows: np.ndarray, lengths: np.ndarray, longest: int) -> np.ndarray:
    """The steps of all sequences, as an array with a row for each sequence."""
    if len(rows) == len(lengths) * longest:
        return rows.reshape((len(lengths), int(longest), *rows.shape[1:]))
    ends = np.cumsum(lengths)[:, None]
    return rows[np.minimum(ends - lengths[:, None] + np.arange(longest), ends - 1)]
