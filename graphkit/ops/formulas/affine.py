"""Internal: reading a tensor at affine indices, such as `u[2 * i + k]`, through views alone.

One index on an axis is a slice, a sum of indices is a view of sliding windows, and an index that
occurs on several axes is a slice of those axes once they are merged. So the compiler sees strided
loads, and the gradient follows from the rules of the views.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from graphkit import ir
from graphkit.ir import Node


class Affine(NamedTuple):
    """`start`, plus a multiple of each of some indices. An index is known by its axis of `grid`."""

    start: int
    steps: dict[int, int]
    grid: tuple[Any, ...]

    @property
    def lowest(self) -> int:
        """The smallest value that it takes."""
        return self.start + sum(min(step, 0) * (self.grid[k] - 1) for k, step in self.steps.items())

    @property
    def span(self) -> int:
        """How many positions there are from its smallest value to its largest."""
        return 1 + sum(abs(step) * (self.grid[k] - 1) for k, step in self.steps.items())

    def without(self, index: int) -> Affine:
        """The other terms."""
        return self._replace(steps={k: step for k, step in self.steps.items() if k != index})


def view_at(x: Node, indices: Sequence[Affine], grid: tuple[int, ...]) -> Node:
    """`x` with its last axes read at `indices`, which are in range. They become those of `grid`.

    An axis of the grid that no index depends on has length 1.
    """
    first = x.rank - len(indices)
    for axis, index in enumerate(indices, first):
        x = ir.narrow(x, axis, index.lowest, index.span)
    x, indices = _merge_diagonals(x, indices)
    used: list[int] = []
    for index in indices:
        x, order = _split(x, first + len(used), index)
        used += order
    x = ir.transpose(x, [*range(first), *[first + used.index(k) for k in sorted(used)]])
    return ir.reshape(x, (*x.shape[:first], *[n if k in used else 1 for k, n in enumerate(grid)]))


def _merge_diagonals(x: Node, indices: Sequence[Affine]) -> tuple[Node, list[Affine]]:
    """Merge axes until each index is on one alone. Each axis is exactly as long as its span."""
    first = x.rank - len(indices)
    for b, minor in enumerate(indices):
        for a, major in enumerate(indices[:b]):
            if major.steps.keys() & minor.steps.keys():
                x = ir.move_axis(x, first + b, first + a + 1)
                length = major.span * minor.span
                x = ir.reshape(x, (*x.shape[: first + a], length, *x.shape[first + a + 2 :]))
                both = _flattened(major, minor)
                x = ir.narrow(x, first + a, both.lowest, both.span)
                return _merge_diagonals(
                    x, [*indices[:a], both, *indices[a + 1 : b], *indices[b + 1 :]]
                )
    return x, list(indices)


def _flattened(row: Affine, column: Affine) -> Affine:
    """The offset of an element in a matrix that just holds the spans of `row` and `column`."""
    width = column.span
    steps = {
        k: row.steps.get(k, 0) * width + column.steps.get(k, 0) for k in row.steps | column.steps
    }
    return Affine((row.start - row.lowest) * width + column.start - column.lowest, steps, row.grid)


def _split(x: Node, axis: int, index: Affine) -> tuple[Node, list[int]]:
    """An axis as long as the span of `index` as one for each of its terms, and their order."""
    if not index.steps:
        return ir.reshape(x, (*x.shape[:axis], *x.shape[axis + 1 :])), []
    # The gradient of windows has a term for each stride in a window, so keep those few.
    k = min(index.steps, key=lambda k: index.without(k).span / abs(index.steps[k]))
    step, rest = index.steps[k], index.without(k)
    if rest.steps:
        x, others = _split(
            ir.Windows(axis, index.grid[k], abs(step), rest.span, 1)(x), axis + 1, rest
        )
    else:
        x, others = ir.narrow(x, axis, 0, index.grid[k], abs(step)), []
    return ir.flip(x, axis) if step < 0 else x, [k, *others]
