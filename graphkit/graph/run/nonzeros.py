"""Sparse data, laid out in the arrays that a program takes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphkit.ir import INT64

#: Rows are filled up to the longest while that takes this many times their room, plus a little.
_MOST_GROWTH, _NEGLIGIBLE_SLOTS = 3, 4096


class Nonzeros(NamedTuple):
    """The nonzeros of all rows, one row after another."""

    values: np.ndarray
    columns: np.ndarray
    #: How many each row has. The first axis runs over the samples or steps.
    counts: np.ndarray
    #: The most in any row, and at least 1.
    most: int

    @property
    def is_uneven(self) -> bool:
        """Whether filling all rows up to the longest would waste most of the work."""
        room = len(self.values) + self.counts.size
        return self.most * self.counts.size > _MOST_GROWTH * room + _NEGLIGIBLE_SLOTS

    def of_samples(self, chosen: np.ndarray) -> Nonzeros:
        """Those of some samples or steps."""
        totals = self.counts.reshape(len(self.counts), -1).sum(axis=1)
        places, counts = positions_in_runs(totals, chosen), self.counts[chosen]
        return Nonzeros(self.values[places], self.columns[places], counts, counts.max(initial=1))

    def filled_up(self) -> list[np.ndarray]:
        """The values and the indices of `ir.Sparse`."""
        if len(self.values) == self.most * self.counts.size:  # as for one-hot rows
            shape = (*self.counts.shape, self.most)
            return [self.values.reshape(shape), self.columns.astype(INT64).reshape(shape)]
        return self._placed(np.arange(self.most) < self.counts[..., None])

    def in_pieces(self) -> list[np.ndarray]:
        """The operands of `SparseInPieces`. They take at most twice the room of the nonzeros."""
        counts = np.concatenate([[0], self.counts.ravel()])
        size = max(-(-len(self.values) // len(counts)), 1)
        pieces = np.maximum(-(-counts // size), 1)
        firsts = np.cumsum(pieces) - pieces
        owners = np.repeat(firsts, pieces)
        left = np.repeat(counts, pieces) - (np.arange(len(owners)) - owners) * size
        values, indices = self._placed(np.arange(size) < left[:, None])
        return [firsts[1:].reshape(*self.counts.shape, 1), indices, values, owners]

    def _placed(self, is_used: np.ndarray) -> list[np.ndarray]:
        values, indices = np.zeros(is_used.shape, self.values.dtype), np.zeros(is_used.shape, INT64)
        values[is_used], indices[is_used] = self.values, self.columns
        return [values, indices]


def positions_in_runs(lengths: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Where the elements of the chosen runs are, if runs of these lengths follow each other."""
    own = lengths[chosen]
    shifts = np.cumsum(lengths)[chosen] - np.cumsum(own)
    return np.repeat(shifts, own) + np.arange(own.sum())
