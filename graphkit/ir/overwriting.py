"""Replacing slices of an array, at positions that come from data."""

from collections.abc import Sequence

from graphkit.ir.node import INT64, Composite, Node, TensorType
from graphkit.ir.primitives.elementwise import (
    equal,
    maximum,
    minimum,
    not_equal,
    select,
    size_value,
)
from graphkit.ir.primitives.indexing import Gather, ScatterAdd, TopIndices
from graphkit.ir.primitives.sources import Iota
from graphkit.ir.primitives.views import broadcast, full, reshape, with_axis
from graphkit.ir.sizes import Shape, Size


class Put(Composite):
    """Of a table, positions and slices: the table such that `gather` gives those slices.

    The positions are a vector for each entry of the shared axes. The last of equal ones wins.
    """

    gather: Gather

    def infer(self, *inputs: Node) -> TensorType:
        return inputs[0].type

    def expand(self, table: Node, positions: Node, slices: Node) -> Node:
        # Adding at positions would spoil -0.0, infinity and NaN. So each slice of the table finds
        # out which of the new ones is its own, and gathers it.
        writer = _sorted_writers(positions, table.shape[self.gather.axis])
        is_written = self._along(writer >= 0, table)
        return select(is_written, self.gather(slices, maximum(writer, 0)), table)

    def vjp(self, grad: Node, out: Node, *inputs: Node) -> Sequence[Node | None]:
        table, positions, slices = inputs
        winners = last_equal(positions, table.shape[self.gather.axis])
        has_won = self._along(equal(winners, Iota(positions.shape[-1], INT64)()), slices)
        for_slices = select(has_won, self.gather(grad, positions), 0)
        return [self(grad, positions, full(slices.shape, 0, grad.dtype)), None, for_slices]

    def _along(self, flags: Node, x: Node) -> Node:
        ones = (*flags.shape[:-1], *[1] * (x.rank - self.gather.shared))
        return reshape(flags, with_axis(ones, self.gather.axis, flags.shape[-1]))


class Unset(Composite):
    """An int64 array of which nothing is read before it is put there, so it needs no clearing."""

    shape: Shape

    def expand(self) -> Node:
        return full(self.shape, 0, INT64)


def numbered(table: Node, positions: Node) -> Node:
    """`table`, with the number of the last of `positions` that names each place."""
    pick, count = Gather(positions.rank - 1, positions.rank - 1), positions.shape[-1]
    return Put(pick)(table, positions, broadcast(Iota(count, INT64)(), positions.shape))


def last_equal(positions: Node, length: Size) -> Node:
    """For each of the positions on an axis of `length`, the number of the last that is the same."""
    if positions.shape[-1] == 1:
        return full(positions.shape, 0, INT64)
    table = numbered(Unset((*positions.shape[:-1], length))(), positions)
    return table.op.gather(table, positions)


def _sorted_writers(positions: Node, length: Size) -> Node:
    """For each place on an axis of `length`, where `positions` last names it, or else -1."""
    *samples, count = positions.shape
    pick, final = Gather(len(samples), len(samples)), size_value(count - 1, INT64)
    # Sorting brings the writes to each place together, and keeps their order.
    order = TopIndices(count)(positions)
    places, rank = pick(positions, order), Iota(count, INT64)()
    following = pick(places, broadcast(minimum(rank + 1, final), places.shape))
    is_last = equal(rank, final) | not_equal(places, following)
    return ScatterAdd(pick, (*samples, length))(places, select(is_last, order + 1, 0)) - 1
