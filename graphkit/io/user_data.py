"""Internal: a user's arrays, lists and tables as the rows of a stream."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphkit.graph.data import (
    as_array,
    as_numbers,
    by_position,
    is_sparse,
    require_unmasked,
    rounded_whole_number,
)
from graphkit.io.chunks import Sequences, stack
from graphkit.io.streams import StreamInformation


class RoundingError(ValueError):
    """A stream of floats cannot hold some integers, which may be ids."""


def plain(data: Any, name: str) -> Any:
    """The data of a stream without pandas' labels, so that it goes by position, or NumPy's mask."""
    require_unmasked(data := by_position(data), f"the data of stream {name!r}")
    return data.data if np.ma.isMaskedArray(data) else data


def as_rows(data: Any, stream: StreamInformation) -> Any:
    """A user's steps, one to a row, in the form that `stream` declares."""
    what, shape = f"the data of stream {stream.name!r}", stream.sample_shape
    data = plain(data, stream.name)
    if isinstance(data, (list, tuple)) and data and all(map(is_sparse, data)):
        return stack([as_rows(matrix, stream) for matrix in data])
    is_stacked = is_sparse(data) and len(shape) > 1 and data.shape[1:] == shape[-1:]
    if is_stacked and data.shape[0] % math.prod(shape[:-1]) == 0:  # matrices, one under another
        data = data.reshape(-1, math.prod(shape))
    if stream.is_sparse and is_sparse(data):
        data = data.tocsr()
        values = _converted(data.data, stream.dtype, what)
        data = type(data)((values, data.indices, data.indptr), shape=data.shape)
    else:
        data = _converted(data.toarray() if is_sparse(data) else data, stream.dtype, what)
    if not data.ndim or math.prod(data.shape[1:]) != math.prod(shape):
        raise ValueError(f"{what} has shape {data.shape}, where rows of shape {shape} are needed.")
    if not stream.is_sparse:
        return data.reshape(len(data), *shape)
    from scipy.sparse import csr_matrix

    return csr_matrix(data.reshape(data.shape[0], math.prod(shape)))


def as_sequences(sequences: Sequence[Any], stream: StreamInformation) -> Sequences:
    """A user's list with an array for each sequence."""
    if not len(sequences):
        return Sequences.of_single_steps(as_rows(np.empty((0, *stream.sample_shape)), stream))
    parts = [as_rows(sequence, stream) for sequence in sequences]
    lengths = np.array([part.shape[0] for part in parts])
    if not lengths.all():
        raise ValueError(f"sequence {lengths.argmin()} of stream {stream.name!r} is empty.")
    return Sequences(stack(parts), lengths)


def _converted(data: Any, dtype: np.dtype, what: str) -> np.ndarray:
    data = as_numbers(data, what)
    if data.dtype.kind in "iu" and (number := rounded_whole_number(data, dtype)):
        raise RoundingError(
            f"{what} has {number}, which {dtype} would round. Give the stream the dtype "
            "np.int64, or convert the data to floats."
        )
    return as_array(data, dtype, what)
