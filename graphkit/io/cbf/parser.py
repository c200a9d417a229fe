"""Internal: the compiled loop that reads CBF chunks. Importing this module imports numba."""

import numpy as np
from numba import njit

from graphkit.io.native import compiled


@njit(inline="always")
def _append(target: np.ndarray, used: int, source: np.ndarray) -> int:
    for index, word in enumerate(source):
        target[used + index] = word
    return used + len(source)


@compiled
def split_stream(
    words: np.ndarray, at: int, count: int, dim: int, width: int, is_sparse: bool
) -> tuple[int, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Gather the parts of `count` sequences that start at word `at`. A value is `width` words.

    Returns their end, or -1 if they are damaged; their lengths; the words of their values; and, if
    they are sparse, each value's column and each step's number of values.
    """
    lengths = np.empty(min(count, len(words)), np.int64)
    values, columns, sizes = np.empty_like(words), np.empty_like(words), np.empty_like(words)
    done = value_count = column_count = size_count = 0
    while done < count and at + is_sparse < len(words):
        lengths[done] = words[at]
        steps = lengths[done]
        entries = words[at + 1] if is_sparse else steps * dim
        values_at = at + 1 + is_sparse
        columns_at = values_at + min(entries, len(words)) * width
        sizes_at = columns_at + entries * is_sparse
        at = sizes_at + steps * is_sparse
        if entries < 0 or not steps or at > len(words):
            break
        if is_sparse and words[sizes_at:at].sum() != entries:
            break
        value_count = _append(values, value_count, words[values_at:columns_at])
        column_count = _append(columns, column_count, words[columns_at:sizes_at])
        size_count = _append(sizes, size_count, words[sizes_at:at])
        done += 1
    end = at if done == count else -1
    return end, lengths, values[:value_count], columns[:column_count], sizes[:size_count]
